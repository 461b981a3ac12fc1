"""Cuts text into the windows of tokens that are scored, within a budget."""

from collections.abc import Sequence

from repack.errors import CheckpointError
from repack.runtime.runtime import Runtime
from repack.runtime.scoring import Window
from repack.runtime.tokenizer import Tokenizer
from repack.validate.probe.text import (
    CHAT_PASSAGE,
    LONG_PASSAGE,
    UNLIKELY_SENTENCE,
    USUAL_BITS_PER_BYTE,
    read_passage,
)

WINDOW_TOKENS = 2048
FEWEST_DEFAULT_TOKENS = 256
PASSAGE_TOKENS = FEWEST_DEFAULT_TOKENS // len(USUAL_BITS_PER_BYTE)
"""Fewer than this of a passage say too little."""

BUDGET_SECONDS = 90
CHARACTERS_PER_TOKEN = 32  # at most, for deciding how much of a long file to tokenize


def default_budget(seconds_per_token: float) -> int:
    return max(FEWEST_DEFAULT_TOKENS, int(BUDGET_SECONDS / seconds_per_token))


def window_length(runtimes: Sequence[Runtime]) -> int:
    return min(WINDOW_TOKENS, *(runtime.longest_input or WINDOW_TOKENS for runtime in runtimes))


def own_windows(
    tokenizer: Tokenizer, budget: int, length: int, notes: list[str], least_long: int = 0
) -> dict[str, Window]:
    """The start of each passage. A budget that cannot cover them all leaves out the last.

    The long passage gets `least_long` tokens, if need be on top of the budget.
    """
    whole: dict[str, Window] = {}
    for name in USUAL_BITS_PER_BYTE:
        text, context = read_passage(name), tokenizer.prefix
        if name == CHAT_PASSAGE:
            question, _, text = text.partition("\n\n")
            context = chat_context(tokenizer, question, notes) or context
        window = _window(context, tokenizer.encode(text), length)
        if window.scored and len(whole) < max(1, budget // PASSAGE_TOKENS):
            whole[name] = window
    shares = share_out(budget, [len(window.scored) for window in whole.values()])
    least = {LONG_PASSAGE: least_long}
    return {
        name: Window(window.ids[: window.start + max(share, least.get(name, 0))], window.start)
        for (name, window), share in zip(whole.items(), shares, strict=True)
    }


def repeated_window(tokenizer: Tokenizer) -> Window:
    """A few tokens twice over, as long in all as the shortest passage."""
    ids = tokenizer.encode(UNLIKELY_SENTENCE)[: PASSAGE_TOKENS // 2]
    return Window(tokenizer.prefix + ids + ids, len(tokenizer.prefix) + 1)


def chat_context(tokenizer: Tokenizer, question: str, notes: list[str]) -> list[int] | None:
    try:
        return tokenizer.chat_prompt(question)
    except CheckpointError as error:
        if (note := f"Probed without a chat template, as {error}") not in notes:
            notes.append(note)
        return None


def user_windows(
    tokenizer: Tokenizer, text: str, budget: int, length: int
) -> tuple[list[Window], bool]:
    """Consecutive windows, each with the tokenizer's own prefix, and whether they hold it all."""
    taken = text[: budget * CHARACTERS_PER_TOKEN]
    ids, step = tokenizer.encode(taken), max(1, length - len(tokenizer.prefix))
    windows, left, position = [], budget, 0
    while left and position < len(ids):
        room = min(length, max(len(tokenizer.prefix), 1) + left)
        window = _window(tokenizer.prefix, ids[position : position + step], room)
        windows += [window] if window.scored else []
        left -= len(window.scored)
        position += max(1, len(window.ids) - len(tokenizer.prefix))
    return windows, position >= len(ids) and len(taken) == len(text)


def share_out(total: int, wanted: Sequence[int]) -> list[int]:
    """Equal shares, with what the short ones do not need going to the long ones."""
    shares = [0] * len(wanted)
    for served, place in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[place] = min(wanted[place], total // (len(wanted) - served))
        total -= shares[place]
    return shares


def _window(context: list[int], ids: list[int], length: int) -> Window:
    return Window((context + ids)[:length], max(len(context), 1))
