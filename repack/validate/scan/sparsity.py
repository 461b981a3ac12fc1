"""Counts the zeros of sparse modules, and verifies every block of four, mask and position."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from repack.checkpoint.tensor import Array
from repack.errors import CheckpointError
from repack.formats.bitmask import Bitmask, Bitmask24
from repack.formats.format import Format
from repack.formats.marlin24 import Marlin24
from repack.formats.weight import strips
from repack.model.module import Module
from repack.validate.scan.floats import blocks
from repack.validate.scan.survey import Defect, Fault

FULL_RANGE = 126  # an 8-bit row scaled by its largest weight reaches at least this code
LEAST_SHARE_OF_SHORT_ROWS = 0.05


class Tally:
    """Goes through part of a sparse module's codes, for which zero is what decodes to zero."""

    def __init__(self, module: Module, start: int, stop: int) -> None:
        self.weight = weight = module.weight()
        self.nonzero = 0
        self._stores_zeros = not isinstance(weight, Bitmask | Marlin24)
        self._codes = module.parts[weight.main]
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
            for rows in strips(len(data) // self._row_bytes, 2 * self._row_bytes):
                block = data[rows.start * self._row_bytes : rows.stop * self._row_bytes]
                self._tally_raw(block, self._rows.start + rows.start)
                yield block
        else:
            with suppress(CheckpointError):  # the zero points have two readings
                self._tally_decoded()
            yield from blocks(data)

    def defects(self) -> list[Defect]:
        name = self.weight.module
        if self._crowded:
            return [Defect(Fault.NOT_TWO_OF_FOUR, name, self._first_crowded, self._crowded)]
        return []

    def _zero_has_one_code(self) -> bool:
        """Whether rows lie on disk as plain runs of whole blocks, with no zero points."""
        weight = self.weight
        scheme = weight.spec.encoding.weights
        return (
            weight.main != "qweight"
            and weight.bits in (4, 8, 16, 32, 64)
            and weight.spec.shape[1] % 16 == 0
            and (scheme is None or scheme.symmetric)
        )

    def _count_kept(self, block: Array) -> int:
        if self.weight.bits == 4:
            return int(np.bitwise_count(self._live_nibbles(block)).sum())
        return int(np.count_nonzero(self._live(block)))

    def _tally_raw(self, block: Array, first_row: int) -> None:
        # Multiplying sums a block's four flags into its top field.
        if self.weight.bits == 4:
            flags = self._live_nibbles(block)
            self.nonzero += int(np.bitwise_count(flags).sum())
            sums, three = flags.view(np.uint16), 0x3000
            sums *= 0x1111
        else:
            flags = self._live(block)
            self.nonzero += int(np.count_nonzero(flags))
            sums, three = flags.view(np.uint32), 0x0300_0000
            sums *= 0x0101_0101
        if self.weight.spec.encoding.sparsity == "2:4" and sums.max() >= three:
            counts = sums.reshape(-1, self.weight.spec.shape[1] // 4) // (three // 3)
            self._note_crowded(counts, first_row)

    def _tally_decoded(self) -> None:
        weight = self.weight
        # A transposed format's chunks are ranges of inputs, so the first one takes all rows.
        if weight.main == "qweight":
            span = slice(0, weight.spec.shape[0] if self._rows.start == 0 else 0)
        else:
            span = self._rows
        for strip in strips(span.stop - span.start, weight.spec.shape[1], multiple=8):
            rows = slice(span.start + strip.start, span.start + strip.stop)
            flags = live_codes(weight, rows)
            self.nonzero += int(np.count_nonzero(flags))
            if weight.spec.encoding.sparsity == "2:4":
                self._note_crowded(_count_fours(flags), rows.start)

    def _live(self, block: Array) -> Array:
        """A flag for each value of 8 bits or more that is not zero."""
        dtype, size = self._codes.dtype, self.weight.bits // 8
        if dtype == "I8":
            return _differs(block, 0)
        if dtype == "I32":
            return _differs(block, 0x80)
        values = block.view(f"u{size}")
        return np.not_equal(values + values, 0)  # doubling drops the sign bit

    def _live_nibbles(self, block: Array) -> Array:
        """Bit 0 of each nibble is set if its code is not zero."""
        words = block.view(np.uint64)
        is_integer = self.weight.spec.scheme.type == "int"
        flags: Array = words ^ _each_byte(0x88) if is_integer else words & _each_byte(0x77)
        shifted = flags >> 2
        flags |= shifted
        flags |= np.right_shift(flags, 1, out=shifted)
        flags &= _each_byte(0x11)
        return flags

    def _note_crowded(self, counts: Array, first_row: int) -> None:
        crowded = counts > 2
        if not self._crowded and crowded.any():
            row, block = np.unravel_index(crowded.argmax(), crowded.shape)
            place = _block(self.weight.module, first_row + int(row), int(block))
            self._first_crowded = f"{place} has {counts[row, block]} non-zero weights"
        self._crowded += int(np.count_nonzero(crowded))


def live_codes(weight: Format, rows: slice, columns: slice | None = None) -> Array:
    """Which of these codes are not the code for zero."""
    codes, scheme = weight.codes(rows, columns), weight.spec.encoding.weights
    if scheme is None or scheme.type == "float":
        return _differs(codes & ((1 << weight.bits - 1) - 1), 0)
    if weight.zero_points is None:
        return _differs(codes, scheme.midpoint)
    zeros = weight.spread(weight.zero_points, rows)
    return _differs(codes, zeros[:, columns] if columns and zeros.shape[1] > 1 else zeros)


def check_positions(weight: Format) -> Iterator[Defect]:
    """Verifies what a compressed sparse format stores about where its values go."""
    if isinstance(weight, Marlin24):
        yield from _check_metadata(weight)
    elif isinstance(weight, Bitmask24):
        yield from _check_pairs(weight) or _check_peaks(weight)
    elif isinstance(weight, Bitmask):
        yield from _check_offsets(weight)
        if weight.spec.encoding.sparsity == "2:4":
            yield from _mask_blocks(weight, Fault.NOT_TWO_OF_FOUR, allowed=(0, 1, 2))


def _check_metadata(weight: Marlin24) -> list[Defect]:
    def ascend(words: Array) -> bool:
        first, second = words & _each_byte(0x33), words >> 2 & _each_byte(0x33)
        second += _each_byte(0x33)
        second -= first  # bit 2 of a nibble is set only if second > first
        return bool(np.bitwise_and.reduce(second) & _each_byte(0x44) == _each_byte(0x44))

    if all(ascend(block.view(np.uint64)) for block in blocks(weight.parts["meta"].raw())):
        return []
    defects = []
    for rows in weight.row_strips():
        positions = weight.positions(rows, slice(0, weight.spec.shape[1]))
        if (bad := np.argwhere(positions >> 2 <= positions & 3)).size:
            row, block = map(int, bad[0])
            place = _block(weight.module, rows.start + row, block)
            detail = f"{place} has the meta nibble {positions[row, block]:#x}"
            defects.append(Defect(Fault.BAD_METADATA, weight.module, detail, len(bad)))
    return defects


def _check_pairs(weight: Bitmask24) -> list[Defect]:
    def has_pairs(block: Array) -> bool:
        words = block.view(np.uint64 if len(block) % 8 == 0 else np.uint8)
        ones = words.dtype.type(np.iinfo(words.dtype).max // 15)
        pairs = words - (words >> 1 & 5 * ones)
        return bool(((pairs & 3 * ones) + (pairs >> 2 & 3 * ones) == 2 * ones).all())

    if all(map(has_pairs, blocks(weight.parts["bitmask"].raw()))):
        return []
    return list(_mask_blocks(weight, Fault.BAD_MASK, allowed=(2,)))


def _mask_blocks(weight: Bitmask, fault: Fault, allowed: tuple[int, ...]) -> Iterator[Defect]:
    for rows in weight.row_strips(bytes_per_weight=1):
        counts = _count_fours(weight.mask(rows))
        wrong = (counts < min(allowed)) | (counts > max(allowed))
        if wrong.any():
            row, block = map(int, np.unravel_index(wrong.argmax(), wrong.shape))
            place = _block(weight.module, rows.start + row, block)
            detail = f"{place} has {counts[row, block]} positions marked in its bitmask"
            yield Defect(fault, weight.module, detail, int(np.count_nonzero(wrong)))


def _check_offsets(weight: Bitmask) -> Iterator[Defect]:
    stored = weight.parts["compressed"].array().size
    offsets = np.append(weight.parts["row_offsets"].array(), stored)
    marked, claimed = np.diff(weight.row_starts), np.diff(offsets)
    if (wrong := np.flatnonzero(offsets != weight.row_starts)).size:
        row = max(int(wrong[0]) - 1, 0)
        detail = (
            f"{weight.module}, row {row}: the bitmask marks {marked[row]:,} positions, and "
            f"row_offsets gives it {claimed[row]:,} values"
        )
        yield Defect(Fault.BAD_MASK, weight.module, detail)


def _check_peaks(weight: Bitmask24) -> list[Defect]:
    """Looks for rows that lost a -128: they fall short of their scale, and keep a zero."""
    kept = weight.parts["compressed"].array()
    if kept.dtype != np.int8 or weight.spec.scheme.strategy != "channel":
        return []
    short: list[int] = []
    for rows in strips(len(kept), kept.shape[1]):
        strip = kept[rows]
        least, most = strip.min(axis=1), strip.max(axis=1)
        if least.min() == -128:
            return []
        falls_short = (least > -FULL_RANGE) & (most < FULL_RANGE) & (least != most)
        found = np.flatnonzero(falls_short)
        if strip[found].all(axis=1).any():
            return []
        short += (rows.start + found).tolist()
    if len(short) < LEAST_SHARE_OF_SHORT_ROWS * len(kept):
        return []
    detail = f"{weight.module} has no code of -128, and row {short[0]} lacks its largest weight"
    return [Defect(Fault.DROPPED_PEAKS, weight.module, detail, len(short))]


def _count_fours(flags: Array) -> Array:
    whole = np.ascontiguousarray(flags[:, : flags.shape[1] // 4 * 4])
    counts: Array = whole.view(np.uint32) * np.uint32(0x0101_0101) >> 24
    return counts


def _each_byte(byte: int) -> np.uint64:
    return np.uint64(byte * 0x0101_0101_0101_0101)


def _block(module: str, row: int, block: int) -> str:
    return f"{module}, row {row}, columns {4 * block} to {4 * block + 3},"


def _differs(values: Array, zero: Array | int) -> Array:
    flags: Array = values != zero
    return flags
