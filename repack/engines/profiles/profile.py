"""One release's answers about small models: each scheme on each chip, and each family."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec

from repack.engines.chips import Chip, Platform
from repack.formats.spec import Encoding, Quirk
from repack.model.slots import BlockKind
from repack.model.tables import GeneratedTable

FOLDER = Path(__file__).parent
SUFFIX = ".json.gz"
USUAL_GROUP = 128
TIED = "tied embeddings"
LACKING = "a config that lacks "
OWN_HEAD_SIZE = "a head size of its own"
RANKS = "more than one rank"
FEW_KV_HEADS = "fewer KV heads than ranks"
NAMED_TARGETS = "targets that name each module"
NAMED_PARTS = "targets that name the parts of a fused layer, and not the layer"
IGNORED_PARTS = "modules that are ignored by name"
NO_CLASS = "model types that it has no class for"
_PLURALS = {"mixer": "attention or mixers", "MLP": "MLPs"}
_TELLING_QUIRKS = frozenset({Quirk.V2_ZEROS})
"""The quirks that a config states, so that an engine can tell them apart."""


class Observation(msgspec.Struct, frozen=True, omit_defaults=True):
    kernel: str = ""
    """The engine's class, if the model was sound."""

    error: str = ""
    unloaded: str = ""
    """A parameter that the engine left empty, without an error."""

    needs_ranks: bool = False
    """It failed at TP 2, and was sound at TP 1."""

    sound_blocks: tuple[BlockKind, ...] = ()
    """It was sound when only one of these was quantized."""

    @property
    def is_sound(self) -> bool:
        return not (self.error or self.unloaded)

    @property
    def outcome(self) -> str:
        """What the engine did, as the end of a sentence about it."""
        if self.error:
            return f'stops with "{self.error}"'
        name = ".".join(self.unloaded.split(".")[-2:])
        return f"starts without an error, and leaves {name} unloaded"


Row = dict[str, Observation]


class Profile(GeneratedTable[Row]):
    """A `scheme_row` has `scheme_key`s, and all that was tried.

    A `family_row` is there if the family's plain model was sound. It has what failed: `TIED`,
    `OWN_HEAD_SIZE`, `RANKS`, `FEW_KV_HEADS`, the three ways of listing modules, `LACKING` with a
    setting, and the `family_key`s and `extent_key`s that no rule foresaw. Beside those, a
    `family_key` that could not be tried has no fault. The row `NO_CLASS` has model types.
    """

    def of_scheme(
        self, chip: Chip, dtype: str, method: str, encoding: Encoding, *, is_routed: bool
    ) -> Observation | None:
        """A scheme's other group sizes are tried only if its usual one is taken.

        In float16 they are tried only if the usual one fares otherwise than in bfloat16.
        """
        usual_key = scheme_key(method, _with_usual_groups(encoding))
        for tried in (dtype, "bfloat16"):
            row = self.get(scheme_row(chip, tried, is_routed=is_routed), {})
            if found := row.get(scheme_key(method, encoding)):
                return None if tried != dtype and tried in found.error else found
            if (usual := row.get(usual_key)) and not usual.is_sound:
                return usual
        return None

    def covers(self, chip: Chip) -> bool:
        return scheme_row(chip, "float16", is_routed=False) in self


def scheme_row(chip: Chip, dtype: str, *, is_routed: bool) -> str:
    return f"{'experts' if is_routed else 'linear'} on {chip.like or chip.name} in {dtype}"


def family_row(model_type: str, platform: Platform) -> str:
    return f"{model_type} on {platform}"


def family_key(method: str, encoding: Encoding) -> str:
    """A class's loader tells schemes apart by their tensors' names, and by their scales' shapes."""
    strategy, inputs = encoding.weights and encoding.weights.strategy, encoding.activations
    scales = {"block": " in blocks", "tensor": " per tensor"}.get(strategy or "", "")
    static = ", static" if inputs and not inputs.dynamic else ""
    return f"{method}; {encoding.format}{scales}{static}"


def extent_key(method: str, floats: BlockKind | None = None, also: str | None = None) -> str:
    """A method that spares one kind of block, or that takes in the head or a tower."""
    spared = f" that leaves {_PLURALS.get(floats, floats)} as floats" if floats else ""
    return f"a config of {method}{spared}{f' that quantizes the {also}' if also else ''}"


def is_family_key(key: str) -> bool:
    return ";" in key


def scheme_key(method: str, encoding: Encoding) -> str:
    return "; ".join([method, str(encoding), *sorted(encoding.quirks & _TELLING_QUIRKS)])


def profile_path(engine: str, number: str) -> Path:
    return FOLDER / f"{engine}-{number}{SUFFIX}"


@cache
def recorded_numbers(engine: str) -> list[str]:
    """The releases that have a profile, oldest first."""
    names = (path.name.removesuffix(SUFFIX) for path in FOLDER.glob(f"{engine}-*{SUFFIX}"))
    numbers = (name.partition("-")[2] for name in names)
    return sorted(numbers, key=lambda number: [int(part) for part in number.split(".")])


@cache
def find_profile(engine: str, number: str) -> Profile | None:
    is_recorded = number in recorded_numbers(engine)
    return Profile(profile_path(engine, number), Row) if is_recorded else None


def _with_usual_groups(encoding: Encoding) -> Encoding:
    weights, inputs = encoding.weights, encoding.activations
    if weights and weights.strategy == "block":
        weights = weights.regrouped("block", USUAL_GROUP, USUAL_GROUP)
        inputs = inputs and replace(inputs, group_size=USUAL_GROUP)
    elif weights and weights.type == "int" and not (inputs and weights.bits == 8):
        weights = replace(weights.regrouped("group", USUAL_GROUP), act_order=False)
    return replace(encoding, weights=weights, activations=inputs)
