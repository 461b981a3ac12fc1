import pytest

import repack
from repack.checkpoint.folder import is_own_file
from repack.checkpoint.source import is_hub_id, open_checkpoint
from tests.support.editing import copy_checkpoint, edit_json


@pytest.mark.parametrize("spelling", ["{}", "{}/", "~/my models/ct-nvfp4", "{}/model.safetensors"])
def test_a_folder_may_be_named_in_several_ways(tmp_path, monkeypatch, spelling):
    folder = copy_checkpoint("ct-nvfp4", tmp_path / "my models" / "ct-nvfp4")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert open_checkpoint(spelling.format(folder)).store.folder == folder


@pytest.mark.parametrize(
    "typo", ["models/lama", "./a/b", "/a/b", "~/a", "a/b/c", "a/b/", "a/config.json", "a.json", ""]
)
def test_a_mistyped_path_is_not_a_hub_id(tmp_path, monkeypatch, typo):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    assert not is_hub_id(typo)
    with pytest.raises(repack.SourceError, match="no such file or folder"):
        open_checkpoint(typo)


def test_a_hub_id_is_an_owner_and_a_name():
    assert is_hub_id("Qwen/Qwen2.5-72B-Instruct-GPTQ-Int4")


def test_a_folder_with_no_model_says_so(tmp_path):
    (tmp_path / "notes.txt").write_text("nothing")
    with pytest.raises(repack.SourceError, match="holds no model"):
        repack.check(tmp_path)


def test_only_visible_files_and_cached_blobs_are_shared(tmp_path):
    folder, blob = tmp_path / "model", tmp_path / "blobs" / "ab" / ("0" * 64)
    for path in (blob, tmp_path / "key", folder / "a", folder / ".env", folder / ".git" / "b"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("content")
    links = {"cached": blob, "leak": "../key", "hidden": ".env", "alias": "a"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    assert [name for name in ("a", *links) if is_own_file(folder, name)] == ["a", "cached", "alias"]


def test_a_lone_config_is_read_with_the_quantization_config_beside_it(tmp_path):
    folder = copy_checkpoint("autogptq-w4-g64", tmp_path / "model")
    with edit_json(folder / "config.json") as config:
        config.pop("quantization_config", None)
    assert repack.load(folder / "config.json").method.raw == repack.load(folder).method.raw != {}
    (folder / "quantize_config.json").write_text("{")
    assert repack.check(folder / "config.json").verdict == "fail"
    (folder / "quantize_config.json").unlink()
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    assert repack.check(folder / "config.json").verdict != "pass"
