"""What vLLM's class for an architecture was seen to refuse, need or pass over."""

from collections import defaultdict
from collections.abc import Iterator

from repack import wording
from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json
from repack.engines.class_loader import turned_stacks, unloadable_stacks, untied_head
from repack.engines.class_names import unrecognised_names
from repack.engines.class_quirks import class_quirks
from repack.engines.features import SKIPS_SHARED_KV_LAYERS, TRANSFORMERS_BACKEND
from repack.engines.problem import NOT_KNOWN, REFUSED, SUSPICIOUS, WRONG_NUMBERS, Problem
from repack.engines.readers.registry import stated_architectures
from repack.engines.readers.tables import registry_of
from repack.engines.releases import Release, newest, reads_head_dim
from repack.engines.splitting import too_few_experts
from repack.engines.target import Target
from repack.model.architecture import Architecture
from repack.model.catalog import RECORDED_CAPABILITIES, Fate
from repack.model.model import Model
from repack.model.needs import DropTensors, EditJson

_CODE = "unsupported-architecture"
_V3_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_ROUTED_LIKE_V3 = ("deepseek_v3", "deepseek_v32", "glm_moe_dsa")


def class_problems(model: Model, target: Target) -> Iterator[Problem]:
    """What the table of architectures says. It was made with the newest vLLM."""
    if (architecture := model.architecture) is None:
        return
    model_class, release = architecture.model_class, target.release
    if model_class.failure:
        yield _unbuilt(architecture, release)
        return
    yield from config_class_problems(architecture, release)
    yield from required_keys(architecture, release)
    yield from _unloaded(model, architecture)
    if architecture.model_type == "qwen2_moe" and not release.has(TRANSFORMERS_BACKEND):
        yield from too_few_experts(architecture.experts, target.tp)
    if architecture.size("num_kv_shared_layers") and not release.has(SKIPS_SHARED_KV_LAYERS):
        message = f"{release} builds keys and values for layers that share a cache, and store none."
        yield Problem(NOT_KNOWN, message, code="class-fault")
    yield from class_quirks(model, architecture)
    yield from untied_head(model, architecture)
    yield from unloadable_stacks(model)
    if _is_current(release):
        yield from turned_stacks(model)
        yield from unrecognised_names(model)


def config_class_problems(architecture: Architecture, release: Release) -> Iterator[Problem]:
    if registry_of(release).transformers >= 5 and not architecture.model_class.has_own_config:
        for refusal in architecture.config_refusals():
            message = f'The config class of {architecture.model_type} stops with "{refusal}".'
            yield Problem(REFUSED, message, code=_CODE, remedy="Correct config.json.")
    yield from _head_size(architecture, release)


def was_built(model: Model, target: Target) -> bool:
    """Whether the table saw this release build the model's class."""
    if model.architecture is None or (model_class := model.architecture.model_class).failure:
        return False
    is_named = not {*model_class.classes}.isdisjoint(stated_architectures(model.config))
    return (is_named or not model_class.is_native) and _is_current(target.release)


def gpu_refusals(model: Model, capability: int) -> Iterator[Problem]:
    """The recorded generations stand for those up to the next one."""
    refusals = model.architecture.model_class.gpu_refusals if model.architecture else {}
    nearest = max((each for each in RECORDED_CAPABILITIES if each <= capability), default=0)
    if model.architecture and (error := refusals.get(nearest)):
        message = (
            f"vLLM has no attention backend for {model.architecture.model_type} on this GPU, and "
            f'stops with "{error.partition(": ")[2]}".'
        )
        yield Problem(REFUSED, message, code="no-attention-backend")


def _is_current(release: Release) -> bool:
    return release.engine == newest().engine and release.version >= newest().version


def _unbuilt(architecture: Architecture, release: Release) -> Problem:
    model_class = architecture.model_class
    if model_class.is_refused and _is_current(release):
        reason = model_class.failure.partition(" Supported architectures")[0].partition(": ")[2]
        return Problem(REFUSED, f'vLLM stops with "{reason}".', code=_CODE)
    message = (
        f"repack has no record of how vLLM builds {model_class.model_type}, so it cannot tell how "
        "its layers are fused and split."
    )
    return Problem(NOT_KNOWN, message, code="unknown-architecture")


