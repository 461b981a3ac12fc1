import numpy as np
import pytest

import repack
from tests.support.editing import edit_tensors, raw
from tests.support.families import family_config
from tests.support.faults import ATTN, MLP
from tests.support.findings import faults, sole_fault
from tests.support.synthetic import llama, write_checkpoint


@pytest.mark.parametrize(
    ("source", "tensor", "severity"),
    [
        ("gptq-v1-w4-g128", f"{MLP}.down_proj.qweight", "error"),
        ("gptq-v1-w3", f"{MLP}.down_proj.qweight", "error"),
        ("awq-gemm-w4-g128", f"{MLP}.up_proj.qweight", "error"),
        ("ct-w4a16-g128-asym", f"{MLP}.up_proj.weight_packed", "error"),
        ("ct-marlin24-w4-g128", f"{MLP}.up_proj.weight_packed", "error"),
        ("ct-fp8-block", f"{MLP}.up_proj.weight", "warning"),
        ("ct-fp8-block", f"{ATTN}.q_proj.weight", "warning"),
        ("ct-w8a8-int", f"{ATTN}.o_proj.weight", "warning"),
        ("ct-nvfp4", f"{MLP}.gate_proj.weight_packed", "warning"),
        ("ct-sparse24-dense", f"{MLP}.down_proj.weight", "warning"),
        ("ct-sparse24-bitmask-bf16", f"{MLP}.down_proj.compressed", "warning"),
        ("ct-sparse-bitmask", f"{MLP}.down_proj.compressed", "warning"),
    ],
)
@pytest.mark.parametrize(
    "span",
    [slice(3001, 4025), slice(4096, 8192), slice(-8192, None)],
    ids=["least", "rows", "tail"],
)
def test_a_stretch_of_zeros_is_found_wherever_it_lies(source, tensor, severity, span, copy):
    folder = copy(source)
    with edit_tensors(folder) as tensors:
        raw(tensors[tensor])[span] = 0
    sole_fault(folder, "zero-filled", severity, tensor)


def test_the_embedding_may_have_unused_rows_but_no_hole(copy):
    folder = copy("ct-fp8-block")
    with edit_tensors(folder) as tensors:
        tensors["model.embed_tokens.weight"][200:] = 0
    assert faults(folder) == []
    with edit_tensors(folder) as tensors:
        raw(tensors["model.embed_tokens.weight"])[3000:7096] = 0
    sole_fault(folder, "zero-filled", "warning", "embed_tokens")


def test_zero_points_can_have_a_hole_too(tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(intermediate_size=4096), "awq")
    with edit_tensors(folder) as tensors:
        raw(tensors[f"{MLP}.down_proj.qzeros"])[1024:3072] = 0
    sole_fault(folder, "zero-filled", "warning", "qzeros")


@pytest.mark.parametrize(
    ("source", "suffix"),
    [("awq-gemm-w4-g128", "qzeros"), ("ct-w4a16-g128-asym", "weight_zero_point")],
)
def test_zero_points_that_were_never_written(source, suffix, copy):
    folder = copy(source)
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.up_proj.{suffix}"][:] = 0
    sole_fault(folder, "zero-filled", "warning", suffix)


def test_a_stretch_of_ones(copy):
    folder = copy("gptq-v1-w4-g128")
    with edit_tensors(folder) as tensors:
        raw(tensors[f"{MLP}.up_proj.qweight"])[3001:4025] = 0xFF
    sole_fault(folder, "ones-filled", "error", "up_proj")


