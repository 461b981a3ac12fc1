"""A config's lists of modules, where the engine reads them otherwise than their writers do."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import accumulate

from repack import wording
from repack.engines import features
from repack.engines.kernels.sharded_layer import TO_COMPRESSED_TENSORS, TO_DENSE
from repack.engines.layers import Layer, absent_parts, are_alike
from repack.engines.methods import handling_of
from repack.engines.problem import NOT_KNOWN, REFUSED, Problem
from repack.engines.profiles.profile import IGNORED_PARTS, NAMED_PARTS, NAMED_TARGETS, Row
from repack.engines.target import Target
from repack.errors import CheckpointError
from repack.formats.methods.method import Method
from repack.formats.spec import DENSE, Encoding
from repack.model.model import Model
from repack.model.module import Module
from repack.model.needs import Relabel

_USUAL_EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj")
_OVERRIDES = "dynamic"
_TARGET_ALL = {"all": {"targets": ["Linear"], "weights": {}}}


class _Reader:
    """The config as an engine applies it: lists to a layer's parts, overrides to its fused name."""

    def __init__(self, model: Model, target: Target) -> None:
        self._method = model.method
        self._spellings = model.naming.spellings
        self._applies_overrides = target.release.has(features.GPTQ_OVERRIDES)
        self._overrides_parts = target.release.has(features.GPTQ_OVERRIDES_MATCH_PARTS)

    def built_as(self, layer: Layer, module: Module, fused_name: str) -> Encoding:
        fused = self._spellings(fused_name)
        is_whole = layer.role == "experts" and handling_of(self._method).lists_experts_whole
        names = fused if is_whole else self._spellings(module.listed_names[0])
        listed = self._lists.encoding_of(names, "Linear")
        if listed == DENSE or not (self._applies_overrides and self._method.raw.get(_OVERRIDES)):
            return listed
        if self._overrides_parts and layer.role != "experts":
            part = f"{fused_name.rpartition('.')[0]}.{module.name.rpartition('.')[2]}"
            fused = (*self._spellings(part), *fused)
        return self._overrides.encoding_of(fused, "Linear")

    @cached_property
    def _lists(self) -> Method:
        return self._without(_OVERRIDES)

    @cached_property
    def _overrides(self) -> Method:
        return self._without(self._method.module_list_key)

    def _without(self, key: str) -> Method:
        method = self._method
        return type(method)(method.raw | {key: None}) if method.raw.get(key) else method


def misread_lists(model: Model, layers: list[Layer], target: Target) -> Iterator[Problem]:
    method = model.method
    if not method.module_list_key or model.unknown_format:
        return
    # With no list of its own, a config leaves unquantized whatever is stored as floats.
    infers = target.release.has(features.SKIPS_FLOAT_MODULES)
    infers = infers and not method.raw.get(method.module_list_key)
    has_packed_experts = any(layer.role == "experts" and layer.encoding.weights for layer in layers)
    reader = _Reader(model, target)
    for layer in layers:
        if not layer.is_quantizable or layer.is_mixed:
            continue
        if layer.encoding.weights:
            is_safe = not method.raw.get(_OVERRIDES)
        else:
            is_safe = infers and (layer.role != "experts" or has_packed_experts)
        if not is_safe:
            with suppress(CheckpointError):  # a pattern that runs out of time is judged elsewhere
                yield from _misread(reader, layer, target)


def _misread(reader: _Reader, layer: Layer, target: Target) -> Iterator[Problem]:
    readings = (
        (fused, reader.built_as(layer, fused[0], fused[0].fused_name)) for fused in layer.members
    )
    misread = [(fused, built) for fused, built in readings if not are_alike(built, layer.encoding)]
    if not misread:
        return
    (example, *_), built = misread[0]
    names = tuple(module.name for fused, _ in misread for module in fused)
    if target.release.has(features.RECORDED_LAYER_NAMES) or not are_alike(
        reader.built_as(layer, example, _fused_as_stored(example)), layer.encoding
    ):
        message = (
            f"By the config, {target.release} builds {example.fused_name} as {built}, "
            f"but its modules are {layer.encoding}. It fails while loading them, or skips them."
        )
        yield Problem(
            REFUSED, message, names, code="misread-config", cures=(Relabel(), TO_COMPRESSED_TENSORS)
        )
    else:
        message = (
            f"The config is right if {target.release} calls this layer {_fused_as_stored(example)},"
            f" and wrong if it calls it {example.fused_name}."
        )
        yield Problem(NOT_KNOWN, message, names, (Relabel(),), code="misread-config")


def untargeted_layers(model: Model, layers: list[Layer], target: Target) -> Iterator[Problem]:
    """Older releases want compressed-tensors to either target or ignore each linear layer."""
    method, span = model.method, features.CT_LEAVES_UNTARGETED
    if target.release.has(span) or not method.config_groups:
        return
    floats = [each for each in layers if each.is_quantizable and each.encoding == DENSE]
    if not target.release.has(features.CT_IGNORES_EXPERTS):
        for layer in (each for each in floats if each.role == "experts"):
            message = target.release.lacks(features.CT_IGNORES_EXPERTS, "experts that are ignored")
            yield Problem(REFUSED, message, layer.names, code="misread-config", cures=(TO_DENSE,))
    names: tuple[str, ...] = ()
    with suppress(CheckpointError):
        everything = type(method)(method.raw | {"config_groups": _TARGET_ALL})
        spellings = model.naming.spellings
        names = tuple(
            name
            for layer in floats
            for name in layer.names
            if everything.encoding_of(spellings(name), "Linear").weights
        )
    if names:
        message = target.release.lacks(span, "modules that are neither targeted nor ignored")
        yield Problem(REFUSED, message, names, code="misread-config", cures=(Relabel(),))


