import json

import pytest
from safetensors import safe_open

import repack
from repack.model.families import FAMILIES as KNOWN
from tests.support import findings
from tests.support.editing import edit_json, edit_tensors
from tests.support.families import (
    FAMILIES,
    WRAPPERS,
    family_config,
    save_with_transformers,
    wrapper_config,
)
from tests.support.synthetic import llama, write_checkpoint

SMALL = {"hidden_size": 64, "intermediate_size": 96}
VARIANTS = [
    *((model_type, {}) for model_type in FAMILIES),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("qwen3", {"attention_bias": True}),
    ("gemma2", {"attention_bias": True, "tie_word_embeddings": False}),
    ("qwen2_moe", {"qkv_bias": False, "mlp_only_layers": [0]}),
    ("qwen3_moe", {"decoder_sparse_step": 2}),
    ("deepseek_v2", {"attention_bias": True, "q_lora_rank": 32}),
    ("deepseek_v3", {"attention_bias": True, "first_k_dense_replace": 0}),
]
NO_TOKENIZER = {"tokenizer-missing", "processor-missing", "rope-settings", "vision-tower-names"}


def stored_shapes(folder):
    with safe_open(folder / "model.safetensors", "np") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def expected_shapes(architecture):
    geometry = architecture.geometry
    matrices = {
        f"{name}.weight": geometry.shape(slot.role)
        for name, slot in architecture.matrices.items()
        if slot.role != "head" or architecture.stores_head
    }
    vectors = architecture.vectors.items()
    return matrices | {name: (sum(map(geometry.size, v.axes)),) for name, v in vectors}


def faults(folder):
    return findings.faults(folder, skip=NO_TOKENIZER)


@pytest.mark.parametrize(("model_type", "changes"), VARIANTS, ids=str)
def test_the_expected_tensors_are_those_that_transformers_saves(model_type, changes, tmp_path):
    save_with_transformers(tmp_path, family_config(model_type, **SMALL | changes))
    architecture = repack.load(tmp_path / "config.json").architecture
    assert architecture.listed
    assert expected_shapes(architecture) == stored_shapes(tmp_path)
    assert faults(tmp_path) == []


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_text_model_is_found_inside_a_wrapper(model_type, tmp_path):
    save_with_transformers(tmp_path, wrapper_config(model_type))
    architecture = repack.load(tmp_path).architecture
    assert architecture.listed
    assert expected_shapes(architecture).items() < stored_shapes(tmp_path).items()
    assert faults(tmp_path) == []

    lost = f"{architecture.layer_prefix(1)}mlp.up_proj"
    with edit_tensors(tmp_path) as tensors:
        del tensors[f"{lost}.weight"]
    assert [(f.code, f.modules) for f in faults(tmp_path)] == [("missing-module", (lost,))]


def rename(folder, replacements):
    with edit_tensors(folder) as tensors:
        for old, new in replacements.items():
            for name in [name for name in tensors if old in name]:
                tensors[name.replace(old, new)] = tensors.pop(name)


def test_mixtral_experts_may_have_the_usual_names(tmp_path):
    folder = write_checkpoint(tmp_path / "m", family_config("mixtral"))
    rename(folder, {".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."})
    assert faults(folder) == []
    rename(folder, {"experts.3.up_proj": "experts.3.w3"})
    assert [f.code for f in faults(folder)] == ["missing-module", "unexpected-tensor"]


