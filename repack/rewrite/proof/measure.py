"""How far apart two weights are, on their decoded values."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt

import numpy as np

from repack.checkpoint.tensor import NUMPY_DTYPES, Array
from repack.formats.weight import Weight, strips
from repack.rewrite.proof.exact import MOST_SPANS, is_padded_with_zeros
from repack.rewrite.proof.pairing import Pairing

HALF_STEP = 0.5001  # with room for float32's own rounding


@dataclass(frozen=True)
class Difference:
    reason: str
    relative_error: float | None = None
    """The norm of the difference over the norm of the first, where the two can be lined up."""

    largest_error: float | None = None
    is_rounding: bool = False
    """Every value of the second is the nearest to the first's that its encoding has."""


@dataclass
class Tally:
    squared_error: float = 0.0
    squared_size: float = 0.0
    largest: float = 0.0

    def add(self, first: Array, second: Array) -> Array:
        """Count in some values, and return the size of each error."""
        with np.errstate(all="ignore"):
            error: Array = np.abs(first - second)
            self.squared_error += _sum_of_squares(error)
            self.squared_size += _sum_of_squares(first)
        self.largest = float(np.maximum(self.largest, error.max(initial=0)))
        return error

    def difference(self, *, is_rounding: bool = False) -> Difference:
        relative = sqrt(self.squared_error / (self.squared_size or 1))
        reason = "values differ" if self.largest != 0 else "the same values in other codes"
        return Difference(reason, relative, self.largest, is_rounding)


def measure(a: Weight, b: Weight, rows: Pairing, columns: Pairing) -> Difference:
    if not is_padded_with_zeros(a, b, rows, columns):
        return Difference(
            f"shapes {list(a.spec.shape)} and {list(b.spec.shape)} differ by more than zeros"
        )
    tally, is_rounding = Tally(), True
    for first, band, span in _matching_values(a, b, rows, columns):
        second = b.values(band, span if isinstance(span, slice) else None)
        second = second if isinstance(span, slice) else second[:, span]
        error = tally.add(first, second)
        if is_rounding and b.spec.encoding.weights is None:
            nearest = first.astype(NUMPY_DTYPES[b.spec.dtype]).astype(np.float32)
            is_rounding = np.array_equal(nearest, second)
        elif is_rounding:
            steps = b.factors[
                band if len(b.factors) > 1 and b.spec.scheme.block_rows == 1 else slice(0, 1)
            ]
            is_rounding = bool((error <= HALF_STEP * np.abs(steps[:, b.column_groups[span]])).all())
    return tally.difference(is_rounding=is_rounding)


def _matching_values(
    a: Weight, b: Weight, rows: Pairing, columns: Pairing
) -> Iterator[tuple[Array, slice, slice | Array]]:
    """Pieces of `a`, each with the rows and columns of `b` that it matches."""
    if len(columns.spans) > MOST_SPANS:
        for rows_a, rows_b in rows.spans:
            for strip in strips(rows_a.stop - rows_a.start, 4 * a.spec.shape[1]):
                band_a, band_b = (_shifted(strip, side.start) for side in (rows_a, rows_b))
                yield a.values(band_a)[:, columns.a], band_b, columns.b
        return
    guide = a if a.column_major else b
    for rows_a, rows_b in rows.spans:
        for columns_a, columns_b in columns.spans:
            down, across = rows_b.start - rows_a.start, columns_b.start - columns_a.start
            for band, span in guide.tiles(rows_a, columns_a, 4):
                yield a.values(band, span), _shifted(band, down), _shifted(span, across)


def _shifted(span: slice, distance: int) -> slice:
    return slice(span.start + distance, span.stop + distance)


def _sum_of_squares(values: Array) -> float:
    flat = values.reshape(-1)
    return float(np.einsum("i,i->", flat, flat))
