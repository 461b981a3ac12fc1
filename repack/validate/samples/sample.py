"""The same weights of a module and of its base, and how alike they are.

Rounding keeps the signs of large weights, and so does smoothing, which multiplies rows and columns
by positive factors. Signs therefore tell whether these are the same weights, and gains whether
they have the right size.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from repack.arrays import Array

COLUMN_BLOCKS = 16
MEDIAN_COLUMNS = 256
SKETCH_WEIGHTS = 2048
FEWEST_ROWS = 2
"""One row proves nothing: GPTQ can ruin the one that holds a model's largest weight."""

FEWEST_SIGNS = 24
RELATED_SIGNS = 0.75
"""Halfway between chance and a perfect copy."""

RELATED_COSINE = 0.7
TINY = np.float32(1e-30)

FAINT_SHARE = 0.3
"""A row of the base that is smaller than this, beside the larger ones, may round to zeros."""

DEAD_SHARE = 0.03
DEAD_SIZE = 1e-5
"""Training leaves some rows and experts so small that no scale holds them."""

OUTLIER_SIZE = 12
"""Times its row's median. Quantizers clip such weights, and one could outweigh all the rest."""

ARITHMETIC_ERROR = 0.008
"""Quantizers divide in bfloat16, by scales that are stored in it."""

SUBNORMAL_ERROR = 1e-6  # of a float16 scale, times a code

WHOLE_GAIN = 1.1
PART_GAIN = 1.35