def test_mistrals_names_for_fp8_scales_are_not_damage(tmp_path):
    folder = write_checkpoint(tmp_path / "m", wrapper_config("mistral3"), "fp8")
    rename(folder, {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"})
    formats = {module.spec.encoding.format for module in repack.load(folder).modules.values()}
    assert formats == {"dense", "mistral-fp8"}


def test_deepseeks_draft_layer_keeps_its_projection_in_floats(tmp_path):
    config = family_config("deepseek_v3", num_hidden_layers=3)
    folder = write_checkpoint(tmp_path / "m", config, "fp8-block")
    with edit_json(folder / "config.json") as config:
        config |= {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    with edit_tensors(folder) as tensors:
        for name in ("eh_proj", "embed_tokens", "shared_head.head"):
            tensors[f"model.layers.2.{name}.weight"] = tensors["lm_head.weight"]
    assert faults(folder) == []


def test_an_unfamiliar_projection_may_be_built_as_floats(tmp_path):
    """DeepSeek V3.2 stores its indexer's weights_proj so, and has no ignore list."""
    config = family_config("deepseek_v3")
    folder = write_checkpoint(tmp_path / "m", config, "fp8-block")
    with edit_json(folder / "config.json") as config:
        config["model_type"] = "deepseek_v32"
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.self_attn.indexer.weights_proj.weight"] = tensors["lm_head.weight"]
    assert [f.code for f in faults(folder) if f.severity == "error"] == []


def test_a_tower_under_the_names_of_transformers_5(tmp_path):
    save_with_transformers(tmp_path, wrapper_config("gemma3"))
    skip = NO_TOKENIZER - {"vision-tower-names"}
    findings.sole_fault(tmp_path, "vision-tower-names", "error", skip=skip)
    out = repack.fix(tmp_path, tmp_path.with_name(f"{tmp_path.name}-fixed")).out
    assert "vision_tower.vision_model.post_layernorm.bias" in stored_shapes(out)
    assert findings.faults(out, skip=skip) == []


@pytest.mark.parametrize("model_type", KNOWN)
def test_defaults_are_those_of_transformers(model_type):
    from transformers import AutoConfig

    config = AutoConfig.for_model(model_type)
    config = config.get_text_config()
    defaults = KNOWN[model_type].defaults
    assert {key: getattr(config, key) for key in defaults} == defaults


def save_unlisted(folder, stem, **changes):
    config = llama(architectures=[f"{stem}ForCausalLM"], num_hidden_layers=2, pad_token_id=0)
    del config["model_type"]
    save_with_transformers(folder, config | SMALL | changes)


@pytest.mark.parametrize(
    ("stem", "changes"),
    [
        ("Gemma", {"head_dim": 32, "tie_word_embeddings": True}),
        ("Granite", {}),
        ("Olmo", {}),
        ("Olmo2", {}),
        ("Olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
        ("Glm4", {"head_dim": 32}),
        ("SmolLM3", {}),
        ("Cohere", {}),
        ("Glm4Moe", {"n_routed_experts": 4, "moe_intermediate_size": 32, "head_dim": 32}),
    ],
)
def test_an_unlisted_architecture_that_fits_a_layout_gets_its_rules(stem, changes, tmp_path):
    save_unlisted(tmp_path, stem, **changes)
    architecture = repack.load(tmp_path).architecture
    assert not architecture.listed
    assert expected_shapes(architecture) == stored_shapes(tmp_path)
    assert faults(tmp_path) == []

    with edit_tensors(tmp_path) as tensors:
        del tensors["model.layers.1.self_attn.o_proj.weight"]
    assert [finding.code for finding in faults(tmp_path)] == ["missing-module"]


@pytest.mark.parametrize("stem", ["Phi", "Starcoder2", "StableLm", "GPTNeoX", "Arcee"])
def test_one_that_fits_none_is_incomplete_and_still_scanned(stem, tmp_path):
    save_unlisted(tmp_path, stem)
    report = repack.check(tmp_path, depth="weights")
    [finding] = faults(tmp_path)
    assert (report.verdict, finding.code) == ("incomplete", "unknown-architecture")
    assert "missing-module" in finding.message

    with edit_tensors(tmp_path) as tensors:
        tensors[max(tensors)].flat[3] = float("nan")
    assert [f.code for f in faults(tmp_path) if f.severity == "error"] == ["non-finite-weight"]


@pytest.mark.parametrize("name", ["Qwen3Model", "Qwen3ForSequenceClassification"])
def test_a_model_that_predicts_no_tokens_needs_no_head(name, tmp_path):
    save_with_transformers(tmp_path, family_config("qwen3", architectures=[name], **SMALL))
    assert faults(tmp_path) == []


@pytest.mark.parametrize(
    ("wrong", "code"),
    [
        (".language_model.blocks.", "unknown-architecture"),
        (".language_model.language_model.layers.", "misnamed-tensor"),
    ],
)
def test_a_new_wrapper_may_rename_its_text_model_but_not_mangle_it(wrong, code, tmp_path):
    folder = write_checkpoint(tmp_path / "m", wrapper_config("llava"), "dense")
    with edit_json(folder / "config.json") as config:
        config |= {"model_type": "new", "vision_config": None}
    assert faults(folder) == []
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.replace(".language_model.layers.", wrong)] = tensors.pop(name)
    assert [finding.code for finding in faults(folder)] == [code]


def test_a_draft_model_that_borrows_a_model_type_is_not_called_damaged(tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(), "dense")
    with edit_json(folder / "config.json") as config:
        config["architectures"] = ["LlamaForCausalLMEagle3"]
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.replace("model.layers.0", "midlayer")] = tensors.pop(name)
    assert [finding.code for finding in faults(folder)] == ["unknown-architecture"]


@pytest.mark.parametrize("model_type", ["deepseek_v3", "new_moe"])
def test_multi_token_prediction_layers_may_be_there_or_not(model_type, tmp_path):
    config = family_config("deepseek_v3", num_hidden_layers=3)
    folder = write_checkpoint(tmp_path / "m", config, "fp8-block")
    with edit_json(folder / "config.json") as config:
        config |= {"model_type": model_type, "num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    with edit_tensors(folder) as tensors:
        tensors["model.layers.2.enorm.weight"] = tensors["model.norm.weight"]
        tensors["model.layers.2.shared_head.head.weight"] = tensors["lm_head.weight"]
    assert faults(folder) == []

    with edit_tensors(folder) as tensors:
        del tensors["model.layers.2.self_attn.o_proj.weight_scale_inv"]
    assert [(f.code, f.severity) for f in faults(folder)] == [("missing-tensor", "warning")]

    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if ".layers.2." in name]:
            del tensors[name]
    assert faults(folder) == []


@pytest.mark.parametrize(
    ("model_type", "key", "wrong"),
    [
        ("llama", "intermediate_size", 384),
        ("llama", "intermediate_size", 1024),
        ("llama", "vocab_size", 200),
        ("llama", "num_hidden_layers", 1),
        ("phi3", "intermediate_size", 256),
        ("qwen3", "hidden_size", 512),
        ("qwen3", "num_key_value_heads", 4),
        ("qwen3", "num_attention_heads", 2),
        ("qwen3_moe", "moe_intermediate_size", 256),
        ("qwen3_moe", "num_experts", 2),
        ("qwen2_moe", "shared_expert_intermediate_size", 128),
        ("mixtral", "intermediate_size", 128),
    ],
)
@pytest.mark.parametrize("scheme", ["w4a16", "gptq"])
def test_the_tensors_overrule_a_wrong_size(model_type, key, wrong, scheme, tmp_path):
    right = family_config(model_type)
    folder = write_checkpoint(tmp_path / "m", right, scheme)
    with edit_json(folder / "config.json") as config:
        config[key] = wrong
    [finding] = faults(folder)
    assert (finding.code, key in finding.message) == ("config-contradicts-tensors", True)
    repack.fix(folder, tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_bytes())[key] == right[key]


def test_a_head_count_that_two_edits_would_explain_is_not_guessed(tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama())
    with edit_json(folder / "config.json") as config:
        config["num_key_value_heads"] = 4
    [finding] = faults(folder)
    assert (finding.code, finding.needs) == ("wrong-shape", ())
    assert "num_key_value_heads" in finding.message
