"""The files below a folder, and which of them are really its own."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from repack import wording
from repack.checkpoint.manifest import is_hidden
from repack.errors import UsageError

_HASH = re.compile(r"[0-9a-f]{40,64}")


def walk(folder: Path, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Each file's relative name and size. A linked folder is not entered."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if entry.is_file():
                    yield prefix + entry.name, entry.stat().st_size
                elif entry.is_dir(follow_symlinks=False) and entry.name != ".git":
                    yield from walk(Path(entry.path), f"{prefix}{entry.name}/")


def is_own_file(folder: Path, name: str) -> bool:
    """Whether it may be copied or published. A link in a checkpoint could point at a key."""
    root, target = folder.resolve(), Path(os.path.realpath(folder / name))
    if not target.is_file():
        return False
    if target.is_relative_to(root):
        inside = target.relative_to(root).as_posix()
        # git-annex keeps weights in a hidden folder, and a key is not valid safetensors.
        return inside == name or not is_hidden(inside) or inside.endswith(".safetensors")
    # The Hub's cache names each blob after its hash.
    return _HASH.fullmatch(target.name) is not None and any("blobs" in p for p in target.parts)


def require_own_files(folder: Path | None, names: Iterable[str]) -> None:
    """Refuse to go on if one of these files is a link that leads out of its folder."""
    if folder is None:
        return
    links = [n for n in names if (folder / n).is_symlink() and not is_own_file(folder, n)]
    if links:
        raise UsageError(
            f"{folder}: repack copies nothing through a link that leads out of the folder, but "
            f"the model needs {wording.listing(links)}. Replace each link with a copy or a hard "
            "link."
        )
