"""What a release's profile says about a model's family, and what was never run."""

from collections.abc import Iterator

from repack import wording
from repack.checkpoint.checkpoint import CONFIG
from repack.engines.chips import Chip
from repack.engines.kernels.sharded_layer import TO_COMPRESSED_TENSORS, TO_DENSE
from repack.engines.layers import Layer
from repack.engines.module_lists import unmatched_names
from repack.engines.oracle.layer_notes import TOWERS
from repack.engines.problem import NOT_KNOWN, REFUSED, WRONG_NUMBERS, Consequence, Problem
from repack.engines.profiles.profile import (
    FEW_KV_HEADS,
    LACKING,
    NO_CLASS,
    RANKS,
    TIED,
    Observation,
    Row,
    extent_key,
    family_key,
    is_family_key,
)
from repack.engines.releases import TITLES, Release, newest, recorded_releases
from repack.engines.target import Target
from repack.model.architecture import Architecture
from repack.model.model import Model
from repack.model.needs import Align, Convert, EditJson
from repack.model.slots import TOWER

CLASS_FAULT = "class-fault"
OPTIONAL_ROLES = ("head", TOWER)
_OTHER_FORMATS = TO_COMPRESSED_TENSORS, Convert("gptq"), Convert("awq"), TO_DENSE


def profile_problems(model: Model, layers: list[Layer], target: Target) -> Iterator[Problem]:
    release, profile, chip = target.release, target.release.profile, target.gpu and target.gpu.chip
    platform = chip.platform if chip else "CUDA"
    if profile is None:
        message = (
            f"{release} was never run against repack, so it may have faults that repack does not "
            f"know. The nearest release that was is {release.nearest_recorded.number}."
        )
        yield Problem(NOT_KNOWN, message, code="unknown-release")
    elif chip and platform != "CUDA" and not profile.covers(chip):
        message = f"{release} was never run against repack for {chip}. {_newest_for(chip)} was."
        yield Problem(NOT_KNOWN, message, code="unknown-release")
    elif architecture := model.architecture:
        family = architecture.model_class.model_type
        row = release.family_row(family, platform)
        if row is not None:
            yield from _class_faults(model, architecture, layers, row, target)
            yield from _doubtful_extents(model, layers, row, target)
            yield from unmatched_names(model, layers, row, target)
        elif lack := profile.get(NO_CLASS, {}).get(family):
            is_unsure = target.trust_remote_code and "auto_map" in model.config
            message = f"Without the checkpoint's own code, {release} {lack.outcome}."
            consequence = NOT_KNOWN if is_unsure else REFUSED
            yield Problem(consequence, message, code="unsupported-architecture")
        elif platform != "CUDA" or release.profile is not newest().profile:
            message = (
                f"repack has not seen {release} build {family}"
                f"{'' if platform == 'CUDA' else f' on {platform}'}."
            )
            yield Problem(NOT_KNOWN, message, code="unknown-release")


