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


def check_in_child(request: CheckRequest, scratch: Path) -> CheckSummary:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        reply_file = Path(name, "reply.json")
        trouble = _run(request, reply_file)
        written = reply_file.read_bytes() if reply_file.exists() else b"{}"
    reply = msgspec.json.decode(written, type=CheckReply)
    if reply.hub_error and reply.retry_after is not None:
        raise HubUnavailableError(reply.hub_error, reply.retry_after)
    if reply.hub_error:
        raise HubError(reply.hub_error)
    checked = reply.checked or CheckSummary("incomplete", "**INCOMPLETE**\n")
    return CheckSummary(checked.verdict, f"{trouble}\n\n{checked.markdown}") if trouble else checked


def _run(request: CheckRequest, reply_file: Path) -> str | None:
    """Why the child did not finish, in words fit for a public comment."""
    folder = reply_file.parent
    request_file, output_file = folder / "request.json", folder / "output.txt"
    request_file.write_bytes(msgspec.json.encode(request))
    caches = {"HF_HUB_CACHE": str(folder / "hub"), "HF_XET_CACHE": str(folder / "xet")}
    caches["TMPDIR"] = str(folder)
    with (
        output_file.open("wb") as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "repack.hub.webhook.child", request_file, reply_file],
            env=os.environ | caches | {SECRET_VARIABLE: "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # a Ctrl-C for the server is no crash of the check
        ) as child,
    ):
        try:
            status = child.wait(request.settings.time_limit)
        except subprocess.TimeoutExpired:
            child.kill()
            return f"The check reached its time limit of {request.settings.time_limit:,} s."
    if status == -signal.SIGTERM:
        raise InterruptedError("the check was told to stop")
    if status == 0:
        return None
    output_tail = output_file.read_bytes()[-LOGGED_BYTES:].decode(errors="replace")
    log.warning("%s: the check ended with status %d: %r", request.repo_id, status, output_tail)
    limit = wording.size(request.settings.memory_limit * GIGABYTE)
    return (
        f"The check stopped early, at its memory limit of {limit} or on an error "
        "that is in the server's log."
    )
