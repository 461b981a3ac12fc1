"""Tells output that is stuck from output that merely repeats itself a little."""

from repack.validate.probe.result import Completion

FEWEST_CHARACTERS = 16
REPEATS = 3


def is_looping(sample: Completion) -> bool:
    """Whether all but the start of the output is one piece, said again and again."""
    tail = sample.output[len(sample.output) // 4 :]
    return not sample.finished and _repeats(tail, REPEATS)


def is_stuck(sample: Completion) -> bool:
    """Whether the output is one token from its start. A server hides special ones."""
    if sample.output.isspace():  # small healthy models do run into blank lines
        return False
    return not sample.finished and (not sample.output or _repeats(sample.output[1:], 12))


def _repeats(text: str, times: int) -> bool:
    periods = range(1, len(text) // times + 1)
    return len(text) >= FEWEST_CHARACTERS and any(text[p:] == text[:-p] for p in periods)
