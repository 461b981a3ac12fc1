"""The shapes of JSON that vLLM takes in each file, as found by trying values on it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from repack import wording
from repack.model.accepted import Accepted
from repack.model.tables import GeneratedTable

Place = tuple[str, ...]


class Shape(msgspec.Struct, frozen=True):
    accepted: Accepted | None = None
    """None if any kind of value will do."""

    empties: dict[str, bool] = {}
    """Whether it takes `0`, `false`, `""`, `[]` or `{}`, where their kind does not tell."""

    least: float | None = None
    most: float | None = None
    is_partly_known: bool = False
    """No sample has a value here, so one that was not tried may well be right."""

    keys: dict[str, "Shape"] = {}
    each: "Shape | None" = None
    """Of a list's entries."""

    values: "Shape | None" = None
    """Of an object whose keys are the user's own."""

    required: tuple[str, ...] = ()
    is_closed: bool = False
    """It refuses keys that it does not know."""


class Misfit(NamedTuple):
    place: Place
    fault: str
    is_certain: bool = True
    value: object = None
    accepted: Accepted | None = None
    """With `value`, if that is of the wrong kind."""


SHAPES = GeneratedTable(Path(__file__).with_name("shapes.json.gz"), Shape)
"""By the name of the file, or of the quantization method."""


def misfits(value: Any, shape: Shape, place: Place = ()) -> Iterator[Misfit]:
    is_taken = None if value else shape.empties.get(json.dumps(value))
    if is_taken is not None:
        if not is_taken:
            yield Misfit(place, f"must not be {json.dumps(value)}")
    elif shape.accepted and not shape.accepted.takes_kind(value):
        fault = f"must be {shape.accepted}, not {json.dumps(value):.40}"
        is_certain = not (shape.is_partly_known and value and isinstance(value, dict | list))
        yield Misfit(place, fault, is_certain, value, shape.accepted)
    elif isinstance(value, dict) and value:
        yield from _object_misfits(value, shape, place)
    elif isinstance(value, list) and shape.each:
        for position, entry in enumerate(value):
            yield from misfits(entry, shape.each, (*place, f"[{position}]"))
    else:
        yield from out_of_range(value, shape, place)


def out_of_range(value: object, shape: Shape, place: Place) -> Iterator[Misfit]:
    if isinstance(value, int | float):
        if shape.least is not None and not value >= shape.least:
            bound = "more than 0" if 0 < shape.least < 1 else f"at least {shape.least:g}"
            yield Misfit(place, f"must be {bound}, not {value!r:.40}")
        elif shape.most is not None and value > shape.most:
            yield Misfit(place, f"must be at most {shape.most:g}, not {value!r:.40}")


def _object_misfits(value: dict[str, Any], shape: Shape, place: Place) -> Iterator[Misfit]:
    if missing := [key for key in shape.required if key not in value]:
        yield Misfit(place, f"needs {wording.listing(missing)}")
    if shape.is_closed and (unknown := [key for key in value if key not in shape.keys]):
        yield Misfit(place, f"has no setting named {unknown[0]!r:.40}", is_certain=False)
    for key, entry in value.items():
        if inner := shape.keys.get(key, shape.values):
            yield from misfits(entry, inner, (*place, key))
