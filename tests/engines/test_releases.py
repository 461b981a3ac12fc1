"""Releases that were run and those that were not, SGLang, and AMD's GPUs."""

import json

import pytest

import repack
from repack.engines.releases import parse_release
from repack.formats.methods.modelopt import ALGORITHMS
from repack.validate.explain import match_log
from tests.support.families import family_config
from tests.support.geometries import LLAMA_8B, QWEN2_72B, awq, check_plan, gptq, packed, plan
from tests.support.paths import CHECKPOINTS, EXPORTS
from tests.support.synthetic import SCHEMES, llama, write_checkpoint
from tools.engines.checkpoints import quantized, without_fused_targets, write_headers
from tools.engines.families import small_config
from tools.engines.producers import write_export

HEALTHY = CHECKPOINTS / "ct-w4a16-g128-sym"
PLANNED = plan(LLAMA_8B, packed())


def check(source, **target):
    return repack.check(source, depth="headers", **target)


def errors(report):
    return {finding.code for finding in report.findings if finding.severity == "error"}


@pytest.mark.parametrize("engine", ["vllm==0.11.2", "vllm==0.26.0+cu129", "vllm", "sglang"])
def test_a_release_that_was_run_can_pass(engine, tmp_path):
    assert check_plan(tmp_path, PLANNED, gpu="a100", engine=engine).verdict == "pass"


@pytest.mark.parametrize(
    ("engine", "nearest"),
    [
        ("vllm==0.5.4", "0.11.2"),
        ("vllm==0.25.0", "0.25.1"),
        ("vllm==0.26.0rc1", "0.26.0"),
        ("vllm==1.2", "0.36.0"),
        ("sglang==0.5.20", "1.0.1"),
    ],
)
def test_any_other_is_incomplete_and_names_the_way_out(engine, nearest, tmp_path):
    report = check_plan(tmp_path, PLANNED, gpu="a100", engine=engine)
    (doubt,) = [finding for finding in report.findings if finding.verdict != "pass"]
    assert (report.verdict, doubt.code) == ("incomplete", "unknown-release")
    assert doubt.message.endswith(f"is {nearest}.")
    assert "--engine-python" in doubt.remedy
    assert check_plan(tmp_path, PLANNED, gpu="a100", engine=engine, tp=3).verdict == "fail"


@pytest.mark.parametrize("dry_run", [True, False])
def test_fix_writes_for_it_and_says_that_it_is_unconfirmed(dry_run, tmp_path):
    result = repack.fix(HEALTHY, tmp_path / "a", tp=2, engine="vllm==0.27.1", dry_run=dry_run)
    assert (result.written, result.to_dict()["confirmed"]) == (not dry_run, False)
    assert result.to_dict()["notes"][0].startswith("The result is unconfirmed. vLLM 0.27.1")
    assert repack.fix(HEALTHY, tmp_path / "b", tp=2, dry_run=dry_run).to_dict()["confirmed"]


def test_a_release_leads_back_to_itself():
    for typed in ("vllm", "sglang", "SGLang==1.0.1", "0.26.0", "sglang==0.5.15.post1"):
        assert parse_release(parse_release(typed).requirement) == parse_release(typed)


def test_sglang_has_its_own_serve_line_and_name(tmp_path):
    source = write_checkpoint(tmp_path / "moe", family_config("qwen3_moe"))
    report = check(source, engine="sglang", gpu="h100", tp=2, expert_parallel=True).to_dict()
    assert report["serve"] == f"sglang serve --model-path {source} --tp-size 2 --ep-size 2"
    assert report["target"]["engine"] == "sglang"
    refusal = check(HEALTHY, engine="sglang", gpu="h100", tp=3).to_dict()["findings"]
    assert "SGLang" in json.dumps(refusal)
    assert "vLLM" not in json.dumps(refusal)


def test_sglang_loads_no_block_scales_into_a_llama_and_fix_converts_them(tmp_path):
    target = {"engine": "sglang", "gpu": "h100"}
    qwen = write_checkpoint(tmp_path / "qwen", family_config("qwen3"), "fp8-block")
    source = write_checkpoint(tmp_path / "llama", llama(head_dim=128), "fp8-block")
    assert check(qwen, **target).verdict == check(source, gpu="h100").verdict == "pass"
    (finding,) = [each for each in check(source, **target).findings if each.severity == "error"]
    assert (finding.code, finding.consequence) == ("class-fault", "wrong numbers")
    assert repack.fix(source, tmp_path / "out", **target).exact
    assert repack.load(tmp_path / "out").method.name == "compressed-tensors"


