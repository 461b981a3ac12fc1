"""compressed-tensors' `pack-quantized`: integer codes packed along the inputs.

Zero points are packed along the outputs. Before compressed-tensors 0.9.4 they were plain signed
bytes, and before 0.18 fields of 3, 5, 6 or 7 bits stopped short of each word's end.
"""

from dataclasses import replace
from functools import cached_property

from repack.arrays import Array, np
from repack.checkpoint.tensor import numpy_dtype
from repack.formats.bits import WORD_BITS, pack, unpack, word_count, word_span
from repack.formats.format import (
    Format,
    Layout,
    Part,
    Parts,
    Pieces,
    fit_scales,
    matrix_shape,
    scale_dtype,
    scale_shape,
    zero_point_grid,
)
from repack.formats.spec import Encoding, Matrix, Quirk, Scheme, WeightSpec, ceil_div
from repack.formats.weight import Weight

WIDTHS = (4, 8, 2, 3, 5, 6, 7)


class PackQuantized(Format):
    name = "pack-quantized"
    suffixes = (
        "weight_packed",
        "weight_scale",
        "weight_shape",
        "weight_zero_point",
        "weight_g_idx",
    )
    precedence = 1
    main = "weight_packed"
    index = "weight_g_idx"

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        return True

    @classmethod
    def infer(cls, parts: Parts, declared: Encoding, expected: Matrix | None) -> WeightSpec:
        scheme = declared.weights or Scheme("int", 4, "channel")
        rows, width = matrix_shape(parts["weight_packed"])
        bits, columns, padded = _read_width(width, scheme.bits, expected)
        zeros = parts.get("weight_zero_point")
        scheme = replace(
            scheme,
            type="int",
            bits=bits,
            symmetric=scheme.symmetric and zeros is None,
            act_order=scheme.act_order or "weight_g_idx" in parts,
            global_scale=False,
            microscaled=False,
        )
        quirks = {Quirk.PADDED_WORDS} if padded else set()
        if zeros is not None and zeros.dtype == "I8":
            quirks.add(Quirk.UNPACKED_ZEROS)
        encoding = replace(declared, format=cls.name, weights=scheme, quirks=frozenset(quirks))
        stored = parts["weight_scale"].shape if "weight_scale" in parts else None
        encoding = fit_scales(encoding, (rows, columns), stored)
        return WeightSpec((rows, columns), encoding, scale_dtype(parts, "weight_scale"))

    @classmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        (rows, columns), scheme, quirks = spec.shape, spec.scheme, spec.encoding.quirks
        padded = Quirk.PADDED_WORDS in quirks
        layout = {
            "weight_packed": Part("I32", (rows, _width(columns, scheme.bits, padded))),
            "weight_scale": Part(spec.dtype, scale_shape(spec)),
            "weight_shape": Part("I64", (2,)),
        }
        if Quirk.UNPACKED_ZEROS in quirks:
            layout["weight_zero_point"] = Part("I8", scale_shape(spec))
        elif not scheme.symmetric:
            height = _width(spec.grid[0], scheme.bits, padded)
            layout["weight_zero_point"] = Part("I32", (height, spec.grid[1]))
        if scheme.act_order:
            layout["weight_g_idx"] = Part("I32", (columns,))
        return layout

    def words(self, rows: slice, columns: slice) -> Array:
        stored = self.parts["weight_packed"].array().view(np.uint32)[rows]
        if Quirk.PADDED_WORDS in self.spec.encoding.quirks:
            return pack(_unpack_padded(stored, self.bits)[:, columns], self.bits)
        return stored[:, word_span(columns, self.bits)]

    @cached_property
    def zero_points(self) -> Array | None:
        scheme, quirks, grid = self.spec.scheme, self.spec.encoding.quirks, self.spec.grid
        if scheme.symmetric:
            return None
        stored = self.parts["weight_zero_point"].array()
        if Quirk.UNPACKED_ZEROS in quirks:
            zeros = stored.reshape(grid).view(np.uint8) + np.uint8(scheme.midpoint)
        elif Quirk.PADDED_WORDS in quirks:
            zeros = _unpack_padded(stored.view(np.uint32).T, self.bits)[:, : grid[0]].T
        else:
            zeros = unpack(stored.T, self.bits, grid[0]).T
        return self.drop_midpoints(zeros)

    @classmethod
    def objection(cls, spec: WeightSpec) -> str | None:
        return None if spec.scheme.type == "int" else "pack-quantized holds integers only"

    @classmethod
    def encode(cls, weight: Weight, spec: WeightSpec) -> Pieces:
        pieces: Pieces = {
            "weight_packed": weight.packed_rows(),
            "weight_scale": [weight.scales.astype(numpy_dtype(spec.dtype), copy=False)],
            "weight_shape": [np.array(spec.shape, np.int64)],
        }
        if not spec.scheme.symmetric:
            pieces["weight_zero_point"] = [pack(zero_point_grid(weight).T, weight.bits).T]
        if spec.scheme.act_order:
            pieces["weight_g_idx"] = [weight.column_groups]
        return pieces


def _width(fields: int, bits: int, padded: bool) -> int:
    return ceil_div(fields, WORD_BITS // bits) if padded else word_count(fields, bits)


def _read_width(width: int, declared_bits: int, expected: Matrix | None) -> tuple[int, int, bool]:
    """The bits, the columns, and whether words are padded, for rows of `width` words."""
    declared_bits = declared_bits if declared_bits in WIDTHS else 4
    for bits in (declared_bits, *WIDTHS) if expected else ():
        for padded in (False, True):
            if expected and _width(expected[1], bits, padded) == width:
                return bits, expected[1], padded
    return declared_bits, width * WORD_BITS // declared_bits, False


def _unpack_padded(words: Array, bits: int) -> Array:
    shifts = np.arange(WORD_BITS // bits, dtype=np.uint32) * bits
    fields = (words[..., None] >> shifts).astype(np.uint8) & np.uint8((1 << bits) - 1)
    return fields.reshape(len(words), -1)