def test_channels_that_awq_pads_with_zero_points_of_zero_are_clean(tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(intermediate_size=4096), "awq")
    with edit_tensors(folder) as tensors:
        for part in ("qweight", "qzeros"):
            for module in ("gate_proj", "up_proj"):
                tensors[f"{MLP}.{module}.{part}"][:, 128:] = 0
            down = tensors[f"{MLP}.down_proj.{part}"]
            down[len(down) // 4 :] = 0
    assert not repack.load(folder).dequantize(f"{MLP}.down_proj")[:, 1024:].any()
    assert faults(folder) == []


@pytest.mark.parametrize(
    "scheme", ["dense", "ct-fp8", "fp8-block", "w8a8", "nvfp4", "w4a16", "awq"]
)
@pytest.mark.parametrize("model_type", ["qwen2", "phi3", "qwen3_moe"])
def test_our_own_padding_is_clean(model_type, scheme, tmp_path):
    sizes = {"hidden_size": 768, "num_attention_heads": 6, "head_dim": 128, "num_hidden_layers": 1}
    sizes |= {"intermediate_size": 385 if scheme in ("dense", "ct-fp8", "w8a8") else 384}
    source = write_checkpoint(tmp_path / "m", family_config(model_type, **sizes), scheme)
    repack.fix(source, tmp_path / "out", tp=4, gpu="h100")
    assert not repack.load(tmp_path / "out").dequantize(f"{ATTN}.o_proj").any(axis=0).all()
    assert faults(tmp_path / "out") == []


def test_wide_padding_is_clean_and_a_hole_beside_it_is_not(tmp_path):
    folder = write_checkpoint(
        tmp_path / "m", family_config("phi3", intermediate_size=2048), "ct-fp8"
    )
    with edit_tensors(folder) as tensors:
        for half in np.split(tensors[f"{MLP}.gate_up_proj.weight"], 2):
            half[512:] = 0
        for half in np.split(tensors[f"{MLP}.gate_up_proj.weight_scale"], 2):
            half[512:] = 1
        tensors[f"{MLP}.down_proj.weight"][:, 512:] = 0
    assert faults(folder) == []
    with edit_tensors(folder) as tensors:
        raw(tensors[f"{MLP}.down_proj.weight"])[100_000:104_096] = 0
    sole_fault(folder, "zero-filled", "warning", "down_proj")


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight"])
def test_only_spare_tokens_may_have_rows_of_zeros(name, tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(vocab_size=512))
    with edit_tensors(folder) as tensors:
        tensors[name][300:400] = 0
    assert faults(folder) == []
    with edit_tensors(folder) as tensors:
        tensors[name][16:32] = 0
    sole_fault(folder, "zero-filled", "warning", name)


@pytest.mark.parametrize(
    ("scheme", "suffix"), [("awq", "qzeros"), ("w4a16-asym", "weight_zero_point")]
)
def test_erased_zero_points(scheme, suffix, tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(intermediate_size=1024), scheme)
    with edit_tensors(folder) as tensors:
        raw(tensors[f"{MLP}.up_proj.{suffix}"])[:] = 0xFF
    sole_fault(folder, "ones-filled", "error", suffix)


@pytest.mark.parametrize("scheme", ["w4a16", "w4a16-asym", "gptq", "gptq-asym", "awq", "w8a8"])
def test_padding_that_is_zero_bytes_in_every_tensor(scheme, tmp_path):
    """People pad packed tensors as they are. A scale of 0 makes the rest mean nothing."""
    folder = write_checkpoint(tmp_path / "m", llama(intermediate_size=1024), scheme)
    is_transposed = scheme.startswith(("gptq", "awq"))
    with edit_tensors(folder) as tensors:
        for name, array in tensors.items():
            if ".mlp." in name and array.ndim == 2:
                along = array.T if ("down_proj" in name) != is_transposed else array
                along[len(along) - len(along) // 4 :] = 0
    assert faults(folder) == []


def test_a_module_of_nothing_but_zero_bytes_is_not_padding(tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama())
    with edit_tensors(folder) as tensors:
        for suffix in ("weight_packed", "weight_scale"):
            raw(tensors[f"{MLP}.up_proj.{suffix}"])[:] = 0
    sole_fault(folder, "zero-scale", "error", "up_proj")


def test_rows_that_were_dead_before_they_were_quantized(tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(), "w8a8")
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.up_proj.weight"][40:48] = 0
    sole_fault(folder, "zero-filled", "warning", "up_proj")
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.up_proj.weight_scale"][40:48] = 2**-23
    assert faults(folder) == []


@pytest.mark.parametrize("scheme", ["dense", "ct-fp8", "fp8", "w8a8", "nvfp4"])
def test_a_download_that_stopped_in_a_preallocated_file_is_an_error(scheme, tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(num_hidden_layers=2), scheme)
    content = (folder / "model.safetensors").read_bytes()
    kept = len(content) * 3 // 4 + 100
    (folder / "model.safetensors").write_bytes(content[:kept].ljust(len(content), b"\0"))
    assert ("zero-filled", "error") in [(f.code, f.severity) for f in faults(folder)]


def test_a_blank_layer_is_an_error(tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(num_hidden_layers=2), "ct-fp8")
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if ".layers.1." in name]:
            raw(tensors[name])[:] = 0
    sole_fault(folder, "all-zero-weight", "error", "layers.1")


def test_a_hole_in_narrow_rows_is_not_taken_for_whole_rows(tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(hidden_size=32, vocab_size=512), "dense")
    with edit_tensors(folder) as tensors:
        raw(tensors["lm_head.weight"])[20_000:24_000] = 0
    sole_fault(folder, "zero-filled", "warning", "lm_head")
