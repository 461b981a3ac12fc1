"""Regular expressions and globs from a config, which may be hostile, matched in bounded time."""

import fnmatch
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from typing import TYPE_CHECKING

from repack import limits
from repack.errors import CheckpointError

if TYPE_CHECKING:
    import regex

SECONDS_PER_MATCH = 20e-6
MOST_CHARACTERS = 256 << 10
MOST_REPEATS = 100_000  # the regex package unrolls counted repeats when it compiles them
_IN_A_LAYER = re.compile(r"(.*?\\\.)(\d+)(\\\..*)")
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_WILDCARD = re.compile(r"[*?\[]")


class Patterns:
    """Patterns that match at the start of a name, as `re.match` does."""

    def __init__(self, sources: Sequence[str]) -> None:
        if len(sources) > limits.PATTERNS:
            raise CheckpointError(f"it has more patterns than the limit of {limits.PATTERNS:,}")
        if sum(map(len, sources)) > MOST_CHARACTERS:
            raise CheckpointError(f"its patterns are longer than {MOST_CHARACTERS:,} characters")
        if sum(map(_repeats, sources)) > MOST_REPEATS:
            worst = max(sources, key=_repeats)
            raise CheckpointError(
                f"with the rest, {worst!r:.200} repeats more than {MOST_REPEATS:,} times"
            )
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


class Globs:
    """Shell patterns that match a whole name or, if `anywhere`, are plain text within it.

    Lists name thousands of modules, so each name is tried only on the entries of its own layer.
    """

    def __init__(self, entries: Sequence[str], *, anywhere: bool = False) -> None:
        self._names: set[str] = set()
        self._globs = set(filter(_WILDCARD.search, entries))
        self._by_layer: dict[str | None, list[tuple[int, str]]] = defaultdict(list)
        for position, entry in enumerate(entries):
            if len(entry) > limits.PATTERN_LENGTH:
                raise CheckpointError(
                    f"a pattern is longer than {limits.PATTERN_LENGTH:,} characters"
                )
            if anywhere or entry in self._globs:
                number = None if "[" in entry else _LAYER_NUMBER.search(entry)
                self._by_layer[number[0] if number else None].append((position, entry))
            else:
                self._names.add(entry)
        if any(len(entries) > limits.PATTERNS for entries in self._by_layer.values()):
            raise CheckpointError(f"it has more patterns than the limit of {limits.PATTERNS:,}")

    def first_match(self, names: Iterable[str]) -> str | None:
        """The entry that is one of the names, or else the first that matches one."""
        for name in names:
            if name in self._names:
                return name
            matches = [
                (position, entry)
                for layer in (None, *_LAYER_NUMBER.findall(name))
                for position, entry in self._by_layer.get(layer, ())
                if (fnmatch.fnmatchcase(name, entry) if entry in self._globs else entry in name)
            ]
            if matches:
                return min(matches)[1]
        return None


def merge_layers(patterns: Iterable[str]) -> list[str]:
    """One pattern for all that differ only in their layer. Loaders try each on every module."""
    layers: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    others: dict[str, None] = {}
    for pattern in patterns:
        if found := _IN_A_LAYER.fullmatch(pattern):
            layers[found[1], found[3]][found[2]] = None
        else:
            others[pattern] = None
    return [*others, *(f"{a}({'|'.join(numbers)}){b}" for (a, b), numbers in layers.items())]


def _repeats(source: str) -> int:
    counts = re.findall(r"\{\s*0*(\d{1,9})", source[: limits.PATTERN_LENGTH])
    return prod(max(int(count), 1) for count in counts)


def _compile(source: str) -> "regex.Pattern[str]":
    import regex  # it has a time-out, unlike `re`, and most configs need not import it

    if len(source) > limits.PATTERN_LENGTH:
        raise CheckpointError(f"a pattern is longer than {limits.PATTERN_LENGTH:,} characters")
    try:
        return regex.compile(source)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise CheckpointError(f"{source!r} is not a valid pattern: {error}") from None
