"""Regular expressions from a config, which may be hostile, matched within a time limit."""

import time
from collections.abc import Sequence
from math import prod

import regex

from repack import limits
from repack.errors import CheckpointError

SECONDS_PER_MATCH = 20e-6
MOST_REPEATS = 100_000  # the regex package unrolls counted repeats when it compiles them


class Patterns:
    """Patterns that match at the start of a name, as `re.match` does."""

    def __init__(self, sources: Sequence[str]) -> None:
        if len(sources) > limits.PATTERNS:
            raise CheckpointError(f"it has more patterns than the limit of {limits.PATTERNS:,}")
        self._sources = sources
        self._compiled = [_compile(source) for source in sources]
        self._seconds_left = limits.PATTERN_SECONDS

    def first_match(self, name: str) -> int | None:
        """The position of the first pattern that matches."""
        if not self._compiled:
            return None
        start = time.thread_time()
        try:
            for position, pattern in enumerate(self._compiled):
                self._seconds_left += SECONDS_PER_MATCH
                try:
                    if pattern.match(name, timeout=max(self._seconds_left, 0)):
                        return position
                except TimeoutError:
                    raise CheckpointError(
                        f"the pattern {self._sources[position]!r} takes too long to match"
                    ) from None
            return None
        finally:
            spent = time.thread_time() - start
            self._seconds_left = min(self._seconds_left - spent, limits.PATTERN_SECONDS)


def _compile(source: str) -> regex.Pattern[str]:
    if len(source) > limits.PATTERN_LENGTH:
        raise CheckpointError(f"a pattern is longer than {limits.PATTERN_LENGTH:,} characters")
    if prod(max(int(n), 1) for n in regex.findall(r"\{\s*(\d+)", source)) > MOST_REPEATS:
        raise CheckpointError(f"the pattern {source!r} repeats more than {MOST_REPEATS:,} times")
    try:
        return regex.compile(source)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise CheckpointError(f"{source!r} is not a valid pattern: {error}") from None
