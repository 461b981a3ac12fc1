"""Random models and targets, in every family and format, for one seed."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from random import Random
from typing import get_args

import msgspec

from repack.checkpoint.json_file import Json
from repack.engines.chips import Chip
from repack.errors import RepackError
from repack.formats.spec import DENSE
from repack.model.slots import TOWER, BlockKind
from tests.support.synthetic import SCHEMES
from tools.engines.case import Case
from tools.engines.checkpoints import quantized, without_fused_targets
from tools.engines.configs import draw_cases
from tools.engines.families import MODEL_TYPES, VENDOR_KEYS, every_model_type, small_config
from tools.engines.producers import EXPORTS
from tools.engines.schemes import CT, Choice, usual_schemes, variants

PRODUCERS = 0.25
"""The share of models that a real producer saved."""

OTHER_FORMATS = 0.25
"""The share of models in the formats that `tools.engines.configs` does not draw."""

OTHER_FAMILIES = 0.3
"""The same for its families."""

TWO_SCHEMES = 0.2
"""The share of those whose first layer differs, so that the config lists modules by name."""

WITH_VENDOR_KEYS = 0.9
_USUAL_SCHEMES = (
    *("dense", "w4a16", "w4a16-g64", "w8a16", "w8a8", "gptq", "awq"),
    *("ct-fp8", "ct-fp8-block", "fp8", "fp8-block", "nvfp4"),
)
_EXTENTS = (
    *[{}] * 4,
    *({"only": kind} for kind in get_args(BlockKind)),
    {"first_layer": DENSE},
    {"also": "head"},
    {"also": TOWER},
)
_TP_SIZES = (1, 1, 2, 2, 4)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_FEWER = {60: 6, 64: 8}  # loading takes time for each expert, and shows nothing more


def draw(seed: int, count: int, chips: Sequence[Chip], cuda_toolkit: bool = False) -> list[Case]:
    """In the order of `chips`. Half of the models are of real sizes."""
    random = Random(seed)
    drawn = [*draw_cases(seed, count // 2), *draw_cases(seed + 1, count - count // 2, small=True)]
    cases = [_case(random, each, random.choice(chips)) for each in drawn]
    cases = [msgspec.structs.replace(case, cuda_toolkit=cuda_toolkit) for case in cases]
    return sorted(cases, key=lambda case: [chip.name for chip in chips].index(case.chip))


def draw_every_family(seed: int, count: int, chips: Sequence[Chip]) -> list[Case]:
    """The model types in turn, in any format, and with any part of them quantized."""
    random, cases = Random(seed), []
    for model_type in islice(cycle(every_model_type()), count):
        heads, kv_heads = random.choice(((4, 2), (4, 4), (8, 2), (8, 4), (8, 8)))
        width = random.choice((512, 512, 512, 384, 768, 1024))
        is_usual = random.random() >= OTHER_FORMATS
        choice = SCHEMES[random.choice(_USUAL_SCHEMES[1:])] if is_usual else _other_format(random)
        extent = random.choice(_EXTENTS) | {"by_every_name": random.random() < 0.5}
        with suppress(RepackError):  # the class refuses these sizes, or has no such part
            config = quantized(small_config(model_type, heads, kv_heads, width), choice, **extent)
            chip, tp = random.choice(chips).name, random.choice(_TP_SIZES)
            cases.append(Case(config=config, chip=chip, tp=tp))
    return sorted(cases, key=lambda case: case.chip)


def _case(random: Random, drawn: Json, chip: Chip) -> Case:
    config, at_load = drawn["config"], drawn["quantization"]
    if random.random() < PRODUCERS:
        name = random.choice(list(EXPORTS))
        return Case(export=name, chip=chip.name, tp=random.choice(_TP_SIZES))
    if random.random() < OTHER_FAMILIES:
        return _of_any_family(random, chip)
    config |= {key: _FEWER[config[key]] for key in _EXPERT_COUNTS if config.get(key) in _FEWER}
    is_wrapper = "vision_config" in config
    if random.random() < OTHER_FORMATS and not (is_wrapper or at_load):
        config = _in_another_format(random, config)
    has_cache_scales = bool(config.get("quantization_config", {}).get("kv_cache_scheme"))
    if random.random() < WITH_VENDOR_KEYS:
        config = config | VENDOR_KEYS.get(config["model_type"], {})
    options = {key: drawn[key] for key in ("tp", "dtype", "quantization", "expert_parallel")}
    has_tensors = not (is_wrapper or at_load or has_cache_scales)
    return Case(config=config, chip=chip.name, has_tensors=has_tensors, **options)


def _of_any_family(random: Random, chip: Chip) -> Case:
    heads, kv_heads = random.choice(((4, 2), (4, 4), (8, 2), (8, 4), (6, 2), (4, 1)))
    width = random.choice((512, 512, 512, 384, 768, 320))
    config = small_config(random.choice(MODEL_TYPES), heads, kv_heads, width)
    if random.random() < OTHER_FORMATS:
        config = _in_another_format(random, config)
    elif random.random() < TWO_SCHEMES:
        first_layer = random.choice((DENSE, SCHEMES["w4a16-g64"][1]))
        config = without_fused_targets(quantized(config, SCHEMES["w4a16"], first_layer))
    else:
        config = quantized(config, SCHEMES[random.choice(_USUAL_SCHEMES)])
    return Case(config=config, chip=chip.name, tp=random.choice(_TP_SIZES))


def _in_another_format(random: Random, config: Json) -> Json:
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    return quantized(plain, _other_format(random))


def _other_format(random: Random) -> Choice:
    by_method: dict[str, list] = {}
    for method, encoding in usual_schemes():
        if method not in ("gptq", "awq", "fp8") and (method != CT or "mx" in encoding.format):
            by_method.setdefault(method, []).append((method, encoding))
    choice = random.choice(random.choice(list(by_method.values())))
    if choice[0] == "auto-round":
        usable = [each for each in by_method["auto-round"] if each[1].weights.bits == 4]
        choice = random.choice([choice, *usable[:2] * 2])
    return random.choice([choice] * 8 + list(variants(*choice)))
