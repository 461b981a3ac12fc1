"""Writes the table of shapes. Run it with the Python that has vLLM installed.

Each value of each sample is swapped for one of every other kind, and real vLLM is asked.
"""

import json
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from repack.engines.readers.shapes import SHAPES
from repack.model.accepted import KINDS, kind_of
from tools import frontend_oracle
from tools.readers import samples
from tools.readers.tables import Json, without_empty, write_table

FIXTURES = Path(__file__).parents[2] / "fixtures"
BASE = FIXTURES / "checkpoints/ct-w4a16-g128-sym"
MODELOPT_FILE = "hf_quant_config.json"
EMPTIES = (0, False, "", [], {})
LADDER = (-1000, -2, -1, 0, 1e-9, 1, 2, 100_000)
DTYPES = [f"{prefix}{n}" for prefix in ("", "torch.") for n in ("bfloat16", "float16")]
DTYPES += [f"{prefix}float{bits}" for prefix in ("", "torch.") for bits in (32, 64)]
_FRACTIONS = [kind for kind, sample in KINDS.items() if isinstance(sample, float)]


@dataclass
class Spot:
    """One value of a sample, and the reader's objection to another in its place."""

    value: Any
    objection: Callable[[Any], str]

    def takes(self, other: Any) -> bool:
        return not self.objection(other)

    def inside(self, key: str | int) -> "Spot":
        def objection(other: Any) -> str:
            whole = self.value.copy()
            whole[key] = other
            return self.objection(whole)

        return Spot(self.value[key], objection)

    def sample_of(self, kind: str) -> Any:
        """As near to the value as the kind allows, so that only the kind is judged."""
        nearest = {"a list": [self.value], "an object": {"key": self.value}}
        if type(self.value) is int:
            nearest["a whole number with a decimal point"] = float(self.value)
            nearest["a number as text"] = str(self.value)
        return nearest.get(kind, KINDS[kind])


def shape_of(name: str, spots: list[Spot], *, has_ranges: bool) -> Json:
    by_kind: dict[str, Spot] = {}
    for spot in spots:
        if spot.value or kind_of(spot.value) not in by_kind:
            by_kind[kind_of(spot.value)] = spot
    first = next((spot for spot in by_kind.values() if spot.value), spots[0])
    kinds = {*by_kind, *(_FRACTIONS if isinstance(first.value, float) else ())}
    kinds |= {kind for kind in KINDS.keys() - kinds if first.takes(first.sample_of(kind))}
    has_words = "text" in by_kind and name not in samples.DEPEND_ON_OTHERS
    words = words_of(by_kind["text"]) if has_words else []
    if words:
        kinds -= {"text", "a number as text", "true or false as text"}
    shape = ranges_of(first) if has_ranges and type(first.value) in (int, float) else {}
    if len(kinds) < len(KINDS):
        accepted = {"kinds": [kind for kind in KINDS if kind in kinds], "words": words}
        shape["accepted"] = accepted
        shape["empties"] = empties_of(spots, kinds)
        shape["is_partly_known"] = not first.value and not isinstance(first.value, int)
        shape |= inner_shapes(name, spots, has_ranges=has_ranges)
    return {key: value for key, value in shape.items() if value or key in ("least", "most")}


def words_of(spot: Spot) -> list[str]:
    """The texts that it takes, if its refusal of another lists them."""
    objection = spot.objection(KINDS["text"])
    named = {*re.findall(r"\w[\w.-]*\w", objection), *(DTYPES if spot.value in DTYPES else ())}
    is_listed = objection and spot.value in named
    return sorted(filter(spot.takes, named)) if is_listed else []


def empties_of(spots: list[Spot], kinds: set[str]) -> Json:
    """A number or a flag of the sample's own kind means something, and is not judged here."""
    found = {}
    for empty in EMPTIES:
        alike = [spot for spot in spots if type(spot.value) is type(empty)]
        if not (alike and isinstance(empty, int)):
            is_taken = any(spot.takes(empty) for spot in (alike or spots)[:3])
            if is_taken != (kind_of(empty) in kinds):
                found[json.dumps(empty)] = is_taken
    return found


def ranges_of(spot: Spot) -> Json:
    rungs = [rung for rung in LADDER if isinstance(spot.value, float) or isinstance(rung, int)]
    taken = [rung for rung in rungs if spot.takes(type(spot.value)(rung))]
    bounds = {"least": (taken[0], rungs[0]), "most": (taken[-1], rungs[-1])}
    return {name: bound for name, (bound, end) in bounds.items() if bound != end}


