"""Tensors that the config calls for, and the files lack."""

from collections import defaultdict
from collections.abc import Iterator

from repack import wording
from repack.checkpoint.checkpoint import INDEX
from repack.engines.problem import (
    NOT_KNOWN,
    OTHER_LOADERS,
    REFUSED,
    TRANSFORMERS,
    WRONG_NUMBERS,
    Problem,
)
from repack.formats.spec import Quirk
from repack.model.architecture import Architecture
from repack.model.model import Model
from repack.model.needs import DropKvScheme, Reencode, Resave
from repack.model.slots import TOWER
from repack.validate.modules import (
    comparable_kinds,
    is_placed,
    modules_by,
    names_of,
    phantom_tensors,
    readers_of,
    unexpected_names,
    with_quirk,
)
from repack.validate.restoring import needs_to_restore
from repack.validate.subject import Subject, header_rule
from repack.wording import and_more

UNCHECKED = (
    "The engine does not check that a quantized model is complete, and leaves the memory unset."
)
_KV_SCALES = ("k_scale", "v_scale")


@header_rule(
    remedy="Take the tensors from a complete copy, or quantize the model again.",
    symptoms=(r"weights were not initialized from checkpoint", r"weight \S+ does not exist"),
)
def missing_tensor(subject: Subject) -> Iterator[Problem]:
    """A scale, a zero point or another part of a module is not in any file.

    The real headers are read, as the index may list what is not there. Experts that calibration
    never reached often lack their input scale.
    """
    model = subject.model
    if model.checkpoint.is_partial:
        return
    by_suffixes = modules_by(model, lambda m: m.mismatched_parts("missing") if m.parts else ())
    for suffixes, modules in by_suffixes.items():
        names = names_of(modules)
        fault = f"{names[0]} has no {wording.listing(suffixes, 'or')}{and_more(names)}"
        if f"{names[0]}.{suffixes[0]}" in (model.checkpoint.index or ()):
            fault += f", although {INDEX} lists it"
        if suffixes == ("weight_shape",):
            yield Problem(
                REFUSED,
                f"{fault}. The engine does without it, but compressed-tensors cannot unpack the "
                "weight.",
                names,
                (Resave(),) if all(module.slot for module in modules) else (),
                remedy="Write the shape that the codes have.",
                readers=(TRANSFORMERS,),
            )
        else:
            yield Problem(
                WRONG_NUMBERS, f"{fault}. {UNCHECKED}", names, readers=readers_of(model, names)
            )
    if names := _codes_lost_elsewhere(model):
        yield Problem(
            WRONG_NUMBERS,
            f"{names[0]} has scales but no weight{and_more(names)}. {UNCHECKED}",
            names,
        )
    elif names := [name for name in phantom_tensors(model) if not is_placed(model, name)]:
        yield Problem(
            WRONG_NUMBERS,
            f"{INDEX} lists {names[0]}{and_more(names)}, but no file has it. {UNCHECKED}",
            names,
            readers=readers_of(model, names),
        )


def _codes_lost_elsewhere(model: Model) -> list[str]:
    """Scales with no codes beside them, where no architecture says what should be there."""
    if not comparable_kinds(model):
        return []
    suffixes = ".weight_scale", ".weight_scale_inv", ".qzeros"
    owners = (name.rpartition(".")[0] for name in model.tensors if name.endswith(suffixes))
    return [
        owner
        for owner in owners
        if f"{owner}.weight" not in model.tensors and not is_placed(model, owner)
    ]


@header_rule(
    remedy="Take them from a complete copy. With `--base`, `fix` copies those that are floats.",
    symptoms=(r"weights were not initialized from checkpoint",),
    needs_geometry=True,
)
def missing_module(subject: Subject) -> Iterator[Problem]:
    """A whole matrix, norm or bias that the architecture has is not in any file.

    A head is expected unless the config ties it to the embedding.
    """
    model = subject.model
    architecture = model.architecture
    if not architecture or not comparable_kinds(model) or model.checkpoint.is_partial:
        return
    absent = {m.name: m.slot for kind in model.kinds if not kind[0].parts for m in kind if m.slot}
    absent |= {n: slot for n, slot in architecture.vectors.items() if n not in model.tensors}
    has_tower = _has_tower(model) or subject.base
    by_need: dict[bool, list[str]] = defaultdict(list)
    for name, slot in absent.items():
        if has_tower or slot.role != TOWER:
            by_need[slot.blueprint.spec.fate in ("loaded", "unseen")].append(name)
    # A vendor's names may be neither transformers' nor any that vLLM was seen to load.
    may_be_renamed = bool(architecture.model_class.failure and absent and unexpected_names(model))
    for is_needed, names in by_need.items():
        verb = "is" if len(names) == 1 else "are"
        outcome = (
            UNCHECKED if is_needed else "The engine does without, and transformers makes it up."
        )
        yield Problem(
            NOT_KNOWN if may_be_renamed else WRONG_NUMBERS,
            f"{wording.listing(wording.module_patterns(names))} {verb} not in any file."
            f"{_likely_cause(model, names)} {outcome}",
            names,
            needs_to_restore(model, subject.base, names),
            readers=readers_of(model, names) if is_needed else (TRANSFORMERS,),
        )


