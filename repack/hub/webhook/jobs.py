"""The state folder, and its SQLite file of jobs and reports. A job stays until it is finished."""

import fcntl
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from repack.errors import UsageError
from repack.hub.webhook.payload import Push

DATABASE = "jobs.sqlite"
VERSION = 1
KEEP_SECONDS = 30 * 86_400

_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    delivery TEXT NOT NULL,
    repo TEXT NOT NULL,
    ref TEXT NOT NULL,
    old_sha TEXT NOT NULL,
    new_sha TEXT NOT NULL,
    received REAL NOT NULL,
    due REAL NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    state TEXT NOT NULL DEFAULT 'queued',
    outcome TEXT,
    UNIQUE (delivery, repo, ref, old_sha, new_sha)
);
CREATE INDEX jobs_by_turn ON jobs (state, due);
CREATE TABLE reports (
    repo TEXT NOT NULL,
    ref TEXT NOT NULL,
    sha TEXT NOT NULL,
    verdict TEXT NOT NULL,
    markdown TEXT NOT NULL,
    discussion INTEGER,
    PRIMARY KEY (repo, ref)
);
PRAGMA user_version = {VERSION};
COMMIT;
"""

_ADD = """
INSERT INTO jobs (delivery, repo, ref, old_sha, new_sha, received, due) VALUES (?, ?, ?, ?, ?, ?, ?)
ON CONFLICT DO UPDATE SET state = 'queued', attempts = 0, due = excluded.due WHERE state = 'failed'
"""

Arrival = tuple[str, Sequence[Push]]
"""A delivery's id, which the Hub keeps across retries and replays, and its pushes."""


@dataclass(frozen=True)
class Job:
    id: int
    push: Push
    received: float
    due: float
    attempts: int


class JobStore:
    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        try:
            self._database = sqlite3.connect(path, check_same_thread=False)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version not in (0, VERSION):
                raise UsageError(
                    f"{path} has version {version}, and this repack reads version {VERSION}. "
                    "Upgrade repack, or give another --state."
                )
            self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            if version == 0:
                self._database.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise UsageError(f"{path}: {error}") from None

    def add(self, arrivals: Sequence[Arrival], delay: float = 0) -> list[int]:
        """How many jobs each arrival queued. A replay queues only those that had failed."""
        now = time.time()
        with self._transaction() as database:
            return [
                database.executemany(
                    _ADD, [(delivery, *_columns(push), now, now + delay) for push in pushes]
                ).rowcount
                for delivery, pushes in arrivals
            ]

    def next_job(self) -> Job | None:
        """The unfinished job that is due first, which may be in the future."""
        with self._transaction() as database:
            row = database.execute(
                "SELECT id, repo, ref, nullif(old_sha, ''), nullif(new_sha, ''), received, due, "
                "attempts FROM jobs WHERE state IN ('queued', 'waiting') ORDER BY due, id LIMIT 1"
            ).fetchone()
        return Job(row[0], Push(*row[1:5]), *row[5:]) if row else None

    def count_attempt(self, job: Job) -> None:
        with self._transaction() as database:
            database.execute("UPDATE jobs SET attempts = attempts + 1 WHERE id = ?", [job.id])

    def postpone(self, job: Job, due: float, state: Literal["queued", "waiting"]) -> None:
        """A job is `waiting` for the rest of an upload, and `queued` for anything else."""
        with self._transaction() as database:
            database.execute(
                "UPDATE jobs SET due = ?, state = ? WHERE id = ?", [due, state, job.id]
            )

    def finish(self, job: Job, state: Literal["done", "failed"], outcome: str) -> None:
        with self._transaction() as database:
            database.execute(
                "UPDATE jobs SET state = ?, outcome = ? WHERE id = ?", [state, outcome, job.id]
            )
            database.execute(
                "DELETE FROM jobs WHERE state IN ('done', 'failed') AND due < ?",
                [time.time() - KEEP_SECONDS],
            )

    def counts(self) -> dict[str, int]:
        with self._transaction() as database:
            rows = database.execute("SELECT state, count(*) FROM jobs GROUP BY state").fetchall()
        return {"queued": 0, "waiting": 0, "done": 0, "failed": 0} | dict(rows)

    def was_checked(self, push: Push) -> bool:
        with self._transaction() as database:
            found = database.execute(
                "SELECT 1 FROM reports WHERE repo = ? AND ref = ? AND sha = ?",
                [push.repo_id, push.ref, push.commit],
            )
            return found.fetchone() is not None

    def record(self, push: Push, verdict: str, markdown: str, discussion: int | None) -> None:
        with self._transaction() as database:
            database.execute(
                "REPLACE INTO reports VALUES (?, ?, ?, ?, ?, ?)",
                [push.repo_id, push.ref, push.commit, verdict, markdown, discussion],
            )

    def forget(self, push: Push) -> None:
        with self._transaction() as database:
            database.execute(
                "DELETE FROM reports WHERE repo = ? AND ref = ?", [push.repo_id, push.ref]
            )

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._database:
            yield self._database


def _columns(push: Push) -> tuple[str, str, str, str]:
    """No NULLs, as UNIQUE takes any two of them to differ."""
    return push.repo_id, push.ref, push.previous or "", push.commit or ""


def make_private_folder(folder: Path) -> Path:
    """It will hold private repos' weights and reports."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--state {folder}: {error.strerror}") from None
    return folder.absolute()


@contextmanager
def lock_state(folder: Path) -> Iterator[Path]:
    """Hold `folder` against a second server, which would post twice. Gives empty scratch space."""
    home = make_private_folder(folder)
    scratch = home / "repack-downloads"
    try:
        lock = (home / "lock").open("w")
    except OSError as error:
        raise UsageError(f"--state {folder}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another repack serve is using {folder}.") from None
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed server left
        yield make_private_folder(scratch)
