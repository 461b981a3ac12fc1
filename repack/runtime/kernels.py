"""Codes to values in one step, on the CPU. Each result is `Weight.values`, rounded once.

The output is the bits of float32 or of bfloat16 numbers, as unsigned integers of that size.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba import int32, njit, uint32, uint64

from repack.checkpoint.tensor import Array

QUIET_NAN = 0x7FC00000

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function) -> Function:
    compiled: Function = njit(nogil=True, cache=True, error_model="numpy")(function)
    return compiled


@kernel
def decode_nibbles(pairs: Array, factors: Array, zero_points: Array, run: int, out: Array) -> None:
    """4-bit integers, two to a byte, in ordered groups of `run` bytes."""
    # Unsigned indices cannot wrap around, which lets the inner loop be vectorized.
    width, step, one, two = uint64(pairs.shape[1]), uint64(run), uint64(1), uint64(2)
    size = out.itemsize
    for row in range(len(pairs)):
        source, target = pairs[row], out[row]
        for group in range(factors.shape[1]):
            factor, zero = factors[row, group], np.float32(zero_points[row, group])
            start = uint64(group) * step
            for pair in range(start, min(start + step, width)):
                low, high = int32(source[pair] & 15), int32(source[pair] >> 4)
                target[two * pair] = _bits((np.float32(low) - zero) * factor, size)
                target[two * pair + one] = _bits((np.float32(high) - zero) * factor, size)


@kernel
def decode_codes(
    codes: Array,
    numbers: Array,
    factors: Array,
    zero_points: Array,
    groups: Array,
    out: Array,
) -> None:
    """Any codes, one to a byte. `numbers` gives what each stands for."""
    values = np.empty(codes.shape[1], np.float32)
    size = out.itemsize
    for row in range(len(codes)):
        source, target = codes[row], out[row]
        scales, zeros = factors[row], zero_points[row].astype(np.float32)
        for column in range(len(values)):
            group = uint32(groups[column])
            number = numbers[source[column]] - zeros[group]
            values[column] = number * scales[group]
        for column in range(len(values)):
            target[column] = _bits(values[column], size)


@kernel
def _bits(value: float, size: int) -> Any:
    bits = uint32(QUIET_NAN) if value != value else np.float32(value).view(np.uint32)
    to_nearest_even = uint32(uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return to_nearest_even if size == 2 else bits
