"""Tables that a `make` target wrote by asking the real libraries."""

import gzip
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

Row = TypeVar("Row")


class GeneratedTable(Mapping[str, Row], Generic[Row]):
    """Opened on first use, and parsed one row at a time."""

    def __init__(self, path: Path, row_type: type[Row]) -> None:
        self.path = path
        self._row_type = row_type
        self._rows: dict[str, Row] = {}

    @cached_property
    def _unparsed(self) -> dict[str, msgspec.Raw]:
        content = gzip.decompress(self.path.read_bytes())
        return msgspec.json.decode(content, type=dict[str, msgspec.Raw])

    def __getitem__(self, key: str) -> Row:
        if key not in self._rows:
            self._rows[key] = msgspec.json.decode(self._unparsed[key], type=self._row_type)
        return self._rows[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._unparsed)

    def __len__(self) -> int:
        return len(self._unparsed)
