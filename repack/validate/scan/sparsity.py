"""Counts the zeros of sparse modules, and verifies every block of four that stores them."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from repack.arrays import Array
from repack.engines.problem import Problem
from repack.errors import CheckpointError
from repack.formats.bitmask import Bitmask
from repack.formats.bits import frozen
from repack.formats.format import Format
from repack.formats.marlin24 import Marlin24
from repack.formats.weight import strips
from repack.model.module import Module
from repack.validate.scan import damage

_WHOLE_WORD = (1 << 64) - 1
_EACH_FLAG = np.uint32(0x0101_0101)
"""Multiplying by it sums a block's four one-byte flags into its top byte."""


class SparsityCounter:
    """Goes through part of a sparse module's codes, for which zero is what decodes to zero."""

    def __init__(self, module: Module, start: int, stop: int) -> None:
        self.weight = weight = module.weight()
        self.nonzero = 0
        self._codes = module.parts[weight.main]
        self._bits = 8 if self._codes.dtype == "I8" else weight.bits
        self._row_bytes = max(self._codes.nbytes // weight.spec.shape[0], 1)
        self._rows = slice(start // self._row_bytes, stop // self._row_bytes)
        self._is_compressed = isinstance(weight, Bitmask | Marlin24)
        self._is_crowded = False

    def add(self, block: Array) -> None:
        """Takes the next bytes of the codes."""
        if self._is_compressed or self._has_plain_blocks:
            nonzero, is_crowded = self._count_stored(block)
            self.nonzero += nonzero
            self._is_crowded |= is_crowded

    def finish(self) -> list[Problem]:
        is_suspect = self._is_crowded and self.weight.spec.encoding.sparsity == "2:4"
        if not self._is_compressed and (is_suspect or not self._has_plain_blocks):
            with suppress(CheckpointError):  # zero points have two readings, or a code is too wide
                return self._count_decoded()
        return []

    @cached_property
    def _has_plain_blocks(self) -> bool:
        """Whether rows lie on disk as plain runs of whole blocks, with no zero points."""
        weight = self.weight
        scheme = weight.spec.encoding.weights
        return (
            self._bits in (4, 8, 16)
            and not weight.column_major
            and weight.spec.shape[1] * self._bits == 8 * self._row_bytes
            and weight.spec.shape[1] % 16 == 0
            and (scheme is None or scheme.symmetric)
        )

    def _count_stored(self, data: Array) -> tuple[int, bool]:
        from repack.formats import kernels

        signs = sum(1 << bit for bit in range(self._bits - 1, 64, self._bits))
        if self._codes.dtype == "I8":
            zeros, kept = 0, _WHOLE_WORD
        elif self.weight.spec.midpoint:  # packed integers, whose zero is their top bit
            zeros, kept = signs, _WHOLE_WORD
        else:
            zeros, kept = 0, _WHOLE_WORD - signs
        if spare := -len(data) % 8:
            data = np.pad(data, (0, spare), constant_values=zeros & 0xFF)
        return kernels.count_nonzero(frozen(data), self._bits, np.uint64(zeros), np.uint64(kept))

    def _count_decoded(self) -> list[Problem]:
        weight, span = self.weight, self._rows
        nonzero, problems = 0, []
        for strip in strips(span.stop - span.start, weight.spec.shape[1], multiple=8):
            rows = slice(span.start + strip.start, span.start + strip.stop)
            flags = live_codes(weight, rows)
            nonzero += int(np.count_nonzero(flags))
            if weight.spec.encoding.sparsity == "2:4":
                problems += check_blocks(weight.module, flags, rows.start, "non-zero weights")
        self.nonzero = nonzero
        return problems


def live_codes(weight: Format, rows: slice, columns: slice | None = None) -> Array:
    """Which of these codes are not the code for zero."""
    codes, scheme = weight.codes(rows, columns), weight.spec.encoding.weights
    if scheme is None or scheme.type == "float":
        return np.asarray(codes & ((1 << weight.bits - 1) - 1) != 0)
    return np.asarray(codes != weight.zero_codes(rows, columns))


def live_weights(weight: Format, rows: slice, columns: slice | None = None) -> Array:
    """Which of these weights are not zero. Unlike decoding them, it does not start Numba."""
    live = live_codes(weight, rows, columns)
    if weight.spec.encoding.weights:
        live &= weight.spread(weight.scales, rows, columns).astype(np.float32) != 0
    return live


def check_blocks(
    module: str,
    flags: Array,
    first_row: int,
    noun: str,
    *,
    fewest: int = 0,
    kind: Problem = damage.NOT_TWO_OF_FOUR,
) -> list[Problem]:
    """The blocks of four columns with more than two flags set, or too few."""
    whole = np.ascontiguousarray(flags[:, : flags.shape[1] // 4 * 4])
    counts = whole.view(np.uint32) * _EACH_FLAG >> 24
    wrong = (counts < fewest) | (counts > 2)
    if not wrong.any():
        return []
    row, block = map(int, np.unravel_index(wrong.argmax(), wrong.shape))
    detail = f"{describe_block(module, first_row + row, block)} has {counts[row, block]} {noun}"
    return [kind.at(module, detail, int(np.count_nonzero(wrong)))]


def describe_block(module: str, row: int, block: int) -> str:
    return f"{module}, row {row}, columns {4 * block} to {4 * block + 3},"
