"""Counts the zeros of sparse modules, and verifies every block of four that stores them."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from repack.checkpoint.tensor import Array
from repack.engines.problem import (
    Problem,
)
from repack.errors import CheckpointError
from repack.formats.bitmask import Bitmask
from repack.formats.format import Format
from repack.formats.marlin24 import Marlin24
from repack.formats.weight import strips
from repack.model.module import Module
from repack.validate.scan import damage
from repack.validate.scan.floats import blocks

_EACH_FLAG = np.uint32(0x0101_0101)
"""Multiplying by it sums a block's four one-byte flags into its top byte."""


class SparsityCounter:
    """Goes through part of a sparse module's codes, for which zero is what decodes to zero."""

    def __init__(self, module: Module, start: int, stop: int) -> None:
        self.weight = weight = module.weight()
        self.nonzero = 0
        self._stores_zeros = not isinstance(weight, Bitmask | Marlin24)
        self._codes = module.parts[weight.main]
        self._bits = 8 if self._codes.dtype == "I8" else weight.bits
        self._row_bytes = max(self._codes.nbytes // weight.spec.shape[0], 1)
        self._rows = slice(start // self._row_bytes, stop // self._row_bytes)
        self._crowded = 0
        self._first_crowded = ""

    def blocks(self, data: Array) -> Iterator[Array]:
        """The pieces of `data`, each tallied and so in cache."""
        if not self._stores_zeros:
            for block in blocks(data):
                self.nonzero += self._count_kept(block)
                yield block
        elif self._zero_has_one_code():
            first = self._rows.start
            for rows in strips(len(data) // self._row_bytes, self._row_bytes):
                block = data[rows.start * self._row_bytes : rows.stop * self._row_bytes]
                self._tally_raw(block, slice(first + rows.start, first + rows.stop))
                yield block
        else:
            with suppress(CheckpointError):  # the zero points have two readings
                self._tally_decoded()
            yield from blocks(data)

    def problems(self) -> list[Problem]:
        name = self.weight.module
        if self._crowded:
            return [damage.NOT_TWO_OF_FOUR.at(name, self._first_crowded, self._crowded)]
        return []

    def _zero_has_one_code(self) -> bool:
        """Whether rows lie on disk as plain runs of whole blocks, with no zero points."""
        weight = self.weight
        scheme = weight.spec.encoding.weights
        return (
            self._bits in (4, 8, 16, 32, 64)
            and weight.spec.shape[1] % 16 == 0
            and (scheme is None or scheme.symmetric)
        )

    def _count_kept(self, block: Array) -> int:
        if self._bits == 4:
            return 2 * len(block) - _count_bits(self._zero_nibbles(block))
        return int(np.count_nonzero(self._live(block)))

    def _tally_raw(self, block: Array, rows: slice) -> None:
        if self._bits == 4:
            zeros = self._zero_nibbles(block)
            self.nonzero += 2 * len(block) - _count_bits(zeros)
            fours = zeros.view(np.uint16)
            fours &= fours - 1  # clears one zero's flag, and another must remain
            is_crowded = fours.min() == 0
        else:
            flags = self._live(block)
            self.nonzero += int(np.count_nonzero(flags))
            fours = flags.view(np.uint32)
            fours *= _EACH_FLAG
            is_crowded = fours.max() >> 24 > 2
        if is_crowded and self.weight.spec.encoding.sparsity == "2:4":
            with suppress(CheckpointError):  # a code is wider than declared
                self._note_crowded(count_fours(live_codes(self.weight, rows)), rows.start)

    def _tally_decoded(self) -> None:
        weight, span = self.weight, self._rows
        for strip in strips(span.stop - span.start, weight.spec.shape[1], multiple=8):
            rows = slice(span.start + strip.start, span.start + strip.stop)
            flags = live_codes(weight, rows)
            self.nonzero += int(np.count_nonzero(flags))
            if weight.spec.encoding.sparsity == "2:4":
                self._note_crowded(count_fours(flags), rows.start)

    def _live(self, block: Array) -> Array:
        """A flag for each value of 8 bits or more that is not zero."""
        dtype, size = self._codes.dtype, self._bits // 8
        if dtype == "I8":
            return _differs(block, 0)
        if dtype == "I32":
            return _differs(block, 0x80)
        values: Array = block.view(f"u{size}")
        return _differs(values + values, 0)  # doubling drops the sign bit

    def _zero_nibbles(self, block: Array) -> Array:
        """Bit 3 of each nibble is set if its code is zero: 8 in integers, 0 or 8 in FP4."""
        flags: Array = block & 0x77
        np.subtract(0x88, flags, out=flags)
        if self.weight.spec.scheme.type == "int":
            flags &= block
        flags &= 0x88
        return flags

    def _note_crowded(self, counts: Array, first_row: int) -> None:
        crowded = counts > 2
        if not self._crowded and crowded.any():
            row, block = np.unravel_index(crowded.argmax(), crowded.shape)
            place = describe_block(self.weight.module, first_row + int(row), int(block))
            self._first_crowded = f"{place} has {counts[row, block]} non-zero weights"
        self._crowded += int(np.count_nonzero(crowded))


def live_codes(weight: Format, rows: slice, columns: slice | None = None) -> Array:
    """Which of these codes are not the code for zero."""
    codes, scheme = weight.codes(rows, columns), weight.spec.encoding.weights
    if scheme is None or scheme.type == "float":
        return _differs(codes & ((1 << weight.bits - 1) - 1), 0)
    return _differs(codes, weight.zero_codes(rows, columns))


def live_weights(weight: Format, rows: slice, columns: slice | None = None) -> Array:
    """Which of these weights are not zero. Unlike decoding them, it does not start Numba."""
    live = live_codes(weight, rows, columns)
    if weight.spec.encoding.weights:
        live &= weight.spread(weight.scales, rows, columns).astype(np.float32) != 0
    return live


def count_fours(flags: Array) -> Array:
    whole = np.ascontiguousarray(flags[:, : flags.shape[1] // 4 * 4])
    counts: Array = whole.view(np.uint32) * _EACH_FLAG >> 24
    return counts


def _count_bits(flags: Array) -> int:
    return int(np.bitwise_count(flags.view(np.uint64)).sum(dtype=np.uint32))


def describe_block(module: str, row: int, block: int) -> str:
    return f"{module}, row {row}, columns {4 * block} to {4 * block + 3},"


def _differs(values: Array, zero: Array | int) -> Array:
    flags: Array = values != zero
    return flags