def inner_shapes(name: str, spots: list[Spot], *, has_ranges: bool) -> Json:
    def shape(key: str, inner: list[Spot]) -> Json:
        is_judged = inner and key not in samples.JUDGED_ELSEWHERE
        return shape_of(key, inner, has_ranges=has_ranges) if is_judged else {}

    objects = [spot for spot in spots if isinstance(spot.value, dict) and spot.value]
    lists = [spot for spot in spots if isinstance(spot.value, list) and spot.value]
    found = {"each": shape("", [spot.inside(0) for spot in lists])}
    if name in samples.OWN_KEYS:
        return found | {"values": shape("", [s.inside(next(iter(s.value))) for s in objects])}
    by_key = defaultdict(list)
    for spot in objects:
        for key in spot.value:
            by_key[key].append(spot.inside(key))
    is_closed = bool(objects) and not objects[0].takes(objects[0].value | {"no_such_key": 1})
    keys = {key: shape(key, inner) for key, inner in by_key.items()}
    return found | {
        "keys": keys if is_closed else without_empty(keys),
        "is_closed": is_closed,
        "required": [
            key
            for key in by_key
            if key not in samples.JUDGED_ELSEWHERE
            and key not in samples.OPTIONAL_IN_OTHER_SCHEMES
            and len(by_key[key]) == len(objects)
            and not any(s.takes({k: v for k, v in s.value.items() if k != key}) for s in objects)
        ],
    }


class Reader:
    """Real vLLM, on a copy of a folder with one file replaced."""

    def __init__(self, scratch: Path) -> None:
        self._folders = (scratch / str(number) for number in count())

    def objection(self, file: str, document: Any) -> str:
        folder = next(self._folders)
        shutil.copytree(BASE, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        (folder / file).write_text(json.dumps(document))
        is_frontend = file in frontend_oracle.FILES
        verdict = frontend_oracle.answer({"path": str(folder), "frontend_only": is_frontend})
        shutil.rmtree(folder)
        return verdict.get("error", "")

    def spot(self, file: str, document: Any) -> Spot:
        return Spot(document, lambda other: self.objection(file, other))


def quantization_spots(reader: Reader) -> Iterator[tuple[str, Spot]]:
    for folder in sorted([*FIXTURES.glob("checkpoints/*"), *FIXTURES.glob("exports/*")]):
        config = json.loads((folder / "config.json").read_text())
        if "quantization_config" not in config and (side := folder / MODELOPT_FILE).exists():
            config["quantization_config"] = json.loads(side.read_text())  # as vLLM does
        if stated := config.get("quantization_config"):
            config["quantization_config"] |= samples.MORE_QUANTIZATION.get(folder.name, {})
            spot = reader.spot("config.json", config).inside("quantization_config")
            method = stated.get("quant_method") or stated.get("producer", {}).get("name")
            if method and spot.takes(spot.value):
                yield method, spot


def common_settings(reader: Reader) -> Json:
    config = json.loads((BASE / "config.json").read_text())
    keys = {}
    for settings in samples.COMMON_SETTINGS:
        whole = reader.spot("config.json", config | settings)
        assert whole.takes(whole.value), whole.objection(whole.value)
        keys |= {key: shape_of(key, [whole.inside(key)], has_ranges=True) for key in settings}
    return {"keys": without_empty(keys)}


def main() -> None:
    frontend_oracle.start()
    with tempfile.TemporaryDirectory() as scratch:
        reader = Reader(Path(scratch))
        samples_of = {
            file: [reader.spot(file, document) for document in documents]
            for file, documents in samples.SIDE_FILES.items()
        }
        for spot in chain(*samples_of.values()):
            assert spot.takes(spot.value), (spot.value, spot.objection(spot.value))
        rows = {file: shape_of(file, spots, has_ranges=True) for file, spots in samples_of.items()}
        rows["config.json"] = common_settings(reader)
        by_method = defaultdict(list)
        for method, spot in quantization_spots(reader):
            by_method[method].append(spot)
        for method, spots in by_method.items():
            # Which keys a method needs depends on its scheme, and the method itself reports them.
            rows[method] = {"keys": inner_shapes(method, spots, has_ranges=False)["keys"]}
    write_table(SHAPES.path, rows)


if __name__ == "__main__":
    main()
