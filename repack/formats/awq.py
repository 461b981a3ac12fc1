"""AWQ's gemm layout: 4-bit codes and zero points, transposed and packed along the outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from repack.arrays import Array, np
from repack.checkpoint.tensor import numpy_dtype
from repack.formats.bits import frozen, holds_only, pack, unpack
from repack.formats.format import (
    Format,
    Layout,
    Part,
    Parts,
    Pieces,
    fit_transposed_scales,
    matrix_shape,
    scale_dtype,
    zero_point_grid,
)
from repack.formats.spec import Encoding, Matrix, Scheme, WeightSpec, ceil_div
from repack.formats.weight import Weight, strips

NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
_SWAPS = ((0x00F0_00F0, 4), (0x0000_FF00, 8))
"""The bits that trade places, and how far apart, to put eight nibbles in that order."""


class Awq(Format):
    name = "awq"
    suffixes = ("qweight", "qzeros", "scales")
    main = "qweight"
    scale = "scales"
    column_major = transposes_scales = True

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        # GPTQ has the same names, but its qweight is as wide as its scales, not as its qzeros.
        width = matrix_shape(parts["qweight"])[1]
        if "scales" in parts and "qzeros" in parts:
            scales, zeros = matrix_shape(parts["scales"]), matrix_shape(parts["qzeros"])
            if (zeros[1] == width) != (scales[1] == width):
                return zeros[1] == width
        return declared.format == cls.name

    @classmethod
    def infer(cls, parts: Parts, declared: Encoding, expected: Matrix | None) -> WeightSpec:
        columns, width = matrix_shape(parts["qweight"])
        scheme = declared.weights or Scheme("int", 4, "channel")
        symmetric = scheme.symmetric and declared.format == cls.name
        scheme = replace(scheme, type="int", bits=4, symmetric=symmetric, act_order=False)
        shape = 8 * width, columns
        encoding = fit_transposed_scales(Encoding(cls.name, scheme), shape, parts.get("scales"))
        return WeightSpec(shape, encoding, scale_dtype(parts, "scales"))

    @classmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        (rows, columns), groups = spec.shape, spec.grid[1]
        return {
            "qweight": Part("I32", (columns, rows // 8)),
            "qzeros": Part("I32", (groups, rows // 8)),
            "scales": Part(spec.dtype, (groups, rows)),
        }

    def words(self, rows: slice, columns: slice) -> Array:
        from repack.formats import kernels

        stored, skip = self.output_words(rows, columns), rows.start % 8
        if len(stored) % 8:
            stored = np.pad(stored, ((0, -len(stored) % 8), (0, 0)))
        words = np.empty((len(stored) // 8, 8 * stored.shape[1]), np.uint32)
        kernels.from_awq(frozen(stored), words)
        return words.T[skip : skip + rows.stop - rows.start]

    @property
    def has_output_words(self) -> bool:
        return True

    def output_words(self, rows: slice, columns: slice) -> Array:
        stored = self.parts["qweight"].array().view(np.uint32)
        return stored[columns, rows.start // 8 : ceil_div(rows.stop, 8)]

    def zeros_are_all(self, field: int) -> bool:
        return holds_only(self.parts["qzeros"].array(), field, 4, self.spec.shape[0])

    @cached_property
    def zero_points(self) -> Array | None:
        words = _swapped(self.parts["qzeros"].array().view(np.uint32), _SWAPS[::-1])
        return self.drop_midpoints(unpack(words, 4, self.spec.shape[0]).T)

    @classmethod
    def objection(cls, spec: WeightSpec) -> str | None:
        scheme = spec.scheme
        if (scheme.type, scheme.bits, scheme.block_rows) != ("int", 4, 1) or scheme.act_order:
            found = replace(scheme, symmetric=True)  # zero points are no objection
            return f"AWQ holds 4-bit integers in ordered groups, not {found}"
        if spec.encoding.activations:
            return "AWQ cannot quantize activations"
        if spec.shape[0] % 8 or spec.shape[1] % 8:
            return f"AWQ needs both sides of {list(spec.shape)} to be multiples of 8"
        return None

    @classmethod
    def encode(cls, weight: Weight, spec: WeightSpec) -> Pieces:
        return {
            "qweight": _output_words(weight),
            "qzeros": [_swapped(pack(zero_point_grid(weight).T, 4), _SWAPS)],
            "scales": [weight.scales.T.astype(numpy_dtype(spec.dtype), copy=False)],
        }


def _output_words(weight: Weight) -> Iterator[Array]:
    height, width = weight.spec.shape
    if weight.has_output_words:
        return (weight.output_words(slice(0, height), span) for span in strips(width, height / 2))
    pieces = weight.packed_columns()
    return (_encode(piece[strip]) for piece in pieces for strip in strips(len(piece), 4 * height))


def _encode(words: Array) -> Array:
    """From words that run along the inputs to words that run along the outputs."""
    from repack.formats import kernels

    stored = np.empty((8 * len(words), words.shape[1] // 8), np.uint32)
    kernels.to_awq(frozen(words), stored)
    return stored


def _swapped(words: Array, swaps: Sequence[tuple[int, int]]) -> Array:
    for mask, distance in swaps:
        change = (words >> distance ^ words) & mask
        words = words ^ change ^ change << distance
    return words
