"""Where a checkpoint's files come from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from repack.errors import CheckpointError, SourceError


class Store(Protocol):
    label: str
    """The source as the user named it."""

    files: Mapping[str, int]
    """The size of each top-level file, by name."""

    folder: Path | None
    """Where the files lie, if they are on this machine."""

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
        self.files: Mapping[str, int] = {**(behind.files if behind else {}), **sizes}
        self._contents = contents
        self._behind = behind

    def read(self, name: str, start: int, length: int) -> bytes:
        if name not in self._contents and self._behind:
            return self._behind.read(name, start, length)
        return self._contents[name][start : start + length]
