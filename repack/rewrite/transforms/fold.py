"""Folds act-order away: down's columns are sorted by group, and the rows that feed them follow."""

from functools import cached_property

import numpy as np

from repack.checkpoint.tensor import Array
from repack.formats.bits import pack, take_fields
from repack.formats.weight import Weight
from repack.rewrite.transforms.view import View


def sorting_order(down: Weight, length: int) -> Array:
    """The source of each position on an axis that holds the MLP's channels once or twice."""
    order = np.argsort(down.column_groups, kind="stable")
    return np.concatenate([order + start for start in range(0, length, len(order))])


def can_sort(down: Weight) -> bool:
    """Whether every group has as many columns as it would have in order."""
    in_order = np.arange(down.spec.shape[1]) // down.spec.scheme.group_size
    return np.array_equal(np.sort(down.column_groups), in_order)


class SortedColumns(View):
    def __init__(self, down: Weight) -> None:
        super().__init__(down, down.spec)

    @cached_property
    def order(self) -> Array:
        return sorting_order(self.source, self.spec.shape[1])

    def words(self, rows: slice, columns: slice) -> Array:
        words = self.source.words(rows, slice(0, self.spec.shape[1]))
        return pack(take_fields(words, self.bits, self.order[columns]), self.bits)

    @cached_property
    def group_index(self) -> None:
        return None


class SortedRows(View):
    def __init__(self, source: Weight, down: Weight) -> None:
        super().__init__(source, source.spec)
        self.down = down

    @cached_property
    def order(self) -> Array:
        return sorting_order(self.down, self.spec.shape[0])

    def words(self, rows: slice, columns: slice) -> Array:
        return self.source.words(slice(0, self.spec.shape[0]), columns)[self.order[rows]]

    def regrid(self, grid: Array, padding: int) -> Array:
        return grid[self.order] if len(grid) > 1 else grid
