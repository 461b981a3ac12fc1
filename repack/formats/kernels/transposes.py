"""Turns packed words from running along the inputs to running along the outputs, and back."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types, uint32
from numba.extending import intrinsic

from repack.arrays import Array
from repack.formats.kernels.compiler import inlined, kernel

SIDE = 16
"""The words in a cache line."""


@kernel
def transpose(words: Array, out: Array) -> None:
    """The items of each row must be adjacent, in both."""
    height, width = words.shape
    squared_height = height - height % SIDE if words.itemsize == 4 else 0
    squared_width = width - width % SIDE
    for row in range(0, squared_height, SIDE):
        for column in range(0, squared_width, SIDE):
            _transpose_square(words, out, row, column)
    for start in range(0, height, SIDE):
        band = words[start : start + SIDE]
        for column in range(squared_width if start < squared_height else 0, width):
            target = out[column, start : start + SIDE]
            for row in range(len(band)):
                target[row] = band[row, column]


def _square_transposer(_: Any, words: Any, out: Any, row: Any, column: Any) -> Any:
    """Interleaves whole vectors, which LLVM does not find by itself in any loop."""
    vector = ir.VectorType(ir.IntType(32), SIDE)
    half = SIDE // 2
    zips = [vector([at + n // 2 + n % 2 * SIDE for n in range(SIDE)]) for at in (0, half)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def rows_of(which: int, *corner: Any) -> list[Any]:
            matrix = context.make_array(signature.args[which])(context, builder, arguments[which])
            stride = builder.extract_value(matrix.strides, 0)
            first = builder.ptrtoint(builder.gep(matrix.data, [corner[1]]), stride.type)
            rows = (builder.add(corner[0], stride.type(n)) for n in range(SIDE))
            addresses = (builder.add(first, builder.mul(each, stride)) for each in rows)
            return [builder.inttoptr(address, vector.as_pointer()) for address in addresses]

        lines = [builder.load(line, align=1) for line in rows_of(0, *arguments[2:])]
        for _ in range(half.bit_length()):
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [builder.shuffle_vector(*pair, order) for pair in pairs for order in zips]
        for line, place in zip(lines, rows_of(1, *arguments[:1:-1]), strict=True):
            builder.store(line, place, align=1)

    return types.void(words, out, types.intp, types.intp), generate


_transpose_square = intrinsic(_square_transposer)


@kernel
def from_awq(words: Array, out: Array) -> None:
    """From `[inputs, outputs / 8]`, in AWQ's order, to `[inputs / 8, outputs]`."""
    for band in range(len(out)):
        w, target = words[8 * band : 8 * band + 8], out[band]
        for j in range(words.shape[1]):
            square = w[0, j], w[1, j], w[2, j], w[3, j], w[4, j], w[5, j], w[6, j], w[7, j]
            a, c, e, g, b, d, f, h = _transpose_nibbles(*square)
            target[8 * j], target[8 * j + 1], target[8 * j + 2], target[8 * j + 3] = a, b, c, d
            target[8 * j + 4], target[8 * j + 5], target[8 * j + 6], target[8 * j + 7] = e, f, g, h


@kernel
def to_awq(words: Array, out: Array) -> None:
    """The inverse of `from_awq`."""
    planes = np.empty((8, 64), np.uint32)  # its rows cannot overlap, which vectorizing needs
    for band in range(len(words)):
        source = words[band]
        for start in range(0, out.shape[1], 64):
            w, count = source[8 * start : 8 * start + 512], min(64, out.shape[1] - start)
            for j in range(count):
                evens = w[8 * j], w[8 * j + 2], w[8 * j + 4], w[8 * j + 6]
                odds = w[8 * j + 1], w[8 * j + 3], w[8 * j + 5], w[8 * j + 7]
                a, b, c, d, e, f, g, h = _transpose_nibbles(*(evens + odds))
                planes[0, j], planes[1, j], planes[2, j], planes[3, j] = a, b, c, d
                planes[4, j], planes[5, j], planes[6, j], planes[7, j] = e, f, g, h
            for row in range(8):
                target = out[8 * band + row, start:]
                for j in range(count):
                    target[j] = planes[row, j]


@inlined
def _transpose_nibbles(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int) -> Any:
    """Swaps nibble j of word i with nibble i of word j."""
    (a, e), (b, f) = _swap(a, e, 16, 0x0000FFFF), _swap(b, f, 16, 0x0000FFFF)
    (c, g), (d, h) = _swap(c, g, 16, 0x0000FFFF), _swap(d, h, 16, 0x0000FFFF)
    (a, c), (b, d) = _swap(a, c, 8, 0x00FF00FF), _swap(b, d, 8, 0x00FF00FF)
    (e, g), (f, h) = _swap(e, g, 8, 0x00FF00FF), _swap(f, h, 8, 0x00FF00FF)
    (a, b), (c, d) = _swap(a, b, 4, 0x0F0F0F0F), _swap(c, d, 4, 0x0F0F0F0F)
    (e, f), (g, h) = _swap(e, f, 4, 0x0F0F0F0F), _swap(g, h, 4, 0x0F0F0F0F)
    return a, b, c, d, e, f, g, h


@kernel
def _swap(first: int, second: int, shift: int, mask: int) -> tuple[Any, Any]:
    change = uint32((first >> shift ^ second) & mask)
    return uint32(first ^ change << shift), uint32(second ^ change)
