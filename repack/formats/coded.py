"""A range of a weight, as the plain arrays and numbers that the kernels take."""

from typing import NamedTuple

import numpy as np

from repack.checkpoint.tensor import Array

INTEGER, E2M1, E4M3, BF16, F16, F32 = range(6)
"""What a code stands for."""

FLOATS = {"BF16": BF16, "F16": F16, "F32": F32}


def frozen(array: Array) -> Array:
    """Contiguous and read-only, as Numba compiles anew for each kind of array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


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
