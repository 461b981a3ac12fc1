"""Each of the probe's verdicts, through `repack.check`."""

import json
import math

import numpy as np
import pytest

import repack
from repack.errors import UsageError
from repack.runtime import device
from repack.validate.probe.text import USUAL_BITS_PER_BYTE
from tests.support.editing import copy_checkpoint, edit_json, edit_tensors
from tests.support.paths import CHECKPOINTS

MLP = "model.layers.1.mlp"


def probed(folder, **options):
    report = repack.check(folder, device="cpu", **options).to_dict()
    json.dumps(report, allow_nan=False)
    findings = {found["code"]: found for found in report["findings"] if found["stage"] == "probe"}
    return report, findings


def scale(folder, factors):
    with edit_tensors(folder) as tensors:
        for name, factor in factors.items():
            tensors[name] *= factor


def test_a_model_that_knows_only_code_passes(coder):
    report, findings = probed(coder)
    passages = report["probe"]["passages"]
    assert (report["verdict"], findings) == ("pass", {})
    assert passages.keys() == USUAL_BITS_PER_BYTE.keys()
    assert passages["code"]["bits_per_byte"] < 1 < 4 < passages["english"]["bits_per_byte"]
    assert len(report["probe"]["samples"]) == 4


@pytest.mark.parametrize("name", sorted(path.name for path in CHECKPOINTS.glob("*/")))
def test_random_weights_fail_in_every_format(name):
    report, findings = probed(CHECKPOINTS / name, tokens=32)
    assert (findings.get("output-collapse") or findings["low-quality"])["severity"] == "error"
    assert report["probe"]["perplexity"] == pytest.approx(256, rel=0.3)


@pytest.mark.parametrize("resident_bytes", [0, 1e9], ids=["one pass", "generated"])
def test_one_nan_scale_is_named_with_its_sample(resident_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "RESIDENT_CPU_BYTES", resident_bytes)
    folder, module = (
        copy_checkpoint("ct-w4a16-g128-sym", tmp_path / "m"),
        "model.layers.0.mlp.up_proj",
    )
    with edit_tensors(folder) as tensors:
        tensors[f"{module}.weight_scale"][3, 0] = np.nan
    report, findings = probed(folder, tokens=64)
    assert list(findings) == ["non-finite-output"]
    assert findings["non-finite-output"]["modules"] == [module]
    assert "!!!!!!!!" in findings["non-finite-output"]["message"]
    assert report["probe"]["perplexity"] is None
    assert ("No sample" in str(report["probe"]["notes"])) == (resident_bytes == 0)


@pytest.mark.parametrize(
    "tensor",
    [
        "model.embed_tokens.weight",
        "model.layers.0.post_attention_layernorm.weight",
        "model.norm.weight",
        "lm_head.weight",
    ],
)
def test_the_first_non_finite_module_is_named(coder_copy, tensor):
    scale(coder_copy, {tensor: math.nan})
    _, findings = probed(coder_copy, tokens=32)
    assert findings["non-finite-output"]["modules"] == [tensor.removesuffix(".weight")]


def test_a_non_finite_expert_is_named(tmp_path):
    folder = copy_checkpoint("ct-w4a16-moe", tmp_path / "m")
    with edit_tensors(folder) as tensors:
        name = [name for name in tensors if "experts.1." in name and "scale" in name][-1]
        tensors[name][0, 0] = np.inf
    _, findings = probed(folder, tokens=256)
    assert findings["non-finite-output"]["modules"] == [name.rpartition(".")[0]]


def test_collapse_is_caught_without_generating(coder_copy, monkeypatch):
    monkeypatch.setattr(device, "RESIDENT_CPU_BYTES", 0)
    scale(coder_copy, {"model.norm.weight": 0})
    report, findings = probed(coder_copy)
    assert list(findings) == ["output-collapse"]
    assert "'!' at 100%" in findings["output-collapse"]["message"]
    assert report["probe"]["samples"] == []


def test_a_model_that_echoes_its_last_token_loops(tmp_path):
    folder = copy_checkpoint("ct-sparse24-dense", tmp_path / "m")  # its head is its embeddings
    scale(folder, {"model.norm.weight": 100, "model.layers.0.mlp.down_proj.weight": 0})
    scale(folder, {"model.layers.0.self_attn.o_proj.weight": 0})
    _, findings = probed(folder, tokens=256)
    assert findings["output-loops"]["severity"] == "error"
    assert "output-collapse" not in findings


def test_overflow_is_an_error_only_in_float16(coder, coder_copy):
    scale(coder_copy, {f"{MLP}.up_proj.weight": 2.0**20, f"{MLP}.down_proj.weight": 2.0**-20})
    [found] = probed(coder_copy)[1].values()
    assert (found["code"], found["severity"]) == ("float16-overflow", "warning")
    report, findings = probed(coder_copy, gpu="a100")
    assert findings == {}
    assert report["probe"]["perplexity"] == probed(coder)[0]["probe"]["perplexity"]
    for target in ({"dtype": "float16"}, {"gpu": "t4"}):
        [found] = probed(coder_copy, **target)[1].values()
        assert (found["code"], found["blame"]) == ("float16-overflow", "target")
        assert found["modules"] == [f"{MLP}.up_proj", f"{MLP}.down_proj"]