def test_sglang_leaves_the_head_of_a_tied_qwen3_moe_empty(tmp_path):
    config = family_config("qwen3_moe", tie_word_embeddings=True, moe_intermediate_size=256)
    source = write_checkpoint(tmp_path / "source", config)
    assert errors(check(source, engine="sglang", gpu="h100")) == {"class-fault"}
    assert errors(check(source, gpu="h100")) == set()


def test_smaller_groups_are_no_cure_for_sglang(tmp_path):
    split = plan(QWEN2_72B, gptq(group_size=32))
    assert check_plan(tmp_path, split, tp=4, gpu="a100").verdict == "pass"
    assert errors(check_plan(tmp_path, split, tp=4, gpu="a100", engine="sglang")) == {
        "kernel-shape"
    }
    source = CHECKPOINTS / "gptq-v1-w4-g128"
    repack.fix(source, tmp_path / "out", tp=2, gpu="a100", engine="sglang")
    assert repack.load(tmp_path / "out").config["intermediate_size"] == 512


def test_sglang_loads_no_scales_for_awq_channels_that_it_cuts(tmp_path):
    channels, target = plan(LLAMA_8B, awq(group_size=-1)), {"gpu": "a100", "engine": "sglang"}
    assert errors(check_plan(tmp_path, channels, **target)) == set()
    assert errors(check_plan(tmp_path, channels, tp=2, **target)) == {"group-split"}


@pytest.mark.parametrize(("release", "runs"), [("0.17.1", False), ("0.21.0", True)])
def test_older_releases_take_one_size_of_latent(release, runs, tmp_path):
    write_export("kimi_linear-ct-w4a16", source := tmp_path / "source")
    assert (not errors(check(source, engine=f"vllm=={release}", gpu="h100"))) == runs


def test_sglang_runs_act_order(tmp_path):
    config = plan(LLAMA_8B, gptq(desc_act=True))
    assert check_plan(tmp_path, config, gpu="h100", engine="sglang").verdict == "pass"
    assert errors(check_plan(tmp_path, config, gpu="h100")) == {"act-order"}


def test_fix_restores_a_key_that_transformers_drops_and_sglang_needs(tmp_path):
    source = write_checkpoint(tmp_path / "source", family_config("gemma2"))
    assert errors(check(source, engine="sglang", gpu="h100")) == {"missing-setting"}
    repack.fix(source, tmp_path / "out", engine="sglang", gpu="h100")
    assert repack.load(tmp_path / "out").config["hidden_act"] == "gelu_pytorch_tanh"


@pytest.mark.parametrize(
    ("log", "code"),
    [
        ("ValueError: Unknown quantization method: gptq. Must be one of [", "unsupported-scheme"),
        ("No Marlin thread config for input_size_per_partition = 96 (K)", "kernel-shape"),
        ("'Gemma2Config' object has no attribute 'hidden_act'", "missing-setting"),
    ],
)
def test_explain_knows_sglangs_errors(log, code):
    assert match_log(log)[0].code == code


@pytest.mark.parametrize(
    ("quantization", "gpu", "kernel"),
    [
        (packed(), "mi300x", "Triton"),
        (awq(), "mi355x", "Triton"),
        (gptq(), "gfx1100", "RDNA"),
        (packed(3), "mi300x", None),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "mi325x", "ROCm"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "gfx1100", None),
    ],
)
def test_amd_has_other_kernels_and_reports_say_what_was_not_seen(
    quantization, gpu, kernel, tmp_path
):
    report = check_plan(tmp_path, plan(LLAMA_8B, quantization), gpu=gpu).to_dict()
    assert (report["verdict"], report["kernels"].get("qkv")) == (
        "pass" if kernel else "fail",
        kernel,
    )
    assert any("No kernel was launched on an AMD GPU" in note for note in report["notes"])


@pytest.mark.parametrize("engine", ["sglang", "vllm==0.26.0"])
def test_amd_was_run_for_one_release_only(engine):
    report = check(HEALTHY, gpu="mi300x", engine=engine)
    assert (report.verdict, report.findings[0].code) == ("incomplete", "unknown-release")


def test_sglang_pads_no_gated_nvfp4_experts(tmp_path):
    config = family_config("qwen3_moe", moe_intermediate_size=128)
    source = write_checkpoint(tmp_path / "source", config, ("modelopt", ALGORITHMS["NVFP4"]))
    assert "kernel-shape" not in errors(check(source, engine="sglang", gpu="a100", tp=2))
    assert "kernel-shape" in errors(check(source, engine="sglang", gpu="a100", tp=4))


