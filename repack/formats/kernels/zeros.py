"""Counts the zeros among packed codes, without unpacking them."""

from typing import Any

import numpy as np
from numba import uint64

from repack.arrays import Array
from repack.formats.kernels.compiler import inlined, kernel


@kernel
def count_nonzero(data: Array, bits: int, zeros: np.uint64, kept: np.uint64) -> tuple[int, bool]:
    """How many fields are not zero, and whether over two in a block of four are not.

    A field is zero if, in a 64-bit word of them, its `kept` bits are those of `zeros`.
    Blocks are judged only if a word holds them whole.
    """
    words, width = data.view(np.uint64), uint64(bits)
    fields = blocks = count = excess = uint64(0)
    for shift in range(0, 64, bits):
        fields |= uint64(1) << uint64(shift)
    for shift in range(0, 64, 4 * bits):
        blocks |= uint64(1) << uint64(shift)
    low = ~(fields << width - uint64(1))
    for at in range(len(words)):
        word = (words[at] ^ zeros) & kept
        flags = ((word & low) + low | word) >> width - uint64(1) & fields
        count += _count_bits(flags)
        pairs = flags + (flags >> width)
        excess |= pairs + (pairs >> width >> width) + blocks  # 4 or more where 3 are set
    return count, excess >> uint64(2) & blocks != 0


@inlined
def _count_bits(word: Any) -> Any:
    """LLVM knows this loop for one instruction."""
    count = uint64(0)
    while word:
        word &= word - uint64(1)
        count += uint64(1)
    return count
