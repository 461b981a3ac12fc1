"""compressed-tensors' `sparse-bitmask` and `sparse-24-bitmask`.

`bitmask` marks the kept positions, low bit first, and `compressed` holds their values in row
order. The values are plain floats, or 8-bit codes with the usual scales beside them.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from repack.arrays import Array, np
from repack.checkpoint.tensor import DTYPE_BITS, FLOAT_DTYPES, Shape, Tensor
from repack.errors import CheckpointError
from repack.formats.bits import pack
from repack.formats.eight_bit import EightBit, FloatQuantized, IntQuantized
from repack.formats.format import Format, Layout, Part, Parts, matrix_shape
from repack.formats.spec import DENSE, Encoding, Matrix, WeightSpec, ceil_div

_QUANTIZED: dict[str, type[EightBit]] = {"int": IntQuantized, "float": FloatQuantized}


class Bitmask(Format):
    name = "sparse-bitmask"
    suffixes = ("compressed", "bitmask", "shape", "row_offsets")
    precedence = -1
    main = "compressed"

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        return True

    @classmethod
    def infer(cls, parts: Parts, declared: Encoding, expected: Matrix | None) -> WeightSpec:
        shape = expected or (1, 8)
        if "bitmask" in parts:
            rows, width = matrix_shape(parts["bitmask"])
            shape = rows, shape[1] if ceil_div(shape[1], 8) == width else 8 * width
        dtype = parts["compressed"].dtype
        spec = WeightSpec(shape, DENSE, dtype if dtype in FLOAT_DTYPES else "BF16")
        for quantized in _QUANTIZED.values():
            if dtype == quantized.code_dtype:
                spec = quantized.describe(parts, declared, shape)
        sparsity = "2:4" if cls is Bitmask24 else declared.sparsity or "unstructured"
        return replace(spec, encoding=replace(spec.encoding, format=cls.name, sparsity=sparsity))

    @classmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        rows, columns = spec.shape
        layout = {"weight": Part(spec.dtype, None)}
        if spec.encoding.weights:
            layout = _QUANTIZED[spec.scheme.type].layout(spec)
        layout["compressed"] = Part(layout.pop("weight").dtype, None)
        return layout | {
            "bitmask": Part("U8", (rows, ceil_div(columns, 8))),
            "shape": Part("I64", None),
            "row_offsets": Part("I64", (rows,)),
        }

    @cached_property
    def row_starts(self) -> Array:
        """Where each row's values start according to the mask, and where the last one ends."""
        mask = self.parts["bitmask"].array()
        counts = [np.bitwise_count(mask[rows]).sum(1, np.int64) for rows in self.row_strips()]
        return np.concatenate([[0], *counts]).cumsum()

    def mask(self, rows: slice) -> Array:
        """Which positions are kept."""
        stored = self.parts["bitmask"].array()[rows]
        return np.unpackbits(stored, axis=1, bitorder="little").view(bool)[:, : self.spec.shape[1]]

    def words(self, rows: slice, columns: slice) -> Array:
        kept = _unsigned(self.parts["compressed"])
        mask = self.mask(rows)
        if self.row_starts[-1] != len(kept):
            raise CheckpointError(_miscount(self.module, self.row_starts[-1], len(kept)))
        codes = _scatter(kept[self.row_starts[rows.start] : self.row_starts[rows.stop]], mask)
        if self.spec.encoding.weights:
            codes = self._quantized.unsigned(codes)
        return pack(codes[:, columns], self.bits)

    @cached_property
    def scales(self) -> Array:
        return self._quantized.scales

    @cached_property
    def zero_points(self) -> Array | None:
        return self._quantized.zero_points if self.spec.encoding.weights else None

    @property
    def _quantized(self) -> EightBit:
        return _QUANTIZED[self.spec.scheme.type](self.module, self.spec, self.parts)


class Bitmask24(Bitmask):
    name = "sparse-24-bitmask"
    precedence = -2

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        return len(parts["compressed"].shape) == 2

    @classmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        layout = super().layout(spec)
        del layout["row_offsets"]
        rows, columns = spec.shape
        return layout | {"compressed": Part(layout["compressed"].dtype, (rows, columns // 2))}


@dataclass(frozen=True)
class SparseVector:
    """A norm or a bias, which compressed-tensors 0.5 put behind a bitmask like any weight."""

    compressed: Tensor
    bitmask: Tensor

    @property
    def dtype(self) -> str:
        return self.compressed.dtype

    @property
    def shape(self) -> Shape:
        return (8 * self.bitmask.nbytes,)

    @property
    def nbytes(self) -> int:
        return self.bitmask.nbytes * DTYPE_BITS[self.dtype]

    def array(self) -> Array:
        mask = np.unpackbits(self.bitmask.raw(), bitorder="little").view(bool)
        kept = self.compressed.array().reshape(-1)
        if mask.sum() != len(kept):
            raise CheckpointError(_miscount(self.bitmask.name, mask.sum(), len(kept)))
        return _scatter(kept, mask)


def _unsigned(tensor: Tensor) -> Array:
    return tensor.raw().view(f"u{DTYPE_BITS[tensor.dtype] // 8}")


def _scatter(kept: Array, mask: Array) -> Array:
    values = np.zeros(mask.size, kept.dtype)
    positions = np.flatnonzero(mask)
    values[positions] = kept[: len(positions)]
    return values.reshape(mask.shape)


def _miscount(name: str, marked: int, stored: int) -> str:
    return f"{name}: the bitmask marks {marked:,} positions, and {stored:,} values are stored"