def _class_faults(
    model: Model, architecture: Architecture, layers: list[Layer], row: Row, target: Target
) -> Iterator[Problem]:
    family, release = architecture.model_class.model_type, target.release

    def fault(observation: Observation, what: str) -> tuple[Consequence, str]:
        message = f"For {family} with {what}, {release} {observation.outcome}."
        return REFUSED if observation.error else WRONG_NUMBERS, message

    lacks_head = model.checkpoint.tensors and model.naming.head not in model.modules
    if TIED in row and architecture.tied and lacks_head:
        yield Problem(*fault(row[TIED], TIED), code=CLASS_FAULT)
    if RANKS in row and target.tp > 1 and not any(layer.encoding.weights for layer in layers):
        yield Problem(*fault(row[RANKS], f"floats on {RANKS}"), code=CLASS_FAULT)
    if FEW_KV_HEADS in row and (kv_heads := architecture.axes.heads().kv_heads) < target.tp:
        message = (
            f"For {family}, {release} does not copy KV heads to the ranks. It cuts "
            f"{wording.count(kv_heads, 'head')} into {target.tp} parts, and cannot run those."
        )
        cures = (Align(architecture.axes.kv_heads_key, target.tp),)
        yield Problem(REFUSED, message, code="head-split", cures=cures)
    for key in (name.removeprefix(LACKING) for name in row if name.startswith(LACKING)):
        tower, _, name = key.rpartition(".")
        holder = model.config.get(tower) or {} if tower else architecture.text.raw
        if name not in holder:
            place = [tower] if tower else architecture.text.path.split(".")[:-1]
            value = _implied_value(name, architecture)
            needs = () if value is None else (EditJson(CONFIG, (*place, name), value),)
            remedy = f"Copy {key} from the vendor's config.json."
            outcome = fault(row[LACKING + key], LACKING + key)
            yield Problem(*outcome, needs=needs, code="missing-setting", remedy=remedy)

    # Whether a tower loads turns on how the config spares it, and the profile tried one way only.
    failures = {key: seen for key, seen in row.items() if is_family_key(key)}
    if architecture.has_latent_attention and not architecture.size("q_lora_rank"):
        return  # those classes fail in the layer that joins q_a_proj and kv_a_proj
    has_tower_faults = any(TOWERS.search(each.error + each.unloaded) for each in failures.values())
    for layer in (each for each in layers if each.encoding.weights):
        seen = failures.get(family_key(model.method.name, layer.encoding))
        if seen and all(each.block_kind in seen.sound_blocks for each in layer.blueprints):
            continue
        if has_tower_faults and not (seen and _is_of_text_model(seen)):
            message = (
                f"{release} fails on some quantized models of {family}, by how their config leaves "
                "the tower out. repack cannot tell whether this is one."
            )
            yield Problem(NOT_KNOWN, message, code=CLASS_FAULT)
        elif seen and seen.is_sound:
            message = f"{release} fails on {family} in some schemes, and this one was not tried."
            yield Problem(NOT_KNOWN, message, code=CLASS_FAULT)
        elif seen and (target.tp > 1 or not seen.needs_ranks):
            what = f"{layer.encoding.format} weights under {model.method.name}"
            yield Problem(*fault(seen, what), layer.names, code=CLASS_FAULT, cures=_OTHER_FORMATS)


def _doubtful_extents(
    model: Model, layers: list[Layer], row: Row, target: Target
) -> Iterator[Problem]:
    """One config was tried for each, and another may name its modules in a way that works."""
    method, quantized = model.method.name, {each.role for each in layers if each.encoding.weights}
    floats = (each for each in layers if each.is_quantizable and not each.encoding.weights)
    kinds = sorted({blueprint.block_kind for layer in floats for blueprint in layer.blueprints})
    keys = [
        extent_key(method),
        *(extent_key(method, floats=kind) for kind in kinds),
        *(extent_key(method, also=role) for role in OPTIONAL_ROLES if role in quantized),
    ]
    for key in [key for key in keys if quantized and key in row][:1]:
        message = f"For this family with {key}, {target.release} may fail: it {row[key].outcome}."
        yield Problem(NOT_KNOWN, message, code=CLASS_FAULT)


def _is_of_text_model(observation: Observation) -> bool:
    return bool(observation.unloaded) and not TOWERS.search(observation.unloaded)


def _implied_value(key: str, architecture: Architecture) -> object:
    """What transformers takes such a setting to be, as it does without the key."""
    text = architecture.text
    layers = text.get("layer_types") or ()
    full = [number for number, kind in enumerate(layers, 1) if kind == "full_attention"]
    is_regular = full and full == list(range(full[0], len(layers) + 1, full[0]))
    return {
        "moe_layer_freq": 1,
        "deepstack_visual_indexes": [],
        "in_chans": architecture.settings.get("vision_config.in_channels"),
        "hidden_act": text.get("hidden_activation"),
        "full_attention_interval": full[0] if is_regular else None,
        "scoring_func": "softmax" if architecture.model_type == "deepseek_v2" else "sigmoid",
        "topk_method": text.get("topk_method"),
        "num_experts": text.get("num_experts"),
    }.get(key)


def caveats(target: Target) -> Iterator[str]:
    chip, profile = target.gpu and target.gpu.chip, target.release.profile
    if chip and chip.platform == "ROCm" and profile and profile.covers(chip):
        yield (
            f"The verdict for {target.gpu} rests on {target.release.title}'s Python, run with "
            "stand-ins for ROCm and with AITER off. No kernel was launched on an AMD GPU, so "
            "their own limits and the conversion of FP8 to FNUZ were not seen."
        )


def _newest_for(chip: Chip) -> Release:
    releases = (release for engine in TITLES for release in reversed(recorded_releases(engine)))
    return next(each for each in releases if each.profile and each.profile.covers(chip))
