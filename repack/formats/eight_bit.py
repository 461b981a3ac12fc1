"""One byte to a weight: compressed-tensors' INT8 and FP8, and the three `fp8` dialects.

`weight` is `[outputs, inputs]`, with a scale for the tensor, each row, each group or each block.
"""

from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np

from repack.caching import cached_property
from repack.checkpoint.tensor import NUMPY_DTYPES, Array
from repack.errors import CheckpointError
from repack.formats.bits import pack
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
from repack.formats.spec import Encoding, Matrix, Quirk, Scheme, WeightSpec
from repack.formats.weight import Weight


class EightBit(Format):
    suffixes = ("weight", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx")
    main = "weight"
    type: ClassVar[Literal["int", "float"]]
    code_dtype: ClassVar[str]
    scale: ClassVar[str] = "weight_scale"

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        return parts["weight"].dtype == cls.code_dtype

    @classmethod
    def infer(cls, parts: Parts, declared: Encoding, expected: Matrix | None) -> WeightSpec:
        return cls.describe(parts, declared, matrix_shape(parts["weight"]))

    @classmethod
    def describe(cls, parts: Parts, declared: Encoding, shape: Matrix) -> WeightSpec:
        scheme = declared.weights or Scheme(cls.type, 8, "tensor")
        has_zeros = cls.type == "int" and ("weight_zero_point" in parts or not scheme.symmetric)
        is_narrow = cls.type == scheme.type == "int" and declared.format != "pack-quantized"
        bits = min(scheme.bits, 8) if is_narrow else 8  # W4A8 is saved one code to a byte
        scheme = replace(
            scheme, type=cls.type, bits=bits, symmetric=not has_zeros, global_scale=False
        )
        quirks = declared.quirks if declared.format == cls.name else frozenset()
        encoding = replace(declared, format=cls.name, weights=scheme, quirks=quirks)
        stored = parts[cls.scale].shape if cls.scale in parts else None
        return WeightSpec(shape, fit_scales(encoding, shape, stored), scale_dtype(parts, cls.scale))

    @classmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        layout = {
            "weight": Part(cls.code_dtype, spec.shape),
            cls.scale: Part(spec.dtype, scale_shape(spec)),
        }
        if not spec.scheme.symmetric:
            layout["weight_zero_point"] = Part("I8", scale_shape(spec))
        if spec.scheme.act_order:
            layout["weight_g_idx"] = Part("I32", spec.shape[1:])
        return layout

    def words(self, rows: slice, columns: slice) -> Array:
        codes = self.parts["weight"].array().view(np.uint8)[rows, columns]
        return pack(self.unsigned(codes), self.bits)

    def unsigned(self, stored: Array) -> Array:
        """Codes from stored bytes, which are two's complement for integers."""
        if self.type == "float":
            return stored
        codes = stored + np.uint8(self.spec.scheme.midpoint)
        if self.bits < 8 and (codes >> self.bits).any():
            raise CheckpointError(
                f"{self.module}: the config says {self.bits} bits, and a stored code needs more"
            )
        return codes

    @cached_property
    def scales(self) -> Array:
        return self.read_grid(self.scale)

    @cached_property
    def zero_points(self) -> Array | None:
        if self.spec.scheme.symmetric:
            return None
        signed = self.parts["weight_zero_point"].array().reshape(self.spec.grid)
        return self.drop_midpoints(self.unsigned(signed.view(np.uint8)))

    @cached_property
    def group_index(self) -> Array | None:
        return self.read_group_index("weight_g_idx")

    @classmethod
    def objection(cls, spec: WeightSpec) -> str | None:
        scheme = spec.scheme
        if (
            scheme.type != cls.type
            or scheme.act_order
            or (cls.type == "float" and scheme.bits != 8)
        ):
            return f"{cls.name} does not hold {scheme}"
        return None

    @classmethod
    def encode(cls, weight: Weight, spec: WeightSpec) -> Pieces:
        codes = (weight.codes(rows) for rows in weight.row_strips())
        midpoint = np.uint8(spec.scheme.midpoint)
        pieces: Pieces = {
            "weight": (strip - midpoint for strip in codes) if cls.type == "int" else codes,
            cls.scale: [weight.scales.astype(NUMPY_DTYPES[spec.dtype])],
        }
        if not spec.scheme.symmetric:
            pieces["weight_zero_point"] = [zero_point_grid(weight) - midpoint]
        return pieces


class IntQuantized(EightBit):
    name = "int-quantized"
    precedence = 1
    type = "int"
    code_dtype = "I8"


class FloatQuantized(EightBit):
    name = "float-quantized"
    precedence = 2
    type = "float"
    code_dtype = "F8_E4M3"

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        # Scales beside a wider float are a fault of dtype: nothing says if they were applied.
        return super().claims(parts, declared) or cls.scale in parts


class Fp8ScaleInv(FloatQuantized):
    """`weight_scale_inv` multiplies in DeepSeek's dialect, and divides in GPTQModel's."""

    name = "fp8-scale-inv"
    precedence = 0
    scale = "weight_scale_inv"

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        lost_its_scale = declared.format == cls.name and "weight_scale" not in parts
        return cls.scale in parts or (lost_its_scale and super().claims(parts, declared))

    @classmethod
    def infer(cls, parts: Parts, declared: Encoding, expected: Matrix | None) -> WeightSpec:
        spec = super().infer(parts, declared, expected)
        if declared.format == cls.name:
            return spec
        return replace(spec, encoding=spec.encoding.with_quirks(Quirk.UNLABELLED))

    @cached_property
    def scales(self) -> Array:
        if Quirk.UNLABELLED in self.spec.encoding.quirks:
            raise CheckpointError(
                f"{self.module}: weight_scale_inv multiplies for some producers and divides "
                "for others, and the config does not say which wrote it"
            )
        return self.read_grid(self.scale)
