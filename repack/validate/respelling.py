"""A setting whose value its reader does not take, and the value that it can only have meant."""

import json
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from repack.model.tables import Accepted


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
