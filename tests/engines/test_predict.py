from dataclasses import replace
from random import Random

import pytest

import repack
from repack.engines.memory.weights import weight_bytes
from repack.engines.predict import predict, working_sizes
from repack.engines.releases import Release, newest, parse_release, reads_head_dim
from repack.engines.serving import serve_command
from repack.engines.target import parse_target
from repack.formats.spec import round_up
from repack.model.needs import Align, Convert, Regroup, SplitHeads
from repack.validate.catalog import all_rules
from tests.support.geometries import (
    FP8_STATIC,
    GEMMA2_9B,
    LLAMA_8B,
    QWEN2_7B,
    QWEN2_72B,
    QWEN3_30B,
    SMOLLM_135M,
    awq,
    check_plan,
    gptq,
    packed,
    plan,
)  # fmt: skip
from tests.support.paths import CHECKPOINTS
from tests.support.recorded_verdicts import target_of
from tools.engines.checkpoints import read_config
from tools.engines.configs import draw_cases

HALF_LLAMA = plan(LLAMA_8B, torch_dtype="float16")
WIDE_QWEN = plan(QWEN2_7B, head_dim=128, num_attention_heads=32)
ONLY_DOWN = packed()
ONLY_DOWN["config_groups"]["group_0"]["targets"] = ["re:.*down_proj"]
MIXTRAL = plan(
    LLAMA_8B, model_type="mixtral", architectures=["MixtralForCausalLM"], num_local_experts=8
)
QWEN_EXPERTS = plan(LLAMA_8B, model_type="qwen2_moe", num_experts=8, moe_intermediate_size=1408)
QWEN_EXPERTS |= {"architectures": ["Qwen2MoeForCausalLM"]}
SPARSITY = {"format": "dense", "targets": ["Linear"]}


def judge(config, **target):
    return predict(read_config(config), parse_target(**target))


def errors(config, **target):
    return [o.code for o in judge(config, **target).errors]


def test_a_cut_group_gives_the_numbers_and_the_sizes_that_work(tmp_path):
    (finding,) = check_plan(tmp_path, plan(QWEN2_72B, gptq()), tp=4, gpu="a100").findings
    assert finding.message == (
        "At TP 4 each rank gets 7392 of 29568 inputs, which cuts a group of 128. vLLM 0.36.0 "
        "loads this without an error and applies the wrong scales. It works at TP 1."
    )
    assert finding.modules == ("model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj")


@pytest.mark.parametrize("method", [gptq, awq, lambda group_size=128: packed(4, group_size)])
def test_each_cure_for_a_cut_group_works(method):
    (problem,) = judge(plan(QWEN2_72B, method()), tp=4, gpu="a100").problems
    assert problem.cures == (Align("intermediate_size", 512), Regroup(32))
    padded = plan(QWEN2_72B, method(), intermediate_size=round_up(29568, 512))
    assert not judge(padded, tp=4, gpu="a100").problems
    assert not judge(plan(QWEN2_72B, method(group_size=32)), tp=4, gpu="a100").problems


def test_heads_that_do_not_share_out_are_one_problem():
    (problem,) = judge(plan(SMOLLM_135M, packed(group=64)), tp=2, gpu="a100").problems
    assert "9 attention heads" in problem.message
    assert problem.cures == (SplitHeads(2),)
    assert working_sizes(read_config(SMOLLM_135M), parse_target()) == [1, 3]


def test_expert_parallelism_keeps_experts_whole():
    config = plan(QWEN3_30B, packed())
    assert errors(config, tp=4, gpu="a100") == ["group-split"]
    assert not errors(config, tp=4, gpu="a100", expert_parallel=True)


def test_a_fallback_kernel_is_a_warning_with_a_cure():
    prediction = judge(plan(LLAMA_8B, awq(group_size=256)), gpu="a100")
    (problem,) = prediction.problems
    assert (problem.code, problem.consequence) == ("slow-kernel", "slow")
    assert Regroup(128) in problem.cures
    assert (prediction.slow, set(prediction.kernels.values())) == (4, {"AWQ"})


def test_with_no_gpu_a_limit_of_some_gpus_is_a_warning_that_names_them():
    (problem,) = judge(plan(QWEN3_30B, packed(8, group=0))).problems
    assert [chip.name for chip in problem.readers[0].chips] == ["sm_90"]
    assert problem.message.startswith("On sm_90 (H100): ")
    assert errors(plan(QWEN3_30B, packed(8, group=0)), gpu="h100") == ["unsupported-scheme"]


@pytest.mark.parametrize("method", [gptq(), awq(), packed(), FP8_STATIC, None])
def test_with_no_gpu_a_usual_model_has_nothing_to_warn_of(method):
    assert not judge(plan(LLAMA_8B, method)).problems


def test_with_no_gpu_it_fails_exactly_if_it_fails_on_each():
    names = ["t4", "a100", "a10", "l4", "h100", "b200", "5090"]
    for case in draw_cases(7, 150):
        model, target = read_config(case["config"]), target_of(case)
        on_each = [predict(model, replace(target, gpu=parse_target(gpu=n).gpu)) for n in names]
        assert predict(model, replace(target, gpu=None)).runs == any(p.runs for p in on_each)


