"""Takes jobs from the database, one at a time, from the push to the posted report."""

import logging
import threading
import time
from dataclasses import replace
from pathlib import Path

from repack import limits
from repack.checkpoint.checkpoint import read_index
from repack.checkpoint.manifest import CONFIG, INDEX, Manifest, is_numbered_shard
from repack.checkpoint.remote import RemoteStore, look_up
from repack.checkpoint.remote_calls import HubNotFoundError, HubUnavailableError
from repack.checkpoint.store import Store
from repack.errors import CheckpointError, HubError, RepackError
from repack.hub.webhook.comment import write_section
from repack.hub.webhook.credentials import hide_token
from repack.hub.webhook.discussion import Publisher
from repack.hub.webhook.isolation import CheckRequest, CheckSummary, check_in_child
from repack.hub.webhook.jobs import Job, JobStore
from repack.hub.webhook.payload import Push
from repack.hub.webhook.settings import WebhookSettings

ATTEMPTS = 12
FIRST_RETRY_SECONDS = 15
LAST_RETRY_SECONDS = 3600

_LARGEST_INDEX = limits.INDEX_BYTES // 8  # this runs in the server, outside the check's limits
_NO_MODEL = "**INCOMPLETE:** this commit has no `config.json` with safetensors weights beside it."

log = logging.getLogger(__name__)


class _UploadUnfinishedError(Exception):
    pass


class Worker:
    def __init__(self, settings: WebhookSettings, jobs: JobStore, scratch: Path) -> None:
        self.wake = threading.Event()
        self._settings = settings
        self._jobs = jobs
        self._scratch = scratch
        self._publisher = Publisher()

    def run_forever(self) -> None:
        while True:
            self.wake.clear()
            waiting = self.run_due_jobs()
            self.wake.wait(waiting.due - time.time() if waiting else None)

    def run_due_jobs(self) -> Job | None:
        """Returns the next job that is not yet due."""
        while (job := self._jobs.next_job()) and job.due <= time.time():
            self._attempt(job)
        return job

    def _attempt(self, job: Job) -> None:
        try:
            if job.attempts >= ATTEMPTS:
                raise RepackError(f"gave up after {ATTEMPTS} attempts")
            self._jobs.count_attempt(job)  # first, in case this job is what kills the server
            outcome = self._handle(job)
        except _UploadUnfinishedError as missing:
            log.info("%s: the upload looks unfinished, as %.200s is missing", job.push, missing)
            self._jobs.postpone(job, job.received + self._settings.patience, "waiting")
        except HubUnavailableError as error:
            log.warning("%s: will retry: %s", job.push, error)
            self._retry(job, error.retry_after)
        except RepackError as error:
            log.error("%s: failed: %s", job.push, error)
            self._jobs.finish(job, "failed", hide_token(str(error)))
        except Exception:
            log.exception("%s: will retry after an unexpected error", job.push)
            self._retry(job)
        else:
            log.info("%s: %s", job.push, outcome)
            self._jobs.finish(job, "done", outcome)

    def _retry(self, job: Job, asked_wait: float = 0) -> None:
        wait = max(FIRST_RETRY_SECONDS * 2**job.attempts, asked_wait)
        self._jobs.postpone(job, time.time() + min(wait, LAST_RETRY_SECONDS), "queued")

    def _handle(self, job: Job) -> str:
        push = job.push
        if not self._settings.watches(push.repo_id):
            return "no longer watched"
        if self._jobs.was_checked(push):
            return "already checked"
        if self._is_superseded(push):
            return "superseded"
        if push.commit is None:
            self._publisher.publish(push, None, may_start=False)
            self._jobs.forget(push)
            return "branch deleted"

        store = RemoteStore(push.repo_id, push.commit)
        is_model = _holds_model(store)
        if is_model:
            is_patient = time.time() < job.received + self._settings.patience
            if is_patient and (missing := _awaited_file(store)):
                raise _UploadUnfinishedError(missing)
            request = CheckRequest(push.repo_id, push.commit, self._settings)
            checked = check_in_child(request, self._scratch)
            if self._is_superseded(push):
                return "superseded"
        else:
            checked = CheckSummary("incomplete", _NO_MODEL)

        section = write_section(push, CheckSummary(checked.verdict, hide_token(checked.markdown)))
        discussion = self._publisher.publish(push, section, may_start=is_model)
        self._jobs.record(push, section.verdict, section.text, discussion)
        verdict = checked.verdict if is_model else "no model"
        return f"{verdict}, " + (f"reported in #{discussion}" if discussion else "nothing posted")

    def _is_superseded(self, push: Push) -> bool:
        """If the ref has moved on, queue its tip: deliveries can be late, and can be dropped."""
        try:
            repo = look_up(push.repo_id, push.revision)
        except HubNotFoundError:
            if push.commit is None:
                return False
            raise
        if not self._settings.watches(repo.repo_id):
            raise HubError(f"{push.repo_id} has moved to {repo.repo_id}, which is not watched")
        if repo.commit != push.commit:
            tip = replace(push, previous=push.commit, commit=repo.commit)
            self._jobs.add([("", [tip])])
        return repo.commit != push.commit


def _holds_model(store: Store) -> bool:
    has_weights = INDEX in store.files or bool(Manifest(store.files.keys()).top_safetensors)
    return has_weights and CONFIG in store.files


def _awaited_file(store: Store) -> str | None:
    """A file that a later commit of the same upload may yet bring."""
    unindexed = Manifest(store.tree.keys())
    if INDEX not in store.files:
        lacks_index = any(map(is_numbered_shard, unindexed.shards))
        return next(iter(unindexed.absent_shards), INDEX if lacks_index else None)
    try:
        indexed = Manifest(store.tree.keys(), set(read_index(store, _LARGEST_INDEX).values()))
    except CheckpointError:
        indexed = unindexed
    # An old index may be whole while the shards of a new model are still arriving.
    return next(iter(unindexed.absent_shards or indexed.absent_shards), None)
