import json
import shutil

import numpy as np
import pytest

import repack
from tests.support.editing import copy_checkpoint, drop_all, edit_json, edit_tensors
from tests.support.faults import CASES
from tests.support.files import config_of
from tests.support.paths import CHECKPOINTS

DOWN = "model.layers.0.mlp.down_proj"
# These store other values than the fixture that they were made from.
OTHER_WEIGHTS = ("float-layer-not-ignored", "three-of-four-nonzero")
LOSSY = {"fused-group-partly-float": "3 modules|2 modules", "kv-scales-zero": "KV-cache scheme"}


def cases(keep):
    return pytest.mark.parametrize("case", [*filter(keep, CASES)], ids=lambda case: case.name)


@cases(lambda case: case.exact)
def test_an_exact_repair_gives_back_the_producers_weights(case, tmp_path):
    source = case.write(tmp_path)
    result = repack.fix(source, tmp_path / "out")
    assert result.exact
    assert result.steps
    report = repack.check(tmp_path / "out", depth="weights")
    assert report.verdict == "pass"
    assert case.code not in [finding.code for finding in report.findings]
    original = source if case.name in OTHER_WEIGHTS else CHECKPOINTS / case.source
    assert not repack.diff(original, tmp_path / "out").differences


@cases(lambda case: not (case.warns or case.exact))
def test_other_damage_is_refused(case, tmp_path):
    with pytest.raises(repack.FixRefusedError, match=LOSSY.get(case.name)):
        repack.fix(case.write(tmp_path), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@cases(lambda case: case.name in LOSSY)
def test_some_damage_has_a_lossy_way_out(case, tmp_path):
    assert not repack.fix(case.write(tmp_path), tmp_path / "out", allow_lossy=True).exact


def test_a_deleted_config_is_rebuilt_only_from_evidence(tmp_path):
    source = copy_checkpoint("ct-fp8-block", tmp_path / "source")
    (source / "recipe.yaml").unlink()
    with edit_json(source / "config.json") as config:
        del config["quantization_config"]
    with pytest.raises(repack.FixRefusedError, match=r"recipe\.yaml"):
        repack.fix(source, tmp_path / "out")
    repack.fix(source, tmp_path / "out", base=CHECKPOINTS / "ct-fp8-block")
    assert repack.diff(CHECKPOINTS / "ct-fp8-block", tmp_path / "out").same


def test_a_side_config_moves_into_the_config(tmp_path):
    source = copy_checkpoint("gptq-v1-w4-zero-wrap", tmp_path / "source")
    with edit_json(source / "config.json") as config:
        del config["quantization_config"]
    repack.fix(source, tmp_path / "out")
    assert "quantization_config" in config_of(tmp_path / "out")
    assert repack.diff(CHECKPOINTS / "gptq-v1-w4-zero-wrap", tmp_path / "out").same


def test_the_base_gives_back_lost_tensors_files_and_end_tokens(tmp_path):
    base = tmp_path / "base"
    repack.fix(CHECKPOINTS / "ct-w4a16-g128-sym", base, format="dense")
    (base / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    source = copy_checkpoint("ct-w4a16-g128-sym", tmp_path / "source")
    drop_all(source, "model.norm.weight")
    for name in ("config.json", "generation_config.json"):
        with edit_json(source / name) as config:
            config["eos_token_id"] = 7
    with pytest.raises(repack.FixRefusedError, match=r"model\.norm"):
        repack.fix(source, tmp_path / "out")

    repack.fix(source, tmp_path / "out", base=base)
    difference = repack.diff(CHECKPOINTS / "ct-w4a16-g128-sym", tmp_path / "out")
    assert list(difference.to_dict()["settings"]) == ["chat_template"]
    assert difference.differences == {}
    assert (tmp_path / "out" / "chat_template.jinja").exists()
    assert (
        json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"] == 188
    )
    assert str(tmp_path) not in (tmp_path / "out" / "repack.json").read_text()


def test_a_scale_is_never_invented_even_with_a_base(tmp_path):
    source = copy_checkpoint("ct-fp8-static-tensor", tmp_path / "source")
    drop_all(source, "down_proj.weight_scale")
    base = shutil.copytree(CHECKPOINTS / "ct-fp8-dynamic-channel", tmp_path / "base")
    with pytest.raises(repack.FixRefusedError, match="weight_scale"):
        repack.fix(source, tmp_path / "out", base=base, allow_lossy=True)


def test_an_act_order_flag_on_ordered_columns_is_cleared_exactly(tmp_path):
    source = copy_checkpoint("gptq-v1-w4-desc-act", tmp_path / "source")
    with edit_tensors(source) as tensors:
        for name, index in tensors.items():
            if name.endswith("g_idx") and DOWN not in name:
                index[:] = np.sort(index)
    result = repack.fix(source, tmp_path / "out")
    assert result.exact
    assert any("Fold the act-order of 1 MLP" in step.text for step in result.steps)
    assert config_of(tmp_path / "out")["quantization_config"]["desc_act"] is False


def test_a_group_index_out_of_range_is_not_mended_and_does_not_stop_inspect(tmp_path):
    source = copy_checkpoint("gptq-v1-w4-desc-act", tmp_path / "source")
    with edit_tensors(source) as tensors:
        tensors["model.layers.0.mlp.down_proj.g_idx"][0] = 99
    assert "runs" not in {cell.status for cell in repack.inspect(source).cells}
    with pytest.raises(repack.FixRefusedError, match="g_idx"):
        repack.fix(source, tmp_path / "out", allow_lossy=True)
