"""From each token's numbers to the probe's figures."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from repack.checkpoint.tensor import Array
from repack.runtime.scoring import Predictions, Window
from repack.runtime.tokenizer import Tokenizer
from repack.validate.probe.result import Comparison, Guesses, Score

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


def compare(predictions: Sequence[Predictions], layers: dict[str, float]) -> Comparison:
    """`layers` has each layer's relative error against the base."""
    losses, guesses, base_losses, base_guesses, kl = map(
        np.concatenate, zip(*predictions, strict=True)
    )
    with np.errstate(all="ignore"):
        log_ratio, log_error = _mean_and_error(losses - base_losses)  # paired, so the text cancels
        ratio = float(np.exp(log_ratio))
        median, p99, most = np.percentile(kl, [50, 99, 100]).tolist()
        steps = np.diff([0, *layers.values()])
    return Comparison(
        *_mean_and_error(kl),
        median,
        p99,
        most,
        *_mean_and_error(guesses == base_guesses),
        ratio,
        ratio * log_error,
        list(layers)[steps.argmax()] if steps.any() else None,
    )


def _mean_and_error(values: Array) -> tuple[float, float]:
    values = values.astype(np.float64)
    with np.errstate(all="ignore"):
        return float(values.mean()), float(values.std() / np.sqrt(max(len(values) - 1, 1)))
