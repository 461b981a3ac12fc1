"""Decodes weights, rounds them, and measures the error.

Each kernel takes a row through a few simple loops while it is in the first-level cache, so that
every loop is vectorized. For that, integers are cast back to 32 bits, which Numba keeps widening.
"""

from typing import Any

import numpy as np
from numba import float32, int32, uint8, uint16, uint32, uint64

from repack.arrays import Array
from repack.formats.coded import BF16, E2M1, E4M3, F16, F32, INTEGER, Coded
from repack.formats.kernels.compiler import kernel, reduction

SIGN, INFINITY, QUIET_NAN = 0x8000_0000, 0x7F80_0000, 0x7FC0_0000
HALF_STEP = 0.5001  # with room for float32's own rounding


@kernel
def decode(coded: Coded, number: int, out: Array) -> None:
    """Fills `out`, which is bytes, with the values, each rounded once to a float."""
    buffer = _row_buffer(coded)
    for row in range(len(out)):
        _store(_decode_row(coded, row, buffer), number, out[row])


@kernel
def measure(first: Coded, second: Coded) -> tuple[float, float, float, bool]:
    """The sums of the squared errors and of the first's squares, and the largest error.

    And whether each value of the second is the nearest to the first's that its encoding has.
    """
    buffer, other = _row_buffer(first), _row_buffer(second)
    nearest, steps = np.empty(4 * first.width, np.uint8), np.empty(first.width, np.float32)
    squared_error = squared_size = 0.0
    largest, is_rounding = 0, True
    for row in range(len(first.data)):
        ours, theirs = _decode_row(first, row, buffer), _decode_row(second, row, other)
        error, size, peak = _errors(ours, theirs)
        squared_error, squared_size = squared_error + error, squared_size + size
        largest = max(largest, peak)
        if is_rounding and second.factors.size:
            steps[:] = 1
            _scale(second, row, steps, False)
            is_rounding = _are_within_half_a_step(ours, theirs, steps)
        elif is_rounding:
            _store(ours, second.number, nearest)
            _widen(nearest, second.number, second.bits, ours)
            is_rounding = _are_equal(ours, theirs)
    return squared_error, squared_size, _from_bits(largest), is_rounding


@kernel
def find_peaks(values: Array, size: int, peaks: Array) -> None:
    """The largest magnitude in each group of `size` columns."""
    for row in range(len(values)):
        for group in range(peaks.shape[1]):
            bits, peak = values[row, group * size : (group + 1) * size].view(np.int32), int32(0)
            for column in range(len(bits)):
                peak = int32(max(peak, int32(bits[column] & ~SIGN)))
            peaks[row, group] = _from_bits(peak)


@kernel
def round_to_bytes(values: Array, size: int, steps: Array, codes: Array) -> None:
    """The nearest 8-bit codes, for a step for each group of `size` columns."""
    for row in range(len(values)):
        for group in range(steps.shape[1]):
            span, step = slice(group * size, (group + 1) * size), steps[row, group]
            source, target = values[row, span], codes[row, span]
            for column in range(len(source)):
                target[column] = uint8(int32(np.rint(source[column] / step)) + 128)


@kernel
def _row_buffer(coded: Coded) -> Array:
    return np.empty(coded.skip + coded.width + 1, np.float32)  # a last byte may hold one more code


@kernel
def _decode_row(coded: Coded, row: int, buffer: Array) -> Array:
    stop = coded.skip + coded.width
    whole_bytes = stop + stop % 2 if coded.bits == 4 else stop
    _widen(coded.data[row], coded.number, coded.bits, buffer[:whole_bytes])
    values = buffer[coded.skip : stop]
    if coded.factors.size:
        _scale(coded, row, values, coded.number == INTEGER)
    return values


