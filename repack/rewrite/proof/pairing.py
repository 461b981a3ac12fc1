"""Which positions along an axis of one checkpoint match which of another's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from repack.arrays import Array
from repack.formats.weight import Weight

Range = tuple[slice, slice]
"""Rows, then columns."""


@dataclass(frozen=True, eq=False)
class Pairing:
    """Position `a[i]` matches `b[i]`. Every position that has no match must hold zeros."""

    a: Array
    b: Array
    lengths: tuple[int, int]
    shuffled_side: int | None = None
    """0 if `a`, or 1 if `b`, lists all of its axis in no order."""

    @classmethod
    def leading(cls, length_a: int, length_b: int) -> "Pairing":
        common = np.arange(min(length_a, length_b))
        return cls(common, common, (length_a, length_b))

    @classmethod
    def of_blocks(
        cls, pairs: Iterable[tuple[int, int]], size: int, lengths: tuple[int, int]
    ) -> "Pairing":
        blocks = np.array(sorted(set(pairs)), np.intp).reshape(-1, 2)
        a, b = ((blocks[:, [side]] * size + np.arange(size)).reshape(-1) for side in (0, 1))
        return cls(a, b, lengths)

    @property
    def is_identity(self) -> bool:
        return self.lengths == (len(self.a), len(self.a)) and np.array_equal(self.a, self.b)

    def followed_by(self, other: "Pairing") -> "Pairing":
        length_a, length_b = self.lengths
        a, b = np.append(self.a, other.a + length_a), np.append(self.b, other.b + length_b)
        lengths = length_a + other.lengths[0], length_b + other.lengths[1]
        return Pairing(a, b, lengths, self.shuffled_side)

    @cached_property
    def spans(self) -> list[tuple[slice, int]]:
        """The stretches of `a` over which `b` runs alongside, and how far ahead it is."""
        breaks = np.flatnonzero((np.diff(self.a) != 1) | (np.diff(self.b) != 1)) + 1
        edges = [0, *breaks.tolist(), len(self.a)] if len(self.a) else []
        return [
            (slice(int(self.a[at]), int(self.a[end - 1]) + 1), int(self.b[at] - self.a[at]))
            for at, end in pairwise(edges)
        ]

    @cached_property
    def unmatched(self) -> tuple[list[slice], list[slice]]:
        return _gaps(self.a, self.lengths[0]), _gaps(self.b, self.lengths[1])


def matching_tiles(
    a: Weight, b: Weight, rows: Pairing, columns: Pairing, bytes_per_weight: float
) -> Iterator[tuple[Range, Range]]:
    """Cache-sized ranges of `a`, each with the range of `b` that it matches."""
    guide = a if a.column_major else b
    for row_span, down in rows.spans:
        for column_span, across in columns.spans:
            for band, span in guide.tiles(row_span, column_span, bytes_per_weight):
                yield (band, span), (_shifted(band, down), _shifted(span, across))


def _shifted(span: slice, distance: int) -> slice:
    return slice(span.start + distance, span.stop + distance)


def _gaps(matched: Array, length: int) -> list[slice]:
    is_gap = np.ones(length + 2, bool)
    is_gap[matched + 1] = is_gap[0] = is_gap[-1] = False
    edges = np.flatnonzero(np.diff(is_gap)).tolist()
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
