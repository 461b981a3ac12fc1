"""From each token's numbers to the probe's figures."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from repack.arrays import Array
from repack.runtime.scoring import Predictions, Window
from repack.runtime.tokenizer import Tokenizer
from repack.validate.probe.result import Divergence, Guesses, Score

OPENING_TOKENS = 16
CUE_TOKENS = 2


def score_windows(
    tokenizer: Tokenizer, windows: Sequence[Window], losses: Sequence[Array]
) -> Score:
    length = tokenizer.byte_length
    nbytes = sum(length(window.ids) - length(window.ids[: window.start]) for window in windows)
    joined = np.concatenate(losses)
    return Score(len(joined), nbytes, *_mean_and_error(joined))


def repeat_cost(losses: Array) -> float:
    """From the losses of `repeated_window`, less the first tokens, which cue the repeat."""
    half = len(losses) // 2
    with np.errstate(all="ignore"):
        return float(losses[half + 1 + CUE_TOKENS :].sum() / losses[CUE_TOKENS:half].sum())


def summarize_guesses(tokenizer: Tokenizer, predictions: Sequence[Predictions]) -> Guesses:
    guesses = np.concatenate([each.guesses for each in predictions]).tolist()
    token, times = Counter(guesses).most_common(1)[0]
    opening = tokenizer.decode(guesses[:OPENING_TOKENS])
    return Guesses(tokenizer.decode([token]), times / len(guesses), opening)


def compare(
    predictions: Sequence[Predictions], lengths: Sequence[int], layers: dict[str, float]
) -> Divergence:
    """Each window counts for its whole length, however much of it was scored.

    `layers` has each layer's relative error against the base.
    """
    scored = np.array([len(each.losses) for each in predictions])
    weights = np.repeat(np.divide(lengths, scored), scored)
    losses, guesses, base_losses, base_guesses, kl = map(
        np.concatenate, zip(*predictions, strict=True)
    )
    with np.errstate(all="ignore"):
        log_ratio, log_error = _mean_and_error(losses - base_losses, weights)  # the text cancels
        ratio = float(np.exp(log_ratio))
        median, p99, most = np.percentile(kl, [50, 99, 100]).tolist()
        steps = np.nan_to_num(np.diff([0, *layers.values()]))
    # The last layers magnify an error that came earlier.
    jumps = (name for name, step in zip(layers, steps, strict=True) if step > steps.max() / 2 > 0)
    return Divergence(
        *_mean_and_error(kl, weights),
        median,
        p99,
        most,
        *_mean_and_error(guesses == base_guesses, weights),
        ratio,
        ratio * log_error,
        next(jumps, None),
    )


def _mean_and_error(values: Array, weights: Array | None = None) -> tuple[float, float]:
    weights = np.ones(len(values)) if weights is None else weights
    with np.errstate(all="ignore"):
        mean = np.average(values.astype(np.float64), weights=weights)
        spread = np.linalg.norm((values - mean) * weights) / weights.sum()
        return float(mean), float(spread * np.sqrt(len(values) / max(len(values) - 1, 1)))
