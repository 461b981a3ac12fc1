"""Verifies what compressed sparse formats store about where their values go."""

from collections.abc import Iterator

import numpy as np

from repack.arrays import Array
from repack.engines.problem import Problem
from repack.formats.bitmask import Bitmask, Bitmask24
from repack.formats.format import Format
from repack.formats.marlin24 import Marlin24
from repack.formats.weight import strips
from repack.validate.scan import damage
from repack.validate.scan.floats import blocks
from repack.validate.scan.sparsity import check_blocks, describe_block

FULL_RANGE = 126  # an 8-bit row scaled by its largest weight reaches at least this code
LEAST_SHARE_OF_SHORT_ROWS = 0.05


def check_positions(weight: Format) -> Iterator[Problem]:
    if isinstance(weight, Marlin24):
        yield from _check_metadata(weight)
    elif isinstance(weight, Bitmask24):
        yield from _check_pairs(weight) or _check_peaks(weight)
    elif isinstance(weight, Bitmask):
        yield from _check_offsets(weight)
        if weight.spec.encoding.sparsity == "2:4":
            yield from _check_mask(weight, damage.NOT_TWO_OF_FOUR, fewest=0)


def _check_metadata(weight: Marlin24) -> list[Problem]:
    def ascend(words: Array) -> bool:
        first, second = words & _each_byte(0x33), words >> 2 & _each_byte(0x33)
        second += _each_byte(0x33)
        second -= first  # bit 2 of a nibble is set only if second > first
        return bool(np.bitwise_and.reduce(second) & _each_byte(0x44) == _each_byte(0x44))

    if all(ascend(block.view(np.uint64)) for block in blocks(weight.parts["meta"].raw())):
        return []
    problems = []
    for rows in weight.row_strips():
        positions = weight.positions(rows, slice(0, weight.spec.shape[1]))
        if (bad := np.argwhere(positions >> 2 <= positions & 3)).size:
            row, block = map(int, bad[0])
            place = describe_block(weight.module, rows.start + row, block)
            detail = f"{place} has the meta nibble {positions[row, block]:#x}"
            problems.append(damage.BAD_METADATA.at(weight.module, detail, len(bad)))
    return problems


def _check_pairs(weight: Bitmask24) -> list[Problem]:
    def has_pairs(block: Array) -> bool:
        words: Array = block.view(np.uint64 if len(block) % 8 == 0 else np.uint8)
        ones = words.dtype.type(np.iinfo(words.dtype).max // 15)
        pairs = words - (words >> 1 & 5 * ones)
        return bool(((pairs & 3 * ones) + (pairs >> 2 & 3 * ones) == 2 * ones).all())

    if all(map(has_pairs, blocks(weight.parts["bitmask"].raw()))):
        return []
    return list(_check_mask(weight, damage.BAD_MASK, fewest=2))


def _check_mask(weight: Bitmask, kind: Problem, fewest: int) -> Iterator[Problem]:
    for rows in weight.row_strips(bytes_per_weight=1):
        flags, noun = weight.mask(rows), "positions marked in its bitmask"
        yield from check_blocks(weight.module, flags, rows.start, noun, fewest=fewest, kind=kind)


def _check_offsets(weight: Bitmask) -> Iterator[Problem]:
    stored = weight.parts["compressed"].array().size
    offsets = np.append(weight.parts["row_offsets"].array(), stored)
    marked, claimed = np.diff(weight.row_starts), np.diff(offsets)
    if (wrong := np.flatnonzero(offsets != weight.row_starts)).size:
        row = max(int(wrong[0]) - 1, 0)
        detail = (
            f"{weight.module}, row {row}: the bitmask marks {marked[row]:,} positions, and "
            f"row_offsets gives it {claimed[row]:,} values"
        )
        yield damage.BAD_MASK.at(weight.module, detail)


def _check_peaks(weight: Bitmask24) -> list[Problem]:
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
    return [damage.DROPPED_PEAKS.at(weight.module, detail, len(short))]


def _each_byte(byte: int) -> np.uint64:
    return np.uint64(byte * 0x0101_0101_0101_0101)
