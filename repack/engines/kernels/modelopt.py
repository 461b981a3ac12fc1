"""ModelOpt's FP8, NVFP4 and MXFP8, which reach the same kernels by vLLM's own classes for them."""

from repack.engines import features
from repack.engines.features import Span
from repack.engines.kernels import float_experts, fp8, microscaled
from repack.engines.kernels.fp8 import BLOCK
from repack.engines.kernels.sharded_layer import (
    BLACKWELL,
    FP8_CAPABILITY,
    TO_COMPRESSED_TENSORS,
    TO_DENSE,
    ShardedLayer,
)


def fp8_linear(layer: ShardedLayer) -> str | None:
    if not _accepts_fp8(layer):
        return None
    if layer.scheme.strategy == "block":
        kernel = fp8.block_kernel(layer) if require_whole_blocks(layer) else None
    else:
        kernel = fp8.scaled_kernel(layer) if layer.encoding.activations else "Humming"
    if kernel == "Marlin" and layer.scheme.strategy != "tensor":
        message = (
            f"vLLM gives ModelOpt's FP8 {layer.scheme.granularity} to Marlin on this GPU, and "
            "stops after loading with \"has no attribute 'orig_dtype'\"."
        )
        layer.refuse("kernel-limit", message, TO_COMPRESSED_TENSORS, TO_DENSE)
    return kernel


def require_whole_blocks(layer: ShardedLayer) -> bool:
    if layer.shard and not layer.fits(inputs=BLOCK):
        outcome = layer.stops_with("FP8_PB_WO requires in divisible by 128")
        fp8.refuse_cut_block(layer, layer.shard.inputs, "inputs", BLOCK, outcome)
        return False
    if not fp8.require_whole_blocks(layer, skips_check=True):
        return False
    outcome = layer.stops_with("FP8_PB_WO requires out_features divisible by 128")
    takes_partial = layer.has(features.MODELOPT_PARTIAL_BLOCKS)
    return takes_partial or layer.require_tile("block-split", outcome.sentence, outputs=BLOCK)


def fp8_experts(layer: ShardedLayer) -> str | None:
    if not _accepts_fp8(layer) or not _require(layer, features.MODELOPT_FP8_EXPERTS, "FP8 experts"):
        return None
    if layer.scheme.strategy == "tensor" and layer.encoding.activations:
        return float_experts.scaled_experts(layer)
    layer.refuse_scheme(
        f"vLLM builds ModelOpt's FP8 experts with one scale for each tensor and static "
        f"activations, and cannot load {layer.encoding}.",
        TO_COMPRESSED_TENSORS,
    )
    return None


def nvfp4_linear(layer: ShardedLayer) -> str | None:
    outcome = layer.stops_with("in features size is not multiple of 16")
    return microscaled.nvfp4_kernel(layer, outcome) if _accepts_nvfp4(layer) else None


def nvfp4_experts(layer: ShardedLayer) -> str | None:
    if _accepts_nvfp4(layer) and _require(layer, features.MODELOPT_NVFP4_EXPERTS, "NVFP4 experts"):
        return float_experts.nvfp4_kernel(layer)
    return None


def mxfp8_linear(layer: ShardedLayer) -> str | None:
    outcome = layer.stops_with("MXFP8 requires input size divisible by 32")
    return microscaled.mxfp8_kernel(layer, outcome) if _accepts_mxfp8(layer) else None


def mxfp8_experts(layer: ShardedLayer) -> str | None:
    if _accepts_mxfp8(layer) and _require(layer, features.MODELOPT_MXFP8_EXPERTS, "MXFP8 experts"):
        return float_experts.mxfp8_kernel(
            layer, layer.stops_with("MXFP8 MoE requires ... divisible by 32")
        )
    return None


def _accepts_fp8(layer: ShardedLayer) -> bool:
    if layer.scheme.strategy != "tensor":
        span, what = features.MODELOPT_FP8_CHANNELS_AND_BLOCKS, f"FP8 {layer.scheme.granularity}"
    elif layer.encoding.activations:
        span, what = features.MODELOPT_FP8, "FP8"
    else:
        span, what = features.MODELOPT_FP8_WEIGHT_ONLY, "W8A16_FP8"
    floor = 80 if layer.has(features.MODELOPT_FP8_ON_AMPERE) else FP8_CAPABILITY
    return _accepts(layer, span, what, floor)


def _accepts_nvfp4(layer: ShardedLayer) -> bool:
    floor = layer.marlin_floor if layer.has(features.MODELOPT_NVFP4_MARLIN) else BLACKWELL
    if layer.encoding.activations:
        return _accepts(layer, features.MODELOPT_NVFP4, "NVFP4", floor)
    return _accepts(layer, features.MODELOPT_NVFP4_WEIGHT_ONLY, "W4A16_NVFP4", floor)


def _accepts_mxfp8(layer: ShardedLayer) -> bool:
    floor = 80 if layer.has(features.MXFP8_MARLIN) else BLACKWELL
    return _accepts(layer, features.MODELOPT_MXFP8, "MXFP8", floor) and (
        layer.context.is_mixed_precision or layer.require_method_dtype("bfloat16", "modelopt_mxfp8")
    )


def _accepts(layer: ShardedLayer, span: Span, what: str, floor: int) -> bool:
    if not _require(layer, span, what):
        return False
    if layer.context.is_mixed_precision:
        what = "MIXED_PRECISION"
        floor = 75 if layer.has(features.MODELOPT_MIXED_ON_TURING) else FP8_CAPABILITY
        if not _require(layer, features.MODELOPT_MIXED, what):
            return False
    return layer.require_gpu(floor, f"ModelOpt's {what}", TO_COMPRESSED_TENSORS)


def _require(layer: ShardedLayer, span: Span, what: str) -> bool:
    return layer.require(span, f"ModelOpt's {what}", TO_COMPRESSED_TENSORS)
