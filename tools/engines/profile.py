"""Puts small models to a release of an engine, and writes its answers as its profile."""

import re
from contextlib import suppress
from functools import cache, partial
from itertools import product

import msgspec

import repack
from repack.checkpoint.json_file import Json
from repack.engines.chips import Chip, Feature
from repack.engines.gpus import Gpu
from repack.engines.layers import fuse
from repack.engines.predict import predict
from repack.engines.profiles.profile import (
    FEW_KV_HEADS,
    IGNORED_PARTS,
    LACKING,
    NAMED_PARTS,
    NAMED_TARGETS,
    NO_CLASS,
    OWN_HEAD_SIZE,
    RANKS,
    TIED,
    Observation,
    Row,
    family_key,
    family_row,
    find_profile,
    profile_path,
    recorded_numbers,
    scheme_key,
    scheme_row,
)
from repack.engines.recording import CLASS_FAULT
from repack.engines.releases import VLLM, Release, recorded_releases
from repack.engines.target import Target
from repack.errors import RepackError
from repack.formats.methods.modelopt import ALGORITHMS
from repack.formats.spec import DENSE, Encoding
from repack.model.model import Model
from repack.model.slots import BlockKind
from tests.support.families import family_config
from tests.support.synthetic import SCHEMES, integer
from tools.engines.answers import Answers
from tools.engines.case import Case
from tools.engines.checkpoints import quantized, read_config, without_fused_targets
from tools.engines.extents import failing_extents
from tools.engines.families import (
    MODEL_TYPES,
    every_model_type,
    small_config,
    with_tied_head,
    without_each_vendor_key,
)
from tools.engines.observation import observe
from tools.engines.producers import EXPORTS
from tools.engines.schemes import Choice, usual_schemes, variants
from tools.readers.tables import write_table

ROUND_SIZES = {
    "num_hidden_layers": 1,
    "hidden_size": 512,
    "intermediate_size": 512,
    "moe_intermediate_size": 512,
    "num_experts": 2,
    "num_experts_per_tok": 1,
}
"""Every kernel's tiles and every group size divide these, so that only the scheme is on trial."""

FAMILY_CHIPS = ("sm_90", "gfx942")
VENDOR_EXPORTS = ("gpt_oss-mxfp4", "deepseek_v4-fp8-fp4", "ministral3-fp8-static")
_HAS_NO_CLASS = re.compile("has model type `.* but Transformers|has no SGlang implementation")
COMMONEST = [
    *map(
        SCHEMES.get, ("gptq", "awq", "w4a16", "ct-fp8", "ct-fp8-block", "fp8", "fp8-block", "nvfp4")
    ),
    ("modelopt", ALGORITHMS["FP8"]),
    ("modelopt", ALGORITHMS["NVFP4"]),
    ("auto-round", Encoding("awq", integer())),
]


def record_profile(answers: Answers, chips: list[Chip]) -> None:
    """Adds the rows that it lacks. Families come last, to hold only what schemes do not explain."""
    release = answers.release
    rows = dict(release.profile or {})
    for chip in chips:
        if scheme_row(chip, "float16", is_routed=False) not in rows:
            rows |= _scheme_rows(answers, chip)
        _add_vendor_formats(rows, answers, chip)
    _write(release, rows)
    for chip in (chip for chip in chips if chip.name in FAMILY_CHIPS):
        made = every_model_type()
        for model_type in sorted({*made, *(each.model_type for each in EXPORTS.values())}):
            if family_row(model_type, chip.platform) in rows:
                continue
            config = small_config(model_type) if model_type in made else None
            plain = config and observe(answers, chip, config=config)
            if plain and plain.is_sound:
                rows[family_row(model_type, chip.platform)] = _family_row(answers, chip, model_type)
            elif model_type not in MODEL_TYPES and _is_sound(
                plain := _producers_model(answers, chip, model_type) or plain
            ):
                rows[family_row(model_type, chip.platform)] = {}
            elif plain and _HAS_NO_CLASS.search(plain.error):
                rows.setdefault(NO_CLASS, {})[model_type] = plain
    _write(release, rows)
    for chip in (chip for chip in chips if chip.name in FAMILY_CHIPS):
        for model_type in every_model_type():
            if (name := family_row(model_type, chip.platform)) in rows:
                rows[name] |= failing_extents(answers, chip, model_type)
    _write(release, rows)


