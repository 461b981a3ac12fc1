"""Whether a module's codes were rounded from the base's very weights, or only from similar ones.

Plain rounding takes the nearest code everywhere. GPTQ does so in the first column that it visits,
before it has any error to spread. Weights of another training run leave no such column.
"""

import numpy as np

from repack.validate.samples.pairs import Pair
from repack.validate.samples.sample import Sample
from repack.validate.samples.sampling import Sampling, read_sample

PLAIN_SHARE = 0.005
MOVED_SHARE = 0.04
"""Of weights that are not at the nearest code. Between these two, a sample proves nothing."""

ROWS_PER_BAND = 8
"""For each band of the first sample, this many more rows put its clean columns to the test."""

CHANCE = 0.01


def rounds_base(pair: Pair, sample: Sample, sampling: Sampling) -> bool | None:
    share, (height, width) = sample.misrounded.mean(), pair.shape
    if share < PLAIN_SHARE:
        return True
    if share < MOVED_SHARE or pair.encoding.sparsity or len(sample.columns) < width:
        return None
    clean, tested = sample.columns[~sample.misrounded.any(axis=0)], len(sample.rows)
    if clean.size and not sampling.bands.is_remote:
        tested = min(ROWS_PER_BAND * sampling.bands.count, height)
        rows = (height - tested) // 2 + np.arange(tested)
        clean = clean[~read_sample(pair, rows, clean).misrounded.any(axis=0)]
    if not clean.size:
        return False
    return True if width * (1 - share) ** tested < CHANCE else None