@dataclass(frozen=True, eq=False)
class Sample:
    ours: Array
    theirs: Array
    rows: Array
    columns: Array
    steps: Array | None = None
    """The distance to the next code, at each weight. It is infinite where one was clipped."""

    def expecting(self, factors: Array) -> "Sample":
        """With the base's weights multiplied as smoothing would have."""
        return replace(self, theirs=self.theirs * factors)

    def with_rows(self, kept: Array) -> "Sample":
        steps = None if self.steps is None else self.steps[kept]
        return Sample(self.ours[kept], self.theirs[kept], self.rows[kept], self.columns, steps)

    @cached_property
    def error(self) -> float:
        return relative_error(self.ours, self.theirs)

    @property
    def distance(self) -> float:
        return float(np.linalg.norm(self.ours - self.theirs))

    @property
    def agreement(self) -> float:
        """The share of large weights that have the base's sign, of those that are not zero."""
        agreeing, signed, _ = self._sign_counts
        return float(agreeing.sum() / signed.sum()) if signed.any() else 1.0

    @property
    def is_zero(self) -> bool:
        return not self.ours.any() and bool(np.abs(self.theirs).max() > DEAD_SIZE)

    @property
    def is_unrelated(self) -> bool:
        return self._sign_counts[1].sum() >= FEWEST_SIGNS and self.agreement < RELATED_SIGNS

    @property
    def related_rows(self) -> Array:
        """Those that follow the base's closely enough for their gains to mean something."""
        return _cosines(self._products, axis=1) > RELATED_COSINE

    @property
    def related_columns(self) -> Array:
        return _cosines(self._products, axis=0) > RELATED_COSINE

    def unrelated_parts(self, axis: int) -> Array:
        """For each row, or for each block of columns."""
        agreeing, signed, _ = (self._by_part(count, axis) for count in self._sign_counts)
        unrelated: Array = (signed >= FEWEST_SIGNS) & (agreeing < RELATED_SIGNS * signed)
        return unrelated

    def zero_parts(self, axis: int) -> Array:
        _, signed, large = (self._by_part(count, axis) for count in self._sign_counts)
        zero: Array = (large >= FEWEST_SIGNS) & (signed == 0) & self._parts_above(FAINT_SHARE, axis)
        return zero

    @cached_property
    def row_gains(self) -> Array:
        return _gains(self._products, axis=1)

    @cached_property
    def column_gains(self) -> Array:
        """Each row has an equal say, or one large row would decide."""
        sizes = np.square(self.theirs).mean(axis=1, keepdims=True) + TINY
        return _gains([each / sizes for each in self._products], axis=0)

    @cached_property
    def has_right_size(self) -> bool:
        rows, blocks = self._sure_gains(0), self._sure_gains(1)
        if rows.size and abs(np.log(np.median(rows))) > np.log(WHOLE_GAIN):
            return False
        wrong_rows, wrong_blocks = (np.abs(np.log(g)) > np.log(PART_GAIN) for g in (rows, blocks))
        return wrong_rows.sum() < FEWEST_ROWS and not wrong_blocks.any()

    @cached_property
    def freely_scaled(self) -> "Sample":
        """With whatever factors for the rows and the columns fit best."""
        fitted = self.expecting(self.column_gains)
        fitted = fitted.expecting(fitted.row_gains[:, None])
        return fitted.expecting(fitted.column_gains)

    @property
    def noise(self) -> float:
        """How far the worse tenth of weights has moved: in steps, or else beside its row's size."""
        unit = np.sqrt(np.square(self.theirs).mean(axis=1, keepdims=True))
        moved = np.abs(self.ours - self.theirs) / (unit if self.steps is None else self.steps)
        moved = moved[np.isfinite(moved)]
        return float(np.quantile(moved, 0.9)) if moved.size else 0.0

    @cached_property
    def misrounded(self) -> Array:
        """Which weights are not the code nearest to the base's."""
        allowed = ARITHMETIC_ERROR * np.abs(self.theirs) + SUBNORMAL_ERROR
        if self.steps is not None:
            allowed += self.steps / 2
        return np.asarray(np.abs(self.ours - self.theirs) > allowed)

    @property
    def gram_error(self) -> float:
        """How far the rows' lengths and angles have moved. A rotation keeps them."""
        return relative_error(self.ours @ self.ours.T, self.theirs @ self.theirs.T)

    def sketches(self) -> tuple[Array, Array]:
        """A few signs of each side, by which a misplaced module is found among the base's."""
        stride = max(1, self.ours.size // SKETCH_WEIGHTS) | 1
        ours, theirs = (np.sign(each.reshape(-1)[::stride]) for each in (self.ours, self.theirs))
        return np.nan_to_num(ours).astype(np.int8), np.nan_to_num(theirs).astype(np.int8)

    @cached_property
    def _row_medians(self) -> Array:
        sizes = np.abs(self.theirs[:, :: max(1, self.theirs.shape[1] // MEDIAN_COLUMNS) | 1])
        return np.sort(sizes, axis=1)[:, (sizes.shape[1] - 1) // 2, None]

    @cached_property
    def _sign_counts(self) -> tuple[Array, Array, Array]:
        large = np.abs(self.theirs) > self._row_medians
        signed = large & (self.ours != 0)
        return signed & (np.sign(self.ours) == np.sign(self.theirs)), signed, large

    @cached_property
    def _products(self) -> list[Array]:
        return [np.square(self.ours), self.ours * self.theirs, np.square(self.theirs)]

    def _by_part(self, values: Array, axis: int) -> Array:
        sums: Array = values.sum(axis=1 - axis)
        if axis == 0:
            return sums
        blocks = max(1, min(COLUMN_BLOCKS, len(sums) // 16))
        return np.add.reduceat(sums, np.arange(blocks) * len(sums) // blocks)

    def _parts_above(self, share: float, axis: int) -> Array:
        weights = self._by_part(np.ones_like(self.theirs), axis)
        sizes = np.sqrt(self._by_part(self._products[2], axis) / weights)
        larger = np.sort(sizes)[int(0.8 * (len(sizes) - 1))]
        above: Array = sizes > max(share * larger, DEAD_SIZE)
        return above

    def _sure_gains(self, axis: int) -> Array:
        """The gain nearest to 1 that each part allows. Noise and pruning widen what it allows."""
        is_usual = (np.abs(self.theirs) < OUTLIER_SIZE * self._row_medians) | (
            self._row_medians == 0
        )
        ours, both, theirs = (self._by_part(each * is_usual, axis) for each in self._products)
        gains = np.clip(1, both / theirs, ours / both)
        sure: Array = gains[(both > 0) & np.isfinite(gains) & self._parts_above(DEAD_SHARE, axis)]
        return sure


def relative_error(ours: Array, theirs: Array) -> float:
    difference, size = np.linalg.norm(ours - theirs), np.linalg.norm(theirs)
    return float(difference / size) if size else float(difference > 0)


def _cosines(products: list[Array], axis: int) -> Array:
    ours, both, theirs = (each.sum(axis=axis) for each in products)
    return np.asarray(both / (np.sqrt(ours) * np.sqrt(theirs)))


def _gains(products: list[Array], axis: int) -> Array:
    _, both, theirs = (each.sum(axis=axis) for each in products)
    gains = both / theirs
    return np.where(np.isfinite(gains) & (gains > 0), gains, 1).astype(np.float32)