def _scheme_rows(answers: Answers, chip: Chip) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    dtypes = ("bfloat16", "float16") if chip.has(Feature.BFLOAT16) else ("float16",)
    for dtype, is_routed in product(dtypes, (False, True)):
        in_bfloat16 = rows.get(scheme_row(chip, "bfloat16", is_routed=is_routed), {})
        linear = rows.get(scheme_row(chip, dtype, is_routed=False), {})
        row = rows[scheme_row(chip, dtype, is_routed=is_routed)] = {}
        for usual in usual_schemes():
            for choice in (usual, *variants(*usual)):
                key, config = _scheme_probe(choice, is_routed)
                if is_routed and not (key in linear and linear[key].is_sound):
                    found = None  # its attention would be refused first
                else:
                    found = observe(answers, chip, config=config, dtype=dtype)
                if found:
                    row[key] = found
                is_news = found and found.is_sound and found != in_bfloat16.get(key)
                if choice == usual and not is_news:
                    break
    return rows


def _add_vendor_formats(rows: dict[str, Row], answers: Answers, chip: Chip) -> None:
    """Each has one family. A failure may be that family's, so only a success is kept."""
    if chip.platform == "CUDA" and answers.release.engine == VLLM:
        return  # it has rules for them
    for name in VENDOR_EXPORTS:
        case = Case(export=name, chip=chip.name)
        answer, model = answers.ask(case).answer, repack.load(case.write(answers.scratch))
        for layer in fuse(model, Target()) if answer.is_sound else ():
            is_routed = layer.role == "experts"
            if layer.encoding.weights and (kernels := answer.kernels.get(layer.role)):
                row = rows[scheme_row(chip, answer.dtype, is_routed=is_routed)]
                row[scheme_key(model.method.name, layer.encoding)] = Observation("+".join(kernels))


def _producers_model(answers: Answers, chip: Chip, model_type: str) -> Observation | None:
    """For a family that only its producer can write."""
    names = (name for name, export in EXPORTS.items() if export.model_type == model_type)
    return next((observe(answers, chip, export=name) for name in names), None)


def _family_row(answers: Answers, chip: Chip, model_type: str) -> Row:
    """What fails for the family. If one of the commonest schemes does, all kinds are tried."""
    config, ask = small_config(model_type), partial(observe, answers, chip)
    tried = {TIED: ask(config=with_tied_head(config))}
    if _is_expected_to_run(read_config(config), answers.release, chip, 2):
        tried[RANKS] = ask(config=config, tp=2)
    if not read_config(config).architecture.has_latent_attention:
        # A loader that expects smaller heads takes a slice of the stored ones in silence.
        tried[OWN_HEAD_SIZE] = ask(config=small_config(model_type, hidden=1024))
        tried[FEW_KV_HEADS] = _with_one_kv_head(answers, chip, model_type)
    for key, lacking in without_each_vendor_key(config).items():
        tried[LACKING + key] = ask(config=lacking)
    row = {key: found for key, found in tried.items() if found and not found.is_sound}
    row |= _list_faults(answers, chip, config)
    if all(each.is_sound for each in _schemes_seen(answers, chip, config, COMMONEST).values()):
        return row
    choices = [*COMMONEST, *usual_schemes()]
    seen = _schemes_seen(answers, chip, config, choices)
    for choice in choices:
        if (key := family_key(*choice)) not in seen | row:
            row[key] = Observation(sound_blocks=_sound_blocks(answers, chip, config, choice, tp=2))
    return row | {key: found for key, found in seen.items() if not found.is_sound}


def _with_one_kv_head(answers: Answers, chip: Chip, model_type: str) -> Observation | None:
    """A class that cuts the head in two, where it should copy it, then cuts a block of scales."""
    with suppress(RepackError):  # the class has no such setting
        one, two = (quantized(small_config(model_type, 4, n), SCHEMES["fp8-block"]) for n in (1, 2))
        if _is_expected_to_run(read_config(one), answers.release, chip, 2):
            found = observe(answers, chip, config=one, tp=2)
            if found and found.error and _is_sound(observe(answers, chip, config=two, tp=2)):
                return found
    return None


