"""Floats judged by their bits. With the sign cleared, bits order as magnitudes do, NaN last."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from repack.arrays import Array
from repack.checkpoint.tensor import Shape, numpy_dtype
from repack.formats.weight import STRIP_BYTES


class Extremes(Struct, frozen=True, gc=False):
    """The least and the largest magnitude of some floats, as bits."""

    least: int
    most: int
    has_negative: bool

    def __or__(self, other: "Extremes") -> "Extremes":
        least, most = min(self.least, other.least), max(self.most, other.most)
        return Extremes(least, most, self.has_negative or other.has_negative)


class FloatBits(NamedTuple):
    dtype: str
    unsigned: str
    magnitude: int
    """The mask of every bit but the sign."""

    non_finite: int
    """The least magnitude that is infinite or NaN."""

    def value(self, bits: int) -> float:
        return _value(self.dtype, self.unsigned, bits)

    def peak(self, data: Array) -> int:
        """The largest magnitude. The unsigned maximum finds it among negatives, with no copy."""
        bits = data.view(self.unsigned)
        largest = int(np.maximum.reduce(bits))
        if largest <= self.magnitude:
            return largest
        positive = int(np.maximum.reduce(bits.view(self.unsigned.replace("u", "i"))))
        return max(largest & self.magnitude, positive)

    def extremes(self, rows: Array) -> list[Extremes]:
        """Of each row of a matrix of bytes."""
        values = rows.view(self.unsigned)
        signed_most = most = values.max(axis=1)
        if most.max() > self.magnitude:
            values = values & self.magnitude
            most = values.max(axis=1)
        has_negative = signed_most > self.magnitude + 1
        return list(
            map(Extremes, values.min(axis=1).tolist(), most.tolist(), has_negative.tolist())
        )

    def search(self, data: Array, least: int, most: int | None = None) -> tuple[int, int]:
        """The position of the first magnitude in this range, and how many there are."""
        first = total = offset = 0
        for block in blocks(data):
            magnitudes = block.view(self.unsigned) & self.magnitude
            found = (magnitudes >= least) & (
                magnitudes <= (self.magnitude if most is None else most)
            )
            if not total:
                first = offset + int(found.argmax())
            total += int(np.count_nonzero(found))
            offset += len(found)
        return first, total


FLOAT_BITS = {
    bits.dtype: bits
    for bits in (
        FloatBits("BF16", "u2", 0x7FFF, 0x7F80),
        FloatBits("F16", "u2", 0x7FFF, 0x7C00),
        FloatBits("F32", "u4", 0x7FFF_FFFF, 0x7F80_0000),
        FloatBits("F64", "u8", (1 << 63) - 1, 0x7FF << 52),
        FloatBits("F8_E4M3", "u1", 0x7F, 0x7F),
        FloatBits("F8_E5M2", "u1", 0x7F, 0x7C),
        FloatBits("F8_E8M0", "u1", 0xFF, 0xFF),
    )
}


@lru_cache(maxsize=4096)  # the extremes of thousands of experts' scales repeat
def _value(dtype: str, unsigned: str, bits: int) -> float:
    return float(np.array(bits, unsigned).view(numpy_dtype(dtype)))


def blocks(data: Array) -> list[Array]:
    """Flat bytes, in pieces that stay in a core's cache."""
    return [data[start : start + STRIP_BYTES] for start in range(0, len(data), STRIP_BYTES)]


def quote(name: str, shape: Shape, position: int, value: float) -> str:
    """`name[row, column] is value`, for a position in row-major order."""
    if shape not in ((), (1,)):
        name += str([int(index) for index in np.unravel_index(position, shape)])
    return f"{name} is " + f"{value:.3g}".replace("nan", "NaN")
