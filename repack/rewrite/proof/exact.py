"""Whether two weights have the same codes, zero points and scales. Nothing is decoded to floats."""

from collections.abc import Iterator

import numpy as np

from repack.checkpoint.tensor import Array
from repack.formats.bits import RUN, WORD_BITS, compact, constant_row, take_fields
from repack.formats.spec import Quirk
from repack.formats.weight import Weight
from repack.rewrite.proof.pairing import Pairing

MOST_SPANS = 512  # past this an axis is a shuffle, and is gathered rather than walked


def are_identical(a: Weight, b: Weight, rows: Pairing, columns: Pairing) -> bool:
    return (
        _number_type(a) == _number_type(b)
        and (a.spec.encoding.weights is None or _same_grids(a, b, rows, columns))
        and all(map(_same, _matching_codes(a, b, rows, columns)))
        and is_padded_with_zeros(a, b, rows, columns)
    )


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
        tile_rows = weight.spec.scheme.tile(weight.spec.shape)[0]
        tiles = slice(rows.start // tile_rows, (rows.stop - 1) // tile_rows + 1)
        groups = np.unique(weight.column_groups[columns])
        if not np.isfinite(weight.scales[tiles, groups].astype(np.float32)).all():
            return False
        zeros = None if zeros is None or (zeros[tiles, groups] == midpoint).all() else zeros
    for band, span in weight.tiles(rows, columns, weight.bits / 8):
        if zeros is None and _is_whole_words(span, weight.bits):
            expected = constant_row(midpoint, weight.bits, span.stop - span.start)
            if (weight.words(band, span) != expected).any():
                return False
        elif (weight.codes(band, span) != weight.zero_codes(band, span)).any():
            return False
    return True


def _number_type(weight: Weight) -> tuple[str, int]:
    scheme = weight.spec.encoding.weights
    return scheme.type if scheme else weight.spec.dtype, weight.bits


def _same(pair: tuple[Array, Array]) -> bool:
    first, second = pair
    if (first.strides[0] < first.strides[1]) != (second.strides[0] < second.strides[1]):
        first, second = compact(first), compact(second)
    return not (first != second).any()


def _matching_codes(
    a: Weight, b: Weight, rows: Pairing, columns: Pairing
) -> Iterator[tuple[Array, Array]]:
    if max(len(rows.spans), len(columns.spans)) > MOST_SPANS and a.bits <= 8:
        yield from _gathered_codes(a, b, rows, columns)
        return
    guide = a if a.column_major else b
    for rows_a, rows_b in rows.spans:
        for columns_a, columns_b in columns.spans:
            down, across = rows_b.start - rows_a.start, columns_b.start - columns_a.start
            for band, span in guide.tiles(rows_a, columns_a, a.bits / 8):
                band_b = slice(band.start + down, band.stop + down)
                span_b = slice(span.start + across, span.stop + across)
                if not _is_whole_words(span, a.bits) or across % RUN:
                    yield a.codes(band, span), b.codes(band_b, span_b)
                elif type(a) is type(b) and not (band.start % 8 or band.stop % 8 or down % 8):
                    yield a.fingerprint(band, span), b.fingerprint(band_b, span_b)
                else:
                    yield a.words(band, span), b.words(band_b, span_b)


def _gathered_codes(
    a: Weight, b: Weight, rows: Pairing, columns: Pairing
) -> Iterator[tuple[Array, Array]]:
    words_a, words_b = (w.words(*(slice(0, n) for n in w.spec.shape)) for w in (a, b))
    in_order = len(columns.spans) == 1 and _is_whole_words(columns.spans[0][0], a.bits)
    for band in a.row_strips():
        strip_a, strip_b = words_a[rows.a[band]], words_b[rows.b[band]]
        if in_order and strip_a.shape == strip_b.shape:
            yield strip_a, strip_b
        else:
            yield take_fields(strip_a, a.bits, columns.a), take_fields(strip_b, a.bits, columns.b)
    rest = slice(a.spec.shape[0], len(rows.a))  # more pairs than rows, where B copies some
    yield (
        take_fields(words_a[rows.a[rest]], a.bits, columns.a),
        take_fields(words_b[rows.b[rest]], a.bits, columns.b),
    )


def _is_whole_words(columns: slice, bits: int) -> bool:
    return bool(columns.start % RUN == 0 and columns.stop * bits % WORD_BITS == 0)


def _same_grids(a: Weight, b: Weight, rows: Pairing, columns: Pairing) -> bool:
    """Whether scales and zero points agree, wherever a tile of one meets a tile of the other."""
    tile_a, tile_b = (w.spec.scheme.tile(w.spec.shape)[0] for w in (a, b))
    row_tiles = _distinct_pairs(rows.a // tile_a, rows.b // tile_b)
    groups = _distinct_pairs(a.column_groups[columns.a], b.column_groups[columns.b])

    def agree(grid_a: Array, grid_b: Array) -> bool:
        picked_a = _pick(grid_a, row_tiles[0], groups[0])
        return _same((picked_a, _pick(grid_b, row_tiles[1], groups[1])))

    zeros = [w.zero_points for w in (a, b)]
    if any(grid is not None for grid in zeros):
        midpoints = (np.broadcast_to(np.uint8(w.spec.midpoint), w.spec.grid) for w in (a, b))
        if not agree(*(m if z is None else z for z, m in zip(zeros, midpoints, strict=True))):
            return False
    if a.spec.dtype == b.spec.dtype and _scale_rule(a) == _scale_rule(b):
        return agree(_bits_of(a.scales), _bits_of(b.scales))
    return agree(_multipliers(a), _multipliers(b))


def _scale_rule(weight: Weight) -> tuple[bool, float | None]:
    overall = weight.companions.get("weight_global_scale")
    divides = Quirk.DIVIDING_SCALES in weight.spec.encoding.quirks
    return divides, None if overall is None else float(overall.array().item())


def _multipliers(weight: Weight) -> Array:
    with np.errstate(all="ignore"):
        return 1 / weight.factors if _scale_rule(weight)[0] else weight.factors


def _bits_of(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def _distinct_pairs(a: Array, b: Array) -> tuple[Array, Array]:
    is_new = np.ones(len(a), bool)
    is_new[1:] = (a[1:] != a[:-1]) | (b[1:] != b[:-1])
    a, b = a[is_new], b[is_new]
    if (a[1:] >= a[:-1]).all():
        return a, b
    pairs = np.unique(a.astype(np.int64) << 32 | b)
    return pairs >> 32, pairs & 0xFFFFFFFF


def _pick(grid: Array, rows: Array, columns: Array) -> Array:
    return grid[_as_slice(rows)][:, _as_slice(columns)]


def _as_slice(index: Array) -> Array | slice:
    is_range = len(index) and (np.diff(index) == 1).all()
    return slice(index[0], index[-1] + 1) if is_range else index
