"""Small phrases that messages share."""

import re
from collections.abc import Iterable, Sequence

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")
_LAYER = re.compile(r".*?\.\d+\.")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def close_matches(typed: str, known: Iterable[str], most: int = 3) -> list[str]:
    import difflib

    return difflib.get_close_matches(typed[:40], known, most, cutoff=0.5)


def listing(items: Iterable[object], last: str = "and", most: int = 6) -> str:
    """`a, b and c`, cut short after `most` items."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} {last} {words[-1]}"


def and_more(names: Sequence[str]) -> str:
    """What to add to a sentence about the first of these."""
    return f" (and {len(names) - 1:,} more like it)" if len(names) > 1 else ""


def size(nbytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} B"


def name_pattern(name: str) -> str:
    """The name, with `*` for its layer and expert numbers."""
    return _INDEX.sub("*", name)


def layer_of(name: str) -> str:
    """The start of the name, up to its first number, or nothing outside the layers."""
    return match[0] if (match := _LAYER.match(name)) else ""


def module_families(names: Iterable[str]) -> dict[str, list[str]]:
    families: dict[str, list[str]] = {}
    for name in names:
        families.setdefault(name_pattern(name), []).append(name)
    return families


def module_patterns(names: Iterable[str]) -> list[str]:
    """The names, with those that share a pattern replaced by it."""
    families = module_families(names)
    return [members[0] if len(members) == 1 else key for key, members in families.items()]


def places(names: Iterable[str]) -> str:
    """Many modules in a few words, such as `model.layers.*.mlp.{gate,up}_proj`."""
    siblings: dict[tuple[str, str], list[str]] = {}
    for pattern in module_patterns(names):
        parent, dot, last = pattern.rpartition(".")
        stem = last.removesuffix("_proj")
        siblings.setdefault((parent + dot, last[len(stem) :]), []).append(stem)
    return listing(
        (
            start + (stems[0] if len(stems) == 1 else f"{{{','.join(stems)}}}") + end
            for (start, end), stems in siblings.items()
        ),
        most=3,
    )
