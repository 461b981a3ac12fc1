"""Damage to the parameters that are no matrices, in models that transformers saved."""

import numpy as np
import pytest

import repack
from tests.support.architectures import CASES
from tests.support.editing import edit_tensors
from tests.support.networks import save_network


def transposed(values):
    return values.swapaxes(-1, -2).copy()


def as_integers(values):
    return values.astype(np.int32)


@pytest.mark.parametrize(
    ("model_type", "ending", "edit", "expected"),
    [
        ("gpt_oss", "down_proj_bias", transposed, {"wrong-shape": "error"}),
        ("gemma3", "mm_input_projection_weight", transposed, {"wrong-shape": "error"}),
        ("qwen3_next", "conv1d.weight", transposed, {"wrong-shape": "error"}),
        ("kimi_linear", "A_log", np.ravel, {}),
        ("nemotron_h", "A_log", as_integers, {"vector-dtype": "error"}),
        ("deepseek_v4", "tid2eid", as_integers, {}),
        ("nemotron_h", "norm_f.weight", np.zeros_like, {"all-zero-weight": "error"}),
        ("gemma4_text", "layer_scalar", np.zeros_like, {"all-zero-weight": "error"}),
        ("qwen3_next", "conv1d.weight", np.zeros_like, {"all-zero-weight": "error"}),
        ("qwen3_next", "linear_attn.norm.weight", np.zeros_like, {"all-zero-weight": "error"}),
        ("qwen3_next", "input_layernorm.weight", np.zeros_like, {}),  # it adds one
        ("qwen3_next", "dt_bias", np.zeros_like, {}),
        ("qwen3_5", "merger.norm.weight", np.zeros_like, {"all-zero-weight": "warning"}),
    ],
)
def test_one_edited_parameter(model_type, ending, edit, expected, tmp_path):
    def findings():
        return {f.code: f.severity for f in repack.check(tmp_path, depth="weights").findings}

    save_network(tmp_path, model_type, **CASES[model_type])
    before = findings()
    with edit_tensors(tmp_path) as tensors:
        name = next(name for name in tensors if name.endswith(ending))
        tensors[name] = edit(tensors[name])
    assert dict(findings().items() - before.items()) == expected