@pytest.mark.parametrize(
    ("config", "runs", "fails", "code"),
    [
        (plan(HALF_LLAMA, gptq(sym=False)), "0.21.0", "0.22.0", "unsupported-scheme"),
        (plan(HALF_LLAMA, gptq(bits=3)), "0.21.0", "0.22.0", "unsupported-scheme"),
        (plan(LLAMA_8B, gptq(desc_act=True)), "0.29.0", "0.30.0", "act-order"),
        (plan(LLAMA_8B, packed(sparsity_config=SPARSITY)), "0.21.0", "0.22.0", "sparsity-refused"),
        (plan(LLAMA_8B, packed(4, 0), intermediate_size=96), "0.24.0", "0.21.0", "kernel-shape"),
        (plan(LLAMA_8B, ONLY_DOWN), "0.21.0", "0.19.1", "misread-config"),
        (plan(QWEN_EXPERTS, gptq()), "0.6.1", "0.5.4", "unsupported-scheme"),
        (QWEN3_30B, "0.8.5", "0.7.3", "unsupported-architecture"),
        (WIDE_QWEN, "0.36.0", "0.29.0", "unsupported-architecture"),
    ],
)
def test_a_verdict_changes_with_the_release(config, runs, fails, code):
    assert not errors(config, gpu="a100", engine=f"vllm=={runs}")
    assert errors(config, gpu="a100", engine=f"vllm=={fails}") == [code]


def test_old_releases_run_mixtral_expert_by_expert():
    prediction = judge(plan(MIXTRAL, gptq()), gpu="a100", tp=2, engine="vllm==0.5.4")
    assert (prediction.errors, prediction.kernels["experts"]) == ([], "Marlin")


def test_gptq_with_zero_points_is_cured_by_converting():
    (problem,) = judge(plan(LLAMA_8B, gptq(sym=False))).problems
    assert problem.cures[0] == Convert("compressed-tensors")


def test_gptq_v2_matters_only_where_zero_points_are_read():
    v2 = plan(LLAMA_8B, gptq(checkpoint_format="gptq_v2"), torch_dtype="float16")
    assert not errors(v2, gpu="a100", engine="vllm==0.10.2")
    assert errors(v2, gpu="v100", engine="vllm==0.10.2") == ["unsupported-format"]
    assert not errors(v2, gpu="v100", engine="vllm==0.11.2")


def test_gptq_overrides_must_match_the_fused_name():
    def overridden(pattern):
        return errors(plan(LLAMA_8B, gptq(dynamic={pattern: {"bits": 8}})), gpu="a100")

    assert overridden(r"+:.*\.[qkv]_proj") == ["misread-config"]
    assert not overridden(r"+:.*\.(qkv|[qkv])_proj")


def test_only_some_releases_read_head_dim():
    qwen = read_config(QWEN2_7B).architecture
    assert reads_head_dim(qwen, newest())
    assert not reads_head_dim(qwen, parse_release("vllm==0.5.4"))


@pytest.mark.parametrize(
    ("config", "gpu", "dtype"),
    [(LLAMA_8B, "a100", "bfloat16"), (LLAMA_8B, "t4", "float16"), (GEMMA2_9B, "t4", "float32")],
)
def test_the_automatic_dtype(config, gpu, dtype):
    assert judge(config, gpu=gpu).dtype == dtype


def test_an_unknown_architecture_is_still_judged_by_its_scheme():
    config = {"model_type": "novel", "quantization_config": gptq(desc_act=True)}
    assert errors(config, tp=2) == ["unsupported-architecture", "act-order"]


def test_every_problem_of_every_release_has_a_rule():
    random, codes = Random(0), set()
    for case in draw_cases(8, 500):
        model = read_config(case["config"])
        for _ in range(4):
            release = Release(
                "vllm", (0, random.choice([5, 5, *range(5, 38)]), random.randrange(6))
            )
            prediction = predict(model, replace(target_of(case), release=release))
            codes |= {problem.code for problem in prediction.problems}
    assert len(codes) > 15
    assert codes <= {rule.code for rule in all_rules()}


def test_the_serve_line_is_safe_to_paste():
    model = repack.load(CHECKPOINTS / "ct-w4a16-moe")
    target = parse_target(tp=2, dtype="float16", expert_parallel=True)
    assert serve_command("my model; x", model, target) == (
        "vllm serve 'my model; x' --tensor-parallel-size 2 --dtype float16 --enable-expert-parallel"
    )


@pytest.mark.parametrize("name", ["ct-w4a16-g128-asym", "gptq-v1-w4-g128", "ct-w4a16-moe"])
def test_one_gpu_holds_what_the_files_hold(name):
    model = repack.load(CHECKPOINTS / name)
    stored = sum(tensor.nbytes for tensor in model.checkpoint.tensors.values())
    assert weight_bytes(model, parse_target(), 2) == pytest.approx(stored, rel=0.001)


def test_weights_share_out_among_ranks_but_for_copied_kv_heads():
    model = read_config(plan(LLAMA_8B, num_hidden_layers=32))
    sizes = {tp: weight_bytes(model, parse_target(tp=tp), 2) for tp in (1, 8, 16)}
    assert sizes[1] == pytest.approx(16.06e9, rel=0.001)
    assert sizes[8] == pytest.approx(sizes[1] / 8, rel=0.001)
    assert sizes[16] > sizes[1] // 16


def test_the_fallback_for_awq_experts_needs_zero_point_to_be_true(tmp_path):
    def verdict(zero_point):
        config = plan(QWEN3_30B, awq(zero_point=zero_point))
        return check_plan(tmp_path, config, tp=4, gpu="a100").verdict

    assert (verdict(True), verdict(False)) == ("pass", "fail")
