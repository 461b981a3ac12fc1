"""How far apart two weights are, on their decoded values."""

from dataclasses import dataclass
from math import isfinite, sqrt

import numpy as np

from repack.checkpoint.tensor import NUMPY_DTYPES, Array
from repack.formats.weight import Weight
from repack.rewrite.proof.exact import has_plain_padding, is_padded_with_zeros
from repack.rewrite.proof.pairing import Pairing, matching_tiles

HALF_STEP = 0.5001  # with room for float32's own rounding


@dataclass(frozen=True)
class Difference:
    reason: str
    relative_error: float | None = None
    """The norm of the difference over the norm of the first, where the two can be lined up."""

    largest_error: float | None = None
    is_rounding: bool = False
    """Every value of the second is the nearest to the first's that its encoding has."""

    other_activations: bool = False
    """The two quantize their inputs differently, whatever their weights."""

    @property
    def matters(self) -> bool:
        """It does not if other codes and scales give the very same values."""
        return self.largest_error != 0 or self.other_activations


@dataclass
class Tally:
    squared_error: float = 0.0
    squared_size: float = 0.0
    largest: float = 0.0

    def add(self, first: Array, second: Array) -> Array:
        """Count in some values, and return the size of each error."""
        with np.errstate(all="ignore"):
            error: Array = first - second
            np.abs(error, out=error)
            self.squared_error += _sum_of_squares(error)
            self.squared_size += _sum_of_squares(first)
        self.largest = float(np.maximum(self.largest, error.max(initial=0)))
        return error

    def difference(self, *, is_rounding: bool = False) -> Difference:
        relative = sqrt(self.squared_error / (self.squared_size or 1))
        if not isfinite(relative + self.largest):
            return Difference("values differ, and some are NaN, infinite or huge")
        reason = "values differ" if self.largest != 0 else "the same values in other codes"
        return Difference(reason, relative, self.largest, is_rounding)


def measure(a: Weight, b: Weight, rows: Pairing, columns: Pairing) -> Difference:
    if not is_padded_with_zeros(a, b, rows, columns):
        return Difference(
            f"shapes {list(a.spec.shape)} and {list(b.spec.shape)} differ by more than zeros"
        )
    half_steps = HALF_STEP * np.abs(b.factors) if b.spec.encoding.weights else np.empty(0)
    tally, is_rounding = Tally(), has_plain_padding(b, rows, columns)
    for here, there in matching_tiles(a, b, rows, columns, bytes_per_weight=4):
        first, second = a.values(*here), b.values(*there)
        error = tally.add(first, second)
        if is_rounding and b.spec.encoding.weights:
            is_rounding = bool((error <= b.spread(half_steps, *there)).all())
        elif is_rounding:
            nearest = first.astype(NUMPY_DTYPES[b.spec.dtype]).astype(np.float32)
            is_rounding = np.array_equal(nearest, second)
    return tally.difference(is_rounding=is_rounding)


def _sum_of_squares(values: Array) -> float:
    flat = values.reshape(-1)
    return float(np.einsum("i,i->", flat, flat))
