"""How far apart two weights are, on their decoded values."""

from dataclasses import dataclass
from itertools import product
from math import isfinite, sqrt

import numpy as np

from repack.arrays import Array
from repack.formats.coded import coded_range
from repack.formats.weight import Weight
from repack.rewrite.proof.exact import has_plain_padding, is_padded_with_zeros
from repack.rewrite.proof.pairing import Pairing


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
class ErrorTally:
    squared_error: float = 0.0
    squared_size: float = 0.0
    largest: float = 0.0

    def add(self, first: Array, second: Array) -> None:
        with np.errstate(all="ignore"):
            error = np.abs(first - second)
            self.count(_sum_of_squares(error), _sum_of_squares(first), error.max(initial=0))

    def count(self, squared_error: float, squared_size: float, largest: float) -> None:
        self.squared_error += squared_error
        self.squared_size += squared_size
        self.largest = float(np.maximum(self.largest, largest))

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
    from repack.formats import kernels

    tally, is_rounding = ErrorTally(), has_plain_padding(b, rows, columns)
    guide = a if a.column_major else b
    for (row_span, down), (span, across) in product(rows.spans, columns.spans):
        for band in guide.bands(row_span, 1):
            there = coded_range(
                b,
                slice(band.start + down, band.stop + down),
                slice(span.start + across, span.stop + across),
            )
            *errors, is_nearest = kernels.measure(coded_range(a, band, span), there)
            tally.count(*errors)
            is_rounding &= is_nearest
    return tally.difference(is_rounding=is_rounding)


def _sum_of_squares(values: Array) -> float:
    flat = values.reshape(-1)
    return float(np.einsum("i,i->", flat, flat))
