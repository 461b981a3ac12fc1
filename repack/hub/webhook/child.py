"""The process that checks one commit. It writes a file, and never writes to the Hub."""

import os
import resource
import shutil
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from repack import api, wording
from repack.checkpoint.card import base_in_card
from repack.checkpoint.checkpoint import Checkpoint, read_checkpoint
from repack.checkpoint.ranges import with_scales
from repack.checkpoint.remote import RemoteStore, look_up
from repack.checkpoint.remote_calls import HubUnavailableError
from repack.errors import HubError, RepackError, UsageError
from repack.hub.webhook.isolation import CheckReply, CheckRequest, CheckSummary
from repack.hub.webhook.settings import GIGABYTE
from repack.model.model import read_model
from repack.model.opening import open_sound
from repack.report import markdown
from repack.report.check import Report
from repack.validate.base_model import base_mismatch


def main(request_file: Path, reply_file: Path) -> None:
    request = msgspec.json.decode(request_file.read_bytes(), type=CheckRequest)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.nice(5)  # answering deliveries comes first
    limit = int(request.settings.memory_limit * GIGABYTE)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))  # mapped files do not count

    def write(reply: CheckReply) -> None:
        draft = reply_file.with_suffix(".draft")
        draft.write_bytes(msgspec.json.encode(reply))
        draft.replace(reply_file)

    try:
        for report in _reports(request, reply_file.parent):
            write(CheckReply(CheckSummary(report.verdict, markdown.render(report.document()))))
    except HubError as error:
        wait = error.retry_after if isinstance(error, HubUnavailableError) else None
        write(CheckReply(hub_error=str(error), retry_after=wait))


def _reports(request: CheckRequest, scratch: Path) -> Iterator[Report]:
    """That of the headers, which stands if a limit ends the process, and then the whole one."""
    settings, depth = request.settings, request.settings.depth
    check = partial(api.check, target=settings.targets)
    store = RemoteStore(request.repo_id, request.commit, request.commit)
    headers = read_checkpoint(store)
    yield check(headers, depth="headers").stopped_short(depth, "the check was stopped")
    if depth == "headers":
        return
    base, remarks = _find_base(headers) if settings.base == "auto" else (None, ())
    limit = settings.download_limit * GIGABYTE
    if reason := _why_not_download(store, limit, scratch):
        scales = with_scales(headers, scratch, limit)
        report = check(scales, depth="weights", base=base)
        gap = report.outcome.gaps.get("weights", f"{reason}. {_what_was_read(scales)}")
        report = report.stopped_short(depth, gap)
    else:
        store.download()
        report = check(read_checkpoint(store), depth=depth, base=base, scheduler=settings.scheduler)
    yield replace(report, remarks=remarks)


def _why_not_download(store: RemoteStore, limit: float, scratch: Path) -> str | None:
    needed = sum(store.needed_files().values())
    if needed > limit:
        return f"it needs {wording.size(needed)}, over the download limit of {wording.size(limit)}"
    if needed > shutil.disk_usage(scratch).free:
        return f"it needs {wording.size(needed)}, more than the server's disk has free"
    return None


def _what_was_read(checkpoint: Checkpoint) -> str:
    tensors = checkpoint.tensors.values()
    unread = [tensor.nbytes for tensor in tensors if not tensor.is_fetched]
    scanned = sum(tensor.nbytes for tensor in tensors) - sum(unread)
    return (
        f"Every scale, zero point, norm and bias was scanned ({wording.size(scanned)}). "
        "The weights themselves were left unread "
        f"({wording.size(sum(unread))}, in {wording.count(len(unread), 'tensor')})"
    )


def _find_base(pushed: Checkpoint) -> tuple[Checkpoint | None, tuple[str, ...]]:
    """The headers of the base that a quantized model's card names, or a note on why not."""
    try:
        name = base_in_card(pushed.store)
    except UsageError:
        return None, ()
    if not (model := read_model(pushed)).method.raw:  # the card of a fine-tune names a base too
        return None, ()
    why: str | None = "it is missing, closed or damaged"
    try:
        repo = look_up(name, None)
        if not repo.private or _may_show_private(pushed.store.label, repo.repo_id):
            base = open_sound(read_checkpoint(RemoteStore(repo.repo_id, repo.commit)))
            why = base_mismatch(model, base) if base.checkpoint.tensors else "it has no safetensors"
            if why is None:
                return base.checkpoint, ()
    except HubUnavailableError:
        raise
    except RepackError:
        pass
    return None, (f"It was not compared with its base, {name}, as {why}.",)


def _may_show_private(pushed: str, base: str) -> bool:
    """A report tells of the base, so whoever can push must not learn of any repo the token sees."""
    owners = {name.partition("/")[0].lower() for name in (pushed, base)}
    return len(owners) == 1 and look_up(pushed, None).private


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
