"""Where vLLM builds a layer one way and the checkpoint stores it another."""

from collections.abc import Iterator

from repack import wording
from repack.engines import features
from repack.engines.kernels.placement import TO_COMPRESSED_TENSORS, TO_DENSE
from repack.engines.layers import ROUTERS, Layer
from repack.engines.problem import (
    REFUSED,
    Problem,
)
from repack.engines.target import Target
from repack.formats.spec import Quirk
from repack.model.model import Model
from repack.model.needs import Densify, Need, Reencode, Regroup

_FLOAT_EMBEDDINGS = ("mixtral", "gemma2")
"""The model classes that keep the quantization config from their embedding."""

_OLD_LAYOUTS = frozenset({Quirk.PADDED_WORDS, Quirk.UNPACKED_ZEROS})


def loading_problems(model: Model, layers: list[Layer], target: Target) -> Iterator[Problem]:
    for layer in layers:
        if layer.is_mixed:
            yield _mixed_fusion(layer)
        if layer.role in ("embedding", "head", *ROUTERS):
            yield from _unquantizable(model, layer, target)
    yield from _stored_layouts(model)
    architecture = model.architecture
    if architecture and architecture.model_type.startswith("deepseek") and architecture.tied:
        has_head = model.checkpoint.config_only or any(layer.role == "head" for layer in layers)
        if not has_head:
            message = (
                "vLLM's DeepSeek classes ignore tie_word_embeddings, and no lm_head is stored, "
                "so the head is never loaded."
            )
            yield Problem(REFUSED, message, code="unsupported-architecture")


def _mixed_fusion(layer: Layer) -> Problem:
    encodings = layer.encodings
    kinds = []
    for encoding in encodings:
        alike = (module for module in layer.members[0] if module.declared == encoding)
        names = wording.listing(dict.fromkeys(m.name.rpartition(".")[2] for m in alike))
        kinds.append(f"{names}: {encoding if encoding.weights else 'unquantized'}")
    message = (
        f"vLLM joins these modules into one layer with one scheme, but they differ "
        f"({'. '.join(kinds)}). It refuses them, or loads some of them wrongly."
    )
    cures: list[Need] = [Densify(tuple(m.name for m in layer.modules if m.declared.weights))]
    sizes = {encoding.weights.group_size for encoding in encodings if encoding.weights} - {0}
    if sizes and all(encoding.weights for encoding in encodings):
        cures.insert(0, Regroup(min(sizes)))
    return Problem(REFUSED, message, layer.names, code="mixed-fusion", cures=tuple(cures))


def _unquantizable(model: Model, layer: Layer, target: Target) -> Iterator[Problem]:
    release, method = target.release, model.method.name
    quantized = tuple(
        module.name
        for module in layer.modules
        if (module.spec.encoding if module.spec else module.declared).weights
    )
    if not quantized or model.architecture is None:
        return
    if layer.role in ROUTERS:
        is_linear = model.architecture.module_class(layer.role) == "Linear"
        is_built = is_linear and release.has(features.QUANTIZED_LINEAR_ROUTER)
        # A lone GPTQ or AWQ config does not say that its routers were left as floats.
        is_built = is_built or (model.checkpoint.config_only and model.method.skips_float_modules)
    elif layer.role == "head":
        spans = {"compressed-tensors": features.CT_HEAD, "fp8": None}
        span = spans.get(method, features.GPTQ_HEAD)
        is_built = span is not None and release.has(span)
    else:
        is_packed = layer.encoding.format == "pack-quantized"
        is_offered = model.architecture.model_type not in _FLOAT_EMBEDDINGS
        is_built = is_packed and is_offered and release.has(features.CT_EMBEDDING)
    if not is_built:
        message = (
            f"{release} builds the {layer.role.replace('_', ' ')} unquantized, and has no place "
            "for these tensors. It stops while loading them."
        )
        yield Problem(
            REFUSED, message, quantized, code="unquantizable-module", cures=(Densify(quantized),)
        )


def _stored_layouts(model: Model) -> Iterator[Problem]:
    """Tensors that fit their config, but not vLLM's loader."""
    specs = {id(module.spec): module.spec for module in model.modules.values()}

    def stored_as(identities: set[int]) -> tuple[str, ...]:
        return tuple(m.name for m in model.modules.values() if id(m.spec) in identities)

    for quirk in sorted(_OLD_LAYOUTS):
        if old := {key for key, spec in specs.items() if spec and quirk in spec.encoding.quirks}:
            message = (
                f"These modules have {quirk}, as older releases of compressed-tensors wrote "
                "them. vLLM stops with a bare AssertionError while loading them."
            )
            yield Problem(
                REFUSED, message, stored_as(old), code="old-layout", cures=(Reencode(), TO_DENSE)
            )
    if model.method.name == "fp8":
        per_channel = {
            key
            for key, spec in specs.items()
            if spec and spec.encoding.weights and spec.scheme.strategy == "channel"
        }
        if per_channel or model.method.raw.get("weight_scale_method") == "row":
            message = (
                "These FP8 weights have one scale for each channel, which quant_method fp8 does "
                "not have. vLLM stops with a bare AssertionError while loading them."
            )
            cures = TO_COMPRESSED_TENSORS, TO_DENSE
            yield Problem(
                REFUSED, message, stored_as(per_channel), code="fp8-channel-scales", cures=cures
            )
