import codecs
import json
import shutil

import pytest

import repack
from tests.support.editing import edit_json, edit_quantization, edit_tensors, suit_transformers_4
from tests.support.faults import INDEX, SHARD_2, SHARD_3
from tests.support.findings import assert_repaired, faults, sole_fault
from tests.support.folders import CASES, RECORDED, add_mistral_copy, make_folder
from tests.support.synthetic import llama, write_checkpoint


@pytest.fixture
def sharded(copy):
    return copy("ct-w4a16-sharded")


def test_pointers_in_place_of_every_shard_are_one_finding(sharded):
    for path in sharded.glob("*.safetensors"):
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    sole_fault(sharded, "unreadable-file", "error", "Git LFS", SHARD_3)


@pytest.mark.parametrize(
    ("name", "severity"),
    [
        (SHARD_2, "error"),
        (INDEX, "error"),
        ("config.json", "error"),
        ("tokenizer.json", "error"),
        ("tokenizer_config.json", "error"),
        ("generation_config.json", "warning"),
    ],
)
@pytest.mark.parametrize("length", [0, 40])
def test_a_file_that_was_cut_short_is_one_finding(name, severity, length, sharded):
    (sharded / name).write_bytes((sharded / name).read_bytes()[:length])
    finding = sole_fault(sharded, "unreadable-file", severity, name)
    assert bool(finding.needs) == (name == INDEX)


@pytest.mark.parametrize("name", [INDEX, "tokenizer.json", "tokenizer_config.json"])
def test_a_byte_order_mark_is_found_and_removed(name, sharded):
    (sharded / name).write_bytes(codecs.BOM_UTF8 + (sharded / name).read_bytes())
    sole_fault(sharded, "byte-order-mark", "error", name)
    assert_repaired(sharded)


def test_shards_without_an_index(sharded):
    (sharded / INDEX).unlink()
    sole_fault(sharded, "weight-file-names", "warning", INDEX, skip=())
    (sharded / SHARD_3).unlink()
    sole_fault(sharded, "missing-shard", "error", SHARD_3, skip=())


def test_an_index_that_leaves_out_a_shard(sharded):
    with edit_json(sharded / INDEX) as index:
        index["weight_map"] = {k: v for k, v in index["weight_map"].items() if v != SHARD_3}
    sole_fault(sharded, "stale-index", "error", SHARD_3)
    assert_repaired(sharded)


def test_an_index_that_gives_the_wrong_shard(sharded):
    with edit_json(sharded / INDEX) as index:
        index["weight_map"]["model.embed_tokens.weight"] = SHARD_3
    sole_fault(sharded, "stale-index", "warning", "embed_tokens")
    assert_repaired(sharded)


@pytest.mark.parametrize("path", ["/elsewhere/model.safetensors", "..\\model.safetensors"])
def test_no_kind_of_path_leads_out_of_the_folder(path, sharded):
    with edit_json(sharded / INDEX) as index:
        index["weight_map"]["model.norm.weight"] = path
    sole_fault(sharded, "index-leaves-folder", "error", path)


def test_an_index_entry_for_a_tensor_that_is_not_needed(sharded):
    with edit_json(sharded / INDEX) as index:
        index["weight_map"]["model.layers.0.self_attn.rotary_emb.inv_freq"] = SHARD_3
    sole_fault(sharded, "stale-index", "warning", "inv_freq")
    assert_repaired(sharded)


@pytest.mark.parametrize("suffix", ["layernorm.weight", "weight_packed", "weight_scale"])
def test_a_lost_tensor_is_found_without_an_architecture(suffix, sharded):
    with edit_json(sharded / "config.json") as config:
        config["model_type"] = "new"
        config["n_layer"] = config.pop("num_hidden_layers")
    with edit_tensors(sharded, SHARD_2) as tensors:
        name = next(name for name in tensors if name.endswith(suffix))
        del tensors[name]
    module = name.rpartition(".")[0]
    sole_fault(sharded, "missing-tensor", "error", module, skip=["unknown-architecture"])