def misnamed_experts(model: Model, layers: list[Layer], target: Target) -> Iterator[Problem]:
    method, release = model.method, target.release
    if method.config_groups and release.has(features.CT_ASKS_FOR_USUAL_EXPERT_NAMES):
        endings = [f".0.{part}" for part in _USUAL_EXPERT_NAMES]
        manner = f"as {wording.listing(_USUAL_EXPERT_NAMES)}"
    elif release.has(handling_of(method).overrides_experts_whole):
        endings, manner = [""], "by one name for each layer"
    else:
        return
    for layer in (each for each in layers if each.role == "experts" and not each.is_mixed):
        stem = _fused_as_stored(layer.members[0][0])
        with suppress(CheckpointError):
            names = (model.naming.spellings(stem + ending) for ending in endings)
            if not all(are_alike(method.encoding_of(n, "Linear"), layer.encoding) for n in names):
                message = (
                    f"{release} asks the config about experts {manner}, and does not get the "
                    "scheme that these are stored in."
                )
                cures = Relabel(), TO_COMPRESSED_TENSORS
                yield Problem(REFUSED, message, layer.names, code="misread-config", cures=cures)


def unmatched_names(
    model: Model, layers: list[Layer], row: Row, target: Target
) -> Iterator[Problem]:
    """Some classes ask a compressed-tensors config only about their own names for their layers."""
    method, release = model.method, target.release
    if not method.config_groups or row.keys().isdisjoint(
        (NAMED_TARGETS, NAMED_PARTS, IGNORED_PARTS)
    ):
        return

    def is_matched(layer: Layer, module: Module) -> bool:
        names = model.naming.spellings(_fused_as_stored(module))
        return are_alike(method.encoding_of(names, "Linear"), layer.encoding)

    def unknown(key: str) -> Problem:
        message = f"For this family with {key}, {release} may fail: it {row[key].outcome}."
        return Problem(NOT_KNOWN, message, code="misread-config")

    with suppress(CheckpointError):
        if NAMED_TARGETS in row and method.encoding_of([""], "Linear") == DENSE:
            yield unknown(NAMED_TARGETS)
        for layer in (each for each in layers if each.is_quantizable and not each.is_mixed):
            is_routed = layer.role == "experts"
            unmatched = [fused for fused in layer.members if not is_matched(layer, fused[0])]
            if layer.encoding.weights:
                if NAMED_PARTS in row and unmatched and not is_routed:
                    message = f"For this family with {NAMED_PARTS}, {release} stops."
                    names = [module.name for fused in unmatched for module in fused]
                    yield Problem(
                        REFUSED, message, names, code="misread-config", cures=(Relabel(),)
                    )
            elif seen := row.get(IGNORED_PARTS):
                is_unsure = unmatched or len(layer.members[0]) == 1
                if is_unsure and is_routed == ("experts" in seen.outcome):
                    yield unknown(IGNORED_PARTS)


def _fused_as_stored(module: Module) -> str:
    """The name of its fused layer, under the parents that the checkpoint gives it."""
    block, is_routed, _ = module.name.partition(".experts.")
    if is_routed:
        return f"{block}.experts"
    return f"{module.name.rpartition('.')[0]}.{module.fused_name.rpartition('.')[2]}"


def swallowed_modules(model: Model, target: Target) -> Iterator[Problem]:
    """Given no ignore list, the engine makes one of whatever owns only floats."""
    method = model.method
    if not (handling_of(method).infers_floats and model.architecture) or method.ignore_lists:
        return
    if not target.release.has(features.SKIPS_FLOAT_MODULES):
        return
    owners = {name.rpartition(".")[0]: name for name in model.architecture.vectors}
    for kind in (kind for kind in model.kinds if kind[0].declared.weights):
        parents = accumulate(kind[0].name.split(".")[:-1], lambda path, step: f"{path}.{step}")
        if owner := next((parent for parent in parents if parent in owners), None):
            yield Problem(
                REFUSED,
                f"The config has no {method.ignore_keys[0]}, so the engine takes all that lies "
                "beside such a tensor to be floats, and stops while loading the codes.",
                [module.name for module in kind],
                code="misread-config",
                cures=(Relabel(), TO_COMPRESSED_TENSORS),
                example=f"{owners[owner]} belongs to no linear module",
            )


def unlisted_parts(model: Model, layers: list[Layer]) -> Iterator[Problem]:
    """The engine wants the config to treat all of q, k and v alike, even where a layer has no v."""
    fused = (members[0] for layer in layers if layer.role == "qkv" for members in layer.members)
    for module in fused if model.method.raw and not model.method.skips_float_modules else ():
        for part in absent_parts(module, model):
            with suppress(CheckpointError):
                stated = model.method.encoding_of(model.naming.spellings(part), "Linear")
                if bool(stated.weights) != bool(module.declared.weights):
                    problem = Problem(
                        REFUSED,
                        "The engine asks the config about it all the same, and stops because the "
                        "parts of one fused layer differ.",
                        code="misread-config",
                        cures=(Relabel(),),
                    )
                    yield problem.at(module.name, f"The layer has no {part}")


def is_ignored_by_path(module: Module, model: Model, target: Target) -> bool:
    """Whether the engine leaves a module as floats because the config ignores one above it."""
    entries = (entry for each in model.method.ignore_lists.values() for entry in each)
    return target.release.has(handling_of(model.method).ignores_by_path) and any(
        f".{entry.removeprefix('model.').rstrip('.')}." in f".{module.name}." for entry in entries
    )
