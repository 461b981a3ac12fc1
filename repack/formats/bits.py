"""Packs fields into rows of 32-bit words, low bits first, running across words where needed."""

from functools import lru_cache
from math import prod

from repack.arrays import Array, np
from repack.formats.spec import ceil_div, round_up

CACHE_LINE = 64
WORD_BITS = 32
RUN = 32
"""This many fields fill whole words at any width, so column ranges start on multiples of it."""


def word_count(fields: int, bits: int) -> int:
    return ceil_div(fields * bits, WORD_BITS)


def word_span(columns: slice, bits: int) -> slice:
    return slice(columns.start * bits // WORD_BITS, word_count(columns.stop, bits))


def compact(matrix: Array) -> Array:
    """A view gathered in its own order. That transposes several times faster, in cache."""
    return matrix if matrix.flags.forc else matrix.copy(order="K")


def row_major(matrix: Array) -> Array:
    return np.ascontiguousarray(compact(matrix))


def take_along(matrix: Array, index: Array, axis: int) -> Array:
    """`take` that keeps the memory order. Turning a matrix costs more than picking from it."""
    if matrix.strides[0] < matrix.strides[1]:
        return matrix.T.take(index, 1 - axis).T
    return matrix.take(index, axis)


def frozen(array: Array) -> Array:
    """Contiguous and read-only, as Numba compiles anew for each kind of array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def aligned(shape: tuple[int, ...], dtype: str) -> Array:
    """An empty array that starts on a cache line, so that no vector is stored across two."""
    spare = np.empty(prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, spare, -spare.ctypes.data % CACHE_LINE)


def in_rows(words: Array) -> Array:
    """`row_major` for many words, which a kernel transposes if they run down the columns."""
    if words.strides[0] != words.itemsize or 1 in words.shape:
        return np.ascontiguousarray(words)
    from repack.formats import kernels

    unsigned = f"u{words.itemsize}"
    rows, columns = aligned(words.shape, unsigned), words.T.view(unsigned)
    columns.flags.writeable = False  # or Numba would compile it twice
    kernels.transpose(columns, rows)
    return rows


def as_words(matrix: Array) -> Array:
    """The bytes of each row as words, with zeros to fill the last."""
    if matrix.strides[1] != matrix.itemsize:
        matrix = row_major(matrix)
    return _widen(matrix.view(np.uint8), 4).view(np.uint32)


def unpack(words: Array, bits: int, count: int) -> Array:
    """The first `count` fields of each row, as the narrowest unsigned integers that hold them."""
    data = row_major(words).view(np.uint8)
    if bits >= 8:
        return data.view(f"u{bits // 8}")[:, :count]
    if bits == 4:
        pairs = data.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)[:, :count]
    # Eight fields fill `bits` bytes. Spread each such run over the bytes of one uint64.
    runs = _widen(data, bits).reshape(len(data), -1, bits)
    lanes: Array = _widen(runs, 8).view(np.uint64)
    for fields in (4, 2, 1):
        low = _lane_mask(fields * bits, 16 * fields)
        lanes = lanes & low | (lanes >> fields * bits & low) << 8 * fields
    return lanes.view(np.uint8).reshape(len(data), -1)[:, :count]


def pack(fields: Array, bits: int) -> Array:
    """The inverse of `unpack`."""
    if bits >= 8:
        return as_words(fields)
    data = np.ascontiguousarray(_widen(fields, RUN))
    if bits == 4:
        pairs = data.view(np.uint16)
        packed = (pairs | pairs >> 4).astype(np.uint8)
    else:
        lanes: Array = data.view(np.uint64)
        for run in (1, 2, 4):
            low = _lane_mask(8 * run, 16 * run)
            lanes = lanes & low | (lanes >> 8 * run & low) << run * bits
        packed = np.ascontiguousarray(lanes.view(np.uint8).reshape(len(data), -1, 8)[..., :bits])
    return packed.reshape(len(data), -1).view(np.uint32)[:, : word_count(fields.shape[1], bits)]


@lru_cache(maxsize=64)
def constant_row(code: int, bits: int, count: int) -> Array:
    """One packed row of `count` equal fields. It is shared, so do not write to it."""
    return pack(np.full((1, count), code, f"u{max(bits // 8, 1)}"), bits)


def holds_only(words: Array, code: int, bits: int, count: int) -> bool:
    """Whether each row of words is `count` fields of this code."""
    return words.tobytes() == constant_row(code, bits, count).tobytes() * len(words)


def _lane_mask(ones: int, period: int) -> "np.uint64":
    return np.uint64(sum(((1 << ones) - 1) << shift for shift in range(0, 64, period)))


def _widen(array: Array, multiple: int) -> Array:
    width = array.shape[-1]
    if width % multiple == 0:
        return array
    wider = np.zeros((*array.shape[:-1], round_up(width, multiple)), array.dtype)
    wider[..., :width] = array
    return wider