def test_thin_headroom_is_a_warning(coder_copy):
    factors = {f"{MLP}.up_proj.weight": 2.0**20, f"{MLP}.down_proj.weight": 2.0**-20}
    scale(coder_copy, factors)
    peak = probed(coder_copy)[0]["probe"]["peak_activation"]["value"]
    scale(coder_copy, dict(zip(factors, (50_000 / peak, peak / 50_000), strict=True)))
    [found] = probed(coder_copy, dtype="float16")[1].values()
    assert (found["code"], found["severity"]) == ("float16-headroom", "warning")


def test_a_model_is_no_distance_from_itself(coder):
    report, findings = probed(coder, base=coder)
    base = report["probe"]["base"]
    assert (base["kl_max"], base["top1_agreement"], base["perplexity_ratio"]) == (0, 1, 1)
    assert (base["layers"], base["diverging_layer"], findings) == ([0, 0], None, {})


def test_the_base_shows_the_damaged_layer(coder, coder_copy):
    scale(coder_copy, {f"{MLP}.down_proj.weight": 0})
    report, findings = probed(coder_copy, base=coder)
    ratio = report["probe"]["perplexity"] / probed(coder)[0]["probe"]["perplexity"]
    assert findings["far-from-base"]["modules"] == ["model.layers.1"]
    assert report["probe"]["base"]["layers"][0] == 0
    assert report["probe"]["base"]["perplexity_ratio"] == pytest.approx(ratio, rel=1e-4)


def test_the_gate_is_the_users_and_does_not_turn_on_the_budget(coder, coder_copy):
    scale(coder_copy, {f"{MLP}.down_proj.weight": 0.5})
    whole = probed(coder_copy, base=coder)[0]["probe"]
    for option, figure in (("max_kl", "kl_mean"), ("max_perplexity_ratio", "perplexity_ratio")):
        for margin, expected in ((1.001, None), (0.999, "error")):
            limits = {"max_kl": 100} | {option: whole["base"][figure] * margin}
            report, findings = probed(coder_copy, base=coder, tokens=32, **limits)
            assert findings.get("far-from-base", {}).get("severity") == expected
            assert report["probe"]["tokens"] == whole["tokens"]
    assert probed(coder_copy, base=coder, tokens=256, max_kl=100)[0]["probe"]["tokens"] == 256


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_kl": 0.1}, "need --base"),
        ({"max_kl": 0.1, "base": "b", "depth": "weights"}, "need --depth probe"),
        ({"max_kl": math.nan}, "positive number"),
        ({"max_perplexity_ratio": 0}, "positive number"),
    ],
)
def test_a_gate_that_cannot_be_applied_is_refused(coder, options, cause):
    with pytest.raises(UsageError, match=cause):
        repack.check(coder, **options)


def test_activations_are_rounded_only_if_the_target_rounds_them(tmp_path):
    source = CHECKPOINTS / "ct-nvfp4"
    base = repack.fix(source, tmp_path / "floats", format="dense").out
    h100, b200 = (
        probed(source, base=base, gpu=gpu, tokens=256)[0]["probe"]["base"]["kl_mean"]
        for gpu in ("h100", "b200")
    )
    assert b200 > 10 * h100


@pytest.mark.parametrize("stage", ["headers", "probe"])
def test_another_tokenizer_than_the_bases_is_one_error(coder, coder_copy, stage):
    with edit_json(coder_copy / "tokenizer.json") as tokenizer:
        if stage == "headers":
            vocabulary = tokenizer["model"]["vocab"]
            vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
        else:
            tokenizer["normalizer"] = {"type": "Lowercase"}
    report = repack.check(coder_copy, base=coder, tokens=256)
    found = [(f.severity, f.stage) for f in report.findings if f.code == "changed-tokenizer"]
    assert found == [("error", stage)]
    assert report.probe.score and report.probe.comparison is None


def test_without_a_tokenizer_the_check_is_incomplete(coder_copy):
    for path in coder_copy.glob("tokenizer*"):
        path.unlink()
    report, _ = probed(coder_copy)
    assert report["verdict"] == "incomplete"
    assert "has no tokenizer" in json.dumps(report)


def test_a_checkpoints_own_code_is_never_run(coder_copy, tmp_path):
    (coder_copy / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with edit_json(coder_copy / "tokenizer_config.json") as tokenizer:
        tokenizer["auto_map"] = {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]}
    with edit_json(coder_copy / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        config["attn_implementation"] = config["_attn_implementation"] = "flash_attention_2"
    assert probed(coder_copy, tokens=32)[0]["stages"]["probe"] == "ran"
    with edit_json(coder_copy / "config.json") as config:
        config["model_type"] = "own"
    report, _ = probed(coder_copy)
    assert report["verdict"] != "pass"
    assert "never runs a checkpoint's own code" in json.dumps(report)
    assert not (tmp_path / "ran").exists()


def test_the_api_prints_nothing(coder, capfd):
    capfd.readouterr()
    probed(coder, base=coder, tokens=32)
    assert capfd.readouterr() == ("", "")
