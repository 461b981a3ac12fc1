"""Folds act-order away: down's columns are sorted by group, and the rows that feed them follow."""

from functools import cached_property

import numpy as np

from repack.arrays import Array
from repack.formats.bits import pack, unpack, word_span
from repack.formats.weight import Weight, groups_in_order
from repack.rewrite.transforms.view import View


def sorting_order(down: Weight, length: int) -> Array:
    """The source of each position on an axis that holds the MLP's channels once or twice."""
    order = np.argsort(down.column_groups, kind="stable")
    return np.concatenate([order + start for start in range(0, length, len(order))])


def can_sort(down: Weight) -> bool:
    """Whether every group has as many columns as it would have in order."""
    in_order = groups_in_order(down.spec.shape[1], down.spec.scheme.group_size, np.int32)
    return np.array_equal(np.sort(down.column_groups), in_order)


class _Sorted(View):
    """A shuffle touches everything, so it holds the packed codes of its one module in memory."""

    def __init__(self, source: Weight, down: Weight) -> None:
        super().__init__(source, source.spec)
        self.down = down
        self.column_major = False

    @property
    def has_output_words(self) -> bool:
        return False

    @cached_property
    def stored(self) -> Array:
        return self.source.all_words()


class SortedColumns(_Sorted):
    def __init__(self, down: Weight) -> None:
        super().__init__(down, down)

    @cached_property
    def sorted_words(self) -> Array:
        words, width = self.stored, self.spec.shape[1]
        order = sorting_order(self.down, width)
        for rows in self.row_strips(1):
            words[rows] = pack(unpack(words[rows], self.bits, width).take(order, 1), self.bits)
        return words

    def words(self, rows: slice, columns: slice) -> Array:
        return self.sorted_words[rows, word_span(columns, self.bits)]

    @cached_property
    def group_index(self) -> None:
        return None


class SortedRows(_Sorted):
    @cached_property
    def order(self) -> Array:
        return sorting_order(self.down, self.spec.shape[0])

    def words(self, rows: slice, columns: slice) -> Array:
        return self.stored[self.order[rows], word_span(columns, self.bits)]

    def regrid(self, grid: Array) -> Array:
        return grid[self.order] if len(grid) > 1 else grid
