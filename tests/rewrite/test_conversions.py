"""Conversions of the producers' checkpoints, judged by their hashes and by transformers."""

import numpy as np
import pytest
import safetensors
import torch
import transformers

import repack
from tests.support.files import config_of, producers_hashes, weight_hash
from tests.support.paths import CHECKPOINT_NAMES, CHECKPOINTS
from tests.support.synthetic import llama, write_checkpoint
from tests.support.versions import from_compressed_tensors

LOST_ZERO_POINTS = "autogptq-w4-zero-wrap"
ACT_ORDER = ["ct-w4a16-actorder-group", "gptq-v1-w4-desc-act"]
RECIPROCALS = "fp8-gptqmodel-block"
EXACT = [n for n in CHECKPOINT_NAMES if n not in (LOST_ZERO_POINTS, RECIPROCALS, *ACT_ORDER)]


def assert_producers_hashes(name, folder):
    model = repack.load(folder)
    expected = producers_hashes(CHECKPOINTS / name)
    assert {module: weight_hash(model.dequantize(module)) for module in expected} == expected
    for shard in folder.glob("*.safetensors"):
        assert safetensors.deserialize(shard.read_bytes())


@pytest.mark.parametrize("name", EXACT)
def test_every_format_converts_to_compressed_tensors(name, tmp_path):
    result = repack.fix(CHECKPOINTS / name, tmp_path / "out", format="compressed-tensors")
    assert result.exact
    assert_producers_hashes(name, tmp_path / "out")
    assert "sparsity_config" not in {k for k, v in labels(tmp_path / "out").items() if v}


@pytest.mark.parametrize("outputs", [8, 16])
def test_a_gptq_module_with_few_outputs_keeps_its_width(outputs, tmp_path):
    config = llama(num_attention_heads=16, num_key_value_heads=1, head_dim=outputs)
    source = write_checkpoint(tmp_path / "m", config, "w4a16")
    out = repack.fix(source, tmp_path / "out", format="gptq", gpu="a100").out
    module = "model.layers.0.self_attn.k_proj"
    assert np.array_equal(*(repack.load(each).dequantize(module) for each in (source, out)))


def labels(folder):
    return config_of(folder).get("quantization_config", {})


@pytest.mark.parametrize(
    ("name", "format", "engine"),
    [
        ("ct-w4a16-g128-sym", "gptq", "vllm"),
        ("ct-w8a16-channel", "gptq", "vllm"),
        ("ct-marlin24-w4-g128", "gptq", "vllm"),
        ("ct-w3a16-g64-legacy", "gptq", "vllm==0.21.0"),
        ("ct-w4a16-g128-asym", "awq", "vllm"),
        ("gptq-v1-w4-zero-wrap", "awq", "vllm"),
        ("ct-w4a16-moe", "awq", "vllm"),
    ],
)
def test_exact_conversions_to_gptq_and_awq(name, format, engine, tmp_path):
    repack.fix(CHECKPOINTS / name, tmp_path / "out", format=format, engine=engine)
    assert labels(tmp_path / "out")["quant_method"] == format
    assert_producers_hashes(name, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "format"), [("awq-gemm-w4-g128", "awq"), ("gptq-v1-w4-g128", "gptq")]
)
def test_a_round_trip_gives_back_the_producers_bytes(name, format, tmp_path):
    repack.fix(CHECKPOINTS / name, tmp_path / "there", format="compressed-tensors")
    repack.fix(tmp_path / "there", tmp_path / "back", format=format)
    original, back = (
        dict(safetensors.deserialize((folder / "model.safetensors").read_bytes()))
        for folder in (CHECKPOINTS / name, tmp_path / "back")
    )
    assert back == original


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("ct-fp8-block", {"format": "gptq"}, "GPTQ holds integers"),
        ("ct-w8a8-int", {"format": "gptq"}, "cannot quantize activations"),
        ("ct-w8a16-channel", {"format": "awq"}, "AWQ holds 4-bit"),
        ("ct-sparse24-dense", {"format": "awq"}, "AWQ"),
        ("ct-w4a16-g128-asym", {"format": "gptq"}, "sym"),
        ("ct-fp8-block", {"scales": "channel"}, "would round the weights again"),
        (LOST_ZERO_POINTS, {}, "zero"),
        *((name, {}, "--allow-lossy") for name in ACT_ORDER),
    ],
)
def test_a_refusal_says_why_and_writes_nothing(name, options, reason, tmp_path):
    with pytest.raises(repack.FixRefusedError, match=reason):
        repack.fix(CHECKPOINTS / name, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name",
    [
        "awq-gemm-w4-g128",
        "ct2024-marlin24-w4-g128",
        "ct2024-sparse-bitmask",
        "ct2024-w4a16-g64-asym",
        from_compressed_tensors("0.18", "ct-w3a16-g64-legacy"),
        from_compressed_tensors("0.18", "gptq-v1-w3"),
        RECIPROCALS,
    ],
)
def test_transformers_reads_a_conversion_as_it_reads_the_dense_one(name, tmp_path):
    logits = []
    for format in ("compressed-tensors", "dense"):
        repack.fix(CHECKPOINTS / name, tmp_path / format, format=format)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / format)
        with torch.no_grad():
            logits.append(model(torch.arange(32)[None]).logits.float())
    assert (logits[0] - logits[1]).norm() < 0.02 * logits[1].norm()


@pytest.mark.parametrize("name", ["fp8-static-tensor", "ct-fp8-static-tensor"])
def test_channel_scales(name, tmp_path):
    result = repack.fix(CHECKPOINTS / name, tmp_path / "out", scales="channel", gpu="a100")
    parts = repack.load(tmp_path / "out").modules["model.layers.0.mlp.up_proj"].parts
    assert parts["weight_scale"].shape == (256, 1)
    assert "input_scale" in parts
    assert "--linear-backend marlin" in repr(result).replace("\n    ", " ")
    assert_producers_hashes(name, tmp_path / "out")


def test_dividing_scales_become_reciprocals_and_it_is_reported(tmp_path):
    result = repack.fix(CHECKPOINTS / RECIPROCALS, tmp_path / "out")
    assert any("reciprocals" in step.text for step in result.steps)
    before, after = (
        repack.load(folder).dequantize("model.layers.0.mlp.down_proj")
        for folder in (CHECKPOINTS / RECIPROCALS, tmp_path / "out")
    )
    np.testing.assert_allclose(after, before, rtol=3e-7)


def test_dense_says_what_it_rounds_and_drops(tmp_path):
    result = repack.fix(CHECKPOINTS / "ct-fp8-kv-cache", tmp_path / "out", format="dense")
    texts = " ".join(step.text for step in result.steps if step.kind == "lossy")
    assert "activation quantization" in texts
    assert "KV-cache" in texts
    proof = result.to_dict()["proof"]
    assert 0 < max(proof["relative_errors"].values()) < 2**-8
    assert len(proof["dropped"]) == 2
    assert not labels(tmp_path / "out")


@pytest.mark.parametrize("name", ACT_ORDER)
def test_act_order_is_folded_where_it_can_be_and_measured_where_not(name, tmp_path):
    result = repack.fix(CHECKPOINTS / name, tmp_path / "out", allow_lossy=True)
    errors = result.to_dict()["proof"]["relative_errors"]
    assert {module.rpartition(".")[2] for module in errors} == {
        f"{role}_proj" for role in ("q", "k", "v", "o", "gate", "up")
    }
    assert max(errors.values()) < 0.01
