"""A config that does not describe the tensors: their sizes, or which are quantized and how."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from repack import wording
from repack.checkpoint.tensor import FLOAT_DTYPES
from repack.engines.module_lists import is_ignored_by_path
from repack.engines.problem import (
    ENGINE,
    OTHER_LOADERS,
    REFUSED,
    SUSPICIOUS,
    WRONG_NUMBERS,
    Problem,
)
from repack.errors import CheckpointError
from repack.formats.methods.method import KEY
from repack.formats.reading import FORMATS
from repack.formats.spec import Scheme, WeightSpec
from repack.model.model import Model
from repack.model.module import Module
from repack.model.needs import Convert, DropTensors, Need, RecoverConfig, Relabel
from repack.validate.edits import edit_settings, set_quantization
from repack.validate.modules import (
    comparable_kinds,
    is_draft,
    modules_by,
    modules_where,
    names_of,
    readers_of,
    unexpected_names,
)
from repack.validate.subject import Subject, header_rule
from repack.wording import and_more

_USUAL_PROJECTION = re.compile(r"\.layers\..*\.([qkvo]|qkv|gate|up|gate_up|down)_proj$")


@header_rule(
    remedy="Give the config the sizes that the tensors have.",
    symptoms=(r"size mismatch for .*copying a param", r"start \(\d+\) \+ length \(\d+\) exceeds"),
    needs_geometry=True,
)
def config_contradicts_tensors(subject: Subject) -> Iterator[Problem]:
    """A size in the config is not the one that all the tensors agree on.

    People shrink `intermediate_size` to get past a tensor-parallel error. vLLM then cuts the
    tensors to size without a word, which drops trained channels.
    """
    model = subject.model
    if model.corrections and model.architecture and comparable_kinds(model):
        stated = model.architecture.settings.reading(model.checkpoint.config)
        pairs = (
            f"{stated.stored_key(key)} is "
            f"{stated.get(key) if stated.is_stated(key) else 'left at its default'} in the config "
            f"and {value} in the tensors"
            for key, value in model.corrections.items()
        )
        yield Problem(
            WRONG_NUMBERS,
            f"{wording.listing(pairs)}. Engines refuse the tensors, or cut them to size without "
            "an error.",
            needs=edit_settings(model, model.corrections),
        )


@header_rule(
    remedy="Restore the quantization config. `fix` can rebuild it from a recipe.yaml.",
    symptoms=(r"Unknown quantization type",),
)
def quantization_config_missing(subject: Subject) -> Iterator[Problem]:
    """The tensors are quantized, and no config says so.

    The block is often deleted to get past a reader that is too old for it. FP8 and INT8 weights
    then load without their scales.
    """
    model = subject.model
    if not model.method.raw and (modules := _select(model, _is_quantized_but_not_declared)):
        assert modules[0].spec
        yield Problem(
            WRONG_NUMBERS,
            f"config.json has no {KEY}, but the weights are stored as "
            f"{modules[0].spec.encoding.format}. Loaders refuse them, or ignore their scales.",
            names_of(modules),
            (RecoverConfig(),),
        )


@header_rule(
    remedy="Add the modules to the config's list of those that are not quantized.",
    symptoms=(r"no module or parameter named '[^']+\.weight'", r"KeyError: '[^']+\.weight'"),
)
def float_module_targeted(subject: Subject) -> Iterator[Problem]:
    """The config quantizes a module that is stored as floats.

    An engine builds it quantized, and then refuses its weight or casts it and leaves the scale
    uninitialised. Routers that fell off the ignore list are the commonest case. It is a warning
    for draft layers, and for modules that repack cannot place, such as a vision tower's.
    """
    model = subject.model
    modules = _select(model, _is_float_but_targeted)
    if not modules:
        return
    names = names_of(modules)
    built = (each for each in modules if not is_ignored_by_path(each, model, subject.target))
    certain = [module for module in built if _is_certain(model, module)]
    first = (certain or modules)[0]
    assert first.spec
    yield Problem(
        REFUSED if certain else SUSPICIOUS,
        f"{first.name} is stored as {first.spec.dtype} with no scales{and_more(names)}, but the "
        f"config does not ignore it and so declares {first.declared.weights}. An engine that "
        "builds it quantized refuses the weight, or leaves its scale uninitialised.",
        names,
        _needs_to_ignore(model, modules),
    )


@header_rule(
    remedy="Take the modules off the ignore list, or add them to the targets.",
    symptoms=(
        r"no module or parameter named '[^']+\.(weight_packed|weight_scale|qweight|weight_shape)",
        r"KeyError: '[^']+\.(weight_packed|weight_scale|qweight|weight_shape)",
    ),
)
def quantized_module_ignored(subject: Subject) -> Iterator[Problem]:
    """A module is stored quantized, and the config ignores it or does not target it.

    An engine builds it as floats, and has nowhere to put its codes and scales.
    """
    model = subject.model
    modules = _select(model, _is_quantized_but_not_declared) if model.method.raw else []
    modules = [module for module in modules if not _is_never_quantized(module)]
    if modules:
        names = names_of(modules)
        assert modules[0].spec
        yield Problem(
            REFUSED if any(_is_certain(model, module) for module in modules) else SUSPICIOUS,
            f"{names[0]} is stored as {modules[0].spec.encoding}{and_more(names)}, but the config "
            "ignores it or does not target it. Engines build it as floats and cannot load it.",
            names,
            _needs_to_unignore(model, modules),
        )


@header_rule(
    remedy="Write a quantization config that describes the tensors.",
    symptoms=(r"Attempted to load weight \(torch\.Size\(.*\) into parameter",),
)
def scheme_mismatch(subject: Subject) -> Iterator[Problem]:
    """The tensors are quantized in another format, width or granularity than the config states.

    The shapes of codes, scales and zero points settle what they are. GPTQ and AWQ use the same
    tensor names, and are easily mislabelled.
    """
    model = subject.model
    for cause, modules in modules_by(model, partial(_mismatch, model)).items():
        first, names = modules[0], names_of(modules)
        shapes = (
            f"{suffix} {list(tensor.shape)}"
            for suffix, tensor in sorted(first.parts.items())
            if len(tensor.shape) == 2
        )
        message = f"{cause}: {first.name} has {wording.listing(shapes)}."
        if first.spec and first.spec.encoding in model.method.overruled:
            targets = wording.listing(dict.fromkeys(model.method.contested_targets))
            message += f" Several config groups target {targets}, and loaders keep only the last."
        yield Problem(
            REFUSED,
            message,
            names,
            _relabelling(model, modules),
            readers=readers_of(model, names),
        )


@header_rule(remedy="Pack the weights, or save the model again with save_compressed=True.")
def saved_uncompressed(subject: Subject) -> Iterator[Problem]:
    """The weights are floats beside their scales, as `save_compressed=False` leaves them.

    The config's format is then `dense`. transformers rounds such weights as it runs, and engines
    have no kernel for them. Packing gives the codes that a compressed save would have held.
    """
    modules = _select(subject.model, lambda module: module.declared.format == "uncompressed")
    if names := names_of(modules):
        yield Problem(
            REFUSED,
            f"The config's format is dense, and {names[0]} holds floats beside its scales"
            f"{and_more(names)}. Engines load only compressed weights.",
            names,
            (Convert("compressed-tensors"),),
            readers=(ENGINE, OTHER_LOADERS),
        )


def _relabelling(model: Model, modules: list[Module]) -> tuple[Need, ...]:
    """Older writers saved zero points and group indices that say nothing. Those can just go."""
    if not all(module.reading.decodable for module in modules):
        return ()
    idle = [_idle_part(module) if model.checkpoint.store.folder else None for module in modules]
    return (DropTensors(tuple(filter(None, idle))),) if all(idle) else (Relabel(),)


def _idle_part(module: Module) -> str | None:
    parts, declared = module.parts, module.declared.weights
    with suppress(CheckpointError):
        if declared and declared.symmetric and "weight_zero_point" in parts:
            is_idle = module.weight().zero_points is None
            return f"{module.name}.weight_zero_point" if is_idle else None
        if declared and not declared.act_order and "weight_g_idx" in parts:
            return f"{module.name}.weight_g_idx" if module.weight().group_index is None else None
    return None


def _mismatch(model: Model, module: Module) -> str | None:
    spec, declared = module.spec, module.declared
    if spec is None or bool(spec.encoding.weights) != bool(declared.weights):
        return None
    if module.mismatched_parts("dtype"):
        return None
    stored = spec.encoding
    if stored.format != declared.format and (model.method.raw or stored.weights):
        return (
            f"The config declares the format {declared.format}, and the tensors are {stored.format}"
        )
    if not stored.weights or not declared.weights or not module.reading.decodable:
        return None
    if not model.method.has_channel_scales and stored.weights.strategy == "channel":
        return None  # the engine rules have more to say about this one
    return _scheme_difference(model, spec, declared.weights)


def _scheme_difference(model: Model, spec: WeightSpec, declared: Scheme) -> str | None:
    stored, keys = spec.scheme, model.method.key_names
    if (stored.type, stored.bits) != (declared.type, declared.bits):
        return f"The config's {keys.bits} says {declared}, and the codes say {stored}"
    if stored.grid(spec.shape) != declared.grid(spec.shape):
        key = {"group": keys.group_size, "block": keys.block}.get(declared.strategy, keys.strategy)
        return f"The config's {key} says {declared}, and the scales say {stored}"
    if declared.symmetric and not stored.symmetric:
        return "The config says symmetric, and there is a weight_zero_point"
    if spec.encoding in model.method.overruled and stored != declared:
        return f"The config says {declared}, and the tensors say {stored}"
    if stored.act_order and not declared.act_order:
        return "The config has no actorder, and there is a weight_g_idx"
    return None


def _select(model: Model, test: Callable[[Module], bool]) -> list[Module]:
    modules = modules_where(model, test)
    unexpected = set(unexpected_names(model)) if modules else set()
    return [module for module in modules if module.name not in unexpected]


def _is_float_but_targeted(module: Module) -> bool:
    spec = module.spec
    is_plain = spec is not None and not spec.encoding.weights and module.reading.decodable
    return is_plain and module.declared.weights is not None


def _is_quantized_but_not_declared(module: Module) -> bool:
    spec = module.spec
    if spec is None or module.declared.weights or not spec.encoding.weights:
        return False
    return module.parts[FORMATS[spec.encoding.format].main].dtype not in FLOAT_DTYPES


def _is_never_quantized(module: Module) -> bool:
    """No label cures a module that vLLM builds as floats, so the engine rules report it."""
    return module.slot is not None and module.slot.blueprint.module_class == "Router"


def _is_certain(model: Model, module: Module) -> bool:
    """Whether engines are sure to build the module as the config declares it by this name."""
    if is_draft(model, module.name):
        return False
    if module.stack:
        return True
    if module.slot is None:
        is_usual = _USUAL_PROJECTION.search(module.name) and "vis" not in module.name
        return model.architecture is None and bool(is_usual)
    if module.slot.blueprint.spec.placement is None:
        return module.slot.blueprint.is_text and module.slot.blueprint.spec.fate != "skipped"
    names = model.naming.spellings(module.fused_name)  # vLLM honours the fused name too
    is_fused = module.name not in names
    return not (is_fused and any(n in e for n in names for e in model.method.ignore_lists.values()))


def _needs_to_ignore(model: Model, modules: list[Module]) -> tuple[Need, ...]:
    names = [name for module in modules for name in module.listed_names]
    return set_quantization(model, model.method.with_ignored(names)) or (Relabel(),)


def _needs_to_unignore(model: Model, modules: list[Module]) -> tuple[Need, ...]:
    """Striking out the entries keeps the activation scheme, which tensors alone may not show."""
    listed = (name for module in modules for name in module.listed_names)
    names = {spelling for name in listed for spelling in model.naming.spellings(name)}
    if edits := set_quantization(model, model.method.without_ignored(names)):
        return edits
    return () if any(module.reading.mismatches for module in modules) else (Relabel(),)
