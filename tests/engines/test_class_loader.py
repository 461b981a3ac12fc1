"""Small models of many classes, which `make sweep` and `make conformance` put to real vLLM."""

import copy
import json
import random
from itertools import product

import numpy as np
import pytest

import repack
from tests.support.architectures import CASES
from tests.support.editing import edit_json, edit_quantization, edit_tensors
from tests.support.networks import save_network
from tests.support.synthetic import SCHEMES, write_checkpoint
from tests.support.versions import with_recorded_transformers
from tools.architectures.samples import model_classes
from tools.architectures.sweep import ABOUT_SIDE_FILES, save_small
from tools.engines.checkpoints import quantized, write_headers
from tools.engines.families import small_config


def saved(model_type, tmp_path):
    """As floats, and quantized."""
    return save_small(model_classes()[model_type], random.Random(f"501 {model_type}"), tmp_path)


def codes(folder, gpu="h100", **target):
    findings = repack.check(folder, depth="headers", gpu=gpu, **target).findings
    return [f.code for f in findings if f.verdict != "pass" and f.code not in ABOUT_SIDE_FILES]


def test_a_stack_the_wrong_way_up_fails_and_is_taken_apart(tmp_path):
    floats, _ = saved("qwen3_vl_moe", tmp_path)
    assert codes(floats) == ["class-fault"]
    repack.fix(floats, tmp_path / "out", gpu="h100")
    assert codes(tmp_path / "out") == []

    with edit_tensors(floats) as tensors:
        tensors |= {n: t.swapaxes(1, 2).copy() for n, t in tensors.items() if ".experts." in n}
    assert codes(floats) == []


@with_recorded_transformers
def test_a_class_may_take_the_tie_from_the_text_config(tmp_path):
    floats, _ = saved("minicpm_ocr", tmp_path)
    assert codes(floats) == ["unsupported-architecture"]
    repack.fix(floats, tmp_path / "out", gpu="h100")
    assert repack.load(tmp_path / "out").config["text_config"]["tie_word_embeddings"]


@with_recorded_transformers
def test_an_ignore_list_must_have_names_that_the_class_knows(tmp_path):
    _, folder = saved("glmasr", tmp_path)
    assert codes(folder) == ["misread-config", "class-fault"]  # its projector is in doubt
    repack.fix(folder, tmp_path / "out", gpu="h100")
    ignored = repack.load(tmp_path / "out").method.raw["ignore"]
    assert "audio_tower.layers.0.mlp.fc1" in ignored


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [("falcon_h1", "gptq"), ("qwen3_5_text", "awq")],
)
def test_the_lists_that_vllm_makes_must_reach_the_modules(model_type, scheme, tmp_path):
    folder = write_checkpoint(tmp_path / "m", small_config(model_type), scheme)
    if scheme == "awq":
        with edit_quantization(folder) as labels:
            labels["modules_to_not_convert"] = None
    assert codes(folder)[0] == "misread-config"
    assert repack.fix(folder, tmp_path / "out", gpu="h100").exact
    assert codes(tmp_path / "out") == []


@pytest.mark.parametrize(
    ("scheme", "tp", "expected"),
    [("w4a16", 1, []), ("w4a16", 2, ["unquantizable-module"]), ("ct-fp8", 2, [])],
)
def test_a_mamba_mixer_with_one_group_splits_only_in_eight_bits(scheme, tp, expected, tmp_path):
    config = quantized(small_config("granitemoehybrid"), SCHEMES[scheme])
    assert codes(write_headers(config, tmp_path / "m"), tp=tp) == expected


def test_a_fault_of_a_classs_attention_spares_a_model_with_float_attention(tmp_path):
    config, blocks = small_config("llama4_text"), SCHEMES["ct-fp8-block"]
    assert codes(write_headers(quantized(config, blocks), tmp_path / "all")) == ["class-fault"]
    assert codes(write_headers(quantized(config, blocks, only="experts"), tmp_path / "some")) == []


@pytest.mark.parametrize(("joint", "expected"), [(".", []), ("_", ["class-fault"])])
def test_a_quantized_stack_loads_only_if_it_is_named_like_a_module(joint, expected, tmp_path):
    folder = write_checkpoint(tmp_path / "m", small_config("qwen3_moe"), "ct-fp8")
    with edit_tensors(folder) as tensors:
        apart = {name: tensors.pop(name) for name in sorted(tensors) if ".experts." in name}
        for layer, suffix in product(range(4), ("weight", "weight_scale")):
            block = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                np.stack([apart[f"{block}.{expert}.{part}_proj.{suffix}"] for expert in range(4)])
                for part in ("gate", "up", "down")
            )
            tail = (joint + suffix).removesuffix("_weight")
            tensors[f"{block}.gate_up_proj{tail}"] = np.concatenate([gate, up], axis=1)
            tensors[f"{block}.down_proj{tail}"] = down
    assert codes(folder) == expected
    assert codes(repack.fix(folder, tmp_path / "out", gpu="h100").out) == []