def test_a_tensor_in_two_shards(sharded):
    with edit_tensors(sharded, SHARD_2) as second, edit_tensors(sharded, SHARD_3) as third:
        name = next(iter(second))
        third[name] = second[name]
    sole_fault(sharded, "duplicate-tensor", "error", name, SHARD_2, SHARD_3)


def test_a_single_file_that_shadows_the_index(sharded):
    shutil.copyfile(sharded / SHARD_2, sharded / "model.safetensors")
    sole_fault(sharded, "weight-file-names", "warning", skip=())


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_half_a_checkpoint(name, copy):
    folder = copy("ct-w8a8-int")
    (folder / name).unlink()
    sole_fault(folder, "missing-file", "error")


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (["pytorch_model.bin"], "pytorch_model.bin"),
        (["model-q4.gguf"], "GGUF"),
        (["model.gguf"], "does not support the quantization method 'gguf'"),
        (["adapter_model.safetensors", "adapter_config.json"], "LoRA"),
    ],
)
def test_foreign_weights_are_named_and_incomplete(files, named, copy):
    folder = copy("ct-w8a8-int")
    (folder / "model.safetensors").rename(folder / files[0])
    for name in files[1:]:
        (folder / name).write_text("{}")
    sole_fault(folder, "unknown-format", "warning", named)
    assert repack.check(folder, depth="weights").verdict == "incomplete"


def test_a_new_architecture_may_name_its_fp8_scales_otherwise(copy):
    folder = copy("fp8-block-scale-inv")
    with edit_json(folder / "config.json") as config:
        config["model_type"] = "new"
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.replace("weight_scale_inv", "scale")] = tensors.pop(name)
    assert [finding for finding in faults(folder) if finding.severity == "error"] == []


def test_rotations_of_the_cache_are_named_and_incomplete(copy):
    folder = copy("ct-w8a8-int")
    assert faults(folder) == []
    with edit_quantization(folder) as quantization:
        rotation = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "k_cache"}]}
        quantization["transform_config"] = {"config_groups": {"R3": rotation}}
    sole_fault(folder, "unknown-format", "warning", "k_cache")
    assert repack.check(folder, depth="weights").verdict == "incomplete"


@pytest.mark.parametrize("case", CASES)
def test_it_passes_the_folders_that_real_vllm_loads_and_fix_cures_the_rest(case, tmp_path):
    folder = make_folder(case, tmp_path)
    report = repack.check(folder, depth="weights", gpu="a100")
    if json.loads(RECORDED.read_text())[case]:
        assert report.verdict == "pass"
    else:
        [error] = report.outcome.errors
        assert error.code in ("stray-weight-file", "weight-file-names")
        assert "repack fix" in error.remedy
    out = repack.fix(folder, tmp_path / "out", gpu="a100").out
    assert repack.check(out, depth="weights", gpu="a100").verdict == "pass"
    assert repack.diff(folder, out).same


@pytest.mark.parametrize(
    ("case", "engine", "verdict"),
    [
        ("one-shard-below", "vllm==0.34.0", "fail"),
        ("one-shard-below", "vllm==0.36.0", "pass"),
        ("consolidated-below", "vllm==0.11.2", "pass"),
    ],
)
def test_the_choice_of_files_follows_the_release(case, engine, verdict, tmp_path):
    folder = suit_transformers_4(make_folder(case, tmp_path))
    assert repack.check(folder, depth="headers", engine=engine, gpu="a100").verdict == verdict


def test_mistrals_own_copy_beside_float_weights_is_not_known(tmp_path):
    folder = write_checkpoint(tmp_path / "model", llama(), "dense")
    add_mistral_copy(folder)
    report = repack.check(folder, depth="weights")
    assert [each.code for each in report.outcome.unknowns] == ["stray-weight-file"]
    assert report.verdict == "incomplete"
    out = repack.fix(folder, tmp_path / "out").out
    assert (out / "consolidated.safetensors.unused").exists()
