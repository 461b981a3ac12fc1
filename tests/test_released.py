"""What release 0.1.0 stored still opens, and its JSON keys are still there."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

import repack
from repack.hub.webhook.jobs import JobStore
from repack.hub.webhook.payload import Push
from tests.support.command import run_json
from tests.support.editing import copy_checkpoint
from tests.support.paths import ROOT

RELEASED = ROOT / "fixtures" / "released"
COMMANDS = {
    "check": "check model --tp 2 --gpu a100 --depth weights",
    "fix": "fix model new --tp 2 --gpu a100",
    "diff": "diff model out",
    "inspect": "inspect model",
}


def lost_keys(old, new, path=""):
    if isinstance(old, dict):
        for key, value in old.items():
            yield from (
                lost_keys(value, new[key], f"{path}.{key}") if key in new else [f"{path}.{key}"]
            )
    elif isinstance(old, list) and old:
        yield from lost_keys(old[0], new[0], path)
    elif old is not None and type(old) is not type(new):
        yield path


@pytest.mark.parametrize("name", COMMANDS)
def test_a_report_keeps_its_keys(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repack.fix(copy_checkpoint("ct-w4a16-g128-sym", tmp_path / "model"), "out", tp=2, gpu="a100")
    new = run_json(*COMMANDS[name].split())
    old = json.loads((RELEASED / f"{name}.json").read_bytes())
    assert new["schema"] == old["schema"]
    assert list(lost_keys(old, new)) == []


def test_a_receipt_is_carried_whole_into_the_next(tmp_path):
    source = copy_checkpoint("ct-w4a16-g128-sym", tmp_path / "model")
    shutil.copyfile(RELEASED / "repack.json", source / "repack.json")
    out = repack.fix(source, tmp_path / "out", tp=2, gpu="a100").out
    old, new = (json.loads((folder / "repack.json").read_bytes()) for folder in (source, out))
    assert list(lost_keys(old, new)) == []
    assert [each | {"earlier": []} for each in new["earlier"]] == [old]


def test_the_webhooks_database_keeps_its_jobs_and_reports(tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.executescript((RELEASED / "jobs.sql").read_text())
    jobs = JobStore(tmp_path / "jobs.sqlite")
    assert jobs.was_checked(Push("acme/model", "refs/heads/main", None, "a" * 40))
    assert jobs.next_job().push == Push("acme/model", "refs/pr/1", None, "b" * 40)
