"""One byte to a weight: compressed-tensors' INT8 and FP8, and the `fp8` method's dialects.

`weight` is `[outputs, inputs]`, with a scale for the tensor, each row, each group or each block.
"""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Literal

from repack.arrays import Array, np
from repack.checkpoint.tensor import Shape, numpy_dtype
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
    scale_shape,
    zero_point_grid,
)
from repack.formats.spec import Encoding, Matrix, Quirk, Scheme, WeightSpec
from repack.formats.weight import Weight


class EightBit(Format):
    suffixes: ClassVar[tuple[str, ...]] = (
        "weight",
        "weight_scale",
        "weight_scale_inv",
        "weight_zero_point",
        "weight_g_idx",
    )
    main = "weight"
    index = "weight_g_idx"
    type: ClassVar[Literal["int", "float"]]
    code_dtype: ClassVar[str]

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
            scheme,
            type=cls.type,
            bits=bits,
            symmetric=not has_zeros,
            global_scale=False,
            microscaled=False,
        )
        quirks = declared.quirks if declared.format == cls.name else frozenset()
        encoding = replace(declared, format=cls.name, weights=scheme, quirks=quirks)
        if (scales := parts.get(cls.scale)) is None:
            return WeightSpec(shape, encoding, "F32")
        encoding = fit_scales(encoding, shape, cls.usual_shape(scales.shape))
        return WeightSpec(shape, encoding, cls.dtype_for_scales(scales.dtype))

    @classmethod
    def usual_shape(cls, stored: Shape) -> Shape:
        """The shape that compressed-tensors would give scales that this format stores so."""
        return stored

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
        if self.spec.scheme.type == "float":
            return stored
        codes = stored + np.uint8(self.spec.scheme.midpoint)
        if self.bits < 8 and (codes >> self.bits).any():
            raise CheckpointError(
                f"{self.module}: the config says {self.bits} bits, and a stored code needs more"
            )
        return codes

    @cached_property
    def zero_points(self) -> Array | None:
        if self.spec.scheme.symmetric:
            return None
        signed = self.parts["weight_zero_point"].array().reshape(self.spec.grid)
        return self.drop_midpoints(self.unsigned(signed.view(np.uint8)))

    @classmethod
    def objection(cls, spec: WeightSpec) -> str | None:
        scheme = spec.scheme
        if (
            scheme.type != cls.type
            or scheme.act_order
            or scheme.microscaled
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
            cls.scale: [weight.scales.astype(numpy_dtype(spec.dtype))],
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
    def dtype_for_scales(cls, dtype: str) -> str:
        return dtype if dtype == "F8_E8M0" else super().dtype_for_scales(dtype)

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

    def read_scales(self) -> Array:
        if Quirk.UNLABELLED in self.spec.encoding.quirks:
            raise CheckpointError(
                f"{self.module}: weight_scale_inv multiplies for some producers and divides "
                "for others, and the config does not say which wrote it"
            )
        return super().read_scales()


class DeclaredFp8(FloatQuantized):
    """A dialect that only a config tells from the others."""

    precedence = -1

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        return declared.format == cls.name and super().claims(parts, declared)


class MistralFp8(DeclaredFp8):
    """One scale for the weight and one for its inputs, under the names of transformers."""

    name = "mistral-fp8"
    scale = "weight_scale_inv"
    companion_names: ClassVar = {"input_scale": "activation_scale"}
    scalar_shape = ()


class DeepseekFp8(Fp8ScaleInv):
    """DeepSeek V4's blocks, whose scales are named `scale` and are usually powers of two."""

    name = "deepseek-fp8"
    suffixes = ("weight", "scale")
    precedence = -1
    scale = "scale"

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        lost_its_scale = declared.format == cls.name and len(parts) == 1
        return parts["weight"].dtype == cls.code_dtype and (cls.scale in parts or lost_its_scale)

    def read_scales(self) -> Array:
        return Format.read_scales(self)  # they multiply, whatever the config says


class ModeloptFp8(DeclaredFp8):
    """Scales are a scalar, `[outputs]`, or `[block rows, 1, block columns, 1]`."""

    name = "modelopt-fp8"
    scalar_shape = ()

    @classmethod
    def usual_shape(cls, stored: Shape) -> Shape:
        match stored:
            case (rows, 1, columns, 1):
                return rows, columns
            case (rows,) if rows > 1:
                return rows, 1
        return stored

    @classmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        rows, columns = spec.grid
        shapes: dict[str, Shape] = {
            "tensor": (),
            "channel": (rows,),
            "block": (rows, 1, columns, 1),
        }
        scales = Part(spec.dtype, shapes.get(spec.scheme.strategy, spec.grid))
        return super().layout(spec) | {cls.scale: scales}


class QuarkFp8(ModeloptFp8):
    name = "quark-fp8"
