"""Which positions along an axis of one checkpoint match which of another's."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from repack.checkpoint.tensor import Array

Span = tuple[slice, slice]


@dataclass(frozen=True)
class Pairing:
    """Position `a[i]` matches `b[i]`. Every position that has no match must hold zeros."""

    a: Array
    b: Array
    lengths: tuple[int, int]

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

    def followed_by(self, other: "Pairing") -> "Pairing":
        (a, b), (more_a, more_b) = self.lengths, other.lengths
        joined = np.append(self.a, other.a + a), np.append(self.b, other.b + b)
        return Pairing(*joined, (a + more_a, b + more_b))

    @cached_property
    def spans(self) -> list[Span]:
        """The stretches over which both sides run on together."""
        breaks = np.flatnonzero((np.diff(self.a) != 1) | (np.diff(self.b) != 1)) + 1
        starts, stops = np.append(0, breaks), np.append(breaks, len(self.a))
        return (
            [
                (slice(a, a + length), slice(b, b + length))
                for a, b, length in zip(
                    self.a[starts].tolist(),
                    self.b[starts].tolist(),
                    (stops - starts).tolist(),
                    strict=True,
                )
            ]
            if len(self.a)
            else []
        )

    @cached_property
    def unmatched(self) -> tuple[list[slice], list[slice]]:
        return _gaps(self.a, self.lengths[0]), _gaps(self.b, self.lengths[1])


def _gaps(matched: Array, length: int) -> list[slice]:
    is_gap = np.ones(length + 2, bool)
    is_gap[matched + 1] = is_gap[0] = is_gap[-1] = False
    edges = np.flatnonzero(np.diff(is_gap)).tolist()
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