@with_recorded_transformers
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
    _, folder = saved(model_type, tmp_path)
    repack.fix(folder, tmp_path / "out", gpu="h100", allow_lossy=True)
    model = repack.load(tmp_path / "out")
    layer = next(module.fused_name for module in model.modules.values() if module.stack)
    assert not model.method.encoding_of([f"{layer}.0.gate_proj"], "Linear").weights


def test_a_negative_count_that_transformers_does_not_read_is_not_passed(tmp_path):
    save_network(tmp_path, "nemotron_h", **CASES["nemotron_h"] | {"n_shared_experts": -1})
    assert "unusual-setting" in codes(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "edit", "code"),
    [
        ("nemotron_h", lambda c: c.update(n_shared_experts=0), "unusual-setting"),
        ("kimi_linear", lambda c: c["linear_attn_config"].pop("head_dim"), "missing-setting"),
        ("gemma4_text", lambda c: c.update(hidden_activation="relu"), "unusual-setting"),
        ("qwen3_next", lambda c: c.update(architectures=["QWEN3"]), "unsupported-architecture"),
        ("deepseek_v4", lambda c: c.update(topk_method="noaux"), "routing-settings"),
        ("glm_moe_dsa", lambda c: c.update(indexer_types=["ful"] * 4), "invalid-config"),
        ("deepseek_v4", lambda c: c.update(head_dim=64), "unsupported-architecture"),
    ],
)
def test_a_config_that_only_vllms_class_refuses(model_type, edit, code, tmp_path):
    file, config = tmp_path / "config.json", copy.deepcopy(small_config(model_type))
    file.write_text(json.dumps(config))
    assert code not in codes(file)
    edit(config)
    file.write_text(json.dumps(config))
    assert code in codes(file)


@pytest.mark.parametrize(("width", "expected"), [(512, []), (528, ["unquantizable-module"])])
def test_siglips_mlp_is_quantized_only_at_round_sizes(width, expected, tmp_path):
    config = copy.deepcopy(small_config("gemma3"))
    folder = write_headers(quantized(config, SCHEMES["ct-fp8"], also="tower"), tmp_path / "m")
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if ".mlp.fc" in name]:
            shape = [width if side == 512 else side for side in tensors[name].shape]
            tensors[name] = np.zeros(shape, tensors[name].dtype)
    with edit_json(folder / "config.json") as stated:
        stated["vision_config"]["intermediate_size"] = width
    assert codes(folder) == expected


def test_sglang_cannot_decode_latent_attention_from_fp4(tmp_path):
    config = quantized(small_config("deepseek_v2") | {"q_lora_rank": None}, SCHEMES["nvfp4"])
    folder = write_headers(config, tmp_path / "m")
    assert codes(folder, gpu="b200", engine="sglang") == ["unquantizable-module"]
    assert codes(folder, gpu="b200") == []


def test_kimi_linear_takes_packed_modules_only_beside_packed_experts(tmp_path):
    config = quantized(small_config("kimi_linear"), SCHEMES["w4a16"], only="MLP")
    assert codes(write_headers(config, tmp_path / "m")) == ["unsupported-architecture"]


def test_a_towers_rope_must_be_numbers_too(tmp_path):
    save_network(tmp_path, "mistral3", **copy.deepcopy(CASES["mistral3"]))
    with edit_json(tmp_path / "config.json") as config:
        config["vision_config"]["rope_parameters"]["rope_theta"] = "10000.0"
    assert "invalid-config" in codes(tmp_path)


@pytest.mark.parametrize("model_type", ["dots1", "mistral4"])
def test_the_dense_layers_of_a_mixture_must_divide_too(model_type, tmp_path):
    config = small_config(model_type, kv_heads=4) | {
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
    }
    assert codes(write_headers(config, tmp_path / "even"), tp=4) == []
    ragged = write_headers(config | {"intermediate_size": 322}, tmp_path / "ragged")
    assert codes(ragged, tp=4) == ["width-split"]


@with_recorded_transformers
def test_layers_that_vllm_numbers_otherwise_are_not_fused_with_each_other(tmp_path):
    config = quantized(small_config("cosmos3_edge"), SCHEMES["w4a16"], by_every_name=True)
    assert codes(write_headers(config, tmp_path / "m")) == []
