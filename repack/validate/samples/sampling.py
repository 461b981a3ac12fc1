"""Reads the same weights from a module and from its base."""

from dataclasses import dataclass

import numpy as np

from repack.arrays import Array
from repack.formats.weight import Weight
from repack.validate.samples.bands import Bands, is_stored_by_columns, runs
from repack.validate.samples.pairs import Pair
from repack.validate.samples.sample import Sample

_FLOAT_CODES = {4: (1, 1.0, 6.0), 8: (3, 2.0**-6, 448.0)}
"""By their width: the bits of the mantissa, the least normal number and the largest."""


@dataclass(frozen=True)
class Sampling:
    bands: Bands
    ours_is_remote: bool
    theirs_is_remote: bool
    head_size: int
    has_offset_norms: bool
    """Whether norms may multiply by one plus their weight."""

    def positions(self, pair: Pair) -> tuple[Array, Array]:
        sides = ((pair.ours, self.ours_is_remote), (pair.theirs, self.theirs_is_remote))
        is_banded = any(
            is_remote and is_stored_by_columns(side.weight()) for side, is_remote in sides
        )
        height, width = pair.shape
        rows = self.bands.rows(height, inner=pair.is_outside_layers)
        return rows, self.bands.columns(width) if is_banded else np.arange(width)

    def take(self, pair: Pair, our_rows: Array | None = None) -> Sample:
        return read_sample(pair, *self.positions(pair), our_rows)


def read_sample(pair: Pair, rows: Array, columns: Array, our_rows: Array | None = None) -> Sample:
    our_rows = pair.our_rows(rows) if our_rows is None else our_rows
    weight, our_columns = pair.ours.weight(), pair.our_columns(columns)
    ours = _values(weight, our_rows, our_columns)
    theirs = _values(pair.theirs.weight(), rows, columns)
    steps = _steps(weight, our_rows, our_columns, ours) if pair.encoding.weights else None
    return Sample(ours, theirs, rows, columns, steps)


def _values(weight: Weight, rows: Array, columns: Array) -> Array:
    return np.concatenate([weight.values(run) for run in runs(rows)]).take(columns, axis=1)


def _steps(weight: Weight, rows: Array, columns: Array, values: Array) -> Array:
    scheme = weight.spec.scheme
    bands, groups = rows // scheme.tile(weight.spec.shape)[0], weight.column_groups[columns]
    factors = weight.multipliers(weight.scales[bands]).take(groups, axis=1)
    codes, steps = values / factors, np.abs(factors)
    if scheme.type == "int":
        if weight.zero_points is not None:
            codes += weight.zero_points[bands].take(groups, axis=1) - np.float32(scheme.midpoint)
        is_clipped = np.abs(codes) > scheme.midpoint - 1.5
    else:
        mantissa, least, largest = _FLOAT_CODES[scheme.bits]
        sizes = np.abs(codes) * np.float32(1.001)  # a power of two must not fall just short
        steps *= np.exp2(np.floor(np.log2(np.maximum(sizes, least))) - mantissa)
        is_clipped = sizes > largest
    return np.where(is_clipped, np.float32(np.inf), steps)
