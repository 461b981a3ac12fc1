"""Exact cures for mistakes that users have reported, each made from a producer's checkpoint."""

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers

import repack
from tests.support.editing import copy_checkpoint, edit_quantization, edit_tensors
from tests.support.networks import some_ids, streamed_logits
from tests.support.paths import CHECKPOINTS

W4, FP8 = "ct-w4a16-g128-sym", "fp8-static-tensor"
UP = "model.layers.0.mlp.up_proj"


def signed_codes(packed):
    nibbles = np.stack([packed.view(np.uint8) & 15, packed.view(np.uint8) >> 4], axis=-1)
    return nibbles.reshape(len(packed), -1).astype(np.int16) - 8


def give_up_proj_eight_bits(folder):
    with edit_tensors(folder) as tensors:
        codes = signed_codes(tensors[f"{UP}.weight_packed"]) + 128
        tensors[f"{UP}.weight_packed"] = codes.astype(np.uint8).view(np.int32)
    with edit_quantization(folder) as labels:
        usual = labels["config_groups"]["group_0"]
        wide = {"targets": [UP], "weights": usual["weights"] | {"num_bits": 8}}
        labels["config_groups"]["group_1"] = usual | wide


def save_uncompressed(folder):
    with edit_tensors(folder) as tensors:
        for module in [n.rpartition(".")[0] for n in tensors if n.endswith("weight_packed")]:
            steps = tensors[f"{module}.weight_scale"].astype(np.float32).repeat(128, axis=1)
            values = signed_codes(tensors.pop(f"{module}.weight_packed")) * steps
            tensors[f"{module}.weight"] = values.astype(ml_dtypes.bfloat16)
            del tensors[f"{module}.weight_shape"]
    with edit_quantization(folder) as labels:
        labels.update(format="dense", quantization_status="frozen")
        labels["config_groups"]["group_0"]["format"] = "dense"


def use_the_former_name(folder):
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("input_scale")]:
            tensors[name.replace("input_scale", "act_scale")] = tensors.pop(name)


@pytest.mark.parametrize(
    ("name", "damage", "code"),
    [
        (W4, give_up_proj_eight_bits, "mixed-fusion"),
        (W4, save_uncompressed, "saved-uncompressed"),
        (FP8, use_the_former_name, "misnamed-tensor"),
    ],
)
def test_the_cure_gives_back_the_producers_model(name, damage, code, tmp_path):
    source, out = copy_checkpoint(name, tmp_path / "source"), tmp_path / "out"
    damage(source)
    assert code in [finding.code for finding in repack.check(source, depth="headers").findings]
    assert repack.fix(source, out).exact
    assert repack.check(out, depth="weights").verdict == "pass"
    assert not repack.diff(CHECKPOINTS / name, out).differences
    if name == W4:  # transformers does not read per-tensor FP8
        network = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
        expected = streamed_logits(CHECKPOINTS / name, some_ids())
        torch.testing.assert_close(network(some_ids()).logits, expected, atol=1e-3, rtol=1e-3)
