"""Reads the same weights from a module and from its base."""

from dataclasses import dataclass

import numpy as np

from repack.checkpoint.tensor import Array
from repack.validate.samples.bands import Bands, is_stored_by_columns, read_rows
from repack.validate.samples.pairs import Pair
from repack.validate.samples.sample import Sample


@dataclass(frozen=True)
class Sampling:
    bands: Bands
    ours_is_remote: bool
    theirs_is_remote: bool
    head_size: int

    def positions(self, pair: Pair) -> tuple[Array, Array]:
        sides = ((pair.ours, self.ours_is_remote), (pair.theirs, self.theirs_is_remote))
        is_banded = any(
            is_remote and is_stored_by_columns(side.weight()) for side, is_remote in sides
        )
        height, width = pair.shape
        rows = self.bands.rows(height, inner=pair.is_vocabulary)
        return rows, self.bands.columns(width) if is_banded else np.arange(width)

    def take(self, pair: Pair, our_rows: Array | None = None) -> Sample:
        rows, columns = self.positions(pair)
        our_rows = pair.our_rows(rows) if our_rows is None else our_rows
        weight, our_columns = pair.ours.weight(), pair.our_columns(columns)
        ours = read_rows(weight, our_rows)[:, our_columns]
        theirs = read_rows(pair.theirs.weight(), rows)[:, columns]
        steps = None
        if (scheme := weight.spec.encoding.weights) and scheme.type == "int":
            grid = np.abs(weight.factors[our_rows // scheme.tile(weight.spec.shape)[0]])
            steps = grid[:, weight.column_groups[our_columns]]
        return Sample(ours, theirs, rows, columns, steps)
