"""Weights that are not quantized: `weight` in a float dtype."""

from dataclasses import replace

from repack.arrays import Array
from repack.checkpoint.tensor import FLOAT_DTYPES
from repack.formats.bits import as_words, unpack
from repack.formats.format import Format, Layout, Part, Parts, Pieces, matrix_shape
from repack.formats.spec import DENSE, Encoding, Matrix, WeightSpec
from repack.formats.weight import Weight


class Dense(Format):
    name = "dense"
    suffixes = ("weight",)
    precedence = 9
    main = "weight"

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        return True

    @classmethod
    def infer(cls, parts: Parts, declared: Encoding, expected: Matrix | None) -> WeightSpec:
        weight = parts["weight"]
        dtype = weight.dtype if weight.dtype in FLOAT_DTYPES else "BF16"
        return WeightSpec(matrix_shape(weight), replace(DENSE, sparsity=declared.sparsity), dtype)

    @classmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        return {"weight": Part(spec.dtype, spec.shape)}

    def words(self, rows: slice, columns: slice) -> Array:
        return as_words(self.parts["weight"].array()[rows, columns])

    @classmethod
    def objection(cls, spec: WeightSpec) -> str | None:
        return "it is quantized" if spec.encoding.weights else None

    @classmethod
    def encode(cls, weight: Weight, spec: WeightSpec) -> Pieces:
        width = spec.shape[1]
        return {"weight": (unpack(words, weight.bits, width) for words in weight.packed_rows())}