def _list_faults(answers: Answers, chip: Chip, config: Json) -> Row:
    """Which ways of listing modules by name fail, in a compressed-tensors model that runs."""

    def failure(labelled: Json) -> Observation | None:
        is_fair = _is_expected_to_run(read_config(labelled), answers.release, chip, 1)
        found = observe(answers, chip, config=labelled) if is_fair else None
        return None if found is None or found.is_sound else found

    choice = SCHEMES["w4a16"]
    named = quantized(config, choice, first_layer=SCHEMES["w4a16-g64"][1])
    faults = {
        NAMED_PARTS: failure(without_fused_targets(named)),
        IGNORED_PARTS: failure(quantized(config, choice, first_layer=DENSE)),
    }
    if faults[NAMED_PARTS] and (found := failure(named)):
        faults |= {NAMED_PARTS: None, NAMED_TARGETS: found}
    if any(faults.values()) and failure(quantized(config, choice)):
        return {}  # the scheme is the cause
    return {key: found for key, found in faults.items() if found}


def _schemes_seen(answers: Answers, chip: Chip, config: Json, choices: list[Choice]) -> Row:
    """Of each `family_key`, the first choice that is expected to run and gets an answer."""
    seen: Row = {}
    for choice in choices:
        label = partial(quantized, config, choice, by_every_name=True)
        model = read_config(label())
        if (key := _key_as_read(model, choice)) in seen:
            continue
        sizes = (tp for tp in (2, 1) if _is_expected_to_run(model, answers.release, chip, tp))
        ask = partial(observe, answers, chip, tp=(tp := next(sizes, 0)))
        if not (tp and (found := ask(config=label()))):
            continue
        if not found.is_sound:
            found = msgspec.structs.replace(
                found,
                needs_ranks=_is_sound(ask(config=label(), tp=1)),
                sound_blocks=_sound_blocks(answers, chip, config, choice, tp),
            )
        seen[key] = found
    return seen


def _key_as_read(model: Model, choice: Choice) -> str:
    """A family may have a dialect of its own for a scheme."""
    quantized_modules = (each for each in model.modules.values() if each.declared.weights)
    return family_key(choice[0], next((each.declared for each in quantized_modules), choice[1]))


def _sound_blocks(
    answers: Answers, chip: Chip, config: Json, choice: Choice, tp: int
) -> tuple[BlockKind, ...]:
    """The kinds of block that the engine takes in this scheme, with the rest as floats."""
    label = partial(quantized, config, choice, by_every_name=True)
    modules = (first for first, *_ in read_config(label()).kinds if first.declared.weights)
    kinds = sorted({module.slot.blueprint.block_kind for module in modules})
    ask = partial(observe, answers, chip, tp=tp)
    return tuple(kind for kind in kinds if _is_sound(ask(config=label(only=kind))))


def _is_sound(found: Observation | None) -> bool:
    return found is not None and found.is_sound


def _is_expected_to_run(model: Model, release: Release, chip: Chip, tp: int) -> bool:
    errors = predict(model, Target(tp, Gpu(chip.name, chip), release)).errors
    return all(error.code == CLASS_FAULT for error in errors)


def _write(release: Release, rows: dict[str, Row]) -> None:
    write_table(profile_path(release.engine, release.number), msgspec.to_builtins(rows))
    for cached in (recorded_numbers, recorded_releases, find_profile):
        cached.cache_clear()


@cache
def _scheme_probe(choice: Choice, is_routed: bool) -> tuple[str, Json]:
    """The key is that of the scheme as `check` reads it back."""
    config = quantized(family_config("qwen3_moe" if is_routed else "qwen3", **ROUND_SIZES), choice)
    model = read_config(config)
    encoding = model.modules["model.layers.0.self_attn.o_proj"].declared
    return scheme_key(model.method.name, encoding), config
