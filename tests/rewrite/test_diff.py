"""`diff` never says that two checkpoints are the same if they compute otherwise."""

import numpy as np
import pytest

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
        ({"final_logit_softcapping": None}, {}, "final_logit_softcapping"),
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