def misreads_head_size(architecture: Architecture, release: Release) -> bool:
    hidden, heads = architecture.size("hidden_size"), architecture.size("num_attention_heads")
    if architecture.has_latent_attention or not heads:
        return False
    is_implied = architecture.axes.head_dim == hidden // heads
    return not (is_implied or reads_head_dim(architecture, release))


def _head_size(architecture: Architecture, release: Release) -> Iterator[Problem]:
    hidden, heads = architecture.size("hidden_size"), architecture.size("num_attention_heads")
    head_dim = architecture.axes.head_dim
    if misreads_head_size(architecture, release):
        is_sliced = head_dim > hidden // heads
        outcome = "loads a part of each matrix in silence" if is_sliced else "fails while loading"
        yield Problem(
            WRONG_NUMBERS if is_sliced else REFUSED,
            f"{release} ignores head_dim ({head_dim}) for {architecture.model_type}, takes it to "
            f"be {hidden // heads}, and {outcome}.",
            code=_CODE,
        )


def required_keys(architecture: Architecture, release: Release) -> Iterator[Problem]:
    """Vendors' configs have keys that transformers does without, and drops when it saves."""
    text, required = architecture.text, architecture.model_class.required_keys
    is_like_v3 = architecture.model_type in _ROUTED_LIKE_V3
    keys = _V3_ROUTING.keys() if is_like_v3 else {"topk_method"}.intersection(required)
    routing = {key: _V3_ROUTING[key] for key in keys if architecture.experts}
    # transformers always routes these one way. vLLM does so only if the config says it.
    if wrong := {key: value for key, value in routing.items() if text.raw.get(key) != value}:
        lacking = wording.listing(f"{key}: {value}" for key, value in wrong.items())
        outcome = "has no place for the router's bias" if "topk_method" in wrong else "uses softmax"
        place = text.path.split(".")[:-1]
        yield Problem(
            REFUSED if "topk_method" in wrong else WRONG_NUMBERS,
            f"The config lacks {lacking}, so {release.title} {outcome}.",
            needs=tuple(
                EditJson(CONFIG, (*place, k), v) for k, v in wrong.items() if k not in text.raw
            ),
            code="routing-settings",
        )
    if absent := [key for key in required if _lacks(text.raw, key) and key not in routing]:
        yield Problem(
            REFUSED,
            f"The config lacks {wording.listing(absent)}, without which {release.title} does "
            f"not load {architecture.model_type}.",
            code="missing-setting",
            remedy="Copy the keys from the vendor's config.json.",
        )


def _lacks(settings: Json, path: str) -> bool:
    """Whether the last key of a dotted path is absent from an object that is there."""
    outer, _, key = path.rpartition(".")
    holder = settings.get(outer) if outer else settings
    return isinstance(holder, dict) and key not in holder


def _unloaded(model: Model, architecture: Architecture) -> Iterator[Problem]:
    """Tensors that transformers' class has, and that vLLM's was not seen to load."""
    by_fate: dict[Fate, list[str]] = defaultdict(list)
    is_lone = model.checkpoint.config_only
    slots = {m.name: m.slot for m, *_ in model.kinds if m.slot and (is_lone or m.parts)}
    slots |= {n: s for n, s in architecture.vectors.items() if is_lone or n in model.tensors}
    for name, slot in slots.items():
        fate = slot.blueprint.spec.fate
        is_used = fate == "refused" or slot.layer is not None
        if fate != "loaded" and is_used and not slot.is_draft:
            by_fate[fate].append(name)
    for fate, names in by_fate.items():
        what = f"{wording.listing(wording.module_patterns(names))} of {architecture.model_type}"
        if fate == "refused":
            is_spare_head = architecture.tied and names == [model.naming.head]
            parts = model.modules[names[0]].parts.values() if is_spare_head else ()
            needs = (DropTensors(tuple(part.name for part in parts)),) if parts else ()
            yield Problem(REFUSED, f"vLLM has no place for {what}.", names, needs, code=_CODE)
        elif fate == "skipped":
            message = f"vLLM skips {what} without an error, and transformers computes with it."
            # A router's bias starts as zeros, and vLLM misses it only in an unquantized model.
            is_routers = all(name.endswith("e_score_correction_bias") for name in names)
            has_default = is_routers and bool(model.method.raw)
            yield Problem(SUSPICIOUS if has_default else WRONG_NUMBERS, message, names, code=_CODE)
        else:
            message = f"repack has no record of what vLLM does with {what}."
            yield Problem(NOT_KNOWN, message, names, code="unknown-architecture")
