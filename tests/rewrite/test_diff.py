"""`diff` never says that two checkpoints are the same if they compute otherwise."""

import json
import shutil
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers

import repack
from tests.support.editing import copy_checkpoint, edit_json, edit_tensors
from tests.support.families import save_with_transformers, wrapper_config
from tests.support.paths import CHECKPOINTS
from tests.support.synthetic import llama, write_checkpoint

SYMMETRIC = "ct-w4a16-g128-sym"


def edited_pair(tmp_path, first, second):
    folders = [copy_checkpoint(SYMMETRIC, tmp_path / name) for name in "ab"]
    for folder, changes in zip(folders, (first, second), strict=True):
        with edit_json(folder / "config.json") as config:
            config |= changes
    return folders


@pytest.mark.parametrize(
    ("first", "second", "setting"),
    [
        ({}, {"sliding_window": 16}, "sliding_window"),
        ({"final_logit_softcapping": 30.0}, {}, "final_logit_softcapping"),
        ({}, {"architectures": ["GemmaForCausalLM"]}, "architectures"),
        ({}, {"intermediate_size": 64}, "intermediate_size"),
        ({}, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({}, {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"audio_config": {"eps": 1}}, {"audio_config": {"eps": 2}}, "audio_config.eps"),
    ],
)
def test_a_setting_differs_even_if_one_side_leaves_it_out(first, second, setting, tmp_path):
    tie = {"tie_word_embeddings": False}
    a, b = edited_pair(tmp_path, tie | first, tie | second)
    for folder in (a, b):
        with edit_tensors(folder) as tensors:
            tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
    result = repack.diff(a, b)
    assert not result.same
    assert list(result.to_dict()["settings"]) == [setting]


def test_what_newer_writers_spell_out_is_no_difference(tmp_path):
    usual = {"partial_rotary_factor": 1.0, "layer_types": ["full_attention"], "pad_token_id": 3}
    usual |= {"use_sliding_window": False, "sliding_window": 4096, "transformers_version": "9"}
    assert repack.diff(*edited_pair(tmp_path, {}, usual)).same


def test_dropping_activation_quantization_differs_though_no_weight_is_rounded(tmp_path):
    source = write_checkpoint(tmp_path / "source", llama(torch_dtype="float32"), "ct-fp8")
    repack.fix(source, tmp_path / "dense", format="dense")
    result = repack.diff(source, tmp_path / "dense")
    assert not result.same
    assert "activations are quantized differently" in repr(result).replace("\n    ", " ")


def test_tensors_whose_names_differ_only_in_a_wrapper_are_each_compared(tmp_path):
    a, b = edited_pair(tmp_path, {}, {})
    for folder, value in ((a, 1), (b, 2)):
        with edit_tensors(folder) as tensors:
            tensors |= {"extra.gain": np.float32([value]), "model.extra.gain": np.float32([1])}
    assert list(repack.diff(a, b).differences) == ["extra.gain"]


def test_a_misshapen_activation_scale_is_a_difference(tmp_path):
    copy = copy_checkpoint("fp8-static-tensor", tmp_path / "copy")
    with edit_tensors(copy) as tensors:
        tensors["model.layers.0.mlp.up_proj.input_scale"] = np.float32([1, 2])
    result = repack.diff(CHECKPOINTS / "fp8-static-tensor", copy)
    assert list(result.differences) == ["model.layers.0.mlp.up_proj"]


def test_a_nan_is_a_difference_with_no_size(tmp_path):
    a, b = edited_pair(tmp_path, {}, {})
    with edit_tensors(b) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight_scale"][0, 0] = np.nan
    [found] = repack.diff(a, b).to_dict()["differences"]
    assert "NaN" in found["reason"]
    assert found["relative_error"] is None


def test_a_tied_head_is_found_under_any_wrapper(tmp_path):
    save_with_transformers(tmp_path / "tied", wrapper_config("idefics3", tie_word_embeddings=True))
    save_with_transformers(tmp_path / "untied", wrapper_config("idefics3"))
    differences = repack.diff(tmp_path / "tied", tmp_path / "untied").differences
    assert differences["lm_head"].reason == "values differ"


def logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        return model(torch.arange(3, 43)[None]).logits


ROPE = {"rope_type": "default", "rope_theta": 1e4}
BOTH_THETAS = {"rope_theta": 1e4, "rope_parameters": ROPE}
GONE = object()


@pytest.mark.parametrize(
    ("model_type", "first", "second"),
    [
        ("llama", BOTH_THETAS, {"rope_parameters": ROPE | {"rope_theta": 10.0}}),
        ("llama", {"rope_parameters": ROPE}, {"rope_parameters": GONE, "rope_theta": 1e4}),
        ("llama", {"rope_parameters": ROPE}, {"rope_parameters": GONE}),
        ("llama", {"attention_bias": True}, {"attention_bias": False}),
        ("llama", {}, {"num_hidden_layers": 1}),
        ("llama", {"rms_norm_eps": 1e-6}, {"rms_norm_eps": GONE, "hidden_act": GONE}),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, {"layer_types": GONE}),
        ("gemma2", {}, {"layer_types": GONE}),
        ("gemma2", {"final_logit_softcapping": None}, {"final_logit_softcapping": GONE}),
        (
            "glm4",
            {"partial_rotary_factor": 1.0},
            {"partial_rotary_factor": GONE, "rope_parameters": GONE},
        ),
    ],
)
def test_it_is_the_same_just_when_transformers_logits_are(model_type, first, second, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "pad_token_id": 0}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2} | ({"sliding_window": 8} if model_type == "gemma2" else {})
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | deepcopy(first))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    a, b = tmp_path / "a", tmp_path / "b"
    model.save_pretrained(a)
    with edit_json(a / "config.json") as stated:
        stated |= first
    shutil.copytree(a, b)
    changed = {key: value for key, value in (stated | second).items() if value is not GONE}
    (b / "config.json").write_text(json.dumps(changed))
    assert repack.diff(a, b).same == torch.equal(logits(a), logits(b))


