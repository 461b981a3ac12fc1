import shutil

import numpy as np
import pytest

import repack
from tests.support.editing import BF16, drop_all, edit_json, edit_tensors
from tests.support.families import family_config
from tests.support.faults import ATTN
from tests.support.findings import assert_repaired, faults, sole_fault
from tests.support.paths import CHECKPOINTS
from tests.support.synthetic import write_checkpoint


def write_pair(parent, config):
    folder = write_checkpoint(parent / "w4a16", config)
    return folder, repack.fix(folder, parent / "dense", format="dense").out


@pytest.fixture
def pair(tmp_path):
    folder, base = write_pair(tmp_path, family_config("qwen2", rope_theta=1e6))
    assert faults(folder, base=base) == []
    return folder, base


@pytest.mark.parametrize(
    ("name", "severity"), [("generation_config.json", "warning"), ("tokenizer.json", "error")]
)
def test_a_lost_file_is_copied(name, severity, pair):
    folder, base = pair
    (folder / name).unlink()
    sole_fault(folder, "lost-file", severity, name, base=base)
    assert (assert_repaired(folder, base=base) / name).read_bytes() == (base / name).read_bytes()


def test_a_chat_template_is_lost_only_if_no_file_has_it(pair):
    folder, base = pair
    with edit_json(base / "tokenizer_config.json") as config:
        config["chat_template"] = "{{ messages }}"
    sole_fault(folder, "lost-file", "warning", "chat_template", base=base)
    assert_repaired(folder, base=base)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert faults(folder, base=base) == []


@pytest.mark.parametrize("name", ["lm_head.weight", "model.norm.weight", f"{ATTN}.k_proj.bias"])
def test_a_float_tensor_is_copied_unless_the_norms_were_rewritten(name, pair):
    folder, base = pair
    drop_all(folder, name)
    sole_fault(folder, "missing-module", "error", base=base)
    assert_repaired(folder, base=base)
    with edit_tensors(folder) as tensors:
        tensors["model.layers.1.input_layernorm.weight"] *= 2
    needs = {finding.code: finding.needs for finding in faults(folder, base=base)}
    assert needs == {"missing-module": (), "rescaled-module": ()}


def test_a_lost_draft_layer_is_a_warning(tmp_path):
    folder, base = write_pair(tmp_path, family_config("qwen2"))
    for each in (folder, base):
        with edit_json(each / "config.json") as config:
            config |= {
                "model_type": "seed_oss",
                "architectures": ["SeedOssForCausalLM"],
                "head_dim": 64,
            }
    with edit_tensors(base) as tensors:
        tensors["model.mtp_layers.0.norm.weight"] = tensors["model.norm.weight"]
    sole_fault(folder, "lost-tensor", "warning", "mtp_layers.0.norm", base=base)
    assert_repaired(folder, base=base)


def test_a_dropped_setting_is_restored_and_a_changed_one_is_not(pair):
    folder, base = pair
    with edit_json(folder / "config.json") as config:
        del config["rope_theta"]
    sole_fault(folder, "changed-setting", "warning", "rope_theta", base=base)
    assert_repaired(folder, base=base)
    with edit_json(folder / "config.json") as config:
        config["rope_theta"] = 5e5
    assert sole_fault(folder, "changed-setting", "warning", base=base).needs == ()


def test_the_newer_spelling_of_rope_is_no_change(pair):
    folder, base = pair
    with edit_json(base / "config.json") as config:
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    assert faults(folder, base=base) == []


def test_end_tokens_change_only_with_a_base(pair):
    folder, base = pair
    for name in ("config.json", "generation_config.json"):
        with edit_json(folder / name) as config:
            config["eos_token_id"] = 7
    assert sole_fault(folder, "end-tokens", "warning").needs == ()
    assert_repaired(folder, base=base)


