"""Exact cures for mistakes that users have reported, each made from a producer's checkpoint."""

import numpy as np
import pytest
import torch
import transformers

import repack
from tests.support.editing import copy_checkpoint, edit_quantization, edit_tensors
from tests.support.networks import some_ids, streamed_logits
from tests.support.paths import CHECKPOINTS
from tests.support.reported import input_scales_under_old_name, saved_uncompressed

W4, FP8 = "ct-w4a16-g128-sym", "fp8-static-tensor"
UP = "model.layers.0.mlp.up_proj"


def signed_codes(packed):
    nibbles = np.stack([packed.view(np.uint8) & 15, packed.view(np.uint8) >> 4], axis=-1)
    return nibbles.reshape(len(packed), -1).astype(np.int16) - 8


def up_proj_in_eight_bits(folder):
    copy_checkpoint(W4, folder)
    with edit_tensors(folder) as tensors:
        codes = signed_codes(tensors[f"{UP}.weight_packed"]) + 128
        tensors[f"{UP}.weight_packed"] = codes.astype(np.uint8).view(np.int32)
    with edit_quantization(folder) as labels:
        usual = labels["config_groups"]["group_0"]
        wide = {"targets": [UP], "weights": usual["weights"] | {"num_bits": 8}}
        labels["config_groups"]["group_1"] = usual | wide


@pytest.mark.parametrize(
    ("name", "write", "code"),
    [
        (W4, up_proj_in_eight_bits, "mixed-fusion"),
        (W4, saved_uncompressed, "saved-uncompressed"),
        (FP8, input_scales_under_old_name, "misnamed-tensor"),
    ],
)
def test_the_cure_gives_back_the_producers_model(name, write, code, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    write(source)
    assert code in [finding.code for finding in repack.check(source, depth="headers").findings]
    assert repack.fix(source, out).exact
    assert repack.check(out, depth="weights").verdict == "pass"
    assert not repack.diff(CHECKPOINTS / name, out).differences
    if name == W4:  # transformers does not read per-tensor FP8
        network = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
        expected = streamed_logits(CHECKPOINTS / name, some_ids())
        torch.testing.assert_close(network(some_ids()).logits, expected, atol=1e-3, rtol=1e-3)
