"""A scan of the scales alone, by range requests, beside the scan of the whole folder."""

from math import inf

import pytest

import repack
from repack.checkpoint import ranges
from repack.checkpoint.source import open_checkpoint
from tests.support.editing import copy_checkpoint, edit_tensors
from tests.support.hub_models import files_of
from tests.support.paths import CHECKPOINTS

NAME = "acme/model"


def scan(hub, folder, scratch, limit=0):
    """The findings, and the size of each range that was fetched after the headers."""
    hub.add_repo(NAME, files_of(folder))
    headers = open_checkpoint(NAME, download=False)
    hub.requests.clear()
    report = repack.check(ranges.with_scales(headers, scratch, limit), depth="weights")
    return report.findings, [read.sent for read in hub.seen("GET .*safetensors$")]


@pytest.mark.parametrize("folder", sorted(CHECKPOINTS.iterdir()), ids=lambda folder: folder.name)
def test_unread_bytes_are_never_taken_for_damage(hub, folder, tmp_path):
    findings, reads = scan(hub, folder, tmp_path)
    whole = repack.check(folder, depth="weights").findings
    assert {f.code for f in findings if f.stage == "weights"} <= {f.code for f in whole}
    assert sum(reads) < sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 5


@pytest.mark.parametrize(
    ("fixture", "suffix", "value"),
    [
        ("gptq-v1-w4-g128", "scales", inf),
        ("awq-gemm-w4-g128", "scales", 0),
        ("ct-nvfp4", "weight_global_scale", 0),
        ("fp8-block-scale-inv", "weight_scale_inv", inf),
        ("fp8-static-tensor", "input_scale", 0),
        ("ct-fp8-kv-cache", "k_scale", inf),
        ("ct-w4a16-moe", "weight_scale", inf),
        ("ct-w8a8-int", "norm.weight", inf),
    ],
)
def test_a_bad_scale_is_found_as_in_the_folder(hub, tmp_path, fixture, suffix, value):
    folder = copy_checkpoint(fixture, tmp_path / "model")
    with edit_tensors(folder) as tensors:
        tensors[max(name for name in tensors if name.endswith(suffix))].flat[-1] = value
    findings, _ = scan(hub, folder, tmp_path, limit=50_000)
    whole = repack.check(folder, depth="weights").outcome.errors
    errors = [finding.message for finding in findings if finding.severity == "error"]
    assert errors == [finding.message for finding in whole] != []


def test_many_small_ranges_are_joined_within_the_limit(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "USUAL_REQUESTS", 1)
    folder = CHECKPOINTS / "ct-w4a16-moe"
    (tmp_path / "again").mkdir()
    apart, joined = scan(hub, folder, tmp_path)[1], scan(hub, folder, tmp_path / "again", inf)[1]
    assert len(apart) > len(joined) == 1
