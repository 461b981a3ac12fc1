"""Cases for the rules that no other topic's tests raise. `make test` fails if one has none."""

import shutil

import numpy as np
import pytest

import repack
from tests.support import geometries as real
from tests.support.editing import copy_checkpoint, edit_json, edit_tensors
from tests.support.families import family_config, wrapper_config
from tests.support.geometries import awq, check_plan, gptq, packed, plan
from tests.support.paths import ROOT
from tests.support.synthetic import llama, write_checkpoint

FP8_BLOCKS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
V3 = family_config("deepseek_v3")
V32 = {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]}
V32 |= {"num_hidden_layers": 4, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
NO_SUCH_OBSERVER = packed()
NO_SUCH_OBSERVER["config_groups"]["group_0"]["weights"]["observer"] = 3
PLANS = {
    "block-split": (plan(real.QWEN2_72B, FP8_BLOCKS), {"tp": 2, "gpu": "h100"}),
    "word-split": (
        plan(real.LLAMA_8B, packed(4, 0), intermediate_size=1032),
        {"tp": 2, "gpu": "h100"},
    ),
    "tower-split": (wrapper_config("gemma3"), {"tp": 4}),
    "no-attention-backend": (V32, {"gpu": "a100"}),
    "routing-settings": (V3 | {"scoring_func": "softmax"}, {}),
    "gpu-too-new": (real.LLAMA_8B, {"gpu": "b200", "engine": "vllm==0.5.4"}),
    "fp8-channel-scales": (
        plan(real.LLAMA_8B, real.FP8_STATIC | {"weight_scale_method": "row"}),
        {},
    ),
    "invalid-scheme": (plan(real.LLAMA_8B, NO_SUCH_OBSERVER), {}),
    "unusual-setting": (plan(real.QWEN3_30B, gptq(), hidden_act="gelu"), {}),
    "expert-zero-points": (
        plan(real.QWEN3_30B, awq(group_size=32), moe_intermediate_size=96),
        {"tp": 2, "gpu": "a100", "expert_parallel": True, "engine": "vllm==0.17.1"},
    ),
}


def codes(folder, **target):
    return {finding.code for finding in repack.check(folder, depth="weights", **target).findings}


@pytest.mark.parametrize("code", PLANS)
def test_a_config_raises_its_rule(code, tmp_path):
    config, target = PLANS[code]
    assert code in [finding.code for finding in check_plan(tmp_path, config, **target).findings]


def test_gate_and_up_that_were_joined_on_disk(tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(), "dense")
    with edit_tensors(folder) as tensors:
        halves = [tensors.pop(f"model.layers.0.mlp.{name}_proj.weight") for name in ("gate", "up")]
        tensors["model.layers.0.mlp.gate_up_proj.weight"] = np.concatenate(halves)
    assert "fused-on-disk" in codes(folder)


def test_zero_points_that_were_saved_unpacked(tmp_path):
    folder = copy_checkpoint("ct-w4a16-g128-asym", tmp_path / "m")
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("weight_zero_point")]:
            tensors[name] = np.zeros(tensors[name.replace("zero_point", "scale")].shape, np.int8)
    assert "old-layout" in codes(folder)


def test_a_version_of_zero_points_that_only_the_side_file_states(tmp_path):
    folder = copy_checkpoint("gptq-v2-w4-asym", tmp_path / "m")
    with edit_json(folder / "config.json") as config:
        for key in ("checkpoint_format", "format"):
            config["quantization_config"].pop(key, None)
    assert "zero-point-version-unstated" in codes(folder)


@pytest.fixture
def rotated(tmp_path):
    folder = shutil.copytree(ROOT / "fixtures/exports/ct-quip", tmp_path / "m")
    model = repack.load(folder)
    return folder, next(filter(model.method.is_rotation_matrix, model.tensors))


def test_a_lost_rotation(rotated):
    folder, name = rotated
    with edit_tensors(folder) as tensors:
        del tensors[name]
    assert "rotation-missing" in codes(folder)


def test_a_rotation_with_a_wrong_sign(rotated):
    folder, name = rotated
    with edit_tensors(folder) as tensors:
        tensors[name][0, 1] *= -1
    assert "rotation-damaged" in codes(folder)