def test_fix_names_the_fused_layers_that_sglang_asks_about(tmp_path):
    config = quantized(llama(num_hidden_layers=2), SCHEMES["w4a16"], SCHEMES["w4a16-g64"][1])
    source = write_headers(without_fused_targets(config), tmp_path / "source")
    assert errors(check(source, engine="sglang", gpu="h100")) - errors(check(source)) == {
        "misread-config"
    }
    out = repack.fix(EXPORTS / "modelopt-mixed", tmp_path / "out", engine="sglang", gpu="a100").out
    groups = repack.load(out).method.config_groups.values()
    assert any("model.layers.0.self_attn.qkv_proj" in group["targets"] for group in groups)


def test_act_order_gets_neither_padding_nor_humming(tmp_path):
    config = plan(QWEN2_72B, gptq(group_size=32, desc_act=True))
    target = {"engine": "vllm==0.25.1", "gpu": "a100"}
    assert errors(check_plan(tmp_path, config, **target)) == set()
    assert errors(check_plan(tmp_path, config, tp=4, **target)) == {"kernel-shape"}


@pytest.mark.parametrize(
    ("export", "target", "codes"),
    [
        ("gpt_oss-mxfp4", {"engine": "sglang", "gpu": "h100", "tp": 2}, set()),
        ("gpt_oss-mxfp4", {"gpu": "mi355x"}, set()),
        ("gpt_oss-mxfp4", {"engine": "vllm==0.30.0", "gpu": "a100"}, set()),
        ("qwen3_5-ct-w4a16", {"engine": "sglang", "gpu": "h100"}, {"missing-setting"}),
        ("nemotron_h-modelopt-nvfp4", {"engine": "sglang", "gpu": "b200"}, {"missing-setting"}),
        ("minimax_m2-fp8-block", {"engine": "sglang", "gpu": "l4", "tp": 4}, set()),
        ("minimax_m2-fp8-block", {"engine": "vllm==0.17.1"}, {"unsupported-architecture"}),
    ],
)
def test_todays_families_get_a_verdict_off_the_default_target(export, target, codes, tmp_path):
    write_export(export, tmp_path / "source")
    findings = check(tmp_path / "source", **target).findings
    found = {finding.code for finding in findings if finding.verdict != "pass"}
    assert found - {"tokenizer-missing", "processor-missing"} == codes


def test_an_override_cannot_take_a_marlin_config_to_exllama(tmp_path):
    target = {"engine": "vllm==0.21.0", "gpu": "a100", "dtype": "float16"}
    assert errors(check_plan(tmp_path, plan(LLAMA_8B, gptq(group_size=16)), **target)) == set()
    overridden = gptq() | {"dynamic": {"+:.*down_proj": {"group_size": 16}}}
    report = check_plan(tmp_path, plan(LLAMA_8B, overridden), **target)
    assert errors(report) == {"unsupported-scheme"}


def test_a_class_that_cuts_its_kv_head_gets_copies_of_it(tmp_path):
    config = small_config("starcoder2", kv_heads=1)
    source = write_checkpoint(tmp_path / "source", config, "dense")
    target = {"engine": "vllm==0.30.0", "gpu": "h100", "tp": 2}
    assert errors(check(source, **target)) == {"head-split"}
    assert errors(check(source, **target | {"engine": "vllm==0.31.0"})) == set()
    assert repack.fix(source, tmp_path / "out", **target).exact
    assert repack.load(tmp_path / "out").config["num_key_value_heads"] == 2


@pytest.mark.parametrize(("release", "runs"), [("0.17.1", True), ("0.21.0", False)])
def test_exllama_came_to_need_groups(release, runs, tmp_path):
    ragged = plan(LLAMA_8B | {"intermediate_size": 14368}, packed(group=0))
    report = check_plan(tmp_path, ragged, engine=f"vllm=={release}", gpu="a100", dtype="float16")
    assert (not errors(report)) == runs


@pytest.mark.parametrize(
    ("engine", "model_type", "scheme", "extent"),
    [
        ("sglang", "nemotron_h", "w4a16", {"without": "experts"}),
        ("vllm", "minimax_m2", "fp8", {"without": "experts"}),
        ("vllm==0.26.0", "llama", "awq", {"also": "head"}),
    ],
)
def test_an_extent_that_failed_for_the_family_is_in_doubt(
    engine, model_type, scheme, extent, tmp_path
):
    def doubts(name, **extent):
        config = quantized(small_config(model_type), SCHEMES[scheme], **extent)
        report = check(write_headers(config, tmp_path / name), engine=engine, gpu="h100")
        return [f.verdict for f in report.findings if f.code == "class-fault"]

    assert doubts("usual") == []
    assert doubts("unusual", **extent) == ["incomplete"]


