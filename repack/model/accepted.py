"""The values that a reader takes for a setting, and the one that another can only have meant."""

import json
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from repack import wording

KINDS: dict[str, object] = {
    "null": None,
    "true or false": True,
    "a whole number": 1,
    "a number from 0.0 to 1.0": 0.5,
    "a whole number with a decimal point": 2.0,
    "a number with a decimal point": 2.5,
    "a number as text": "2",
    "true or false as text": "true",
    "text": "some words",
    "an object": {},
    "a list": [],
}
"""The kinds of JSON value that the readers tell apart, each with the sample that is tried."""

_IMPLIED = {
    "a number with a decimal point": (
        "a number from 0.0 to 1.0",
        "a whole number with a decimal point",
    ),
    "a whole number": ("a whole number with a decimal point", "a number as text"),
    "true or false": ("true or false as text",),
    "text": ("a number as text", "true or false as text"),
}


class Accepted(msgspec.Struct, frozen=True):
    """The values that a reader takes for one setting."""

    kinds: tuple[str, ...]
    items: tuple[str, ...] = ()
    """The kinds that a list may hold."""

    words: tuple[str, ...] = ()
    """Texts that are taken though text in general is not."""

    def takes(self, value: object) -> bool:
        if isinstance(value, list) and not all(kind_of(item) in self.items for item in value):
            return False
        return self.takes_kind(value)

    def takes_kind(self, value: object) -> bool:
        """Whatever it may hold."""
        return kind_of(value) in self.kinds or value in self.words

    def __str__(self) -> str:
        implied = {kind for wider in self.kinds for kind in _IMPLIED.get(wider, ())}
        kinds = [kind for kind in self.kinds if kind not in implied]
        if "a list" in kinds and 0 < len(self.items) < len(KINDS):
            kinds[kinds.index("a list")] = f"a list in which each is {Accepted(self.items)}"
        return wording.listing([*map(repr, self.words), *kinds], "or")


def kind_of(value: object) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return "true or false"
        case int():
            return "a whole number"
        case float() if 0 <= value <= 1:
            return "a number from 0.0 to 1.0"
        case float() if value.is_integer():
            return "a whole number with a decimal point"
        case float():
            return "a number with a decimal point"
        case {"__float__": "Infinity" | "-Infinity" | "NaN"}:  # as transformers writes those
            return "a number with a decimal point"
        case str() if value.isdecimal():
            return "a number as text"
        case str():
            return "true or false as text" if value.lower() in ("true", "false") else "text"
    return "a list" if isinstance(value, list | tuple) else "an object"


def must_be(path: tuple[str, ...], value: object, accepted: Accepted) -> str:
    return f"{'.'.join(path)} must be {accepted}, not {json.dumps(value):.40}"


def respellings(value: object, accepted: Accepted) -> list[object]:
    """The same value as the reader wants it written, such as 512 for 512.0. At most one."""
    return [other for other in _spellings(value) if accepted.takes(other)][:1]


def _spellings(value: object) -> Iterator[object]:
    if isinstance(value, str) and value.isascii():
        yield value.lower()
        with suppress(msgspec.DecodeError):
            value = msgspec.json.decode(value.lower(), type=bool | int | float)
            yield value
    if type(value) is float and value.is_integer():
        yield int(value)
    if type(value) is int and abs(value) < 1 << 53:
        yield float(value)
        if value in (0, 1):
            yield bool(value)
