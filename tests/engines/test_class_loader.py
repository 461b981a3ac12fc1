"""Models as transformers saves them. `make sweep` saw what real vLLM does with each."""

import copy
import random

import pytest

import repack
from tests.support.architectures import CASES
from tests.support.editing import edit_json, edit_tensors
from tests.support.networks import save_network
from tools.architectures.samples import model_classes
from tools.architectures.sweep import ABOUT_SIDE_FILES, save_small


def saved(model_type, tmp_path):
    """As floats, and quantized."""
    return save_small(model_classes()[model_type], random.Random(f"501 {model_type}"), tmp_path)


def codes(folder):
    findings = repack.check(folder, depth="headers", gpu="h100").findings
    return [f.code for f in findings if f.verdict != "pass" and f.code not in ABOUT_SIDE_FILES]


def test_a_stack_the_wrong_way_up_fails_and_is_taken_apart(tmp_path):
    floats, _ = saved("qwen3_vl_moe", tmp_path)
    assert codes(floats) == ["class-fault"]
    repack.fix(floats, tmp_path / "out", gpu="h100")
    assert codes(tmp_path / "out") == []

    with edit_tensors(floats) as tensors:
        tensors |= {n: t.swapaxes(1, 2).copy() for n, t in tensors.items() if ".experts." in n}
    assert codes(floats) == []


def test_a_class_may_take_the_tie_from_the_text_config(tmp_path):
    floats, _ = saved("minicpm_ocr", tmp_path)
    assert codes(floats) == ["unsupported-architecture"]
    repack.fix(floats, tmp_path / "out", gpu="h100")
    assert repack.load(tmp_path / "out").config["text_config"]["tie_word_embeddings"]


def test_an_ignore_list_must_have_names_that_the_class_knows(tmp_path):
    _, quantized = saved("glmasr", tmp_path)
    assert codes(quantized) == ["misread-config"]
    repack.fix(quantized, tmp_path / "out", gpu="h100")
    ignored = repack.load(tmp_path / "out").method.raw["ignore"]
    assert "audio_tower.layers.0.mlp.fc1" in ignored


def test_tied_layers_need_not_be_stored(tmp_path):
    floats, _ = saved("diffusion_gemma", tmp_path)
    assert codes(floats) == []


def test_a_bias_that_the_class_builds_only_for_a_vendors_key(tmp_path):
    floats, _ = saved("glm4v", tmp_path)
    assert codes(floats) == []
    with edit_json(floats / "config.json") as config:
        del config["text_config"]["attention_bias"]
    assert codes(floats) == ["missing-setting"]


@pytest.mark.parametrize("model_type", ["aria_text", "granitemoe"])
def test_float_experts_are_ignored_by_the_names_that_vllm_asks_about(model_type, tmp_path):
    _, quantized = saved(model_type, tmp_path)
    repack.fix(quantized, tmp_path / "out", gpu="h100", allow_lossy=True)
    model = repack.load(tmp_path / "out")
    layer = next(module.fused_name for module in model.modules.values() if module.stack)
    assert not model.method.encoding_of([f"{layer}.0.gate_proj"], "Linear").weights


def test_a_negative_count_that_transformers_does_not_read_is_not_passed(tmp_path):
    save_network(tmp_path, "nemotron_h", **CASES["nemotron_h"] | {"n_shared_experts": -1})
    assert "unusual-setting" in codes(tmp_path)


def test_a_towers_rope_must_be_numbers_too(tmp_path):
    save_network(tmp_path, "mistral3", **copy.deepcopy(CASES["mistral3"]))
    with edit_json(tmp_path / "config.json") as config:
        config["vision_config"]["rope_parameters"]["rope_theta"] = "10000.0"
    assert "invalid-config" in codes(tmp_path)
