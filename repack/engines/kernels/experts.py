"""Routed experts. A shard's inputs are the expert width, and its outputs the hidden size."""

from math import gcd

from repack.engines import features
from repack.engines.kernels import awq, eight_bit, fp4, gptq, packed
from repack.engines.kernels.eight_bit import BLACKWELL, DATACENTER_BLACKWELL, weight_only
from repack.engines.kernels.placement import (
    HOPPER,
    MARLIN_GROUPS,
    TO_COMPRESSED_TENSORS,
    TO_DENSE,
    Placement,
)
from repack.engines.sharding import Cut
from repack.model.needs import ChannelScales, Convert, Need

SMALLEST_GROUP = 32
_ASSERTS = "vLLM stops with a bare AssertionError."


def gptq_experts(layer: Placement) -> str | None:
    if not layer.require(features.GPTQ_EXPERTS, "GPTQ experts"):
        return None
    if gptq.is_plain_gptq(layer):
        return _halved_groups(layer)
    if not gptq.accepts_gptq(layer):
        return None
    _require_whole_words(layer)
    return layer.marlin_or_humming if _suits_marlin(layer) else _halved_groups(layer)


def awq_experts(layer: Placement) -> str | None:
    if not layer.require(features.AWQ_EXPERTS, "AWQ experts") or not awq.accepts_awq(layer):
        return None
    _require_whole_words(layer)
    if not layer.scheme.group_size:
        return _refuse_channels(layer)
    return layer.marlin_or_humming if _suits_marlin(layer) else _halved_groups(layer)


def packed_experts(layer: Placement) -> str | None:
    scheme = layer.scheme
    if not layer.require(features.CT_EXPERTS, "compressed-tensors experts", Convert("gptq")):
        return None
    if not packed.accepts_packed(layer) or not (
        scheme.symmetric
        or layer.require(features.CT_ASYMMETRIC_EXPERTS, "asymmetric experts", Convert("awq"))
    ):
        return None
    outcome = 'vLLM stops with "WNA16 MoE requires the size to be divisible by group_size".'
    if not _require_whole_groups(layer, outcome):
        return None
    _require_whole_words(layer)
    if layer.encoding.activations:
        return _fp8_inputs(layer)

    if scheme.bits == 8 and not scheme.symmetric:
        return _no_backend(layer)
    common_type = scheme.bits in (4, 8)
    humming_declines = scheme.bits == 4 and not scheme.symmetric and scheme.group_size != 32
    prefers_humming = layer.prefers_humming and not humming_declines
    if common_type and _suits_marlin(layer) and not prefers_humming:
        is_trtllm = (scheme.bits, scheme.group_size, scheme.symmetric) == (4, 32, True)
        return "FlashInfer" if is_trtllm and _has_trtllm(layer) else "Marlin"
    if not scheme.group_size:
        return _refuse_channels(layer)
    if prefers_humming or (not common_type and layer.has(features.HUMMING)):
        return "Humming"
    return _triton(layer) if common_type else _no_backend(layer)


def _fp8_inputs(layer: Placement) -> str | None:
    scheme, inputs = layer.scheme, layer.encoding.activations
    assert inputs
    if (scheme.bits, scheme.group_size, scheme.symmetric, inputs.type) != (4, 128, True, "float"):
        return _no_backend(layer)
    if not layer.fits(inputs=256, outputs=256):
        reason, padding = layer.tile_misfit(inputs=256, outputs=256)
        layer.refuse("kernel-shape", f"{reason}. {_ASSERTS}", *padding, TO_DENSE)
    return "CUTLASS" if layer.capability == HOPPER and layer.dtype == "bfloat16" else "Humming"


def _suits_marlin(layer: Placement) -> bool:
    size = layer.scheme.group_size
    tile = 1 if layer.has(features.MARLIN_PADS) else 64
    return size in MARLIN_GROUPS and layer.fits(inputs=max(size, tile), outputs=128)


def _halved_groups(layer: Placement) -> str | None:
    """GPTQ and AWQ experts that Marlin declines: vLLM halves the groups until they fit."""
    scheme = layer.scheme
    if not layer.has(features.TRITON_INTEGER_EXPERTS) or scheme.bits not in (4, 8):
        return _no_backend(layer)
    if not scheme.group_size:
        return _refuse_channels(layer)
    for cut in _cuts(layer):
        fitted = gcd(scheme.group_size, cut.size)
        if cut.whole % scheme.group_size:
            outcome = "vLLM rounds the number of groups down, and fails while loading."
        elif fitted < min(SMALLEST_GROUP, scheme.group_size):
            outcome = _ASSERTS
        else:
            continue
        layer.require_whole_groups(outcome, cut)
        return None
    if scheme.symmetric and layer.method == "awq":
        message = (
            "Marlin declines these experts, and with zero_point: false the loader that takes over "
            "has no place for their qzeros. vLLM stops with \"has no parameter 'w13_qzeros'\"."
        )
        layer.refuse("expert-zero-points", message, Convert("awq"), TO_COMPRESSED_TENSORS)
        return None
    if not scheme.symmetric and layer.target.expert_parallel and layer.target.tp > 1:
        message = (
            "Marlin declines these experts, and the loader that takes over cannot place zero "
            "points under expert parallelism. vLLM stops with an IndexError."
        )
        layer.refuse("expert-zero-points", message, *layer.regroupings(), TO_COMPRESSED_TENSORS)
        return None
    return "Humming" if layer.prefers_humming else _triton(layer)


def _triton(layer: Placement) -> str:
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


