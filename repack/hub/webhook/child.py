"""The process that checks one commit. It writes a file, and never writes to the Hub."""

import os
import resource
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from repack import api, wording
from repack.checkpoint.remote import RemoteStore
from repack.checkpoint.remote_calls import HubUnavailableError
from repack.errors import HubError
from repack.hub.webhook.isolation import Answer, Checked, Order
from repack.hub.webhook.settings import GIGABYTE
from repack.report.check import Report
from repack.validate.finding import STAGES, Stage


def main(order_file: Path, answer_file: Path) -> None:
    order = msgspec.json.decode(order_file.read_bytes(), type=Order)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.nice(5)  # answering deliveries comes first
    limit = int(order.settings.memory_limit * GIGABYTE)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))  # mapped files do not count

    def answer(value: Answer) -> None:
        draft = answer_file.with_suffix(".draft")
        draft.write_bytes(msgspec.json.encode(value))
        draft.replace(answer_file)

    depth = order.settings.depth
    try:
        headers = _check(order, "headers")
        # This stands if a limit ends the process in a deeper stage.
        answer(Answer(_summary(headers, depth, "the check was stopped")))
        if depth != "headers":
            gap = _why_not_download(order)
            answer(Answer(_summary(headers, depth, gap) if gap else _summary(_check(order, depth))))
    except HubError as error:
        wait = error.retry_after if isinstance(error, HubUnavailableError) else None
        answer(Answer(hub_error=str(error), retry_after=wait))


def _check(order: Order, depth: Stage) -> list[Report]:
    scheduler = None if depth == "headers" else order.settings.scheduler
    return [
        api.check(order.repo_id, revision=order.commit, depth=depth, scheduler=scheduler, **target)
        for target in order.settings.targets
    ]


def _why_not_download(order: Order) -> str | None:
    needed = sum(RemoteStore(order.repo_id, order.commit).needed_files().values())
    limit = order.settings.download_limit * GIGABYTE
    if needed <= limit:
        return None
    return f"it needs {wording.size(needed)}, over the download limit of {wording.size(limit)}"


def _summary(reports: Sequence[Report], depth: Stage = "headers", gap: str = "") -> Checked:
    """The reports as one, with `gap` as the reason why the stages up to `depth` did not run."""
    for stage in STAGES[1 : STAGES.index(depth) + 1]:
        reports = [replace(each, outcome=each.outcome.extended(stage, [], gap)) for each in reports]
    verdict = max((each.verdict for each in reports), key=("pass", "incomplete", "fail").index)
    failures_first = sorted(reports, key=lambda each: each.verdict != verdict)
    return Checked(verdict, "\n".join(each.to_markdown() for each in failures_first))


def _exit_with_parent() -> None:
    """The parent holds the other end of stdin, which closes however it dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:]))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # a usual exit would wait for whatever threads the failure left
