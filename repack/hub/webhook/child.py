"""The process that checks one commit. It writes a file, and never writes to the Hub."""

import os
import resource
import shutil
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from repack import api, wording
from repack.checkpoint.checkpoint import Checkpoint, read_checkpoint
from repack.checkpoint.ranges import with_scales
from repack.checkpoint.remote import RemoteStore
from repack.checkpoint.remote_calls import HubUnavailableError
from repack.engines.problem import worst
from repack.errors import HubError
from repack.hub.gaps import stopped_short
from repack.hub.webhook.base import find_base
from repack.hub.webhook.isolation import CheckReply, CheckRequest, CheckSummary
from repack.hub.webhook.settings import GIGABYTE
from repack.report import markdown
from repack.report.check import Report
from repack.validate.finding import Stage


def main(order_file: Path, answer_file: Path) -> None:
    order = msgspec.json.decode(order_file.read_bytes(), type=CheckRequest)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.nice(5)  # answering deliveries comes first
    limit = int(order.settings.memory_limit * GIGABYTE)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))  # mapped files do not count

    def answer(value: CheckReply) -> None:
        draft = answer_file.with_suffix(".draft")
        draft.write_bytes(msgspec.json.encode(value))
        draft.replace(answer_file)

    depth, scratch = order.settings.depth, answer_file.parent
    try:
        store = RemoteStore(order.repo_id, order.commit, order.commit)
        checkpoint = read_checkpoint(store)
        headers = _check(order, checkpoint, "headers")
        # This stands if a limit ends the process in a deeper stage.
        answer(
            CheckReply(
                _summary([stopped_short(r, depth, "the check was stopped") for r in headers])
            )
        )
        if depth == "headers":
            return
        base, notes = find_base(checkpoint) if order.settings.base == "auto" else (None, ())
        if obstacle := _why_not_download(order, store, scratch):
            reports = _check_scales(order, checkpoint, base, scratch, obstacle)
        else:
            store.download()
            reports = _check(order, read_checkpoint(store), depth, base, order.settings.scheduler)
        reports[0] = replace(reports[0], remarks=notes)
        answer(CheckReply(_summary(reports)))
    except HubError as error:
        wait = error.retry_after if isinstance(error, HubUnavailableError) else None
        answer(CheckReply(hub_error=str(error), retry_after=wait))


def _check(
    order: CheckRequest,
    checkpoint: Checkpoint,
    depth: Stage,
    base: Checkpoint | None = None,
    scheduler: str | None = None,
) -> list[Report]:
    """The base is sampled once, as what it shows holds for every target."""
    return [
        api.check(
            checkpoint, depth=depth, base=None if later else base, scheduler=scheduler, **target
        )
        for later, target in enumerate(order.settings.targets)
    ]


def _why_not_download(order: CheckRequest, store: RemoteStore, scratch: Path) -> str | None:
    needed, limit = sum(store.needed_files().values()), order.settings.download_limit * GIGABYTE
    if needed > limit:
        return f"it needs {wording.size(needed)}, over the download limit of {wording.size(limit)}"
    if needed > shutil.disk_usage(scratch).free:
        return f"it needs {wording.size(needed)}, more than the server's disk has free"
    return None


def _check_scales(
    order: CheckRequest, headers: Checkpoint, base: Checkpoint | None, scratch: Path, obstacle: str
) -> list[Report]:
    checkpoint = with_scales(headers, scratch, order.settings.download_limit * GIGABYTE)
    tensors = checkpoint.tensors.values()
    unread = [tensor.nbytes for tensor in tensors if not tensor.is_fetched]
    scanned = sum(tensor.nbytes for tensor in tensors) - sum(unread)
    gap = (
        f"{obstacle}. Every scale, zero point, norm and bias was scanned "
        f"({wording.size(scanned)}). The weights themselves were left unread "
        f"({wording.size(sum(unread))}, in {wording.count(len(unread), 'tensor')})"
    )
    return [
        stopped_short(report, order.settings.depth, report.outcome.gaps.get("weights", gap))
        for report in _check(order, checkpoint, "weights", base)
    ]


def _summary(reports: Sequence[Report]) -> CheckSummary:
    """The reports as one, with the worst first."""
    verdict = worst(each.verdict for each in reports)
    failures_first = sorted(reports, key=lambda each: each.verdict != verdict)
    return CheckSummary(
        verdict, "\n".join(markdown.render(each.document()) for each in failures_first)
    )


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
