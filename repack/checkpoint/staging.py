"""Makes an output folder appear whole or not at all."""

import fcntl
import os
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from repack import wording
from repack.errors import CheckpointError, OutputError, UsageError
from repack.mapping import cut_short

SPARE_BYTES = 1 << 20
FLUSH_SECONDS = 0.1

_unfinished: set[Path] = set()


def refuse_unsafe_output(out: Path, *inputs: Path | None) -> None:
    for folder in filter(None, inputs):
        if out.resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"{out} is, or is inside, the input {folder}. Choose another folder")
    if os.path.lexists(out):
        raise UsageError(f"{out} exists already, and repack never overwrites")


@contextmanager
def staged_folder(out: Path, nbytes: int) -> Iterator[Path]:
    """A hidden folder beside `out`, which becomes `out` if the block succeeds."""
    staging = out.absolute().with_name(f".{out.name}.repack-partial")
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with _locked(staging, out):
            try:
                _unfinished.add(staging)
                for leftover in staging.iterdir():  # from a run that was killed
                    shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
                _require_space(staging, out, nbytes)
                with _flushing(staging):
                    yield staging
                refuse_unsafe_output(out)
                staging.rename(out)
            except BaseException:
                shutil.rmtree(staging, ignore_errors=True)
                raise
            finally:
                _unfinished.discard(staging)
    except OSError as error:
        if cause := cut_short():
            raise CheckpointError(f"{cause}. Nothing was written") from None
        raise OutputError(f"{out}: {error.strerror}. Nothing was written") from None


def remove_unfinished() -> None:
    """For a process that must end without unwinding."""
    for staging in list(_unfinished):
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _flushing(folder: Path) -> Iterator[None]:
    """Keeps the disk at work while the cores write and prove, so that little is left at the end."""
    is_over = threading.Event()

    def keep_flushing() -> None:
        while not is_over.wait(FLUSH_SECONDS):
            _flush(folder)

    with ThreadPoolExecutor(1) as background:
        flushes = background.submit(keep_flushing)
        try:
            yield
        finally:
            is_over.set()
    flushes.result()  # a failed write is reported to one fsync only
    _flush(folder)


def _flush(folder: Path) -> None:
    """Wait until everything in `folder` is on the disk."""
    for path in (*folder.rglob("*"), folder):
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextmanager
def _opened(path: Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(staging: Path, out: Path) -> Iterator[None]:
    with _opened(staging, os.O_NOFOLLOW) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OutputError(f"{out}: another repack is writing it") from None
        yield


def _require_space(staging: Path, out: Path, nbytes: int) -> None:
    free = shutil.disk_usage(staging).free
    if free < nbytes + SPARE_BYTES:
        raise OutputError(
            f"{out}: it needs {wording.size(nbytes + SPARE_BYTES)}, "
            f"and its disk has {wording.size(free)} free"
        )
