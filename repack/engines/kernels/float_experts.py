"""Routed experts with FP8 or FP4 weights.

A shard's inputs are the expert width, and its outputs the hidden size.
"""

from math import gcd

from repack.engines import features
from repack.engines.kernels import fp8, microscaled
from repack.engines.kernels.fp8 import BLOCK
from repack.engines.kernels.integer_experts import SMALLEST_GROUP
from repack.engines.kernels.sharded_layer import (
    BLACKWELL,
    DESKTOP_BLACKWELL,
    FP8_CAPABILITY,
    HOPPER,
    TO_DENSE,
    Reaction,
    ShardedLayer,
)
from repack.model.needs import ChannelScales


def fp8_experts(layer: ShardedLayer) -> str | None:
    inputs, is_compressed = layer.encoding.activations, layer.method.has_fp8_schemes
    if not fp8.accepts_fp8(layer) or (
        is_compressed and not layer.require(features.CT_EXPERTS, "compressed-tensors experts")
    ):
        return None
    pairing = layer.scheme.strategy, inputs and inputs.strategy
    if inputs is None or (is_compressed and pairing == ("channel", "tensor")):
        return layer.refuse_experts()
    if is_compressed and pairing == ("tensor", "token"):
        return layer.refuse_experts(ChannelScales())
    return block_experts(layer) if layer.scheme.strategy == "block" else scaled_experts(layer)


def scaled_experts(layer: ShardedLayer) -> str | None:
    """FP8 experts with one scale to a tensor or a channel."""
    inputs, capability = layer.encoding.activations, layer.capability
    assert inputs
    if capability < FP8_CAPABILITY:
        return _marlin(layer)
    if layer.target.cuda_toolkit and capability >= HOPPER and not inputs.dynamic:
        return "FlashInfer"
    has_cutlass = capability >= HOPPER and capability not in DESKTOP_BLACKWELL
    is_offered = layer.method.has_fp8_schemes and layer.is_gated
    return "CUTLASS" if has_cutlass and is_offered else "Triton"


def block_experts(layer: ShardedLayer) -> str | None:
    if (block := fitted_block(layer)) is None:
        return None
    # compressed-tensors asks for a kernel as if the blocks were 128 wide.
    is_odd = block != BLOCK and not layer.method.has_fp8_schemes
    if layer.capability < FP8_CAPABILITY:
        return _refuse_small_blocks(layer) if is_odd else _marlin(layer)
    if is_odd or not layer.target.cuda_toolkit or layer.capability < HOPPER:
        return "Triton"
    if layer.capability == HOPPER:
        return "FlashInfer" if layer.target.expert_parallel and layer.target.tp > 1 else "Triton"
    return "FlashInfer" if layer.has_trtllm else "DeepGEMM"


def _marlin(layer: ShardedLayer) -> str | None:
    has_marlin = layer.require(features.FP8_MARLIN_EXPERTS, "FP8 experts below sm_89 (L4)")
    return layer.weight_only("Marlin", fp8.NEEDS_ADA) if has_marlin else None


def fitted_block(layer: ShardedLayer) -> int | None:
    """The side of the blocks that vLLM gives the experts, which `fp8` shrinks to fit."""
    rows, columns = layer.scheme.block_rows, layer.scheme.group_size
    if layer.shard is None or (
        layer.fits(inputs=rows) and (not layer.splits_inputs or layer.fits(inputs=columns))
    ):
        return rows
    fitted = gcd(rows, columns, layer.shard.inputs.size, layer.shard.width)
    refines = layer.has(layer.method.refines_expert_blocks)
    outcome = layer.stops_with(f"is not divisible by weight quantization block_n = {rows}")
    if refines and fitted >= SMALLEST_GROUP:
        if all(cut.whole % rows == 0 for cut in layer.expert_cuts):
            return fitted
        outcome = Reaction("The blocks are shrunk to fit, and too few scales are then expected.")
    fp8.refuse_cut_block(layer, layer.shard.inputs, "inputs", max(rows, columns), outcome)
    return None


def _refuse_small_blocks(layer: ShardedLayer) -> str | None:
    if layer.shard is None or layer.scheme.block_rows != BLOCK:
        message = "Below sm_89 FP8 experts have only Marlin, which takes blocks of 128 only."
        layer.refuse("kernel-limit", message, TO_DENSE)
        return None
    outcome = Reaction('Below sm_89 vLLM stops with "No FP8 MoE backend supports the deployment".')
    fp8.refuse_cut_block(layer, layer.shard.inputs, "inputs", BLOCK, outcome)
    return None


def nvfp4_experts(layer: ShardedLayer) -> str | None:
    is_accepted = microscaled.accepts_nvfp4(layer) and (
        layer.encoding.activations
        or layer.require(features.CT_NVFP4_WEIGHT_ONLY_EXPERTS, "weight-only NVFP4 experts")
    )
    return nvfp4_kernel(layer) if is_accepted else None


def nvfp4_kernel(layer: ShardedLayer) -> str | None:
    if not layer.require_whole_groups(layer.wrong_scales, *layer.expert_cuts):
        return None
    if layer.encoding.activations and layer.capability >= BLACKWELL:
        return "FlashInfer" if layer.target.cuda_toolkit else "CUTLASS"
    return layer.weight_only(layer.marlin_or_humming, microscaled.NEEDS_BLACKWELL)


def mxfp4_experts(layer: ShardedLayer) -> str | None:
    is_accepted = microscaled.accepts_mxfp4(layer) and layer.require_gpu(
        layer.marlin_floor, "MXFP4"
    )
    return mxfp4_kernel(layer) if is_accepted else None


def mxfp4_kernel(layer: ShardedLayer) -> str | None:
    capability = layer.capability
    if not layer.require_whole_groups(layer.wrong_scales, *layer.expert_cuts):
        return None
    if layer.encoding.activations and BLACKWELL <= capability < DESKTOP_BLACKWELL.start:
        return "CUTLASS"
    if layer.has_trtllm or (layer.target.cuda_toolkit and capability == HOPPER):
        return "FlashInfer"
    return layer.weight_only(layer.marlin_or_humming, microscaled.NEEDS_BLACKWELL)


def mxfp8_experts(layer: ShardedLayer) -> str | None:
    return mxfp8_kernel(layer, layer.wrong_scales) if microscaled.accepts_mxfp8(layer) else None


def mxfp8_kernel(layer: ShardedLayer, cut_group: Reaction) -> str | None:
    if not layer.require_whole_groups(cut_group, *layer.expert_cuts):
        return None
    if layer.has_trtllm:
        return "FlashInfer"
    return layer.weight_only(layer.marlin_or_humming, microscaled.MXFP8_NEEDS_BLACKWELL)
