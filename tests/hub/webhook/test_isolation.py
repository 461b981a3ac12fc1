import shutil
import threading
from math import inf, nan

import pytest

import repack
from repack.checkpoint.remote_calls import HubUnavailableError
from repack.errors import HubError
from repack.hub.webhook.isolation import CheckRequest, check_in_child
from repack.hub.webhook.settings import WebhookSettings
from tests.support.editing import copy_checkpoint, edit_tensors
from tests.support.hub_models import HEALTHY, files_of
from tests.support.paths import CHECKPOINTS
from tests.support.synthetic import llama, write_checkpoint

NAME = "acme/model"


@pytest.fixture
def check(hub, tmp_path):
    def check(files=HEALTHY, **settings):
        scratch = tmp_path / "scratch"
        scratch.mkdir()
        commit = hub.add_repo(NAME, files).resolve("main")
        checked = check_in_child(
            CheckRequest(NAME, commit, WebhookSettings(("acme",), **settings)), scratch
        )
        assert list(scratch.iterdir()) == []
        assert not list(tmp_path.rglob("*.safetensors"))
        return checked

    return check


def downloads(hub):
    return [each for each in hub.seen("GET .*safetensors") if "Range" not in each.headers]


def test_values_are_scanned_by_default_and_no_download_is_left(check, hub):
    checked = check()
    assert checked.verdict == "pass" and "Ran: headers, weights" in checked.markdown
    assert len(downloads(hub)) == 1


def test_one_report_covers_all_targets_and_the_worst_decides(check):
    checked = check(targets=({"tp": 1}, {"tp": 7}))
    assert checked.verdict == "fail"
    assert "TP 1 | pass" in checked.markdown and "TP 7 | fail" in checked.markdown


def test_no_target_passes_on_a_scan_that_was_cut_short(check):
    checked = check(targets=({"gpu": "l4"}, {"gpu": "h100"}), download_limit=1e-5)
    assert checked.markdown.count("| incomplete |") == 2
    assert "Serve it with" not in checked.markdown


def test_past_the_download_limit_it_says_what_was_left_unread(check, hub):
    checked = check(depth="probe", download_limit=1e-5)
    assert checked.verdict == "incomplete"
    assert "over the download limit of 10.0 kB" in checked.markdown
    assert "weights themselves were left unread" in checked.markdown
    assert downloads(hub) == []


@pytest.mark.parametrize("limit", [1e-5, 50])
def test_a_nan_scale_fails_on_either_side_of_the_limit(check, tmp_path_factory, limit):
    folder = copy_checkpoint("ct-w4a16-g128-sym", tmp_path_factory.mktemp("nan") / "model")
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight_scale"][-1, -1] = nan
    checked = check(files_of(folder), download_limit=limit)
    assert checked.verdict == "fail" and "non-finite-scale" in checked.markdown


def test_the_time_limit(check, hub):
    over = threading.Event()
    hub.intercept("safetensors", lambda _, usual: (over.wait(), usual())[1])
    checked = check(time_limit=1)
    over.set()
    assert checked.verdict == "incomplete" and "time limit of 1 s" in checked.markdown


def test_the_memory_limit(check):
    checked = check(memory_limit=0.001)
    assert checked.verdict == "incomplete" and "memory limit of 1.0 MB" in checked.markdown


def test_the_scheduler_reaches_the_check_and_header_results_outlast_a_crash(check, caplog):
    checked = check(depth="weights", scheduler="nonsense://")
    assert "--scheduler must be an address" in caplog.text
    assert checked.verdict == "incomplete" and "Ran: headers." in checked.markdown
    assert "nonsense" not in checked.markdown


@pytest.mark.parametrize(("status", "kind"), [(429, HubUnavailableError), (403, HubError)])
def test_a_hub_error_is_no_verdict(check, hub, status, kind):
    hub.fail("safetensors", status, inf, {"Retry-After": "99"})
    with pytest.raises(HubError) as caught:
        check()
    assert type(caught.value) is kind


@pytest.mark.parametrize(
    ("base", "settings", "verdict"),
    [
        ({}, {}, "fail"),
        ({}, {"download_limit": 1e-5}, "fail"),
        ({}, {"base": "none"}, "pass"),
        ({"private": True}, {}, "pass"),
        ({"gated": True}, {}, "pass"),
    ],
)
def test_the_cards_base_is_sampled_if_the_repos_readers_may_see_it(
    check, hub, tmp_path, base, settings, verdict
):
    folder = copy_checkpoint("ct-w4a16-g128-sym", tmp_path / "model")
    out = repack.fix(folder, tmp_path / "base", format="dense").out
    hub.add_repo("acme/base", files_of(out), **base)
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.self_attn.q_proj.weight_scale"] *= 2
    files = files_of(folder) | {"README.md": b"---\nbase_model: acme/base\n---\n"}
    for each in (folder, out):
        shutil.rmtree(each)
    checked = check(files, **settings)
    assert checked.verdict == verdict
    assert ("rescaled-module" in checked.markdown) == (verdict == "fail")
    assert ("not compared with its base" in checked.markdown) == bool(base)
    assert not any("acme/base" in each.path for each in downloads(hub))


def test_a_cards_base_of_another_size_leaves_the_verdict_alone(check, hub, tmp_path):
    hub.add_repo("acme/base", files_of(write_checkpoint(tmp_path / "b", llama(hidden_size=512))))
    shutil.rmtree(tmp_path / "b")
    files = files_of(CHECKPOINTS / "ct-w4a16-g128-sym")
    checked = check(files | {"README.md": b"---\nbase_model: acme/base\n---\n"})
    assert checked.verdict == "pass" and "not compared with its base" in checked.markdown
