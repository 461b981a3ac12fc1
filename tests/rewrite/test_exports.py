"""`fix` on what ModelOpt, auto-round and Quark export, judged by the producers' own hashes."""

import numpy as np
import pytest
import torch
import transformers

import repack
from repack.checkpoint.tensor import numpy_dtype
from repack.formats.methods.modelopt import ALGORITHMS
from tests.support.families import family_config
from tests.support.files import config_of, producers_hashes, weight_hash
from tests.support.networks import some_ids, streamed_logits
from tests.support.paths import EXPORTS
from tests.support.synthetic import llama, write_checkpoint

ONLINE_ROTATIONS = "ct-quip"
STACKED = "modelopt-nvfp4-stacked"
RECIPROCALS = ["modelopt-mixed", "modelopt-nvfp4-kv-fp8"]
NAMES = sorted({path.name for path in EXPORTS.iterdir()} - {ONLINE_ROTATIONS, STACKED})


def producers_weights(name):
    source = repack.load(EXPORTS / name)
    for module, digest in producers_hashes(EXPORTS / name).items():
        weight = source.dequantize(module)
        assert weight_hash(weight) == digest
        yield module, weight


def assert_same_logits(first, second, tolerance=1e-4):
    expected, found = (streamed_logits(folder, some_ids()) for folder in (first, second))
    assert (found - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("name", NAMES)
def test_each_converts_to_compressed_tensors(name, tmp_path):
    out = tmp_path / "out"
    result = repack.fix(EXPORTS / name, out, tp=2, gpu="h100", format="compressed-tensors")
    written = repack.load(out)
    assert result.exact
    assert written.method.name == "compressed-tensors"
    assert not (out / "hf_quant_config.json").exists()
    assert written.method.kv_scheme == repack.load(EXPORTS / name).method.kv_scheme
    assert any("reciprocals" in step.text for step in result.steps) == (name in RECIPROCALS)
    tolerance = 3e-7 if name in RECIPROCALS else 0
    for module, weight in producers_weights(name):
        np.testing.assert_allclose(written.dequantize(module), weight, rtol=tolerance)
    assert repack.check(out, tp=2, gpu="h100", depth="weights").verdict == "pass"
    assert repack.diff(EXPORTS / name, out).same


@pytest.mark.parametrize("name", ["autoround-w4-g128-asym", "modelopt-sidefile-fp8"])
def test_transformers_runs_a_conversion_as_the_probe_runs_its_source(name, tmp_path):
    repack.fix(EXPORTS / name, tmp_path / "out", format="compressed-tensors")
    network = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", dtype=torch.float32
    )
    with torch.no_grad():
        found = network(some_ids()).logits
    expected = streamed_logits(EXPORTS / name, some_ids())
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", NAMES)
def test_each_converts_to_floats(name, tmp_path):
    repack.fix(EXPORTS / name, tmp_path / "out", format="dense")
    assert "quantization_config" not in config_of(tmp_path / "out")
    assert not list((tmp_path / "out").glob("*quant*.json"))
    network, loading = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(loading.values())
    dtype = numpy_dtype(repack.load(tmp_path / "out").dtype)
    for module, weight in producers_weights(name):
        loaded = network.get_submodule(module).weight.detach().float()
        np.testing.assert_array_equal(loaded, weight.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"autoround-mixed-bits-asym"}))
def test_heads_are_added_in_the_producers_own_format(name, tmp_path):
    source, out = EXPORTS / name, tmp_path / "out"
    result = repack.fix(source, out, tp=8, gpu="h100")
    assert result.exact
    assert config_of(out)["num_attention_heads"] > config_of(source)["num_attention_heads"]
    assert repack.load(out).method.name == repack.load(source).method.name
    assert repack.check(out, tp=8, gpu="h100", depth="weights").verdict == "pass"
    assert_same_logits(source, out)


@pytest.mark.parametrize("name", ["modelopt-mxfp8", "modelopt-nvfp4-kv-fp8", "quark-mxfp4"])
def test_an_mlp_is_padded_in_the_producers_own_format(name, tmp_path):
    export = repack.load(EXPORTS / name)
    scheme = export.method.name, export.modules["model.layers.0.mlp.up_proj"].declared
    config = family_config("llama", hidden_size=256, intermediate_size=9 * 32)
    source, out = write_checkpoint(tmp_path / "source", config, scheme), tmp_path / "out"
    assert repack.fix(source, out, tp=4, gpu="h100").exact
    assert config_of(out)["intermediate_size"] > config["intermediate_size"]
    assert repack.load(out).modules["model.layers.0.mlp.up_proj"].spec.encoding == scheme[1]
    assert_same_logits(source, out)


def test_a_partial_last_group_is_regrouped_in_auto_rounds_format(tmp_path):
    source, out = EXPORTS / "autoround-w4-g128-ragged", tmp_path / "out"
    assert repack.check(source, gpu="h100", depth="weights").verdict == "fail"
    repack.fix(source, out, gpu="h100")
    labels = config_of(out)["quantization_config"]
    assert (labels["quant_method"], labels["group_size"]) == ("auto-round", 64)
    for module, weight in producers_weights(source.name):
        np.testing.assert_array_equal(repack.load(out).dequantize(module), weight)
    assert repack.check(out, gpu="h100", depth="weights").verdict == "pass"


def test_online_rotations_are_never_dropped(tmp_path):
    with pytest.raises(repack.FixRefusedError, match="rotat"):
        repack.fix(EXPORTS / ONLINE_ROTATIONS, tmp_path / "out", format="dense")


@pytest.mark.parametrize(("hidden", "states_activations"), [(256, False), (192, True)])
def test_modelopts_blocks_stay_weight_only_unless_no_kernel_takes_that(
    hidden, states_activations, tmp_path
):
    config, scheme = llama(hidden_size=hidden, head_dim=64), ("modelopt", ALGORITHMS["FP8_PB_WO"])
    source, out = write_checkpoint(tmp_path / "source", config, scheme), tmp_path / "out"
    result = repack.fix(source, out, tp=2, gpu="h100", format="compressed-tensors")
    name = "model.layers.0.mlp.down_proj"
    assert any("State activations" in step.text for step in result.steps) == states_activations
    assert bool(repack.load(out).modules[name].declared.activations) == states_activations
    np.testing.assert_array_equal(*(repack.load(f).dequantize(name) for f in (source, out)))
