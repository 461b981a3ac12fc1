"""Handles one delivery without a server, as a Hugging Face Job does."""

import logging
import tempfile
import time
from pathlib import Path

from repack.hub.webhook.credentials import require_token, start_logging
from repack.hub.webhook.jobs import DATABASE, JobStore, make_private_folder
from repack.hub.webhook.payload import parse_delivery
from repack.hub.webhook.settings import WebhookSettings
from repack.hub.webhook.worker import Worker

LONGEST_WAIT_SECONDS = 330  # the Hub's rate limits reset every five minutes

log = logging.getLogger(__name__)


def handle_once(payload: bytes, settings: WebhookSettings, state: Path) -> bool:
    """Whether the delivery was dealt with, whatever the verdict."""
    require_token()
    start_logging()
    delivery = parse_delivery(payload, settings)
    if delivery.ignored_because:
        log.info("ignored: %s", delivery.ignored_because)
        return True
    with tempfile.TemporaryDirectory(dir=make_private_folder(state)) as name:
        jobs = JobStore(Path(name, DATABASE))
        jobs.add([("", delivery.pushes)])
        worker = Worker(settings, jobs, Path(name))
        while (job := worker.run_due_jobs()) and job.due < time.time() + LONGEST_WAIT_SECONDS:
            time.sleep(max(0, job.due - time.time()))
        counts = jobs.counts()
    return counts["queued"] == counts["failed"] == 0  # the rest of an upload starts its own Job
