"""What llm-compressor saves with `save_compressed=False`: floats beside their scales.

Loaders round the floats to the scheme's grid as they run. The codes here are those, which are also
the ones that a compressed save would have held.
"""

from repack.arrays import Array, ml_dtypes, np
from repack.checkpoint.tensor import numpy_dtype
from repack.formats.bits import pack
from repack.formats.eight_bit import EightBit
from repack.formats.format import Parts, fit_scales, matrix_shape, scale_dtype
from repack.formats.spec import Encoding, Matrix, WeightSpec

LARGEST_FP8 = 448


class Uncompressed(EightBit):
    name = "uncompressed"
    suffixes = ("weight", "weight_scale", "weight_zero_point", "weight_g_idx")
    precedence = -3
    code_dtype = "BF16"

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        return declared.format == cls.name

    @classmethod
    def infer(cls, parts: Parts, declared: Encoding, expected: Matrix | None) -> WeightSpec:
        shape = matrix_shape(parts["weight"])
        encoding = fit_scales(declared, shape, parts[cls.scale].shape)
        return WeightSpec(shape, encoding, scale_dtype(parts, cls.scale))

    @classmethod
    def objection(cls, spec: WeightSpec) -> str | None:
        return f"no current engine reads {cls.name}"

    def words(self, rows: slice, columns: slice) -> Array:
        stored, scheme = self.parts["weight"].array()[rows, columns], self.spec.scheme
        # compressed-tensors works in the tensors' own dtype, and that decides near ties.
        dtype = stored.dtype if stored.dtype == self.scales.dtype else numpy_dtype("F32")
        with np.errstate(all="ignore"):
            steps = stored.astype(dtype) / self.spread(self.scales, rows, columns).astype(dtype)
            if scheme.type == "float":
                clipped = steps.astype(np.float32).clip(-LARGEST_FP8, LARGEST_FP8)
                return pack(clipped.astype(ml_dtypes.float8_e4m3fn).view(np.uint8), self.bits)
            steps += (np.float32(self.zero_codes(rows, columns)) - scheme.midpoint).astype(dtype)
            codes = np.rint(np.nan_to_num(steps.astype(np.float32))) + scheme.midpoint
        return pack(codes.clip(0, 2 * scheme.midpoint - 1).astype(np.uint8), self.bits)
