"""Where the engine builds a layer one way and the checkpoint stores it another."""

from collections.abc import Iterator

from repack import wording
from repack.checkpoint.checkpoint import CONFIG
from repack.engines import features
from repack.engines.kernels.sharded_layer import TO_COMPRESSED_TENSORS, TO_DENSE
from repack.engines.layers import ROUTERS, Layer
from repack.engines.methods import handling_of
from repack.engines.problem import REFUSED, Problem
from repack.engines.readers.registry import embedding_match
from repack.engines.releases import Release
from repack.engines.sharding import counts_of
from repack.engines.target import Target
from repack.formats.reading import FORMATS, Reading
from repack.formats.spec import Quirk
from repack.model.model import Model
from repack.model.module import Module
from repack.model.needs import Densify, EditJson, MatchFusedParts, Need, Reencode, Regroup

_DIALECTS = {
    "mistral-fp8": ("mistral3", "ministral3", "mistral"),
    "deepseek-fp8": ("deepseek_v4",),
    "deepseek-fp4": ("deepseek_v4",),
}
"""Formats whose tensor names only the classes of these model types load."""

_OLD_LAYOUTS = frozenset({Quirk.PADDED_WORDS, Quirk.UNPACKED_ZEROS})


def loading_problems(model: Model, layers: list[Layer], target: Target) -> Iterator[Problem]:
    for layer in layers:
        if layer.is_mixed:
            yield _mixed_fusion(layer)
        if layer.role in ("embedding", "head", *ROUTERS) or layer.is_built_as_floats:
            yield from _unquantizable(model, layer, target)
        if layer.role == "in" and target.tp > 1:
            yield from _copied_groups(model, layer, target.tp)
    yield from _stored_layouts(model)
    yield from _dialects(model)
    yield from _modelopt_stacks(model)


def _mixed_fusion(layer: Layer) -> Problem:
    encodings = layer.encodings
    kinds = []
    for encoding in encodings:
        alike = (module for module in layer.members[0] if module.declared == encoding)
        names = wording.listing(dict.fromkeys(_short_name(module.name) for module in alike), most=3)
        kinds.append(f"{names}: {encoding if encoding.weights else 'unquantized'}")
    message = (
        f"The engine joins these modules into one layer with one scheme, but they differ "
        f"({'. '.join(kinds)}). It refuses them, or loads some of them wrongly."
    )
    cures: list[Need] = [Densify(tuple(m.name for m in layer.modules if m.declared.weights))]
    sizes = {encoding.weights.group_size for encoding in encodings if encoding.weights} - {0}
    if all(encoding.weights for encoding in encodings):
        cures.insert(0, MatchFusedParts())
        if sizes:
            cures.insert(0, Regroup(min(sizes)))
    return Problem(REFUSED, message, layer.names, code="mixed-fusion", cures=tuple(cures))


def _short_name(module: str) -> str:
    """What tells a module from the others in its fused layer."""
    _, is_expert, rest = module.rpartition(".experts.")
    return f"experts.{rest}" if is_expert else module.rpartition(".")[2]


def _unquantizable(model: Model, layer: Layer, target: Target) -> Iterator[Problem]:
    release = target.release
    quantized = tuple(
        module.name
        for module in layer.modules
        if (module.spec.encoding if module.spec else module.declared).weights
    )
    if not quantized or model.architecture is None:
        return
    if not any(blueprint.spec.placement for blueprint in layer.blueprints):
        return  # how the engine builds it is not known
    is_reached = all(
        each.spec.placement.quantizes for each in layer.blueprints if each.spec.placement
    )
    if layer.role in ("head", "embedding") and not is_reached:
        is_built = False
    elif layer.role not in ("head", "embedding"):
        is_built = not layer.is_built_as_floats and release.has(features.QUANTIZED_LINEAR_ROUTER)
        # A lone GPTQ or AWQ config does not say that its routers were left as floats.
        is_built = is_built or (model.checkpoint.config_only and model.method.skips_float_modules)
    elif layer.role == "head":
        is_built = release.has(handling_of(model.method).quantized_head)
        is_in_blocks = bool(layer.encoding.weights and layer.encoding.weights.block_rows > 1)
        is_built &= _is_targeted(model, model.modules[quantized[0]]) and not is_in_blocks
    else:
        is_packed = layer.encoding.format == "pack-quantized"
        match = embedding_match(model.config, release)
        is_built = is_packed and match != "never" and release.has(features.CT_EMBEDDING)
        if is_built:
            yield from _packed_embedding(model, quantized, release, match)
    if not is_built:
        is_named = layer.role in ("head", "embedding", *ROUTERS)
        what = (
            f"the {layer.role.replace('_', ' ')}, {quantized[0]}," if is_named else "these modules"
        )
        message = (
            f"{release} builds {what} unquantized, and has no place "
            "for these tensors. It stops while loading them."
        )
        yield Problem(
            REFUSED, message, quantized, code="unquantizable-module", cures=(Densify(quantized),)
        )


