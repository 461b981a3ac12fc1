"""Verifies weight files against the SHA-256 that the Hub client recorded when it fetched them."""

import hashlib
import re
from pathlib import Path

from repack.checkpoint.checkpoint import Checkpoint
from repack.engines.problem import Problem
from repack.validate.scan import damage
from repack.workers import Workers

_SHA256 = re.compile(r"[0-9a-f]{64}")
_RECORDS = Path(".cache", "huggingface", "download")
_RECORD_BYTES = 256


def verify_checksums(checkpoint: Checkpoint, workers: Workers) -> list[Problem]:
    folder = checkpoint.store.folder
    paths = [folder / name for name in checkpoint.shards] if folder else []
    known = {path: digest for path in paths if (digest := _recorded_digest(path))}
    found = workers.run("Verifying checksums", _digest, known, lambda path: path.stat().st_size)
    return [
        damage.CHECKSUM.at(path.name, f"{path.name} has the SHA-256 {digest}, not {known[path]}")
        for path, digest in zip(known, found, strict=True)
        if digest != known[path]
    ]


def _recorded_digest(path: Path) -> str | None:
    """The cache names a blob by its hash. A download to a folder leaves a record beside it."""
    if _SHA256.fullmatch(blob := path.resolve().name):
        return blob
    try:
        with (path.parent / _RECORDS / f"{path.name}.metadata").open() as record:
            _, digest, fetched = record.read(_RECORD_BYTES).split()
        is_current = path.stat().st_mtime <= float(fetched) + 1
    except (OSError, ValueError):
        return None
    return digest if is_current and _SHA256.fullmatch(digest) else None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
