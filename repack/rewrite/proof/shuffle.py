"""Puts one side of a comparison in the other's order, so that both can be read straight through."""

from functools import cached_property

import numpy as np

from repack.arrays import Array
from repack.formats.bits import pack, unpack, word_span
from repack.formats.weight import Weight
from repack.rewrite.proof.pairing import Pairing


def straighten(
    a: Weight, b: Weight, rows: Pairing, columns: Pairing
) -> tuple[Weight, Weight, Pairing, Pairing]:
    weights, pairings = [a, b], [rows, columns]
    for axis, pairing in enumerate((rows, columns)):
        if (side := pairing.shuffled_side) is not None:
            indices = [pairing.a, pairing.b]
            weights[side] = _Reordered(weights[side], axis, indices[side])
            indices[side] = np.arange(len(indices[side]))
            pairings[axis] = Pairing(indices[0], indices[1], pairing.lengths)
    return weights[0], weights[1], pairings[0], pairings[1]


class _Reordered(Weight):
    def __init__(self, source: Weight, axis: int, order: Array) -> None:
        self.source, self.axis, self.order = source, axis, order
        self.spec, self.companions = source.spec, source.companions
        self.stored = source.all_words()

    def words(self, rows: slice, columns: slice) -> Array:
        if self.axis == 0:
            return self.stored[self.order[rows], word_span(columns, self.bits)]
        codes = unpack(self.stored[rows], self.bits, len(self.order))
        return pack(codes.take(self.order[columns], axis=1), self.bits)

    @cached_property
    def scales(self) -> Array:
        return self._by_row(self.source.scales)

    @cached_property
    def zero_points(self) -> Array | None:
        zeros = self.source.zero_points
        return None if zeros is None else self._by_row(zeros)

    @cached_property
    def group_index(self) -> Array | None:
        return self.source.column_groups[self.order] if self.axis else self.source.group_index

    def _by_row(self, grid: Array) -> Array:
        return grid[self.order] if self.axis == 0 and len(grid) == len(self.order) else grid