def _copied_groups(model: Model, layer: Layer, tp: int) -> Iterator[Problem]:
    """A Mamba mixer with one group copies it to every rank, by a loader that knows few tensors."""
    architecture, scheme = model.architecture, layer.encoding.weights
    if not (architecture and scheme):
        return
    counts = (count for each in layer.blueprints for count in counts_of(each, architecture))
    key = next((c.key for c in counts if c.sharing == "single" and c.value == 1), None)
    if key and (FORMATS[layer.encoding.format].main != "weight" or scheme.block_rows > 1):
        message = (
            f"{key} is 1, so the engine copies a part of these modules to all {tp} ranks. It can "
            "do that only to a tensor called weight and to scales for each of its rows, and stops "
            "while loading these."
        )
        cures = (Densify(layer.names),)
        yield Problem(REFUSED, message, layer.names, code="unquantizable-module", cures=cures)


def _is_targeted(model: Model, head: Module) -> bool:
    """vLLM calls every head lm_head, and does not rename all others in a config's targets."""
    if not (model.method.config_groups and head.slot) or head.slot.blueprint.spec.ignorable:
        return True
    is_renamed = head.fused_name != head.name  # or else the class gives its head no name at all
    return is_renamed and bool(model.method.encoding_of([head.fused_name], "Head").weights)


def _packed_embedding(
    model: Model, names: tuple[str, ...], release: Release, match: str
) -> Iterator[Problem]:
    if model.architecture and model.architecture.tied:
        message = (
            f"{names[0]} is packed, and the head is tied to it. {release} ties the head to a "
            "float weight, which this embedding does not have."
        )
        yield Problem(REFUSED, message, names, code="unquantizable-module", cures=(Densify(names),))
    elif match == "by class" and not model.method.encoding_of([""], "Embedding").weights:
        message = (
            f"{release} builds {names[0]} without its name, so only the target Embedding matches "
            "it. It builds it as floats, and stops while loading."
        )
        yield Problem(
            REFUSED, message, names, _target_embedding(model, names[0]), code="misread-config"
        )


def _target_embedding(model: Model, name: str) -> tuple[Need, ...]:
    """Adds the class to the config group that names the module."""
    method = model.method
    for key, group in method.config_groups.items():
        if any(method.entry_covers(target, name) for target in group["targets"]):
            path = method.origin, "config_groups", key, "targets"
            is_on_top = method.origin in model.config
            return (EditJson(CONFIG, path, [*group["targets"], "Embedding"]),) if is_on_top else ()
    return ()


def _dialects(model: Model) -> Iterator[Problem]:
    for modules in model.kinds:
        format = modules[0].declared.format
        if (types := _DIALECTS.get(format)) and model.config.get("model_type") not in types:
            message = (
                f"The engine loads the tensor names of {format} only for {wording.listing(types)}."
            )
            names, cures = [module.name for module in modules], (TO_COMPRESSED_TENSORS, TO_DENSE)
            yield Problem(REFUSED, message, names, code="unsupported-format", cures=cures)


def _modelopt_stacks(model: Model) -> Iterator[Problem]:
    """Only the class of the whole Llama 4 renames the scales of ModelOpt's stacked experts."""
    if model.config.get("model_type") != "llama4_text":
        return
    modules = model.modules.values()
    if names := [m.name for m in modules if m.stack and m.declared.format.startswith("modelopt")]:
        message = (
            "The engine's class for llama4_text has no place for the scales of these stacked "
            "experts, and stops with a KeyError while loading them."
        )
        cures = TO_COMPRESSED_TENSORS, TO_DENSE
        yield Problem(REFUSED, message, names, code="unsupported-format", cures=cures)


def _stored_layouts(model: Model) -> Iterator[Problem]:
    """Tensors that fit their config, but not the engine's loader."""
    specs = {module.reading: module.spec for module, *_ in model.kinds}

    def stored_as(readings: set[Reading]) -> tuple[str, ...]:
        return tuple(m.name for m in model.modules.values() if m.reading in readings)

    for quirk in sorted(_OLD_LAYOUTS):
        if old := {key for key, spec in specs.items() if spec and quirk in spec.encoding.quirks}:
            message = (
                f"These modules have {quirk}, as older releases of compressed-tensors wrote "
                "them. The engine stops with a bare AssertionError while loading them."
            )
            yield Problem(
                REFUSED, message, stored_as(old), code="old-layout", cures=(Reencode(), TO_DENSE)
            )
    if not model.method.has_channel_scales:
        per_channel = {
            key
            for key, spec in specs.items()
            if spec and spec.encoding.weights and spec.scheme.strategy == "channel"
        }
        if per_channel or model.method.raw.get("weight_scale_method") == "row":
            message = (
                "These FP8 weights have one scale for each channel, which quant_method fp8 does "
                "not have. The engine stops with a bare AssertionError while loading them."
            )
            cures = TO_COMPRESSED_TENSORS, TO_DENSE
            yield Problem(
                REFUSED, message, stored_as(per_channel), code="fp8-channel-scales", cures=cures
            )
