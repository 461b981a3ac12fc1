"""Routed experts with integer weights.

A shard's inputs are the expert width, and its outputs the hidden size.
"""

from math import gcd

from repack.engines import features
from repack.engines.kernels import awq, gptq, int8, packed
from repack.engines.kernels.sharded_layer import (
    HOPPER,
    MARLIN_GROUPS,
    TO_COMPRESSED_TENSORS,
    Reaction,
    ShardedLayer,
)
from repack.engines.sharding import least_expert_width
from repack.model.needs import ChannelScales, Convert, Need

SMALLEST_GROUP = 32


def gptq_experts(layer: ShardedLayer) -> str | None:
    if not layer.require(features.GPTQ_EXPERTS, "GPTQ experts"):
        return None
    if gptq.is_plain_gptq(layer):
        return halved_groups(layer)
    if not gptq.accepts_gptq(layer):
        return None
    require_whole_words(layer)
    return layer.marlin_or_humming if _suits_marlin(layer) else halved_groups(layer)


def awq_experts(layer: ShardedLayer) -> str | None:
    if not layer.require(features.AWQ_EXPERTS, "AWQ experts") or not awq.accepts_awq(layer):
        return None
    require_whole_words(layer)
    if not layer.scheme.group_size:
        return _refuse_channels(layer)
    return layer.marlin_or_humming if _suits_marlin(layer) else halved_groups(layer)


def packed_experts(layer: ShardedLayer) -> str | None:
    scheme = layer.scheme
    if not layer.require(features.CT_EXPERTS, "compressed-tensors experts", Convert("gptq")):
        return None
    if not packed.accepts_packed(layer) or not (
        scheme.symmetric
        or layer.require(features.CT_ASYMMETRIC_EXPERTS, "asymmetric experts", Convert("awq"))
    ):
        return None
    outcome = layer.stops_with("WNA16 MoE requires the size to be divisible by group_size")
    if not layer.require_whole_groups(outcome, *layer.expert_cuts):
        return None
    require_whole_words(layer)
    if layer.encoding.activations:
        return _fp8_inputs(layer)

    if scheme.bits == 8 and not scheme.symmetric:
        return layer.refuse_experts()
    common_type = scheme.bits in (4, 8)
    humming_declines = scheme.bits == 4 and not scheme.symmetric and scheme.group_size != 32
    prefers_humming = layer.prefers_humming and not humming_declines
    if common_type and _suits_marlin(layer) and not prefers_humming:
        is_trtllm = (scheme.bits, scheme.group_size, scheme.symmetric) == (4, 32, True)
        return "FlashInfer" if is_trtllm and layer.has_trtllm else "Marlin"
    if not scheme.group_size:
        return _refuse_channels(layer)
    if prefers_humming or (not common_type and layer.has(features.HUMMING)):
        return "Humming"
    return _triton(layer) if common_type else layer.refuse_experts()


def _fp8_inputs(layer: ShardedLayer) -> str | None:
    scheme, inputs = layer.scheme, layer.encoding.activations
    assert inputs
    if (scheme.bits, scheme.group_size, scheme.symmetric, inputs.type) != (4, 128, True, "float"):
        return layer.refuse_experts()
    layer.require_tile("kernel-shape", layer.asserts.sentence, inputs=256, outputs=256)
    return "CUTLASS" if layer.capability == HOPPER and layer.dtype == "bfloat16" else "Humming"


def _suits_marlin(layer: ShardedLayer) -> bool:
    size = layer.scheme.group_size
    tile = 1 if layer.has(features.MARLIN_PADS) else 64
    return size in MARLIN_GROUPS and layer.fits(inputs=max(size, tile), outputs=128)


def halved_groups(layer: ShardedLayer) -> str | None:
    """GPTQ and AWQ experts that Marlin declines: vLLM halves the groups until they fit."""
    scheme = layer.scheme
    if not layer.has(features.TRITON_INTEGER_EXPERTS) or scheme.bits not in (4, 8):
        return layer.refuse_experts()
    if not require_halved_groups(layer):
        return None
    return "Humming" if layer.prefers_humming else _triton(layer)


def require_halved_groups(layer: ShardedLayer) -> bool:
    scheme, engine = layer.scheme, layer.target.release.title
    if not scheme.group_size:
        _refuse_channels(layer)
        return False
    for cut in layer.expert_cuts:
        fitted = gcd(scheme.group_size, cut.size)
        if cut.whole % scheme.group_size:
            outcome = Reaction(f"{engine} rounds the number of groups down, and fails to load.")
        elif fitted < min(SMALLEST_GROUP, scheme.group_size):
            outcome = layer.asserts
        else:
            continue
        return layer.require_whole_groups(outcome, cut)
    lacks_zeros = scheme.symmetric and layer.encoding.format == "awq"
    if lacks_zeros and layer.has(features.TRITON_EXPERTS_NEED_ZERO_POINTS):
        message = (
            "Marlin declines these experts, and with zero_point: false the loader that takes over "
            f"has no place for their qzeros. {engine} stops with \"has no parameter 'w13_qzeros'\"."
        )
        layer.refuse("expert-zero-points", message, Convert("awq"), TO_COMPRESSED_TENSORS)
        return False
    if not scheme.symmetric and layer.target.expert_parallel and layer.target.tp > 1:
        message = (
            "Marlin declines these experts, and the loader that takes over cannot place zero "
            f"points under expert parallelism. {engine} stops with an IndexError."
        )
        layer.refuse("expert-zero-points", message, *layer.regroupings(), TO_COMPRESSED_TENSORS)
        return False
    return scheme.symmetric or _require_unpadded(layer)


def _require_unpadded(layer: ShardedLayer) -> bool:
    least = least_expert_width(layer.context.model_type, layer.target)
    if layer.shard is None or layer.shard.inputs.size >= least:
        return True
    message = (
        f"{layer.shard.inputs.share('inputs')}, which the model's class pads to {least}. The "
        "loader for these experts does not pad their zero points, and stops."
    )
    layer.refuse("expert-zero-points", message, *layer.shard.inputs.padding(least))
    return False


def _triton(layer: ShardedLayer) -> str:
    size = layer.scheme.group_size
    cures: list[Need] = layer.regroupings()
    if size not in MARLIN_GROUPS:
        reason = f"Marlin takes no groups of {size}"
    elif _suits_marlin(layer):
        reason, cures = f"Marlin does not take {layer.scheme} on this GPU", []
    else:
        reason, padding = layer.tile_misfit(inputs=max(size, 64), outputs=128)
        cures = [*padding, *cures] if layer.fits(outputs=128) else []
    layer.fall_back("Triton", "Marlin", reason, *cures)
    return "Triton"


def _refuse_channels(layer: ShardedLayer) -> str | None:
    cures = layer.usable_groups()
    if layer.encoding.format != "pack-quantized":
        cures.append(TO_COMPRESSED_TENSORS)
    layer.refuse_scheme(
        "The engine has no kernel for these experts with one scale for each channel, and stops "
        "with an AssertionError or a negative dimension. They need groups.",
        *cures,
    )
    return None


def int8_experts(layer: ShardedLayer) -> str | None:
    if not int8.accepts_int8(layer) or not layer.require(features.INT8_EXPERTS, "INT8 experts"):
        return None
    assert layer.encoding.activations
    if not layer.encoding.activations.dynamic:
        return layer.refuse_experts()
    return "Triton" if layer.scheme.strategy == "channel" else layer.refuse_experts(ChannelScales())


def require_whole_words(layer: ShardedLayer) -> None:
    layer.require_whole_words(*layer.expert_cuts, noun="inputs")
