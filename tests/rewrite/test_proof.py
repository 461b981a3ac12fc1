import numpy as np
import pytest

import repack
from repack.rewrite import run
from tests.support.editing import copy_checkpoint
from tests.support.files import config_of, flip_bit
from tests.support.paths import CHECKPOINTS
from tests.support.synthetic import llama, write_checkpoint

DOWN, K, O = (f"model.layers.0.{n}_proj" for n in ("mlp.down", "self_attn.k", "self_attn.o"))  # noqa: E741
ODD_HEADS = llama(
    hidden_size=384, num_attention_heads=6, num_key_value_heads=3, intermediate_size=384
)


def damage_after_writing(monkeypatch, name, byte):
    write = run.write_tasks

    def write_then_flip(tasks, folder, *arguments):
        write(tasks, folder, *arguments)
        flip_bit(repack.load(folder).checkpoint.tensors[name], byte)

    monkeypatch.setattr(run, "write_tasks", write_then_flip)


@pytest.mark.parametrize(
    ("scheme", "tensor", "byte"),
    [
        ("w4a16", f"{DOWN}.weight_packed", 1000),
        ("w4a16", f"{DOWN}.weight_packed", -1),  # in the padding
        ("w4a16", f"{O}.weight_packed", -1),  # in a zero head
        ("w4a16", f"{K}.weight_scale", 0),
        ("w4a16", f"{DOWN}.weight_scale", -2),  # over padding
        ("w4a16", "model.norm.weight", 4),
        ("w4a16", "model.embed_tokens.weight", 70_000),
        ("w4a16-asym", f"{DOWN}.weight_zero_point", 0),
        ("gptq", f"{K}.qweight", 77),
        ("awq", f"{DOWN}.qweight", 77),
        ("awq", f"{DOWN}.qzeros", 5),
        ("fp8", f"{DOWN}.input_scale", 0),
        ("fp8", f"{DOWN}.weight_scale", 0),
        ("nvfp4", f"{DOWN}.weight_global_scale", 1),
    ],
)
def test_a_planted_bit_stops_the_fix(scheme, tensor, byte, tmp_path, monkeypatch):
    source = write_checkpoint(tmp_path / "source", ODD_HEADS, scheme)
    damage_after_writing(monkeypatch, tensor, byte)
    with pytest.raises(repack.FixRefusedError, match="The proof failed"):
        repack.fix(source, tmp_path / "out", tp=4, gpu="a100")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_planted_bit_stops_a_lossy_fix_too(tmp_path, monkeypatch):
    damage_after_writing(monkeypatch, f"{DOWN}.weight", 100)
    with pytest.raises(repack.FixRefusedError, match=f"The proof failed, at {DOWN}"):
        repack.fix(CHECKPOINTS / "gptq-v1-w4-g128", tmp_path / "out", format="dense")


def test_diff_sees_through_formats_and_padding_in_both_directions(tmp_path):
    source = write_checkpoint(tmp_path / "source", ODD_HEADS, "awq")
    repack.fix(source, tmp_path / "out", tp=8, gpu="a100", format="compressed-tensors")
    assert config_of(tmp_path / "out")["num_attention_heads"] > 6
    assert repack.diff(source, tmp_path / "out").same
    assert repack.diff(tmp_path / "out", source).same


def test_diff_measures_each_module_against_a_base():
    a, b = CHECKPOINTS / "ct-w8a16-channel", CHECKPOINTS / "ct-w3a16-g64"
    first, second = (repack.load(folder).dequantize(DOWN) for folder in (a, b))
    found = repack.diff(a, b).differences[DOWN]
    assert found.relative_error == pytest.approx(
        np.linalg.norm(first - second) / np.linalg.norm(first), rel=1e-4
    )
    assert found.largest_error == np.abs(first - second).max()


def test_diff_notices_a_setting_that_changes_the_function(tmp_path):
    copy = copy_checkpoint("ct-w4a16-g128-sym", tmp_path / "copy")
    config = copy / "config.json"
    config.write_text(config.read_text().replace("10000.0", "500000.0"))
    result = repack.diff(CHECKPOINTS / "ct-w4a16-g128-sym", copy)
    assert not result.same
    assert result.to_dict()["settings"] == {"rope_theta": [10000.0, 500000.0]}


def test_diff_of_unrelated_models_lists_what_cannot_be_compared():
    result = repack.diff(CHECKPOINTS / "ct-w4a16-moe", CHECKPOINTS / "ct-w4a16-g128-sym")
    assert result.differences[DOWN].reason == "only in the second"
    assert "shapes" in result.differences[O].reason
