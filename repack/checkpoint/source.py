"""Turns what the user typed into a checkpoint: a folder, a file in one, or a Hub id."""

import os
import re
from pathlib import Path

from repack.checkpoint.checkpoint import Checkpoint, read_checkpoint
from repack.checkpoint.json_file import read_file
from repack.checkpoint.manifest import CONFIG, INDEX, QUANTIZATION_CONFIGS, is_weight_file
from repack.checkpoint.store import FolderStore, MemoryStore
from repack.errors import CheckpointError, SourceError, UsageError

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_URLS = ("hf://", "https://", "http://", "huggingface.co/", "hf.co/")


def is_hub_id(source: object) -> bool:
    """Whether `source` names a Hub repo, and not a path, even a mistyped one."""
    if not isinstance(source, str) or os.path.lexists(source.partition("/")[0]):
        return False
    is_file_name = is_weight_file(source) or source.endswith(".json")
    return source.startswith(_HUB_URLS) or bool(_HUB_ID.fullmatch(source) and not is_file_name)


def expand_home(path: Source) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on an unknown user)


def open_checkpoint(
    source: Source, revision: str | None = None, *, download: bool = True
) -> Checkpoint:
    """Open `source`. Without `download`, a Hub repo gives only its configs and headers."""
    label = os.fspath(source)
    if is_hub_id(source):
        from repack.checkpoint.remote import open_remote

        store = open_remote(label, revision)
        if download:
            store.download()
        return read_checkpoint(store)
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


def with_every_file(checkpoint: Checkpoint) -> Checkpoint:
    """A Hub repo's checkpoint, once all else that the repo holds is downloaded with it."""
    from repack.checkpoint.remote import RemoteStore

    assert isinstance(checkpoint.store, RemoteStore)
    checkpoint.store.download_all()
    return read_checkpoint(checkpoint.store)


def _open_lone_config(path: Path, label: str) -> Checkpoint:
    """With the quantization configs beside it, which loaders take as part of it."""
    folder = FolderStore(path.parent)
    names = {CONFIG: path.name}
    if path.name == CONFIG:  # under another name it may be one of many in that folder
        names |= {name: name for name in QUANTIZATION_CONFIGS if name in folder.files}
    contents, unreadable = dict.fromkeys(names, b""), {}
    for name, file in names.items():
        try:
            contents[name] = read_file(folder, file)
        except CheckpointError as error:
            unreadable[name] = str(error)
    checkpoint = read_checkpoint(MemoryStore(label, contents), config_only=True)
    checkpoint.unreadable |= unreadable
    return checkpoint
