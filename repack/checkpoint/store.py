"""Where a checkpoint's files come from."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Protocol

from repack.checkpoint.folder import walk
from repack.errors import CheckpointError, SourceError


class Store(Protocol):
    label: str
    """The source as the user named it."""

    files: Mapping[str, int]
    """The size of each top-level file, by name."""

    folder: Path | None
    """Where the files lie, if they are on this machine."""

    @property
    def tree(self) -> Mapping[str, int]:
        """The size of each file at any depth, by its relative name."""

    @property
    def commit(self) -> str | None:
        """The commit that a Hub repo was read at."""

    @property
    def revision(self) -> str | None:
        """The branch, tag or commit that the user asked for."""

    def read(self, name: str, start: int, length: int) -> bytes:
        """Up to `length` bytes of a file. Safe to call from several threads."""


class FolderStore:
    commit: str | None = None
    revision: str | None = None

    def __init__(self, folder: Path, label: str | None = None) -> None:
        self.label = label or str(folder)
        self._root = folder.absolute()
        self.folder: Path | None = self._root
        try:
            paths = sorted(path for path in folder.iterdir() if path.is_file())
            self.files: Mapping[str, int] = {path.name: path.stat().st_size for path in paths}
        except OSError as error:
            raise SourceError(f"{self.label}: {error.strerror}") from None

    @cached_property
    def tree(self) -> Mapping[str, int]:
        return dict(sorted(walk(self._root)))

    def read(self, name: str, start: int, length: int) -> bytes:
        try:
            with (self._root / name).open("rb") as file:
                file.seek(start)
                return file.read(length)
        except OSError as error:
            raise CheckpointError(f"{name}: {error.strerror}") from None


class MemoryStore:
    """Files held in memory, in front of another store's if one is given."""

    def __init__(self, label: str, contents: Mapping[str, bytes], behind: Store | None = None):
        self.label = label
        self.folder = behind.folder if behind else None
        self.commit = behind.commit if behind else None
        self.revision = behind.revision if behind else None
        sizes = {name: len(content) for name, content in contents.items()}
        self.tree = {**(behind.tree if behind else {}), **sizes}
        self.files = top_level(self.tree)
        self._contents = contents
        self._behind = behind

    def read(self, name: str, start: int, length: int) -> bytes:
        if name not in self._contents and self._behind:
            return self._behind.read(name, start, length)
        return self._contents[name][start : start + length]


class JoinedStore:
    """Some files of one or more stores, each given with the store that has it."""

    commit: str | None = None
    revision: str | None = None

    def __init__(self, label: str, homes: Mapping[str, Store], folder: Path | None) -> None:
        self.label = label
        self.folder = folder
        self.tree = {name: homes[name].tree[name] for name in sorted(homes)}
        self.files = top_level(self.tree)
        self._homes = homes

    def read(self, name: str, start: int, length: int) -> bytes:
        return self._homes[name].read(name, start, length)


def top_level(tree: Mapping[str, int]) -> Mapping[str, int]:
    return {name: size for name, size in tree.items() if "/" not in name}


def size_of(store: Store, name: str) -> int:
    """Spares the walk of a whole folder for a file at its top."""
    return store.files[name] if name in store.files else store.tree[name]
