"""The text that the probe scores: its own passages, or the user's file."""

import os
import zlib
from pathlib import Path
from typing import NamedTuple

from repack.errors import UsageError

TEXT_CHARACTERS = 50_000_000

USUAL_BITS_PER_BYTE = {
    "english": 0.9,
    "chat": 0.8,
    "code": 0.65,
    "arithmetic": 0.85,
    "spanish": 1.0,
    "french": 1.0,
    "russian": 0.7,
    "chinese": 1.05,
}
"""Each passage, and what it costs a small model that knows its kind. See docs/probe.md."""

LONG_PASSAGE = "english"
CHAT_PASSAGE = "chat"
UNLIKELY_SENTENCE = (
    "Purple lanterns rarely argue with seventeen quiet mountains about cheese or glass."
)
"""Hard to predict the first time, and nearly free the second."""

ZLIB_TO_MODEL = 3  # zlib spends about three times a small model's bits on prose


class Prompt(NamedTuple):
    text: str
    is_chat: bool = False


SHOWN_PROMPT = Prompt("The capital of France is")
SAMPLED_PROMPTS = (
    Prompt("Once upon a time, there was"),
    Prompt("def is_prime(n):"),
    Prompt("What is a good way to learn a language?", is_chat=True),
)
SAMPLE_TOKENS = 32
TEMPERATURE = 0.7
"""Greedy decoding sends small healthy models into loops, so loops are judged on sampled text."""


def read_passage(name: str) -> str:
    return (Path(__file__).parent / "passages" / f"{name}.txt").read_text("utf-8").strip()


def read_user_text(path: str | os.PathLike[str]) -> str:
    """The same text, with or without a byte order mark, and whatever its line ends."""
    option = f"--text {os.fspath(path)}"
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(TEXT_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"{option}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{option}: it is not UTF-8. Save it as plain UTF-8 text") from None
    if len(text) > TEXT_CHARACTERS:
        raise UsageError(f"{option}: over the limit of {TEXT_CHARACTERS:,} characters")
    if "\0" in text:
        raise UsageError(f"{option}: it holds NUL characters. Save it as plain UTF-8 text")
    if not text.strip():
        raise UsageError(f"{option}: it holds no text")
    return text


def usual_bits_per_byte(text: str) -> float:
    """A low guess for unknown text, so that easy text cannot clear a damaged model."""
    content = text.encode()
    return min(1.0, 8 * len(zlib.compress(content)) / max(len(content), 1) / ZLIB_TO_MODEL)
