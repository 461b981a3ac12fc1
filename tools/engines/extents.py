"""Finds the ways of quantizing a part of a family that `check` passes, and that a release fails."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import permutations, product
from typing import get_args

from repack.checkpoint.json_file import Json
from repack.engines.chips import Chip
from repack.engines.profiles.profile import Row, extent_key
from repack.engines.recording import OPTIONAL_ROLES
from repack.errors import RepackError
from repack.formats.methods.modelopt import ALGORITHMS
from repack.formats.spec import FP8_PER_CHANNEL, FP8_PER_TOKEN, Encoding
from repack.model.slots import BlockKind
from tests.support.synthetic import SCHEMES, integer
from tools.engines.answers import Answers
from tools.engines.case import Case
from tools.engines.checkpoints import quantized
from tools.engines.evidence import check, objections
from tools.engines.families import small_config
from tools.engines.observation import observe
from tools.engines.schemes import Choice

EACH_METHOD = [
    *map(SCHEMES.get, ("w4a16", "gptq", "awq", "fp8")),
    ("modelopt", ALGORITHMS["FP8"]),
    ("quark", Encoding("quark-fp8", FP8_PER_CHANNEL, FP8_PER_TOKEN)),
    *(("auto-round", Encoding(packing, integer())) for packing in ("gptq", "awq")),
]


def failing_extents(answers: Answers, chip: Chip, model_type: str) -> Row:
    row: Row = {}
    config = small_config(model_type)
    for choice in EACH_METHOD:
        for key, made in _passed_extents(answers, chip, config, choice):
            if key in row:
                continue
            if (found := observe(answers, chip, config=made)) and not found.is_sound:
                row[key] = found
                if key == extent_key(choice[0]):
                    break  # it holds for every config of this method
    return row


def _passed_extents(
    answers: Answers, chip: Chip, config: Json, choice: Choice
) -> Iterator[tuple[str, Json]]:
    def passes(made: Json) -> bool:
        case = Case(config=made, chip=chip.name)
        return not objections(check(case, answers.release, answers.scratch))

    passed = set()
    for key, made in _extents(config, choice):
        if passes(made):
            passed.add(key)
            yield key, made
    for key, made in _narrower(config, choice):
        if key not in passed and passes(made):
            yield key, made


def _extents(config: Json, choice: Choice) -> Iterator[tuple[str, Json]]:
    """Each different config, with modules named as producers do, and then as `fix` does."""
    extents = [
        (None, None),
        *product(get_args(BlockKind), [None]),
        *product([None], OPTIONAL_ROLES),
    ]
    seen = []
    for (floats, also), by_every_name in product(extents, (False, True)):
        with suppress(RepackError):  # the method cannot say that
            made = quantized(config, choice, without=floats, also=also, by_every_name=by_every_name)
            if made not in seen:
                seen.append(made)
                yield extent_key(choice[0], floats, also), made


def _narrower(config: Json, choice: Choice) -> Iterator[tuple[str, Json]]:
    """Where `check` refuses some other block, a kind of floats is tried beside one block alone."""
    for floats, only in permutations(get_args(BlockKind), 2):
        with suppress(RepackError):
            if quantized(config, choice, without=floats) != quantized(config, choice):
                yield extent_key(choice[0], floats), quantized(config, choice, only=only)
