"""auto-round's integers. vLLM hands 4 and 8 bits to its GPTQ and AWQ code, others to Humming."""

from repack.engines import features
from repack.engines.kernels import awq, gptq, integer_experts
from repack.engines.kernels.sharded_layer import MARLIN_GROUPS, TO_COMPRESSED_TENSORS, ShardedLayer
from repack.formats.spec import Quirk


def linear(layer: ShardedLayer) -> str | None:
    if not _accepts(layer):
        return None
    if _needs_humming(layer):
        gptq.require_whole_words(layer)
        return "Humming" if layer.require_whole_groups(layer.wrong_scales) else None
    if layer.encoding.format == "awq":
        return awq.awq(layer)
    if _suits_marlin(layer) or layer.has(features.PLAIN_GPTQ):
        return gptq.gptq(layer)
    layer.refuse_scheme(
        f"{layer.target.release} has no kernel for auto-round's {layer.scheme}. It stops with "
        '"Only 4-bit and 8-bit symmetric quantization is supported with Marlin kernels".',
        *layer.usable_groups(),
        TO_COMPRESSED_TENSORS,
    )
    return None


def experts(layer: ShardedLayer) -> str | None:
    if not _accepts(layer):
        return None
    integer_experts.require_whole_words(layer)
    if _needs_humming(layer):
        is_whole = layer.require_whole_groups(layer.wrong_scales, *layer.expert_cuts)
        return "Humming" if is_whole else None
    is_tiled = layer.fits(inputs=max(layer.scheme.group_size, 64), outputs=128)
    if layer.encoding.format == "awq":
        if is_tiled and layer.scheme.group_size in MARLIN_GROUPS:
            return integer_experts.awq_experts(layer)
    elif is_tiled and _suits_marlin(layer):
        return integer_experts.gptq_experts(layer)
    return integer_experts.halved_groups(layer)


def _accepts(layer: ShardedLayer) -> bool:
    if not layer.require(features.AUTO_ROUND, "auto-round", TO_COMPRESSED_TENSORS):
        return False
    if Quirk.V2_ZEROS in layer.encoding.quirks:
        message = 'vLLM stops with "Unsupported packing_format: auto_round".'
        layer.refuse("unsupported-format", message, TO_COMPRESSED_TENSORS)
        return False
    return layer.has(features.PLAIN_GPTQ) or layer.require_gpu(75, "auto-round")


def _needs_humming(layer: ShardedLayer) -> bool:
    return layer.scheme.bits in (2, 3, 5, 6, 7) and layer.has(features.AUTO_ROUND_ANY_BITS)


def _suits_marlin(layer: ShardedLayer) -> bool:
    scheme = layer.scheme
    return scheme.bits in (4, 8) and scheme.symmetric and scheme.group_size in MARLIN_GROUPS
