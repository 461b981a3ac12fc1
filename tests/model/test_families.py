import json

import pytest
from safetensors import safe_open

import repack
from tests.support import findings
from tests.support.architectures import CASES
from tests.support.editing import edit_json, edit_tensors
from tests.support.families import (
    FAMILIES,
    WRAPPERS,
    family_config,
    save_with_transformers,
    wrapper_config,
)
from tests.support.networks import save_network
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
    shapes = {name: slot.blueprint.shape for name, slot in architecture.vectors.items()}
    for name, slot in architecture.matrices.items():
        blueprint = slot.blueprint
        shape = blueprint.shape[::-1] if blueprint.spec.kind == "Conv1D" else blueprint.shape
        if blueprint.spec.name.endswith(".{e}"):
            shapes[name.rpartition(".")[0]] = (blueprint.experts, *shape)
        elif slot.role != "head" or architecture.stores_head:
            shapes[f"{name}.weight"] = shape
    return shapes


def faults(folder):
    return findings.faults(folder, skip=NO_TOKENIZER)


@pytest.mark.parametrize(("model_type", "changes"), VARIANTS, ids=str)
def test_the_expected_tensors_are_those_that_transformers_saves(model_type, changes, tmp_path):
    save_with_transformers(tmp_path, family_config(model_type, **SMALL | changes))
    architecture = repack.load(tmp_path / "config.json").architecture
    assert expected_shapes(architecture) == stored_shapes(tmp_path)
    assert faults(tmp_path) == []


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_text_model_is_found_inside_a_wrapper(model_type, tmp_path):
    save_with_transformers(tmp_path, wrapper_config(model_type))
    architecture = repack.load(tmp_path).architecture
    assert len(expected_shapes(architecture)) == len(stored_shapes(tmp_path))
    assert faults(tmp_path) == []

    lost = f"{architecture.naming.text}layers.1.mlp.up_proj"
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


def test_a_tower_under_the_names_of_transformers_5(tmp_path):
    save_with_transformers(tmp_path, wrapper_config("gemma3"))
    skip = NO_TOKENIZER - {"vision-tower-names"}
    findings.sole_fault(tmp_path, "vision-tower-names", "error", skip=skip)
    out = repack.fix(tmp_path, tmp_path.with_name(f"{tmp_path.name}-fixed")).out
    assert "vision_tower.vision_model.post_layernorm.bias" in stored_shapes(out)
    assert findings.faults(out, skip=skip) == []


@pytest.mark.parametrize("model_type", CASES)
def test_any_architecture_has_the_tensors_that_transformers_saves(model_type, tmp_path):
    save_network(tmp_path, model_type, **CASES[model_type])
    model = repack.load(tmp_path)
    stored = {
        model.renamed.get(name, name): shape for name, shape in stored_shapes(tmp_path).items()
    }
    for name, stack in model.stacks.items():
        experts, *sides = stored.pop(stack.float_name)
        is_turned = model_type == "qwen3_vl_moe"  # a new one is saved unlike the published ones
        stored[name] = (experts, *(sides[::-1] if is_turned else sides))
    assert expected_shapes(model.architecture) == stored

    lost = next(
        name for name in stored_shapes(tmp_path) if ".0." in name and name not in model.renamed
    )
    with edit_tensors(tmp_path) as tensors:
        del tensors[lost]
    assert "missing-module" in {finding.code for finding in faults(tmp_path)}


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "gemma4_text", "nemotron_h", "glm4_moe"])
@pytest.mark.parametrize("tp", [1, 3, 8])
def test_a_lone_config_gets_its_folders_answer(model_type, tp, tmp_path):
    save_network(tmp_path, model_type, **CASES[model_type])
    folder, lone = (
        repack.check(path, tp=tp, depth="headers") for path in (tmp_path, tmp_path / "config.json")
    )
    assert [f.message for f in lone.findings] == [
        f.message for f in folder.findings if f.code not in NO_TOKENIZER
    ]
    assert (lone.verdict == "pass") == (tp == 1)


def test_a_class_that_the_table_lacks_is_built_on_the_meta_device(tmp_path, monkeypatch):
    save_with_transformers(tmp_path, family_config("qwen3", **SMALL))
    monkeypatch.setattr("repack.model.classes.MODEL_CLASSES", {})
    assert repack.check(tmp_path / "config.json").verdict == "incomplete"
    assert faults(tmp_path) == []
    with edit_tensors(tmp_path) as tensors:
        del tensors["model.layers.1.self_attn.q_norm.weight"]
    assert [f.code for f in faults(tmp_path) if f.severity == "error"] == ["missing-module"]


def test_a_vendors_own_code_is_incomplete_and_still_scanned_and_converted(tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(), "awq")
    with edit_json(folder / "config.json") as config:
        config |= {"model_type": "internlm3", "architectures": ["InternLM3ForCausalLM"]}
        config["auto_map"] = {"AutoConfig": "configuration.Config"}
    (folder / "configuration.py").write_text("")
    report = repack.check(folder, depth="weights", trust_remote_code=True)
    assert report.verdict == "incomplete"
    out = repack.fix(
        folder, tmp_path / "out", format="compressed-tensors", trust_remote_code=True
    ).out
    assert repack.diff(folder, out).same

    with edit_tensors(folder) as tensors:
        tensors["model.norm.weight"][3] = float("nan")
    assert "non-finite-weight" in {finding.code for finding in faults(folder)}


@pytest.mark.parametrize("name", ["Qwen3Model", "Qwen3ForSequenceClassification"])
def test_a_model_that_predicts_no_tokens_needs_no_head(name, tmp_path):
    save_with_transformers(tmp_path, family_config("qwen3", architectures=[name], **SMALL))
    assert faults(tmp_path) == []


@pytest.mark.parametrize("wrong", ["language_model.language_model.", "_orig_mod.language_model."])
def test_a_mangled_prefix_is_named_and_mended(wrong, tmp_path):
    folder = write_checkpoint(tmp_path / "m", wrapper_config("qwen3_vl"), "w4a16")
    right = stored_shapes(folder)
    rename(folder, {"language_model.": wrong})
    assert [finding.code for finding in faults(folder)] == ["misnamed-tensor"]
    assert stored_shapes(repack.fix(folder, tmp_path / "out").out) == right


def test_a_draft_model_that_borrows_a_model_type_is_not_called_damaged(tmp_path):
    folder = write_checkpoint(tmp_path / "m", llama(), "dense")
    with edit_json(folder / "config.json") as config:
        config["architectures"] = ["LlamaForCausalLMEagle3"]
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.replace("model.layers.0", "midlayer")] = tensors.pop(name)
    assert [finding.code for finding in faults(folder)] == ["unknown-architecture"]


def test_multi_token_prediction_layers_may_be_there_or_not(tmp_path):
    config = family_config("deepseek_v3", num_hidden_layers=3)
    folder = write_checkpoint(tmp_path / "m", config, "fp8-block")
    with edit_json(folder / "config.json") as config:
        config |= {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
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
