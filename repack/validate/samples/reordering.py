"""Finds the base's weights in another order: channels that `fix` sorted, or mispacked codes."""

import numpy as np

from repack.arrays import Array
from repack.validate.samples.pairs import Pair
from repack.validate.samples.sample import TINY, Sample
from repack.validate.samples.sampling import Sampling, read_sample

WORD_CODES = 8
SAME_SIGNS = 0.6
"""As a correlation."""


def in_base_order(
    samples: dict[Pair, Sample], output: Pair, sampling: Sampling
) -> dict[Pair, Sample]:
    """New samples of the block, or none if its channels have not all moved together.

    The output's columns suggest where each channel went, and the rows that feed them confirm it.
    """
    width, last = output.shape[1], samples[output]
    feeders = [p for p in samples if p is not output and p.shape[0] in (width, 2 * width)]
    has_moved = all(samples[pair].is_unrelated for pair in (output, *feeders))
    if not (feeders and has_moved) or sampling.ours_is_remote or len(last.columns) < width:
        return {}
    sizes = np.linalg.norm(last.theirs, axis=1, keepdims=True) + TINY
    ours, theirs = last.ours / sizes, last.theirs / sizes
    ours = np.nan_to_num(ours / np.linalg.norm(ours, axis=0))

    def places(channels: Array) -> Array:
        return np.asarray((theirs[:, channels].T @ ours).argmax(axis=1))

    moved = {}
    for pair in feeders:
        half, channels = np.divmod(samples[pair].rows, width)
        moved[pair] = sampling.take(pair, our_rows=pair.our_rows(half * width + places(channels)))
    confirmed = [each.rows[each.related_rows] % width for each in moved.values()]
    if not any(
        2 * len(found) > len(samples[p].rows) for p, found in zip(moved, confirmed, strict=True)
    ):
        return {}
    channels = np.unique(np.concatenate(confirmed))
    moved = {p: each.with_rows(np.isin(each.rows % width, channels)) for p, each in moved.items()}
    steps = None if last.steps is None else last.steps[:, places(channels)]
    columns = last.ours[:, places(channels)], last.theirs[:, channels]
    return moved | {output: Sample(*columns, last.rows, channels, steps)}


def is_mispacked(pair: Pair, sampling: Sampling) -> bool:
    """Whether each place in a word of codes follows some place of the base's, or its negative."""
    columns = sampling.positions(pair)[1]
    if min(pair.shape) < WORD_CODES:
        return False
    sample = read_sample(
        pair, np.arange(WORD_CODES), columns[: len(columns) // WORD_CODES * WORD_CODES]
    )
    ours, theirs = (np.sign(np.nan_to_num(each)) for each in (sample.ours, sample.theirs))
    along_rows = ours.T, theirs.T
    along_columns = ours.reshape(-1, WORD_CODES), theirs.reshape(-1, WORD_CODES)
    for first, second in (along_rows, along_columns):
        correlations = (first.T @ second) / np.maximum(np.abs(first).T @ np.abs(second), 1)
        if np.median(np.abs(correlations).max(axis=0)) > SAME_SIGNS:
            return True
    return False
