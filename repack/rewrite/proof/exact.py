"""Whether two weights have the same codes, zero points and scales. Nothing is decoded to floats."""

from functools import lru_cache

import numpy as np

from repack.arrays import Array
from repack.formats.bits import RUN, WORD_BITS, compact, constant_row, in_rows, take_along
from repack.formats.format import zero_point_grid
from repack.formats.weight import Weight
from repack.rewrite.proof.pairing import Pairing, Range, matching_tiles

Index = Array | slice
_TRIAL_SCALES = np.array([1, 2], np.float32)


def are_identical(a: Weight, b: Weight, rows: Pairing, columns: Pairing) -> bool:
    return (
        _number_type(a) == _number_type(b)
        and (a.spec.encoding.weights is None or _same_grids(a, b, rows, columns))
        and all(
            _same(*_comparable_codes(a, b, *tiles))
            for tiles in matching_tiles(a, b, rows, columns, a.bits / 8)
        )
        and is_padded_with_zeros(a, b, rows, columns)
        and has_plain_padding(b, rows, columns)
    )


def has_plain_padding(b: Weight, rows: Pairing, columns: Pairing) -> bool:
    """Whether the scales that a widened `b` has over zeros alone all repeat its largest."""
    is_widened = any(p.unmatched[1] for p in (rows, columns))
    had_padding = any(p.unmatched[0] for p in (rows, columns))
    if not (b.spec.encoding.weights and is_widened) or had_padding:
        return True
    bits = b.scales.view(f"i{b.scales.itemsize}")
    live_rows, live_groups = (np.zeros(length, bool) for length in bits.shape)
    live_rows[rows.b // b.spec.tile[0]] = True
    live_groups[b.column_groups[columns.b]] = True
    largest = bits.max()
    return bool((bits[~live_rows] == largest).all() and (bits[:, ~live_groups] == largest).all())


def is_padded_with_zeros(a: Weight, b: Weight, rows: Pairing, columns: Pairing) -> bool:
    for weight, row_gaps, column_gaps in zip(
        (a, b), rows.unmatched, columns.unmatched, strict=True
    ):
        height, width = weight.spec.shape
        ranges = [(gap, slice(0, width)) for gap in row_gaps]
        ranges += [(slice(0, height), gap) for gap in column_gaps]
        if not all(is_zero(weight, *gap) for gap in ranges):
            return False
    return True


def is_zero(weight: Weight, rows: slice, columns: slice) -> bool:
    """Whether every code in a range is the one for zero, under a finite scale."""
    zeros, midpoint = weight.zero_points, weight.spec.midpoint
    if weight.spec.encoding.weights:
        tiles, groups = _tiles_of(rows, weight.spec.tile[0]), _groups_of(weight, columns)
        if not np.isfinite(weight.scales[tiles, groups].astype(np.float32)).all():
            return False
        zeros = None if zeros is None or (zeros[tiles, groups] == midpoint).all() else zeros
    for band, span in weight.tiles(rows, columns, weight.bits / 8):
        if zeros is None and weight.has_output_words and band.start % 8 == band.stop % 8 == 0:
            if (weight.output_words(band, span) != constant_row(midpoint, weight.bits, 8)).any():
                return False
        elif zeros is None and _is_whole_words(span, weight.bits):
            expected = constant_row(midpoint, weight.bits, span.stop - span.start)
            if (weight.words(band, span) != expected).any():
                return False
        elif (weight.codes(band, span) != weight.zero_codes(band, span)).any():
            return False
    return True


def _groups_of(weight: Weight, columns: slice) -> Index:
    if weight.group_index is not None:
        return np.unique(weight.group_index[columns])
    return _tiles_of(columns, weight.spec.tile[1])


def _tiles_of(span: slice, size: int) -> slice:
    return slice(span.start // size, (span.stop - 1) // size + 1)


def _number_type(weight: Weight) -> tuple[str, int]:
    scheme = weight.spec.encoding.weights
    if scheme and scheme.type == "int":
        return scheme.type, 0  # integers of any width compare by their values
    return scheme.type if scheme else weight.spec.dtype, weight.bits


def _same(first: Array, second: Array) -> bool:
    if (first.strides[0] < first.strides[1]) != (second.strides[0] < second.strides[1]):
        arrange = in_rows if first.dtype == np.uint32 else compact
        first, second = arrange(first), arrange(second)
    return not (first != second).any()


def _comparable_codes(a: Weight, b: Weight, here: Range, there: Range) -> tuple[Array, Array]:
    """Two matching ranges, in the cheapest form that their alignment allows."""
    if a.bits != b.bits:
        return _signed(a, a.codes(*here)), _signed(b, b.codes(*there))
    if not (_is_whole_words(here[1], a.bits) and _is_whole_words(there[1], b.bits)):
        return a.codes(*here), b.codes(*there)
    in_eights = here[0].start % 8 == here[0].stop % 8 == there[0].start % 8 == 0
    if a.has_output_words and b.has_output_words and in_eights:
        return a.output_words(*here), b.output_words(*there)
    return a.words(*here), b.words(*there)


def _signed(weight: Weight, codes: Array) -> Array:
    """Integer codes less their midpoint, in two's complement."""
    return codes - np.uint8(weight.spec.midpoint)


def _is_whole_words(columns: slice, bits: int) -> bool:
    return bool(columns.start % RUN == 0 and columns.stop * bits % WORD_BITS == 0)


def _same_grids(a: Weight, b: Weight, rows: Pairing, columns: Pairing) -> bool:
    """Whether scales and zero points agree, wherever a tile of one meets a tile of the other."""
    tile_a, tile_b = (w.spec.tile for w in (a, b))
    row_tiles = _meeting_tiles(rows, tile_a[0], tile_b[0])
    if a.group_index is None and b.group_index is None:
        groups = _meeting_tiles(columns, tile_a[1], tile_b[1])
    else:
        groups = _distinct_pairs(a.column_groups[columns.a], b.column_groups[columns.b])

    def agree(grid_a: Array, grid_b: Array) -> bool:
        return _same(*map(_picked, (grid_a, grid_b), row_tiles, groups))

    if a.zero_points is not None or b.zero_points is not None:
        zeros_a, zeros_b = (_signed(weight, zero_point_grid(weight)) for weight in (a, b))
        if not agree(zeros_a, zeros_b):
            return False
    if a.spec.dtype == b.spec.dtype and _read_scales_alike(a, b):
        return agree(_bits_of(a.scales), _bits_of(b.scales))
    return agree(a.factors, b.factors)


def _picked(grid: Array, rows: Index, groups: Index) -> Array:
    """In the grid's own memory order, which an index of columns would turn."""
    grid = grid[rows]
    return grid[:, groups] if isinstance(groups, slice) else take_along(grid, groups, 1)


def _read_scales_alike(a: Weight, b: Weight) -> bool:
    """Whether equal stored scales mean the same, but for the one rounding of a reciprocal."""
    if a.has_plain_scales and b.has_plain_scales:
        return True
    if np.array_equal(a.multipliers(_TRIAL_SCALES), b.multipliers(_TRIAL_SCALES)):
        return True
    first, second = (w.companions.get("weight_global_scale") for w in (a, b))
    if first is None or second is None or type(first) is type(second):
        return False
    return bool(first.array().item() == second.array().item())


def _bits_of(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


@lru_cache(maxsize=64)
def _meeting_tiles(pairing: Pairing, size_a: int, size_b: int) -> tuple[Index, Index]:
    return _distinct_pairs(pairing.a // size_a, pairing.b // size_b)


def _distinct_pairs(a: Array, b: Array) -> tuple[Index, Index]:
    pairs = np.unique(a.astype(np.int64) << 32 | b)
    return _as_slice(pairs >> 32), _as_slice(pairs & 0xFFFFFFFF)


def _as_slice(index: Array) -> Index:
    is_range = len(index) and (np.diff(index) == 1).all()
    return slice(index[0], index[-1] + 1) if is_range else index
