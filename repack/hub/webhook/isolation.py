"""Runs one check in a child process, within limits, on a cache that is then thrown away."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from repack import wording
from repack.checkpoint.remote_calls import HubUnavailableError
from repack.engines.problem import Verdict
from repack.errors import HubError
from repack.hub.webhook.settings import GIGABYTE, SECRET_VARIABLE, WebhookSettings

LOGGED_BYTES = 2_000

log = logging.getLogger(__name__)


class CheckRequest(msgspec.Struct):
    repo_id: str
    commit: str
    settings: WebhookSettings


class CheckSummary(msgspec.Struct):
    verdict: Verdict
    markdown: str


class CheckReply(msgspec.Struct):
    checked: CheckSummary | None = None
    hub_error: str | None = None
    retry_after: float | None = None
    """Set if the error may pass."""


def check_in_child(order: CheckRequest, scratch: Path) -> CheckSummary:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        answer_file = Path(name, "answer.json")
        trouble = _run(order, answer_file)
        written = answer_file.read_bytes() if answer_file.exists() else b"{}"
    answer = msgspec.json.decode(written, type=CheckReply)
    if answer.hub_error and answer.retry_after is not None:
        raise HubUnavailableError(answer.hub_error, answer.retry_after)
    if answer.hub_error:
        raise HubError(answer.hub_error)
    checked = answer.checked or CheckSummary("incomplete", "**INCOMPLETE**\n")
    return CheckSummary(checked.verdict, f"{trouble}\n\n{checked.markdown}") if trouble else checked


def _run(order: CheckRequest, answer_file: Path) -> str | None:
    """Why the child did not finish, in words fit for a public comment."""
    folder = answer_file.parent
    order_file, output_file = folder / "order.json", folder / "output.txt"
    order_file.write_bytes(msgspec.json.encode(order))
    caches = {"HF_HUB_CACHE": str(folder / "hub"), "HF_XET_CACHE": str(folder / "xet")}
    caches["TMPDIR"] = str(folder)
    with (
        output_file.open("wb") as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "repack.hub.webhook.child", order_file, answer_file],
            env=os.environ | caches | {SECRET_VARIABLE: "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # a Ctrl-C for the server is no crash of the check
        ) as child,
    ):
        try:
            status = child.wait(order.settings.time_limit)
        except subprocess.TimeoutExpired:
            child.kill()
            return f"The check reached its time limit of {order.settings.time_limit:,} s."
    if status == -signal.SIGTERM:
        raise InterruptedError("the check was told to stop")
    if status == 0:
        return None
    last_words = output_file.read_bytes()[-LOGGED_BYTES:].decode(errors="replace")
    log.warning("%s: the check ended with status %d: %r", order.repo_id, status, last_words)
    limit = wording.size(order.settings.memory_limit * GIGABYTE)
    return (
        f"The check stopped early, at its memory limit of {limit} or on an error "
        "that is in the server's log."
    )
