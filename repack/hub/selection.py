"""Which of a folder's files an upload sends, and which stay behind."""

import posixpath
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from repack.checkpoint.checkpoint import Checkpoint
from repack.checkpoint.folder import is_own_file, require_own_files
from repack.checkpoint.manifest import CARD, is_hidden
from repack.checkpoint.model_files import model_files
from repack.errors import UsageError
from repack.hub.card import read_card, shown_images

_LICENCE = re.compile(
    r"([\w.-]+[_-])?(licen[cs]e|notice|copying|use_policy)s?([_-][\w.-]+)?(\.md|\.txt|\.pdf|\.rst)"
    r"|([\w-]+[_-])?(licen[cs]e|notice|copying)([_-][\w-]+(\.\d)?)?",
    re.IGNORECASE,
)


def select_files(checkpoint: Checkpoint, include: Sequence[str]) -> list[str]:
    """The model, its card with its images, its licence, and whatever `include` matches."""
    store, folder = checkpoint.store, checkpoint.store.folder
    assert folder
    needed = model_files(checkpoint)
    require_own_files(folder, needed)
    extras = list(filter(_LICENCE.fullmatch, store.files))
    if CARD in store.files and is_own_file(folder, CARD):
        visible = (name for name in store.tree if not is_hidden(name))
        extras += [CARD, *shown_images(read_card(store), visible)]
    for pattern in include:
        matches = [name for name in store.tree if _matches(name, pattern)]
        if not matches:
            raise UsageError(f"--include {pattern!r:.120} matches no file in {store.label}")
        extras += matches
    return sorted({*needed, *(name for name in extras if is_own_file(folder, name))})


def _matches(name: str, pattern: str) -> bool:
    """A folder's name matches all below it. No wildcard stands for the dot of a hidden name."""
    pattern = posixpath.normpath(pattern)
    dotted = [part for part in pattern.split("/") if part.startswith(".")]
    hidden = (part for part in name.split("/") if part.startswith("."))
    is_asked_for = all(any(fnmatchcase(part, each) for each in dotted) for part in hidden)
    patterns = (pattern, f"{pattern}/*", pattern.replace("**/", ""))
    return is_asked_for and any(fnmatchcase(name, each) for each in patterns)


def left_behind(folder: Path, sent: Collection[str]) -> list[str]:
    """All else in the folder. A subfolder of which nothing is sent is named once."""
    entered = {parent for name in sent for parent in Path(name).parents}
    entries = (parent / path.name for parent in entered for path in (folder / parent).iterdir())
    return sorted({entry.as_posix() for entry in entries if entry not in entered} - {*sent})