def test_a_config_that_declares_absent_biases_is_not_the_same(tmp_path):
    a = write_checkpoint(tmp_path / "a", llama())
    b = shutil.copytree(a, tmp_path / "b")
    with edit_json(b / "config.json") as config:
        config["attention_bias"] = True
    assert [*repack.diff(a, b).settings] == ["attention_bias"]


def reverse_vocabulary(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    tokens = list(vocabulary)[8:]
    vocabulary |= dict(zip(tokens, map(vocabulary.get, reversed(tokens)), strict=True))


@pytest.mark.parametrize(
    ("file", "change", "setting"),
    [
        ("tokenizer.json", reverse_vocabulary, "tokenizer.vocabulary"),
        ("tokenizer.json", lambda t: t.update(normalizer={"type": "Lowercase"}), "normalizer"),
        ("tokenizer_config.json", lambda c: c.update(eos_token="a"), "tokenizer.eos_token"),
        ("tokenizer_config.json", lambda c: c.update(chat_template="{{ 1 }}"), "chat_template"),
        ("generation_config.json", lambda c: c.update(eos_token_id=[9]), "eos_token_id"),
        ("generation_config.json", lambda c: c.update(temperature=9.0), "temperature"),
        ("tokenizer.json", lambda _: None, None),
        ("tokenizer_config.json", lambda c: c.update(model_max_length=99), None),
    ],
)
def test_tokenizers_templates_and_generation_settings_are_compared(file, change, setting, tmp_path):
    a, b = edited_pair(tmp_path, {}, {})
    with edit_json(b / file) as content:
        change(content)
    result = repack.diff(a, b)
    assert result.same == (setting is None)
    assert (setting or "") in " ".join(result.to_dict()["settings"])


def test_a_template_is_the_same_in_either_file_and_remote_code_is_compared_unrun(tmp_path):
    remote = {"model_type": "new", "auto_map": {"AutoConfig": "code.Config"}}
    a, b = edited_pair(tmp_path, {}, {})
    (a / "chat_template.jinja").write_text("{{ messages }}")
    with edit_json(b / "tokenizer_config.json") as config:
        config["chat_template"] = "{{ messages }}"
    assert repack.diff(a, b).same
    a, b = edited_pair(tmp_path / "remote", remote, remote | {"rms_norm_eps": 0.5})
    for folder in (a, b):
        (folder / "code.py").write_text(f"raise SystemExit({folder.name!r})")
    assert set(repack.diff(a, b).to_dict()["settings"]) == {"rms_norm_eps", "code.py"}


def test_neither_a_fix_nor_its_diff_imports_transformers(tmp_path):
    code = "import repack, sys; a, b = sys.argv[1:]; repack.fix(a, b, tp=2, gpu='a100')\n"
    code += "assert repack.diff(a, b).same and 'transformers' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", code, CHECKPOINTS / SYMMETRIC, tmp_path / "out"], check=True
    )
