"""GPTQ: `qweight` packed along the inputs and `qzeros` along the outputs, both transposed.

Version 1 stores each zero point less one, so it has no way to store 0, and producers differ:
GPTQModel subtracts from the whole word and borrows from the next field, while AutoGPTQ sets
every higher bit of the word and so loses the neighbours.
"""

from dataclasses import replace
from functools import cached_property

from repack.arrays import Array, np
from repack.checkpoint.tensor import numpy_dtype
from repack.errors import CheckpointError, UnsupportedError
from repack.formats.bits import WORD_BITS, holds_only, pack, unpack, word_count, word_span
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
from repack.formats.spec import Encoding, Matrix, Quirk, Scheme, WeightSpec
from repack.formats.weight import Weight

WIDTHS = (2, 3, 4, 8)


class Gptq(Format):
    name = "gptq"
    suffixes = ("qweight", "qzeros", "scales", "g_idx")
    precedence = 1
    main = "qweight"
    scale = "scales"
    index = "g_idx"
    column_major = transposes_scales = True

    @classmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        return True

    @classmethod
    def infer(cls, parts: Parts, declared: Encoding, expected: Matrix | None) -> WeightSpec:
        if declared.format != cls.name or declared.weights is None:
            scheme = declared.weights or Scheme("int", 4, "channel")
            scheme = replace(scheme, type="int", symmetric=False, act_order="g_idx" in parts)
            declared = Encoding(cls.name, scheme, quirks=frozenset({Quirk.UNLABELLED}))
        assert declared.weights
        (height, rows), stated_bits = matrix_shape(parts["qweight"]), declared.weights.bits
        zero_words = matrix_shape(parts["qzeros"])[1] if "qzeros" in parts else None
        # A few outputs fill as many words in several widths, so the stated one goes first.
        widths = sorted(WIDTHS, key=lambda bits: bits != stated_bits)
        fitting = (bits for bits in widths if word_count(rows, bits) == zero_words)
        bits = next(fitting, stated_bits)
        columns = height * WORD_BITS // bits
        if expected and word_count(expected[1], bits) == height:
            columns = expected[1]
        encoding = replace(declared, weights=replace(declared.weights, bits=bits))
        if "g_idx" not in parts and not declared.weights.act_order:
            encoding = encoding.with_quirks(Quirk.NO_GROUP_INDEX)
        encoding = fit_transposed_scales(encoding, (rows, columns), parts.get("scales"))
        return WeightSpec((rows, columns), encoding, scale_dtype(parts, "scales"))

    @classmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        (rows, columns), bits, groups = spec.shape, spec.scheme.bits, spec.grid[1]
        layout = {
            "qweight": Part("I32", (word_count(columns, bits), rows)),
            "qzeros": Part("I32", (groups, word_count(rows, bits))),
            "scales": Part(spec.dtype, (groups, rows)),
        }
        if Quirk.NO_GROUP_INDEX not in spec.encoding.quirks:
            layout["g_idx"] = Part("I32", (columns,))
        return layout

    def words(self, rows: slice, columns: slice) -> Array:
        return self.parts["qweight"].array().view(np.uint32)[word_span(columns, self.bits), rows].T

    @cached_property
    def stored_zeros(self) -> Array:
        """The fields of `qzeros` as they are on disk, shaped `[groups, outputs]`."""
        return unpack(self.parts["qzeros"].array(), self.bits, self.spec.shape[0])

    def zeros_are_all(self, field: int) -> bool:
        """Whether `qzeros` holds nothing else."""
        if (outputs := self.spec.shape[0]) * self.bits % WORD_BITS:  # a row's last bits are spare
            return bool((self.stored_zeros == field).all())
        return holds_only(self.parts["qzeros"].array(), field, self.bits, outputs)

    @cached_property
    def zero_points(self) -> Array | None:
        quirks, midpoint = self.spec.encoding.quirks, self.spec.scheme.midpoint
        if Quirk.V2_ZEROS in quirks:
            return None if self.zeros_are_all(midpoint) else self.stored_zeros.T
        if self.zeros_are_all(midpoint - 1):
            return None
        if Quirk.UNLABELLED in quirks:
            if self.zeros_are_all(midpoint):
                return None
            raise CheckpointError(
                f"{self.module}: qzeros may follow GPTQ v1 or v2, and no config says which"
            )
        by_field = (self.stored_zeros + np.uint8(1)) & np.uint8(2 * midpoint - 1)
        if self.bits == 3 or Quirk.CLOBBERING_ZEROS in quirks or by_field.all():
            return by_field.T
        ones = np.uint32(0xFFFFFFFF // (2 * midpoint - 1))
        words = self.parts["qzeros"].array().view(np.uint32) + ones
        by_word = unpack(words, self.bits, self.spec.shape[0])
        if Quirk.BORROWING_ZEROS in quirks or np.array_equal(by_word, by_field):
            return by_word.T
        raise CheckpointError(
            f"{self.module}: qzeros holds a zero point of 0, which GPTQModel and AutoGPTQ "
            "store differently, and the config does not say which wrote it"
        )

    @classmethod
    def objection(cls, spec: WeightSpec) -> str | None:
        scheme = spec.scheme
        if scheme.type != "int" or scheme.bits not in WIDTHS or scheme.block_rows > 1:
            return f"GPTQ holds integers of 2, 3, 4 or 8 bits, not {scheme}"
        if spec.encoding.activations:
            return "GPTQ cannot quantize activations"
        if any(length * scheme.bits % WORD_BITS for length in spec.shape):
            return f"GPTQ needs both sides of {list(spec.shape)} to fill whole words"
        return None

    @classmethod
    def encode(cls, weight: Weight, spec: WeightSpec) -> Pieces:
        zeros = zero_point_grid(weight).T
        if Quirk.V2_ZEROS not in spec.encoding.quirks:
            if not zeros.all():
                raise UnsupportedError("it has a zero point of 0, which GPTQ v1 cannot store")
            zeros = zeros - np.uint8(1)
        pieces: Pieces = {
            "qweight": weight.packed_columns(),
            "qzeros": [pack(zeros, weight.bits)],
            "scales": [weight.scales.T.astype(numpy_dtype(spec.dtype), copy=False)],
        }
        if Quirk.NO_GROUP_INDEX not in spec.encoding.quirks:
            pieces["g_idx"] = [weight.column_groups]
        return pieces