def _refuse_channels(layer: Placement) -> str | None:
    layer.refuse_scheme(
        "vLLM has no kernel for these experts with one scale for each channel, and stops with an "
        "AssertionError or a negative dimension. They need groups.",
        *layer.usable_groups(),
        *[TO_COMPRESSED_TENSORS] * (layer.method != "compressed-tensors"),
    )
    return None


def fp8_experts(layer: Placement) -> str | None:
    scheme, inputs, capability = layer.scheme, layer.encoding.activations, layer.capability
    is_compressed = layer.method == "compressed-tensors"
    if not eight_bit.accepts_fp8(layer) or (
        is_compressed and not layer.require(features.CT_EXPERTS, "compressed-tensors experts")
    ):
        return None
    if inputs is None:
        return _no_backend(layer)
    pairing = scheme.strategy, inputs.strategy
    if is_compressed and pairing == ("tensor", "token"):
        return _no_backend(layer, ChannelScales())
    if is_compressed and pairing == ("channel", "tensor"):
        return _no_backend(layer)
    block = _expert_block(layer) if scheme.strategy == "block" else 128
    if block is None:
        return None
    if capability < eight_bit.FP8_CAPABILITY:
        if not layer.require(features.FP8_MARLIN_EXPERTS, "FP8 experts below sm_89 (L4)"):
            return None
        if block != 128 and not is_compressed:
            return _refuse_small_blocks(layer)
        return weight_only(layer, "Marlin", "FP8 needs sm_89 (L4)")

    has_toolkit = layer.target.cuda_toolkit and capability >= HOPPER
    if scheme.strategy != "block":
        if has_toolkit and not inputs.dynamic:
            return "FlashInfer"
        return "CUTLASS" if is_compressed and HOPPER <= capability < 120 else "Triton"
    if not has_toolkit or (block != 128 and not is_compressed):
        return "Triton"
    if capability == HOPPER:
        return "FlashInfer" if layer.target.expert_parallel and layer.target.tp > 1 else "Triton"
    return "FlashInfer" if _has_trtllm(layer) else "DeepGEMM"


def _expert_block(layer: Placement) -> int | None:
    """The side of the blocks that vLLM gives the experts, which `fp8` shrinks to fit."""
    rows, columns = layer.scheme.block_rows, layer.scheme.group_size
    if layer.shard is None or (
        layer.fits(inputs=rows) and (not layer.splits_inputs or layer.fits(inputs=columns))
    ):
        return rows
    fitted = gcd(rows, columns, layer.shard.inputs.size, layer.shard.width)
    refines = layer.method == "fp8" and layer.has(features.REFINES_EXPERT_BLOCKS)
    outcome = f'vLLM stops with "is not divisible by weight quantization block_n = {rows}".'
    if refines and fitted >= SMALLEST_GROUP:
        if all(cut.whole % rows == 0 for cut in _cuts(layer)):
            return fitted
        outcome = "vLLM shrinks the blocks, expects too few scales, and fails while loading."
    eight_bit.refuse_cut_block(layer, layer.shard.inputs, "inputs", max(rows, columns), outcome)
    return None


def _refuse_small_blocks(layer: Placement) -> str | None:
    if layer.shard is None or layer.scheme.block_rows != 128:
        return _no_backend(layer)
    outcome = 'Below sm_89 vLLM stops with "No FP8 MoE backend supports the deployment".'
    eight_bit.refuse_cut_block(layer, layer.shard.inputs, "inputs", 128, outcome)
    return None


def int8_experts(layer: Placement) -> str | None:
    if not eight_bit.accepts_int8(layer) or not layer.require(
        features.INT8_EXPERTS, "INT8 experts"
    ):
        return None
    assert layer.encoding.activations
    if not layer.encoding.activations.dynamic:
        return _no_backend(layer)
    return "Triton" if layer.scheme.strategy == "channel" else _no_backend(layer, ChannelScales())


def nvfp4_experts(layer: Placement) -> str | None:
    if not fp4.accepts_nvfp4(layer) or not _require_whole_groups(layer, layer.wrong_scales):
        return None
    if layer.encoding.activations and layer.capability >= BLACKWELL:
        return "FlashInfer" if layer.target.cuda_toolkit else "CUTLASS"
    return weight_only(layer, layer.marlin_or_humming, fp4.NEEDS_BLACKWELL)


def mxfp4_experts(layer: Placement) -> str | None:
    if not fp4.accepts_mxfp4(layer) or not layer.require_gpu(layer.marlin_floor, "MXFP4"):
        return None
    if not _require_whole_groups(layer, layer.wrong_scales):
        return None
    if layer.encoding.activations and BLACKWELL <= layer.capability < 120:
        return "CUTLASS"
    if _has_trtllm(layer) or (layer.target.cuda_toolkit and layer.capability == HOPPER):
        return "FlashInfer"
    return weight_only(layer, layer.marlin_or_humming, fp4.NEEDS_BLACKWELL)


def _has_trtllm(layer: Placement) -> bool:
    return layer.target.cuda_toolkit and layer.capability in DATACENTER_BLACKWELL


def _cuts(layer: Placement) -> tuple[Cut, ...]:
    """The inputs of gate and up, and those of down."""
    return (*layer.shard.outputs, layer.shard.inputs) if layer.shard else ()


def _require_whole_groups(layer: Placement, outcome: str) -> bool:
    return all([layer.require_whole_groups(outcome, cut) for cut in _cuts(layer)])  # noqa: C419


def _require_whole_words(layer: Placement) -> None:
    layer.require_whole_words(*_cuts(layer), noun="inputs")


def _no_backend(layer: Placement, *cures: Need) -> str | None:
    message = f"{layer.target.release} has no kernel for experts of this shape in {layer.encoding}."
    layer.refuse_scheme(message, *cures)
    return None
