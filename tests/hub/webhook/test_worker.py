"""What is posted when. The check runs in this process here; test_isolation has the child."""

import time
from math import inf

import pytest

import repack
from repack.hub.webhook import worker as worker_module
from repack.hub.webhook.comment import MARKER, parse_comment
from repack.hub.webhook.isolation import CheckSummary
from repack.hub.webhook.jobs import JobStore
from repack.hub.webhook.payload import Push
from repack.hub.webhook.settings import WebhookSettings
from repack.hub.webhook.worker import ATTEMPTS, Worker
from tests.support.hub_models import ACCOUNT, BROKEN, HEALTHY, SHARDED, Comment, new_id, without
from tests.support.stand_in_hub import TOKEN

NAME = "acme/model"
INDEX = "model.safetensors.index.json"
LAST_SHARD = "model-00004-of-00004.safetensors"
SETTINGS = WebhookSettings(watch=("acme",))


class Rig:
    def __init__(self, hub, folder):
        self.repo = hub.add_repo(NAME)
        self.jobs = JobStore(folder / "jobs.sqlite")
        self.worker = Worker(SETTINGS, self.jobs, folder)
        self.checked = []
        self.skipped_seconds = 0

    def check(self, request, scratch):
        self.checked.append(request.commit)
        report = repack.check(request.repo_id, revision=request.commit)
        return CheckSummary(report.verdict, report.to_markdown())

    def deliver(self, update):
        push = Push(NAME, update["ref"], update["oldSha"], update["newSha"])
        self.jobs.add([(new_id(24), [push])])
        self.worker.run_due_jobs()

    def push(self, files, ref="refs/heads/main"):
        self.deliver(self.repo.commit(files, ref))

    def wait(self, seconds):
        self.skipped_seconds += seconds
        self.worker.run_due_jobs()

    def verdicts(self):
        (report,) = self.repo.reports()
        return [section.verdict for section in parse_comment(report.text)]


@pytest.fixture
def rig(hub, tmp_path, monkeypatch):
    rig, now = Rig(hub, tmp_path), time.time
    monkeypatch.setattr(worker_module, "check_in_child", rig.check)
    monkeypatch.setattr(time, "time", lambda: now() + rig.skipped_seconds)
    return rig


@pytest.mark.parametrize(
    "files",
    [
        HEALTHY,
        {"README.md": b"Soon"},
        without(HEALTHY, "model.safetensors"),
        without(HEALTHY, "config.json"),
        {"config.json": HEALTHY["config.json"], "model.gguf": b"GGUF"},
    ],
)
def test_no_discussion_without_a_failure(rig, hub, files):
    rig.push(files)
    assert hub.seen("POST") == []
    assert rig.jobs.counts()["done"] == 1


@pytest.mark.parametrize("missing", [[LAST_SHARD], [INDEX, LAST_SHARD], [INDEX]])
def test_a_slow_upload_raises_no_alarm(rig, hub, missing):
    for _ in range(3):
        rig.push(without(SHARDED, *missing))
        rig.wait(0.9 * SETTINGS.patience)
    rig.push(SHARDED)
    rig.wait(2 * SETTINGS.patience)
    assert rig.checked == [rig.repo.resolve("main")]
    assert hub.seen("POST") == []


def test_an_abandoned_upload_is_reported(rig):
    rig.push(without(SHARDED, LAST_SHARD))
    assert rig.jobs.counts()["waiting"] == 1
    rig.wait(SETTINGS.patience)
    assert LAST_SHARD in rig.repo.reports()[0].text


def test_branches_share_one_report_and_do_not_hide_each_other(rig):
    rig.push(BROKEN, "refs/heads/gptq/4bit")
    rig.push(HEALTHY)
    assert rig.verdicts() == ["fail", "pass"]
    assert rig.repo.threads[1].status == "open"
    gone = rig.repo.refs.pop("refs/heads/gptq/4bit")
    rig.deliver({"ref": "refs/heads/gptq/4bit", "oldSha": gone, "newSha": None})
    assert rig.verdicts() == ["pass"]
    assert rig.repo.threads[1].status == "closed"


