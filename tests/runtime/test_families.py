"""Logits against transformers' own, for a model that it built and saved."""

import pytest
import torch

import repack
from repack.runtime.generation import generate
from repack.runtime.runtime import open_runtime
from tests.support.architectures import CASES
from tests.support.networks import (
    CPU,
    TEXT,
    save_network,
    some_ids,
    streamed_logits,
    take_experts_apart,
)

TODAYS = ["qwen3_5_moe", "gemma4", "nemotron_h", "deepseek_v4", "glm_moe_dsa", "kimi_linear"]


def assert_same_logits(folder, network):
    with torch.no_grad():
        expected = network(input_ids=some_ids()).logits
    torch.testing.assert_close(streamed_logits(folder, some_ids()), expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("model_type", CASES)
def test_logits_match_transformers(model_type, tmp_path):
    assert_same_logits(tmp_path, save_network(tmp_path, model_type, **CASES[model_type]))


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "nemotron_h", "deepseek_v32"])
def test_experts_that_were_saved_stacked(model_type, tmp_path):
    network = save_network(tmp_path, model_type, **CASES[model_type])
    network.save_pretrained(tmp_path, save_original_format=False)
    assert repack.load(tmp_path).stacks
    assert_same_logits(tmp_path, network)


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "qwen3_5_moe", "gemma4_text"])
def test_experts_that_a_quantizer_took_apart(model_type, tmp_path):
    network = save_network(tmp_path, model_type, **CASES[model_type])
    network.save_pretrained(tmp_path, save_original_format=False)
    take_experts_apart(tmp_path)
    assert not repack.load(tmp_path).stacks
    assert_same_logits(tmp_path, network)


def test_the_text_model_of_an_audio_model(tmp_path):
    encoder = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2}
    settings = {"text_config": TEXT | {"model_type": "qwen2"}, "audio_config": encoder}
    assert_same_logits(tmp_path, save_network(tmp_path, "qwen2_audio", **settings))


@pytest.mark.parametrize("model_type", TODAYS)
def test_greedy_text_matches_transformers(model_type, tmp_path):
    network, prompt = save_network(tmp_path, model_type, **CASES[model_type]), some_ids(1, 9)
    expected = network.generate(prompt, max_new_tokens=4, do_sample=False, eos_token_id=None)
    with open_runtime(repack.load(tmp_path), CPU, "float32") as runtime:
        assert generate(runtime, prompt.tolist(), [0.0], 4) == expected[:, 9:].tolist()
