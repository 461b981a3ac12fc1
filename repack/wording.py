"""Small phrases that messages share."""

import re
from collections.abc import Iterable

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def listing(items: Iterable[object], last: str = "and", most: int = 6) -> str:
    """`a, b and c`, cut short after `most` items."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} {last} {words[-1]}"


def size(nbytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"


def name_pattern(name: str) -> str:
    """The name, with `*` for its layer and expert numbers."""
    return _INDEX.sub("*", name)


def module_families(names: Iterable[str]) -> dict[str, list[str]]:
    families: dict[str, list[str]] = {}
    for name in names:
        families.setdefault(name_pattern(name), []).append(name)
    return families


def module_patterns(names: Iterable[str]) -> list[str]:
    """The names, with those that share a pattern replaced by it."""
    families = module_families(names)
    return [members[0] if len(members) == 1 else key for key, members in families.items()]
