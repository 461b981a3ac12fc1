"""The folder that holds the ledger and the checks' downloads."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from repack.errors import UsageError

LEDGER = "jobs.sqlite"


def make_private_folder(folder: Path) -> Path:
    """It will hold private repos' weights and reports."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--state {folder}: {error.strerror}") from None
    return folder.absolute()


@contextmanager
def claim(folder: Path) -> Iterator[Path]:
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
