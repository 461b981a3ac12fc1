"""A reshaped model gives its source's logits under transformers, in float64."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import repack
from tests.support.architectures import CASES
from tests.support.editing import copy_checkpoint, edit_json, edit_tensors
from tests.support.families import FAMILIES, family_config, save_with_transformers, wrapper_config
from tests.support.files import config_of
from tests.support.networks import TEXT, save_network, some_ids
from tests.support.synthetic import write_checkpoint
from tools.architectures.vendors import vendor_keys

ODD_HEADS = {"hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 3}


def float64_logits(folder):
    """Of transformers' model for the folder's config, holding the decoded weights."""
    model, dense = repack.load(folder), folder.with_name(f"{folder.name}-float64")
    tensors = {f"{name}.weight": model.dequantize(name) for name in model.modules}
    tensors |= {name: tensor.array() for name, tensor in model.tensors.items()}
    dense.mkdir()
    tensors = {name: torch.from_numpy(array.astype(float)) for name, array in tensors.items()}
    save_file(tensors, dense / "model.safetensors", {"format": "pt"})
    config = {k: v for k, v in config_of(folder).items() if k != "quantization_config"}
    (dense / "config.json").write_text(json.dumps(config))
    network, report = getattr(transformers, config["architectures"][0]).from_pretrained(
        dense, dtype=torch.float64, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        return network(torch.arange(24)[None] * 7).logits


def assert_same_logits(source, out):
    before, after = float64_logits(source), float64_logits(out)
    assert before.std() > 0.01
    torch.testing.assert_close(after, before, rtol=0, atol=1e-9)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_padding_and_new_heads_keep_the_logits(model_type, tmp_path):
    is_latent = model_type.startswith("deepseek")
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8} if is_latent else ODD_HEADS
    config = family_config(model_type, intermediate_size=384, **heads)
    config |= {
        key: 8 for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in config
    }
    source = write_checkpoint(tmp_path / "source", config, "w4a16-asym")
    repack.fix(source, tmp_path / "out", tp=8, gpu="h100")
    after = config_of(tmp_path / "out")
    assert after["num_attention_heads"] % 8 == 0
    assert any(after[key] > config[key] for key in config if key.endswith("intermediate_size"))
    assert_same_logits(source, tmp_path / "out")


TODAYS = [
    *("qwen3_next", "qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_text", "nemotron_h", "gpt_oss"),
    *("llama4_text", "deepseek_v32", "deepseek_v4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
    *("kimi_linear", "minimax_m2", "laguna", "ministral3", "gpt_neox", "granitemoe"),
]


def save_with_odd_widths(folder, model_type, **changes):
    settings = copy.deepcopy(CASES[model_type])
    text = settings.get("text_config", settings)
    text |= {key: width - 1 for key, width in text.items() if "intermediate_size" in key} | changes
    network = save_network(folder, model_type, **settings)
    with edit_json(folder / "config.json") as config:
        text = config.get("text_config", config)
        text |= vendor_keys(text)
    (folder / "preprocessor_config.json").write_text("{}")
    return type(network)


def assert_keeps_logits(network_class, source, out):
    def logits(folder):
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        network, report = network_class.from_pretrained(
            folder, dtype=torch.float64, output_loading_info=True, **eager
        )
        assert not any(report.values())
        with torch.no_grad():
            return network(input_ids=some_ids(), use_cache=False).logits

    before = logits(source)
    assert before.std() > 0.01
    torch.testing.assert_close(logits(out), before, rtol=0, atol=2e-5)  # norms compute in float32


@pytest.mark.parametrize("model_type", TODAYS)
def test_todays_families_keep_their_logits_when_padded(model_type, tmp_path):
    network_class = save_with_odd_widths(tmp_path / "source", model_type)
    engine = "sglang" if model_type == "laguna" else "vllm"  # which refuses it unquantized
    target = {"tp": 2, "gpu": "h100", "dtype": "bfloat16", "engine": engine}
    result = repack.fix(tmp_path / "source", tmp_path / "out", **target)
    assert any(step.text.startswith("Pad") for step in result.steps)
    assert_keeps_logits(network_class, tmp_path / "source", result.out)


@pytest.mark.parametrize(
    "model_type", ["qwen3_next", "gpt_oss", "nemotron_h", "glm4_moe", "llama4_text"]
)
def test_todays_families_keep_their_logits_with_new_heads(model_type, tmp_path):
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
    network_class = save_with_odd_widths(tmp_path / "source", model_type, **heads)
    result = repack.fix(tmp_path / "source", tmp_path / "out", tp=2, gpu="h100", dtype="bfloat16")
    assert any("KV heads" in step.text for step in result.steps)
    assert_keeps_logits(network_class, tmp_path / "source", result.out)


def test_four_projections_that_are_saved_as_one_each_get_new_heads(tmp_path):
    sizes = TEXT | {"num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 48}
    network = save_network(tmp_path / "source", "hrm_text", **sizes)
    result = repack.fix(tmp_path / "source", tmp_path / "out", tp=2, gpu="h100", dtype="bfloat16")
    assert any("heads" in step.text for step in result.steps)
    assert_keeps_logits(type(network), tmp_path / "source", result.out)


@pytest.mark.parametrize("model_type", ["qwen3_next", "qwen3_5"])
def test_a_delta_net_keeps_its_logits_with_new_heads(model_type, tmp_path):
    heads = {"linear_num_key_heads": 3, "linear_num_value_heads": 9}
    network_class = save_with_odd_widths(tmp_path / "source", model_type, **heads)
    result = repack.fix(tmp_path / "source", tmp_path / "out", tp=2, gpu="h100", dtype="bfloat16")
    assert any("from 9 to 12 value heads" in step.text for step in result.steps)
    assert_keeps_logits(network_class, tmp_path / "source", result.out)


def test_copied_kv_heads_and_biases_keep_the_logits(tmp_path):
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 64}
    config = family_config("llama", attention_bias=True, mlp_bias=True, **sizes)
    config |= {"num_attention_heads": 12, "num_key_value_heads": 3}
    source = write_checkpoint(tmp_path / "source", config, "fp8")
    repack.fix(source, tmp_path / "out", tp=2, gpu="h100")
    assert config_of(tmp_path / "out")["num_key_value_heads"] > 3
    assert_same_logits(source, tmp_path / "out")


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "mistral3", "qwen3_vl"])
def test_a_vision_tower_is_left_alone(model_type, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    save_with_transformers(source, wrapper_config(model_type, **ODD_HEADS))
    (source / "preprocessor_config.json").write_text("{}")
    repack.fix(source, out, tp=2)
    assert config_of(out)["vision_config"] == config_of(source)["vision_config"]
    assert config_of(out)["text_config"]["num_key_value_heads"] > 3
    assert_same_logits(source, out)


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "mistral3", "qwen2_5_vl", "qwen3_vl"])
def test_a_vision_tower_is_padded_if_it_is_the_cause(model_type, tmp_path):
    config = wrapper_config(model_type)
    config["vision_config"] = config["vision_config"] | {"intermediate_size": 63}
    source, out = tmp_path / "source", tmp_path / "out"
    save_with_transformers(source, config)
    repack.fix(source, out, tp=2)
    assert config_of(out)["vision_config"]["intermediate_size"] == 64
    assert_same_logits(source, out)  # which also loads every tensor of the tower


def test_folded_act_order_keeps_the_logits(tmp_path):
    source = copy_checkpoint("ct-w4a16-actorder-group", tmp_path / "source")
    with edit_tensors(source) as tensors:
        for name, index in tensors.items():
            if name.endswith("g_idx") and "down_proj" not in name:
                index.sort()
    assert repack.fix(source, tmp_path / "out", tp=2).exact
    assert_same_logits(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("config", "engine", "reason"),
    [
        (wrapper_config("qwen2_5_vl", **ODD_HEADS), "vllm", "New heads are not known to keep"),
        (family_config("qwen2", **ODD_HEADS), "vllm==0.5.4", "0.5.4 does not read head_dim"),
        (
            family_config("llama", **ODD_HEADS)
            | {"model_type": "olmo2", "architectures": ["Olmo2ForCausalLM"]},
            "vllm",
            "New heads are not known to keep",
        ),
    ],
    ids=["qwen2.5-vl", "old-qwen2", "olmo2"],
)
def test_heads_are_not_added_where_that_would_change_the_model(config, engine, reason, tmp_path):
    save_with_transformers(tmp_path / "source", config)
    (tmp_path / "source" / "preprocessor_config.json").write_text("{}")
    with pytest.raises(repack.FixRefusedError, match=reason) as refusal:
        repack.fix(tmp_path / "source", tmp_path / "out", tp=2, engine=engine)
    assert "at TP 1" in str(refusal.value)
