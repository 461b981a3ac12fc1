"""Adds rows and columns that decode to zero, and copies rows."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from repack.arrays import Array
from repack.formats.bits import RUN, WORD_BITS, constant_row, pack, word_count, word_span
from repack.formats.weight import Weight
from repack.model.axis_map import PADDING, AxisMap, remap, tile_map
from repack.rewrite.transforms.view import View


class MixedScalesError(Exception):
    """The new layout would put weights with different scales under one."""


class Padded(View):
    def __init__(self, source: Weight, rows: AxisMap, columns: AxisMap) -> None:
        super().__init__(source, replace(source.spec, shape=(rows.length, columns.length)))
        self.rows, self.columns = rows, columns
        if self.spec.encoding.weights:
            self.row_tiles, self.column_tiles = self._tile_maps()

    def words(self, rows: slice, columns: slice) -> Array:
        height, width = rows.stop - rows.start, columns.stop - columns.start
        pieces = self._pieces(rows, columns)
        if not self._works_on_words:
            codes = np.empty((height, width), f"u{max(self.bits // 8, 1)}")
            codes[:] = self.zero_codes(rows, columns)
            for row_here, column_here, *there in pieces:
                codes[row_here, column_here] = self.source.codes(*there)
            return pack(codes, self.bits)

        if pieces and pieces[0][:2] == (slice(0, height), slice(0, width)):
            return self.source.words(*pieces[0][2:])
        shape = height, word_count(width, self.bits)
        words = np.empty(shape, np.uint32, order="F" if self.column_major else "C")
        words[:] = constant_row(self.spec.midpoint, self.bits, width)
        for row_here, column_here, *there in pieces:
            words[row_here, word_span(column_here, self.bits)] = self.source.words(*there)
        return words

    @property
    def has_output_words(self) -> bool:
        in_eights = not any(number % 8 for run in self.rows.runs for number in run)
        return self.source.has_output_words and in_eights and self._works_on_words

    def output_words(self, rows: slice, columns: slice) -> Array:
        height, width = rows.stop - rows.start, columns.stop - columns.start
        words = constant_row(self.spec.midpoint, self.bits, height).repeat(width, axis=0)
        for row_here, column_here, *there in self._pieces(rows, columns):
            words[column_here, word_span(row_here, self.bits)] = self.source.output_words(*there)
        return words

    @cached_property
    def scales(self) -> Array:
        """Padding repeats the largest scale, as W4A8 kernels round all scales relative to it."""
        scales = self.source.scales
        bits = scales.view(f"i{scales.itemsize}")  # positive floats sort as their bits do
        return remap(bits, self.row_tiles, self.column_tiles, bits.max()).view(scales.dtype)

    def regrid(self, grid: Array) -> Array:
        return remap(grid, self.row_tiles, self.column_tiles, self.spec.midpoint)

    @cached_property
    def group_index(self) -> Array | None:
        if self.columns.is_identity or not self.spec.scheme.act_order:
            return self.source.group_index
        sources = self.columns.sources()
        index = self.source.column_groups[sources]
        added = np.arange(self.columns.source_length, self.columns.length)
        index[sources == PADDING] = added // self.spec.scheme.group_size
        return index

    @cached_property
    def _works_on_words(self) -> bool:
        """Whether whole words can be copied, and padding has the same code everywhere."""
        is_aligned = self.columns.is_identity or all(
            start % RUN == source % RUN == length * self.bits % WORD_BITS == 0
            for start, source, length in self.columns.runs
        )
        if not is_aligned or self.zero_points is None:
            return is_aligned
        padded_groups = self.column_groups[self.columns.sources() == PADDING]
        shares_groups = (self.column_tiles.sources()[padded_groups] != PADDING).any()
        return not shares_groups and self.spec.tile[0] == 1

    def _pieces(self, rows: slice, columns: slice) -> list[tuple[slice, slice, slice, slice]]:
        """The copied parts of a range: rows and columns within it, then those in the source."""
        return [
            (row_here, column_here, row_there, column_there)
            for row_here, row_there in self.rows.pieces(rows)
            for column_here, column_there in self.columns.pieces(columns)
        ]

    def _tile_maps(self) -> tuple[AxisMap, AxisMap]:
        scheme, one_tile = self.spec.scheme, AxisMap.extended(1, 1)
        rows = one_tile if scheme.strategy == "tensor" else tile_map(self.rows, scheme.block_rows)
        columns: AxisMap | None = one_tile
        if scheme.act_order:
            columns = AxisMap.extended(self.source.spec.grid[1], self.spec.grid[1])
        elif scheme.group_size:
            columns = tile_map(self.columns, scheme.group_size)
        if rows is None or columns is None:
            raise MixedScalesError
        return rows, columns