def _likely_cause(model: Model, names: list[str]) -> str:
    assert model.architecture
    layers, settings = model.architecture.layers, model.architecture.settings
    if unread := [n for n in model.checkpoint.unread_weight_files if n.endswith(".safetensors")]:
        return f" {INDEX} leaves out {wording.listing(unread)}."
    if names == [model.naming.head]:
        return " tie_word_embeddings is not true, so the head must be stored."
    if all(name.endswith(".bias") for name in names):
        flags = model.architecture.bias_flags
        return "".join(f" {key} is true." for key in flags if settings.get(key))
    stored = {
        module.slot.layer for module in model.modules.values() if module.parts and module.slot
    }
    if layers - 1 not in stored:
        return f" num_hidden_layers is {layers}, and {len(stored - {None})} are stored."
    return ""


def _has_tower(model: Model) -> bool:
    """Whether any module lies outside the text model."""
    firsts = (kind[0] for kind in model.kinds if kind[0].parts)
    return any(module.slot is None or module.slot.role == TOWER for module in firsts)


@header_rule(
    "warning",
    remedy="Write a g_idx in natural order.",
    symptoms=(r"g_idx does not exist",),
)
def missing_group_index(subject: Subject) -> Iterator[Problem]:
    """A GPTQ module without act-order has no `g_idx`, as the oldest writers left it.

    vLLM does without it. Other loaders insist on it.
    """
    names = [
        name
        for name in with_quirk(subject.model, Quirk.NO_GROUP_INDEX)
        if Quirk.NO_GROUP_INDEX not in subject.model.modules[name].declared.quirks
    ]
    if names and not subject.model.checkpoint.is_partial:
        message = f"{names[0]} has no g_idx{and_more(names)}. Some loaders refuse that."
        yield Problem(REFUSED, message, names, (Reencode(),), readers=(OTHER_LOADERS,))


@header_rule(
    remedy="Calibrate again, or drop the KV-cache scheme: the weights are unharmed.",
    needs_geometry=True,
)
def missing_kv_scale(subject: Subject) -> Iterator[Problem]:
    """The config has a static `kv_cache_scheme`, and a layer has no `k_scale` or `v_scale`.

    The scheme switches vLLM to an FP8 cache, which then runs uncalibrated.
    """
    model = subject.model
    architecture, scheme = model.architecture, model.method.kv_scheme
    if not (architecture and scheme and comparable_kinds(model)) or scheme.dynamic:
        return
    names = []
    for prefix in _attention_prefixes(architecture):
        for scale in _KV_SCALES:
            spellings = [scale, "kv_scale", f"attn.{scale}"]
            spellings += f"{scale[0]}_proj.{scale}", f"{scale[0]}_proj.output_scale"
            if not any(prefix + spelling in model.tensors for spelling in spellings):
                names.append(prefix + scale)
    if names and not model.checkpoint.is_partial:
        yield Problem(
            WRONG_NUMBERS,
            f"The config has a kv_cache_scheme, but {names[0]} is missing{and_more(names)}.",
            names,
            (DropKvScheme(),),
        )


def _attention_prefixes(architecture: Architecture) -> list[str]:
    """Those of the blocks that keep keys and values. Linear attention has no such cache."""
    keys = (
        name.rpartition(".")[0]
        for name, slot in architecture.matrices.items()
        if slot.role in ("k", "qkv", "kv_b") and not slot.is_draft
    )
    convolved = {name.rsplit(".", 2)[0] for name in architecture.vectors if "conv" in name}
    return [f"{block}." for block in keys if block not in convolved]


@header_rule("warning", remedy="Quantize again, and save the whole model.", needs_geometry=True)
def missing_vision_tower(subject: Subject) -> Iterator[Problem]:
    """The config has a `vision_config`, and every tensor belongs to the text model.

    Text works. Images go through a tower that was never loaded.
    """
    model = subject.model
    is_wrapper = model.config.get("vision_config") and model.naming.multimodal
    if not is_wrapper or not comparable_kinds(model) or subject.base:
        return
    if not _has_tower(model) and not model.checkpoint.is_partial:
        yield Problem(
            WRONG_NUMBERS,
            "The config has a vision_config, but no tensor belongs to a vision tower.",
        )
