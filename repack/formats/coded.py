"""A range of a weight, as the plain arrays and numbers that the kernels take."""

from typing import Any, NamedTuple

import numpy as np

from repack.arrays import Array
from repack.formats.bits import RUN, frozen, in_rows
from repack.formats.spec import Quirk, ceil_div
from repack.formats.weight import Weight

INTEGER, E2M1, E4M3, BF16, F16, F32 = range(6)
"""What a code stands for."""

FLOATS = {"BF16": BF16, "F16": F16, "F32": F32}


class Coded(NamedTuple):
    data: Array
    """Each row's packed codes, as bytes."""

    number: int
    bits: int
    skip: int
    """How many codes of a row come before the range, whose start need not be that of a word."""

    width: int

    factors: Array = frozen(np.empty((0, 0), np.float32))
    """The tiles that the rows lie in. It is empty if the codes are the values."""

    zero_points: Array = frozen(np.empty((0, 0), np.uint8))
    """Shaped as `factors`, or empty if all are the midpoint."""

    groups: Array = frozen(np.empty(0, np.int32))
    """Each column's group, or empty if columns are grouped in order."""

    tile: tuple[int, int] = (1, 1)
    corner: tuple[int, int] = (0, 0)
    """Where in its tile the range starts."""

    divides: bool = False


def coded_range(weight: Weight, rows: slice, columns: slice | None = None) -> Coded:
    start, stop = (columns.start, columns.stop) if columns else (0, weight.spec.shape[1])
    span, scheme = slice(start - start % RUN, stop), weight.spec.encoding.weights
    extent = int(start - span.start), int(stop - start)
    if scheme is None and weight.spec.dtype not in FLOATS:
        return Coded(frozen(weight.values(rows, span)).view(np.uint8), F32, 32, *extent)
    data = frozen(in_rows(weight.words(rows, span)).view(np.uint8))
    if scheme is None:
        return Coded(data, FLOATS[weight.spec.dtype], weight.bits, *extent)

    number = INTEGER if scheme.type == "int" else {4: E2M1, 8: E4M3}[scheme.bits]
    height, width = tile = scheme.tile(weight.spec.shape)
    bands = slice(rows.start // height, ceil_div(rows.stop, height))
    groups = slice(start // width, ceil_div(stop, width))
    more: dict[str, Any] = {"corner": (int(rows.start % height), int(start % width))}
    if weight.group_index is not None:
        groups, more["groups"] = slice(None), frozen(weight.column_groups[start:stop])
    if weight.zero_points is not None:
        more["zero_points"] = frozen(weight.zero_points[bands, groups])
    scales = weight.scales[bands, groups]
    divides = Quirk.DIVIDING_SCALES in weight.spec.encoding.quirks  # a reciprocal rounds twice
    factors = frozen(scales.astype(np.float32) if divides else weight.multipliers(scales))
    return Coded(data, number, weight.bits, *extent, factors, tile=tile, divides=divides, **more)
