import sqlite3
import time
from contextlib import closing

import pytest

from repack.errors import UsageError
from repack.hub.webhook.jobs import KEEP_SECONDS, VERSION, JobStore
from repack.hub.webhook.payload import Push

CREATED = Push("acme/model", "refs/heads/main", None, "b" * 40)
DELETED = Push("acme/model", "refs/heads/old", "a" * 40, None)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "jobs.sqlite"


def test_jobs_outlast_the_process_in_order(path):
    assert JobStore(path).add([("1", [CREATED, DELETED]), ("1", [CREATED])]) == [2, 0]
    jobs = JobStore(path)
    for push in (CREATED, DELETED):
        job = jobs.next_job()
        assert job.push == push
        jobs.finish(job, "done", "pass")
    assert jobs.next_job() is None


@pytest.mark.parametrize(("state", "queued"), [("done", 0), ("failed", 1)])
def test_a_replay_queues_only_what_failed(path, state, queued):
    jobs = JobStore(path)
    jobs.add([("1", [CREATED])])
    jobs.finish(jobs.next_job(), state, "")
    assert jobs.add([("1", [CREATED])]) == [queued]


def test_old_jobs_are_dropped_unless_unfinished(path, monkeypatch):
    jobs = JobStore(path)
    jobs.add([("1", [CREATED, DELETED])])
    later = time.time() + KEEP_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    jobs.finish(jobs.next_job(), "done", "pass")
    assert jobs.counts() == {"queued": 1, "waiting": 0, "done": 0, "failed": 0}


def test_a_newer_file_is_refused(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"PRAGMA user_version = {VERSION + 1}")
    with pytest.raises(UsageError, match=f"has version {VERSION + 1}"):
        JobStore(path)


def test_a_file_that_is_no_database_is_refused(path):
    path.write_text("Not SQLite. " * 100)
    with pytest.raises(UsageError, match="not a database"):
        JobStore(path)
