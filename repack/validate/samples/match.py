"""What one module's sample shows."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from repack.arrays import Array
from repack.validate.samples.pairs import Pair
from repack.validate.samples.sample import FEWEST_ROWS, WHOLE_GAIN, Sample

State = Literal["matches", "zero", "unrelated", "rescaled"]

ROTATION_ERROR = 0.05


@dataclass(eq=False)
class ModuleMatch:
    pair: Pair
    state: State
    error: float
    noise: float
    size: int
    """How many weights were sampled."""

    sketches: tuple[Array, Array]
    part: str = ""
    """Where it is in that state, if not everywhere."""

    gain: float | None = None
    """The factor that it is off by, if one factor tells it."""

    partner: str | None = None
    """A module that it was smoothed with. Either of the two may be the one at fault."""

    is_rotated: bool = False
    """Its rows are unrelated to the base's, and have the same lengths and angles."""

    rounds_base: bool | None = None
    """Whether its codes were rounded from the base's very weights, if the sample tells."""

    @property
    def name(self) -> str:
        return self.pair.name

    @property
    def is_related(self) -> bool:
        return self.state in ("matches", "rescaled")


def match_module(pair: Pair, sample: Sample) -> ModuleMatch:
    match = ModuleMatch(
        pair,
        "matches",
        sample.error,
        sample.freely_scaled.noise,
        sample.ours.size,
        sample.sketches(),
    )
    if sample.is_zero:
        return replace(match, state="zero")
    if not np.isfinite(sample.ours).all() and np.isfinite(sample.theirs).all():
        return replace(match, state="unrelated")
    rows, blocks = sample.unrelated_parts(0), sample.unrelated_parts(1)
    if sample.is_unrelated or rows.sum() >= FEWEST_ROWS or blocks.any():
        part, is_rotated = _describe_part(sample, rows, blocks), sample.gram_error < ROTATION_ERROR
        return replace(match, state="unrelated", part=part, is_rotated=is_rotated)
    rows, blocks = sample.zero_parts(0), sample.zero_parts(1)
    if rows.sum() >= FEWEST_ROWS or blocks.any():
        return replace(match, state="zero", part=_describe_part(sample, rows, blocks))
    if sample.has_right_size:
        return match
    gain = np.median(sample.row_gains, keepdims=True)
    is_uniform = sample.expecting(gain).has_right_size and not _varies(sample.column_gains)
    return replace(match, state="rescaled", gain=gain.item() if is_uniform else None)


def _describe_part(sample: Sample, rows: Array, blocks: Array) -> str:
    """Nothing if it is the whole module."""
    if blocks.any() and not blocks.all() and (rows.all() or not rows.any()):
        return f"{blocks.sum()} of {len(blocks)} blocks of columns"
    if rows.any() and rows.mean() < 0.9:
        first, last = sample.rows[rows][[0, -1]]
        return f"{rows.sum()} of {len(rows)} sampled rows, between {first:,} and {last:,}"
    return ""


def _varies(gains: Array) -> bool:
    """Whether these are the factors of smoothing, and not one factor with noise."""
    low, high = np.quantile(np.log(gains), [0.1, 0.9])
    return bool(high - low > 2 * np.log(WHOLE_GAIN))