def test_swapped_arguments_are_told(pair):
    folder, base = pair
    assert faults(base, base=folder) == []
    with edit_tensors(base) as tensors:
        for name in (name for name in tensors if name.endswith("_proj.weight")):
            noise = np.random.default_rng(0).normal(0, 0.002, tensors[name].shape)
            tensors[name] = (tensors[name] + noise).astype(BF16)
    sole_fault(base, "wrong-base", "warning", "swapped", base=folder)


def test_a_base_of_another_size_leaves_the_check_incomplete(pair):
    folder, _ = pair
    (folder / "generation_config.json").unlink()
    other = CHECKPOINTS / "ct-w8a8-int"
    assert (
        sole_fault(folder, "wrong-base", "warning", "hidden_size", base=other).verdict
        == "incomplete"
    )


@pytest.mark.parametrize("offset", [0, 1], ids=["as the bug did", "correctly"])
def test_smoothing_a_norm_that_adds_one(offset, tmp_path):
    base = write_checkpoint(tmp_path / "base", family_config("gemma2"), "dense")
    folder = shutil.copytree(base, tmp_path / "smoothed")
    factors = np.random.default_rng(0).uniform(0.5, 2, 256).astype(np.float32)
    norm = "model.layers.0.input_layernorm.weight"
    with edit_tensors(folder) as tensors:
        tensors[norm] = ((tensors[norm].astype("f4") + offset) / factors - offset).astype(BF16)
        for name in (f"{ATTN}.{part}_proj.weight" for part in "qkv"):
            tensors[name] = (tensors[name].astype("f4") * factors).astype(BF16)
    found = [(finding.code, finding.modules) for finding in faults(folder, base=base)]
    assert found == ([] if offset else [("smoothed-offset-norm", (norm,))])


@pytest.mark.parametrize("levels", [7, 15, 255])
@pytest.mark.parametrize("spread", [0, 0.1, 1])
def test_a_smoothed_model_that_lost_every_norm_does_not_get_the_bases(spread, levels, tmp_path):
    folder = write_checkpoint(tmp_path / "model", family_config("qwen2"), "dense")
    base = shutil.copytree(folder, tmp_path / "base")
    with edit_tensors(folder) as tensors:  # rounded as a quantizer would, to this many levels
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            step = np.abs(tensors[name].astype("f4")).max(axis=1, keepdims=True) / (levels / 2)
            tensors[name] = (np.round(tensors[name].astype("f4") / step) * step).astype(BF16)
    drop_all(folder, "norm.weight")
    factors = np.exp(spread * np.random.default_rng(0).standard_normal(256)).astype("f4")
    with edit_tensors(base) as tensors:  # the same as smoothing the model by the inverse
        for name, by in {"self_attn.q_proj": factors, "input_layernorm": 1 / factors}.items():
            name = f"model.layers.1.{name}.weight"
            tensors[name] = (tensors[name].astype("f4") * by).astype(BF16)
    assert bool(sole_fault(folder, "missing-module", "error", base=base).needs) == (spread == 0)


def test_a_tokenizer_that_lost_its_merges_or_its_order_fails_from_the_headers(pair):
    folder, base = pair
    with edit_json(base / "tokenizer.json") as tokenizer:
        pieces = tokenizer["model"]
        pieces["vocab"]["ab"] = pieces["vocab"].pop(list(pieces["vocab"])[-1])
        pieces["merges"] = ["a b"]

    def copy_with(**changes):
        shutil.copyfile(base / "tokenizer.json", folder / "tokenizer.json")
        with edit_json(folder / "tokenizer.json") as copy:
            copy["model"] |= changes

    copy_with(merges=[["a", "b"]])
    assert faults(folder, "headers", base=base) == []
    copy_with(merges=[])
    sole_fault(folder, "changed-tokenizer", "error", "1 merges", depth="headers", base=base)
    copy_with(vocab=pieces["vocab"] | {"a": pieces["vocab"]["b"], "b": pieces["vocab"]["a"]})
    sole_fault(folder, "changed-tokenizer", "error", "2 tokens other ids", base=base)
