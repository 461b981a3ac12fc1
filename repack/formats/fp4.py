"""compressed-tensors' NVFP4 and MXFP4: two E2M1 codes to a byte, the even column low."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from repack.caching import cached_property
from repack.checkpoint.tensor import NUMPY_DTYPES, Array
from repack.formats.bits import as_words
from repack.formats.format import Format, Layout, Part, Parts, Pieces, matrix_shape
from repack.formats.spec import Encoding, Matrix, Scheme, WeightSpec
from repack.formats.weight import Weight


class Fp4(Format):
    suffixes = ("weight_packed", "weight_scale")
    main = "weight_packed"
    scheme: ClassVar[Scheme]
    stored_scale_dtype: ClassVar[str]
    scale_dtype: ClassVar[str]

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        if parts["weight_packed"].dtype != "U8":
            return False
        scale = parts.get("weight_scale")
        if scale is not None and scale.dtype in ("U8", "F8_E4M3"):
            return scale.dtype == cls.stored_scale_dtype
        return declared.format == cls.name

    @classmethod
    def infer(cls, parts: Parts, declared: Encoding, expected: Matrix | None) -> WeightSpec:
        rows, pairs = matrix_shape(parts["weight_packed"])
        encoding = replace(declared, format=cls.name, weights=cls.scheme, quirks=frozenset())
        return WeightSpec((rows, 2 * pairs), encoding, cls.scale_dtype)

    @classmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        return {
            "weight_packed": Part("U8", (spec.shape[0], spec.shape[1] // 2)),
            "weight_scale": Part(cls.stored_scale_dtype, spec.grid),
        }

    def words(self, rows: slice, columns: slice) -> Array:
        pairs = slice(columns.start // 2, (columns.stop + 1) // 2)
        return as_words(self.parts["weight_packed"].array()[rows, pairs])

    @cached_property
    def scales(self) -> Array:
        return self.read_grid("weight_scale").view(NUMPY_DTYPES[self.scale_dtype])

    @classmethod
    def objection(cls, spec: WeightSpec) -> str | None:
        return None if spec.scheme == cls.scheme else f"{cls.name} holds only {cls.scheme}"

    @classmethod
    def encode(cls, weight: Weight, spec: WeightSpec) -> Pieces:
        pairs = spec.shape[1] // 2
        return {
            "weight_packed": (strip.view(np.uint8)[:, :pairs] for strip in weight.packed_rows()),
            "weight_scale": [weight.scales],
        }


class Nvfp4(Fp4):
    name = "nvfp4-pack-quantized"
    scheme = Scheme("float", 4, "group", 16, global_scale=True)
    stored_scale_dtype = scale_dtype = "F8_E4M3"


class Mxfp4(Fp4):
    name = "mxfp4-pack-quantized"
    scheme = Scheme("float", 4, "group", 32)
    stored_scale_dtype = "U8"
    scale_dtype = "F8_E8M0"