@pytest.mark.parametrize("engine", ["vllm==0.21.0", "sglang"])
@pytest.mark.parametrize(("model_type", "codes"), [("smollm3", set()), ("bitnet", {"class-fault"})])
def test_the_transformers_backend_splits_a_class_that_has_a_plan(
    engine, model_type, codes, tmp_path
):
    source = write_headers(small_config(model_type), tmp_path / "source")
    assert errors(check(source, engine=engine, gpu="h100")) == set()
    assert errors(check(source, engine=engine, gpu="h100", tp=2)) == codes


@pytest.mark.parametrize(("gpu", "codes"), [("sm_90", set()), ("gfx950", {"block-split"})])
def test_deepseek_v4_pads_its_shared_expert_on_nvidia_alone(gpu, codes, tmp_path):
    write_export("deepseek_v4-fp8-fp4", tmp_path / "source")
    assert errors(check(tmp_path / "source", gpu=gpu, tp=4)) == codes


@pytest.mark.parametrize(
    ("scheme", "code", "cure"),
    [("w4a16-asym", "unquantizable-module", "awq"), ("gptq", "kernel-limit", "compressed-tensors")],
)
def test_sglang_decodes_latents_from_few_formats(scheme, code, cure, tmp_path):
    source = write_checkpoint(tmp_path / "source", small_config("deepseek_v3"), scheme)
    target = {"engine": "sglang", "gpu": "h100"}
    assert code in errors(check(source, **target))
    assert repack.fix(source, tmp_path / "out", **target).exact
    assert repack.load(tmp_path / "out").config["quantization_config"]["quant_method"] == cure


@pytest.mark.parametrize(("gpu", "codes"), [("sm_90", set()), ("sm_100", {"no-attention-backend"})])
def test_the_fp8_cache_that_glm_5_gets_on_blackwell_limits_its_heads(gpu, codes, tmp_path):
    write_export("glm_moe_dsa-fp8-block", tmp_path / "source")
    assert errors(check(tmp_path / "source", gpu=gpu)) == codes


def test_memory_counts_on_that_fp8_cache(tmp_path):
    def token_bytes(**target):
        report = check_plan(tmp_path, small_config("glm_moe_dsa"), **target)
        return report.to_dict()["memory"]["kv_bytes_per_token"]

    assert token_bytes(gpu="b200") == token_bytes(gpu="h100", kv_cache_dtype="fp8")
    assert token_bytes(gpu="b200") < token_bytes(gpu="h100")


@pytest.mark.parametrize(("engine", "codes"), [("vllm", set()), ("vllm==0.34.0", {"block-split"})])
def test_a_stored_gate_up_is_two_parts_to_the_engines_own_class(engine, codes, tmp_path):
    config = small_config("phi3") | {"intermediate_size": 800}
    source = write_checkpoint(tmp_path / "source", config, "fp8-block")
    assert errors(check(source, engine=engine, gpu="a100")) == codes


@pytest.mark.parametrize(("width", "codes"), [(128, set()), (96, {"kernel-shape"})])
def test_conch_takes_inputs_by_the_64(width, codes, tmp_path):
    quantization = packed(8, group=0)
    quantization["config_groups"]["group_0"]["weights"]["symmetric"] = False
    config = plan(LLAMA_8B, quantization, intermediate_size=width)
    assert errors(check_plan(tmp_path, config, gpu="gfx942")) == codes


@pytest.mark.parametrize(("engine", "verdicts"), [("vllm", set()), ("sglang", {"incomplete"})])
def test_vllms_name_for_a_layer_does_not_bind_sglang(engine, verdicts, tmp_path):
    config = quantized(small_config("gptj"), SCHEMES["gptq"], without="MLP", by_every_name=False)
    report = check(write_headers(config, tmp_path / "source"), engine=engine, gpu="a100")
    assert {f.verdict for f in report.findings if f.code == "misread-config"} == verdicts


def test_sglang_matches_overrides_against_the_parts_of_a_fused_layer(tmp_path):
    config = quantized(small_config("llama"), SCHEMES["gptq"], without="mixer")
    config["quantization_config"]["dynamic"] = {r"-:.*\.(q|k|v|o)_proj$": {}}
    source = write_headers(config, tmp_path / "source")
    assert errors(check(source, engine="sglang", gpu="a100")) == set()


@pytest.mark.parametrize(("tp", "codes"), [(2, set()), (4, {"expert-zero-points"})])
def test_kimi_linear_pads_narrow_experts_and_not_their_zero_points(tp, codes, tmp_path):
    source = write_headers(quantized(small_config("kimi_linear"), SCHEMES["awq"]), tmp_path / "a")
    assert errors(check(source, gpu="gfx942", tp=tp)) == codes