def test_only_a_new_failure_reopens_the_discussion(rig):
    rig.push(BROKEN)
    thread = rig.repo.threads[1]
    thread.status = "closed"
    rig.push(BROKEN)
    assert thread.status == "closed"
    rig.push(HEALTHY)
    rig.push(BROKEN)
    assert (thread.status, rig.verdicts()) == ("open", ["fail"])


def test_a_pull_request_has_its_own_report(rig):
    thread = rig.repo.open_thread("Mine", "stranger", MARKER, is_pull_request=True)
    rig.push(HEALTHY, "refs/pr/1")
    assert rig.verdicts() == ["pass"]
    rig.push(BROKEN, "refs/pr/1")
    rig.push(HEALTHY)
    assert rig.verdicts() == ["fail"]
    assert (len(rig.repo.threads), thread.status, thread.comments[0].text) == (1, "open", MARKER)


def test_a_merged_pull_request_gets_no_comment(rig):
    rig.repo.open_thread("Done", "stranger", "", is_pull_request=True).status = "merged"
    rig.push(BROKEN, "refs/pr/1")
    assert rig.repo.reports() == []


def test_other_comments_are_left_alone(rig):
    rig.repo.open_thread("Forged", "stranger", MARKER)
    rig.repo.open_thread("By hand", ACCOUNT, "Hello").comments.append(Comment("other", MARKER))
    rig.push(BROKEN)
    texts = [each.text for thread in rig.repo.threads.values() for each in thread.comments]
    assert texts[:3] == [MARKER, "Hello", MARKER] and "FAIL" in texts[3]


def test_a_hidden_report_stays_hidden_and_a_deleted_one_returns(rig, hub):
    rig.push(BROKEN)
    rig.repo.reports()[0].hidden = True
    rig.push(BROKEN)
    assert len(hub.seen("POST")) == 1
    rig.repo.threads.clear()
    rig.push(BROKEN)
    assert rig.verdicts() == ["fail"]


def test_a_late_delivery_leads_to_the_tip_and_is_checked_once(rig):
    early, late = rig.repo.commit(HEALTHY), rig.repo.commit(BROKEN)
    rig.deliver(early)
    assert rig.verdicts() == ["fail"]
    rig.deliver(late)
    assert rig.checked == [late["newSha"]]


def test_a_failure_mended_during_its_check_is_not_posted(rig, hub):
    hub.intercept("safetensors", lambda _, usual: (rig.repo.commit(HEALTHY), usual())[1])
    rig.push(BROKEN)
    assert len(rig.checked) == 2
    assert rig.repo.reports() == []


def test_a_repo_that_moved_to_another_owner_is_left_alone(rig):
    rig.repo.name = "stranger/model"
    rig.push(BROKEN)
    assert (rig.checked, rig.jobs.counts()["failed"]) == ([], 1)


def test_a_long_outage_is_waited_out(rig, hub):
    hub.fail("/revision/", 503, times=5)
    hub.fail("POST", 429, headers={"RateLimit": '"api";r=0;t=200'})
    rig.push(BROKEN)
    rig.wait(60)
    rig.wait(190)
    assert rig.repo.reports() == []
    rig.wait(20)
    assert rig.verdicts() == ["fail"]


def test_retries_end(rig, hub):
    hub.fail("/revision/", 429, inf, {"Retry-After": "60"})
    rig.push(BROKEN)
    for _ in range(ATTEMPTS + 2):
        rig.wait(3600)
    assert len(hub.seen("/revision/")) == ATTEMPTS
    assert rig.jobs.counts()["failed"] == 1


def test_a_token_in_a_checkpoint_is_not_repeated(rig):
    rig.push(BROKEN | {f"{TOKEN}.safetensors": b""})
    text = rig.repo.reports()[0].text
    assert "[token].safetensors" in text and TOKEN not in text
