"""`fix` loses no weights, and copies nothing from outside its inputs."""

import shutil

import pytest

import repack
from repack.rewrite import run
from tests.support.editing import copy_checkpoint, edit_tensors, raw
from tests.support.files import fingerprint
from tests.support.folders import INDEX, LAST_SHARD, SHARDED, SINGLE, make_folder


@pytest.mark.parametrize(
    ("case", "kept"),
    [
        ("dense-head-below", "2_Dense/model.safetensors"),
        ("pickle-beside", "pytorch_model.bin"),
        ("unlisted-draft", "mtp.safetensors"),
        ("adapter-and-index", "adapter_model.safetensors"),
    ],
)
def test_other_weights_are_kept_and_vllm_loads_only_the_model(case, kept, tmp_path):
    source, out = make_folder(case, tmp_path), tmp_path / "out"
    result = repack.fix(source, out)
    assert fingerprint(out)[kept] == fingerprint(source)[kept]
    assert kept in " ".join(result.outcome.notes)
    assert repack.load(out).checkpoint.manifest.engine_weights == ["model.safetensors"]


@pytest.mark.parametrize("is_copy", [True, False])
def test_only_a_proven_copy_is_dropped(is_copy, tmp_path):
    source = copy_checkpoint(SHARDED, tmp_path / "source")
    shutil.copyfile(source / LAST_SHARD, source / "model.safetensors")
    with edit_tensors(source, "model.safetensors") as tensors:
        raw(tensors[max(tensors)])[-1] ^= not is_copy
    result = repack.fix(source, tmp_path / "out")
    assert result.outcome.left_behind == (["model.safetensors"] if is_copy else [])
    kept = fingerprint(tmp_path / "out").get("model.safetensors.unused")
    assert kept == (None if is_copy else fingerprint(source)["model.safetensors"])
    assert repack.diff(source, tmp_path / "out").same


@pytest.mark.parametrize("name", [LAST_SHARD, INDEX, "config.json", "tokenizer.json"])
def test_a_file_of_the_model_may_not_lead_out_of_the_source(name, tmp_path):
    source = copy_checkpoint(SHARDED, tmp_path / "source")
    (source / name).symlink_to((source / name).rename(tmp_path / "outside"))
    with pytest.raises(repack.UsageError, match=name):
        repack.fix(source, tmp_path / "out")


@pytest.mark.parametrize("name", ["merges.txt", "generation_config.json"])
def test_no_link_is_followed_out_of_the_base(name, tmp_path):
    source, base = (copy_checkpoint(SINGLE, tmp_path / each) for each in ("source", "base"))
    for path in (source / "tokenizer.json", source / name, base / name):
        path.unlink(missing_ok=True)
    (tmp_path / "outside").write_text('{"key": "private"}')
    (base / name).symlink_to(tmp_path / "outside")
    result = repack.fix(source, tmp_path / "out", base=base)
    assert fingerprint(tmp_path / "out").keys() & {name, "tokenizer.json"} == {"tokenizer.json"}
    assert name in " ".join(result.outcome.notes)


def test_the_safetensors_library_has_the_last_word(tmp_path, monkeypatch):
    def damaged_after_our_reading(checkpoint, read_model=run.read_model):
        with (checkpoint.store.folder / "model.safetensors").open("ab") as file:
            file.write(b"stray")
        return read_model(checkpoint)

    monkeypatch.setattr(run, "read_model", damaged_after_our_reading)
    with pytest.raises(repack.FixRefusedError, match="safetensors library cannot read"):
        repack.fix(copy_checkpoint(SINGLE, tmp_path / "source"), tmp_path / "out")


def test_fix_says_when_the_card_is_missing_or_has_gone_stale(tmp_path):
    source = copy_checkpoint("ct-w4a16-g128-sym", tmp_path / "source")
    assert "no model card" in repr(repack.fix(source, tmp_path / "bare"))
    (source / "README.md").write_text("Groups of 128.\n")
    assert "model card" not in repr(repack.fix(source, tmp_path / "same"))
    assert "now stale" in repr(repack.fix(source, tmp_path / "split", tp=2))