@kernel
def _widen(data: Array, number: int, bits: int, out: Array) -> None:
    """The numbers that packed codes stand for."""
    count = len(out)
    if number == INTEGER and bits == 4:
        for pair in range(count // 2):
            out[2 * pair], out[2 * pair + 1] = int32(data[pair] & 15), int32(data[pair] >> 4)
    elif number == INTEGER and bits == 8:
        for column in range(count):
            out[column] = int32(data[column])
    elif number == INTEGER:
        for column in range(count):
            start = uint64(column * bits)
            low, high = data[start >> uint64(3)], data[(start + uint64(bits - 1)) >> uint64(3)]
            out[column] = int32(
                int32(low | high << 8) >> int32(start & uint64(7)) & (1 << bits) - 1
            )
    elif number == E2M1:
        for pair in range(count // 2):
            out[2 * pair] = _small_float(data[pair] & 15, 2, 1, 8)
            out[2 * pair + 1] = _small_float(data[pair] >> 4, 2, 1, 8)
    elif number == E4M3:
        for column in range(count):
            out[column] = _small_float(data[column], 4, 3, 0x7F)
    elif number == F32:
        singles = data.view(np.float32)
        for column in range(count):
            out[column] = singles[column]
    elif number == BF16:
        halves = data.view(np.uint16)
        for column in range(count):
            out[column] = _from_bits(halves[column] << 16)
    else:
        halves = data.view(np.uint16)
        for column in range(count):
            out[column] = _small_float(halves[column], 5, 10, 0x7C00)


@kernel
def _scale(coded: Coded, row: int, values: Array, has_zeros: bool) -> None:
    tile_row, size = (coded.corner[0] + row) // coded.tile[0], coded.tile[1]
    factors, midpoint = coded.factors[tile_row], float32(1 << coded.bits - 1 if has_zeros else 0)
    zeros = coded.zero_points[tile_row : tile_row + 1].reshape(-1)
    is_asymmetric = has_zeros and zeros.size > 0
    if coded.groups.size:
        for column in range(len(values)):
            group = uint32(coded.groups[column])
            zero = float32(zeros[group]) if is_asymmetric else midpoint
            values[column] = (values[column] - zero) * factors[group]
        return
    start, stop = 0, size - coded.corner[1]
    for group in range(len(factors)):
        factor, zero = factors[group], float32(zeros[group]) if is_asymmetric else midpoint
        span = range(uint64(start), uint64(min(stop, len(values))))
        if coded.divides:
            for at in span:
                values[at] = (values[at] - zero) / factor
        else:
            for at in span:
                values[at] = (values[at] - zero) * factor
        start, stop = stop, stop + size


@kernel
def _store(values: Array, number: int, out: Array) -> None:
    if number == F32:
        singles = out.view(np.float32)
        for column in range(len(values)):
            singles[column] = values[column]
        return
    halves = out.view(np.uint16)
    if number == F16:
        for column in range(len(values)):
            halves[column] = _to_float16(values[column])
    else:
        for column in range(len(values)):
            halves[column] = _to_bfloat16(values[column])


@reduction
def _errors(ours: Array, theirs: Array) -> tuple[float, float, int]:
    """The largest error is given as its bits, which order as magnitudes do, with NaN last."""
    squared_error = squared_size = float32(0)
    largest = int32(0)
    for column in range(len(ours)):
        error = ours[column] - theirs[column]
        squared_error += error * error
        squared_size += ours[column] * ours[column]
        largest = int32(max(largest, int32(_to_bits(error) & ~SIGN)))
    return squared_error, squared_size, largest


@kernel
def _are_within_half_a_step(ours: Array, theirs: Array, steps: Array) -> bool:
    holds = True
    for column in range(len(ours)):
        holds &= abs(ours[column] - theirs[column]) <= float32(HALF_STEP) * abs(steps[column])
    return holds


@kernel
def _are_equal(ours: Array, theirs: Array) -> bool:
    holds = True
    for column in range(len(ours)):
        holds &= ours[column] == theirs[column]
    return holds


@kernel
def _small_float(code: int, exponent_bits: int, fraction_bits: int, non_finite: int) -> Any:
    """It makes no subnormal float32 on the way, as those are slow on some processors."""
    width, bias = exponent_bits + fraction_bits, (1 << exponent_bits - 1) - 1
    magnitude = int32(code & (1 << width) - 1)
    shifted = int32(magnitude << 23 - fraction_bits)
    bits = int32(shifted + (127 - bias << 23))
    smallest = _from_bits(128 - bias - fraction_bits << 23)
    if magnitude < int32(1 << fraction_bits):
        bits = _to_bits(float32(magnitude) * smallest)
    if magnitude >= int32(non_finite):
        bits = int32(shifted | INFINITY)
    return _from_bits(bits | int32(code >> width << 31))


@kernel
def _to_bfloat16(value: float) -> Any:
    bits = uint32(QUIET_NAN) if value != value else uint32(_to_bits(value))
    return uint16(uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@kernel
def _to_float16(value: float) -> Any:
    """To nearest, ties to even. Adding one half makes the adder round what is subnormal."""
    bits = _to_bits(abs(value))
    half = int32(int32(bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13)
    if bits < int32(113 << 23):
        half = int32(_to_bits(abs(value) + float32(0.5)) - (126 << 23))
    if bits >= int32(143 << 23):
        half = int32(0x7E00) if value != value else int32(0x7C00)
    return uint16(half | _to_bits(value) >> 16 & 0x8000)


@kernel
def _to_bits(value: float) -> Any:
    return np.float32(value).view(np.int32)


@kernel
def _from_bits(bits: int) -> Any:
    return np.int32(bits).view(np.float32)
