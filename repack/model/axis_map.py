"""Where each position of a longer axis comes from. Positions with no source are padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from repack.arrays import Array
from repack.formats.spec import ceil_div

PADDING = -1


@dataclass(frozen=True)
class AxisMap:
    length: int
    source_length: int
    runs: tuple[tuple[int, int, int], ...]
    """The start, the start in the source, and the length of each stretch that is copied."""

    @classmethod
    def from_sources(cls, sources: Array, source_length: int) -> "AxisMap":
        is_copied = sources != PADDING
        continues = is_copied[:-1] & (np.diff(sources) == 1)
        starts = np.flatnonzero(is_copied & ~np.append(False, continues))
        stops = np.flatnonzero(is_copied & ~np.append(continues, False)) + 1
        runs = zip(
            starts.tolist(), sources[starts].tolist(), (stops - starts).tolist(), strict=True
        )
        return cls(len(sources), source_length, tuple(runs))

    @classmethod
    def extended(cls, source_length: int, length: int) -> "AxisMap":
        return cls(length, source_length, ((0, 0, source_length),))

    @property
    def is_identity(self) -> bool:
        return self.runs == ((0, 0, self.length),)

    def sources(self) -> Array:
        sources = np.full(self.length, PADDING)
        for here, there in self.pieces(slice(0, self.length)):
            sources[here] = np.arange(there.start, there.stop)
        return sources

    def places(self) -> Array:
        """Where each position of the source first appears."""
        found, first = np.unique(self.sources(), return_index=True)
        return np.asarray(first[found != PADDING])

    def pieces(self, span: slice) -> Iterator[tuple[slice, slice]]:
        """The copied parts of `span`: each one's place within it, and its place in the source."""
        for start, source, length in self.runs:
            low, high = max(start, span.start), min(start + length, span.stop)
            if low < high:
                shift = source - start
                yield slice(low - span.start, high - span.start), slice(low + shift, high + shift)


@lru_cache(maxsize=256)
def tile_map(axis: AxisMap, tile: int) -> AxisMap | None:
    """The map of the tiles that share a scale, or None if one would mix two of the source's."""
    sources = np.pad(axis.sources(), (0, -axis.length % tile), constant_values=PADDING)
    tiles = (sources // tile).reshape(-1, tile)
    chosen = tiles.max(axis=1)
    if ((tiles != chosen[:, None]) & (tiles != PADDING)).any():
        return None
    return AxisMap.from_sources(chosen, ceil_div(axis.source_length, tile))


def remap(matrix: Array, rows: AxisMap, columns: AxisMap, padding: int) -> Array:
    result = np.full_like(matrix, padding, shape=(rows.length, columns.length))
    for row_here, row_there in rows.pieces(slice(0, rows.length)):
        for column_here, column_there in columns.pieces(slice(0, columns.length)):
            result[row_here, column_here] = matrix[row_there, column_there]
    return result


def remap_tensor(values: Array, sides: Sequence[AxisMap]) -> Array:
    """A tensor of any rank, with zeros for padding."""
    for axis, side in enumerate(sides):
        sources = side.sources()
        values = np.moveaxis(values, axis, 0)[sources]
        values[sources == PADDING] = 0
        values = np.moveaxis(values, 0, axis)
    return np.ascontiguousarray(values)
