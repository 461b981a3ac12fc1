"""Pretrained models from the Hub. These skip where it cannot be reached."""

import pytest

import repack
from tests.support.editing import edit_tensors

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def reachable(repo):
    try:
        repack.check(repo, depth="headers")
    except repack.HubError as error:
        pytest.skip(str(error))
    return repo


def test_a_trained_model_passes_the_probe_and_a_shuffled_copy_fails(tmp_path):
    report = repack.check(reachable(SMOL), depth="probe", device="cpu", tokens=256)
    assert (report.verdict, report.findings) == ("pass", [])

    folder = repack.fix(SMOL, tmp_path / "copy").out
    with edit_tensors(folder) as tensors:
        name = "model.embed_tokens.weight"
        tensors[name] = tensors[name][::-1].copy()
    assert repack.check(folder, depth="weights").verdict == "pass"
    assert repack.check(folder, depth="probe", device="cpu", tokens=256).verdict == "fail"


@pytest.mark.parametrize(
    "repo", ["openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_an_old_checkpoint_with_buffers_or_no_head_has_no_error(repo):
    report = repack.check(reachable(repo), depth="headers")
    assert [finding.code for finding in report.findings if finding.severity == "error"] == []
