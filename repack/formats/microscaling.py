"""NVFP4, MXFP4 and MXFP8: small groups of floats, each with a scale of one byte.

FP4 has two E2M1 codes to a byte, the even column low. The producers agree on the bytes, and differ
in what they name them.
"""

from dataclasses import replace
from math import prod
from typing import ClassVar

from repack.arrays import Array, np
from repack.checkpoint.tensor import numpy_dtype
from repack.formats.bits import as_words
from repack.formats.format import Format, Layout, Part, Parts, Pieces, matrix_shape
from repack.formats.spec import MXFP4, MXFP8, NVFP4, Encoding, Matrix, Scheme, WeightSpec, ceil_div
from repack.formats.weight import Weight

_BYTE_SCALES = ("U8", "F8_E4M3", "F8_E8M0")


class Microscaling(Format):
    precedence = -2
    scheme: ClassVar[Scheme]
    code_dtype: ClassVar[str] = "U8"
    stored_scale_dtype: ClassVar[str] = "U8"
    scale_dtype: ClassVar[str] = "F8_E8M0"

    def __init_subclass__(cls) -> None:
        cls.suffixes = cls.main, cls.scale
        super().__init_subclass__()

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        if parts[cls.main].dtype != cls.code_dtype:
            return False
        scale = parts.get(cls.scale)
        if scale is not None and scale.dtype in _BYTE_SCALES:
            return scale.dtype == cls.stored_scale_dtype
        return declared.format == cls.name

    @classmethod
    def infer(cls, parts: Parts, declared: Encoding, expected: Matrix | None) -> WeightSpec:
        rows, row_bytes = matrix_shape(parts[cls.main])
        encoding = replace(declared, format=cls.name, weights=cls.scheme, quirks=frozenset())
        return WeightSpec((rows, 8 * row_bytes // cls.scheme.bits), encoding, cls.scale_dtype)

    @classmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        rows, columns = spec.shape
        return {
            cls.main: Part(cls.code_dtype, (rows, columns * cls.scheme.bits // 8)),
            cls.scale: Part(cls.stored_scale_dtype, spec.grid),
        }

    @classmethod
    def dtype_for_scales(cls, dtype: str) -> str:
        return cls.scale_dtype

    def words(self, rows: slice, columns: slice) -> Array:
        stored = self.parts[self.main].array()[rows].view(np.uint8)
        span = slice(columns.start * self.bits // 8, ceil_div(columns.stop * self.bits, 8))
        return as_words(stored.reshape(len(stored), prod(stored.shape[1:]))[:, span])

    def read_scales(self) -> Array:
        return super().read_scales().view(numpy_dtype(self.scale_dtype))

    @classmethod
    def objection(cls, spec: WeightSpec) -> str | None:
        return None if spec.scheme == cls.scheme else f"{cls.name} holds only {cls.scheme}"

    @classmethod
    def encode(cls, weight: Weight, spec: WeightSpec) -> Pieces:
        row_bytes = spec.shape[1] * weight.bits // 8
        return {
            cls.main: (strip.view(np.uint8)[:, :row_bytes] for strip in weight.packed_rows()),
            cls.scale: [weight.scales],
        }


class Nvfp4(Microscaling):
    name = "nvfp4-pack-quantized"
    main = "weight_packed"
    scheme = NVFP4
    stored_scale_dtype = scale_dtype = "F8_E4M3"


class ModeloptNvfp4(Nvfp4):
    name = "modelopt-nvfp4"
    main = "weight"
    companion_names: ClassVar = {
        "weight_global_scale": "weight_scale_2",
        "input_global_scale": "input_scale",
    }
    global_scales_multiply = True
    scalar_shape = ()


class Mxfp4(Microscaling):
    name = "mxfp4-pack-quantized"
    main = "weight_packed"
    scheme = MXFP4


class QuarkMxfp4(Mxfp4):
    name = "quark-mxfp4"
    main = "weight"


class DeepseekFp4(Mxfp4):
    name = "deepseek-fp4"
    main = "weight"
    scale = "scale"
    code_dtype = "I8"
    stored_scale_dtype = "F8_E8M0"


class Mxfp4Blocks(Mxfp4):
    """gpt-oss gives each group an axis of its own: `blocks` is `[outputs, groups, 16]`."""

    name = "mxfp4-blocks"
    main = "blocks"
    scale = "scales"

    @classmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        return super().layout(spec) | {cls.main: Part("U8", (*spec.grid, MXFP4.group_size // 2))}

    @classmethod
    def objection(cls, spec: WeightSpec) -> str | None:
        if spec.shape[1] % MXFP4.group_size:
            return f"{cls.name} holds only whole groups"
        return super().objection(spec)


class Mxfp8(Microscaling):
    name = "mxfp8-quantized"
    main = "weight"
    scheme = MXFP8
    code_dtype = "F8_E4M3"
