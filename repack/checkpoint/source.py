"""Turns what the user typed into a checkpoint: a folder, a file in one, or a Hub id."""

import os
import re
from pathlib import Path

from repack.checkpoint.checkpoint import CONFIG, INDEX, Checkpoint, is_weight_file, read_checkpoint
from repack.checkpoint.json_file import read_file
from repack.checkpoint.store import FolderStore, MemoryStore
from repack.errors import CheckpointError, SourceError, UsageError

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_id(source: Source) -> bool:
    """Whether `source` is `org/name`, and not a path, even a mistyped one."""
    return (
        isinstance(source, str)
        and _HUB_ID.fullmatch(source) is not None
        and not os.path.lexists(source.partition("/")[0])
        and not (is_weight_file(source) or source.endswith(".json"))
    )


def expand_home(path: Source) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on an unknown user)


def open_checkpoint(
    source: Source, revision: str | None = None, *, download: bool = True
) -> Checkpoint:
    """Open `source`. Without `download`, a Hub repo gives only its configs and headers."""
    label = os.fspath(source)
    if is_hub_id(source):
        from repack.checkpoint.remote import open_remote

        return read_checkpoint(open_remote(label, revision, download=download))
    if revision is not None:
        raise UsageError(f"--revision applies to a Hub id, and {label} is a path")

    path = expand_home(label)
    if not label or not os.path.exists(path):  # noqa: PTH110 (pathlib raises on a long name)
        raise SourceError(f"{label}: no such file or folder")
    if path.is_dir():
        return read_checkpoint(FolderStore(path, label))
    if path.is_file() and (is_weight_file(path.name) or path.name == INDEX):
        return read_checkpoint(FolderStore(path.parent, str(Path(label).parent)))
    if path.is_file() and path.suffix.lower() == ".json":
        return _open_lone_config(path, label)
    raise SourceError(f"{label} is not a checkpoint folder, a weight file or a {CONFIG}")


def _open_lone_config(path: Path, label: str) -> Checkpoint:
    try:
        content = read_file(FolderStore(path.parent), path.name)
    except CheckpointError as error:
        return Checkpoint(MemoryStore(label, {CONFIG: b""}), True, unreadable={CONFIG: str(error)})
    return read_checkpoint(MemoryStore(label, {CONFIG: content}), config_only=True)
