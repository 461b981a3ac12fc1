"""Floats beside scales must give the codes that compressed-tensors itself would round them to."""

import json

import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file

import repack

MODULE = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "scheme",
    [
        {"num_bits": 4, "strategy": "group", "group_size": 32},
        {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
        {"num_bits": 8, "strategy": "channel"},
        {"num_bits": 8, "strategy": "channel", "symmetric": False},
        {"num_bits": 8, "strategy": "channel", "type": "float"},
    ],
    ids=str,
)
def test_the_codes_are_those_of_a_compressed_save(scheme, dtype, tmp_path):
    arguments, size = QuantizationArgs(**scheme), scheme.get("group_size", 128)
    weight = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    groups = weight.unflatten(1, (-1, size))
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    tensors = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    save_file({f"{MODULE}.{s}": t for s, t in tensors.items()}, tmp_path / "model.safetensors")
    group = {"targets": ["Linear"], "weights": scheme}
    labels = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {"": group}}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": labels}))

    codes = quantize(weight, scale, zero, arguments).float()
    steps, zeros = (grid.float().repeat_interleave(size, 1) for grid in (scale, zero))
    np.testing.assert_array_equal(repack.load(tmp_path).dequantize(MODULE), (codes - zeros) * steps)
