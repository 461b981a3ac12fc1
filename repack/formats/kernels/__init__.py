"""Compiled loops over the values of weights. They release the interpreter's lock.

Importing this package takes a third of a second, so import it only where a loop is about to run.
"""

from repack.formats.kernels.compiler import warm_up
from repack.formats.kernels.transposes import from_awq, to_awq, transpose
from repack.formats.kernels.values import decode, find_peaks, measure, round_to_bytes
from repack.formats.kernels.zeros import count_nonzero

__all__ = [
    "count_nonzero",
    "decode",
    "find_peaks",
    "from_awq",
    "measure",
    "round_to_bytes",
    "to_awq",
    "transpose",
    "warm_up",
]
