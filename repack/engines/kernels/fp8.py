"""Linear layers with FP8 weights."""

from repack.engines import features
from repack.engines.kernels.sharded_layer import (
    BLACKWELL,
    DATACENTER_BLACKWELL,
    DESKTOP_BLACKWELL,
    FP8_CAPABILITY,
    HOPPER,
    TO_COMPRESSED_TENSORS,
    TO_DENSE,
    Reaction,
    ShardedLayer,
)
from repack.engines.problem import WRONG_NUMBERS
from repack.engines.sharding import Cut
from repack.formats.spec import Quirk

BLOCK = 128
NEEDS_ADA = "FP8 needs sm_89 (L4)"
_UNCHECKED = Reaction(
    "The engine does not check this: it applies the wrong scales, or fails while loading.",
    WRONG_NUMBERS,
)


def fp8(layer: ShardedLayer) -> str | None:
    if not accepts_fp8(layer):
        return None
    skips_check = layer.has(layer.method.skips_block_check)
    if layer.scheme.strategy == "block" and not require_whole_blocks(layer, skips_check):
        return None
    if layer.method.has_fp8_schemes and (
        layer.encoding.activations is None or layer.capability < FP8_CAPABILITY
    ):
        return _weight_only_scheme(layer)
    return block_kernel(layer) if layer.scheme.strategy == "block" else scaled_kernel(layer)


def accepts_fp8(layer: ShardedLayer) -> bool:
    scheme, inputs = layer.scheme, layer.encoding.activations
    is_static = inputs is not None and not inputs.dynamic
    floor = layer.marlin_floor if layer.has(features.FP8_MARLIN) else FP8_CAPABILITY
    blocks = features.FP8_BLOCKS
    if layer.method.has_fp8_schemes:
        odd_inputs = inputs and (inputs.type != "float" or inputs.bits != 8)
        if scheme.strategy == "group" or not scheme.symmetric or odd_inputs:
            layer.refuse_as_unknown()
            return False
        blocks = features.CT_FP8_BLOCKS
        span = features.CT_FP8 if inputs else features.CT_FP8_WEIGHT_ONLY
        if not layer.require(span, f"compressed-tensors FP8 {'W8A8' if inputs else 'W8A16'}"):
            return False
        floor = floor if layer.has(features.CT_FP8_WEIGHT_ONLY) else FP8_CAPABILITY
    elif Quirk.DIVIDING_SCALES in layer.encoding.quirks:
        message = "These FP8 scales divide, as GPTQModel writes them, and vLLM multiplies by them."
        layer.report(WRONG_NUMBERS, "unsupported-format", message, TO_COMPRESSED_TENSORS, TO_DENSE)
        return False

    if scheme.strategy == "block":
        if is_static and (not layer.method.has_fp8_schemes or layer.capability >= FP8_CAPABILITY):
            error = "The block-wise quantization only supports dynamic activation scheme"
            layer.refuse_scheme(layer.stops_with(error).sentence)
            return False
        if not layer.require(blocks, f"FP8 blocks under {layer.method.name}"):
            return False
        floor = floor if layer.has(features.FP8_BLOCK_MARLIN) else FP8_CAPABILITY
    return layer.require_gpu(floor, "FP8 weights")


def scaled_kernel(layer: ShardedLayer) -> str:
    """The kernel for one scale to a tensor or a channel."""
    inputs = layer.encoding.activations
    if inputs is None or layer.capability < FP8_CAPABILITY:
        return layer.weight_only("Marlin", NEEDS_ADA)
    is_per_tensor = layer.scheme.strategy == inputs.strategy == "tensor" and not inputs.dynamic
    has_flashinfer = layer.capability >= BLACKWELL and layer.target.cuda_toolkit
    return "FlashInfer" if has_flashinfer and is_per_tensor else "CUTLASS"


def block_kernel(layer: ShardedLayer) -> str:
    capability = layer.capability
    if capability < FP8_CAPABILITY:
        return layer.weight_only("Marlin", NEEDS_ADA)
    if layer.scheme.block_rows == BLOCK and (kernel := _native_block_kernel(layer)):
        return kernel
    if not layer.has(features.MARLIN_BEFORE_TRITON_BLOCKS):
        return "Triton"
    reason = "FP8 blocks need sm_90 (H100)"
    if capability >= HOPPER:
        reason = "The FP8 kernels need whole blocks of 128"
    return layer.weight_only(layer.marlin_or_humming, reason)


def _native_block_kernel(layer: ShardedLayer) -> str | None:
    capability = layer.capability
    if layer.target.cuda_toolkit and layer.dtype == "bfloat16" and capability >= HOPPER:
        if layer.fits(inputs=BLOCK, outputs=64):
            return "FlashInfer" if capability == HOPPER else "DeepGEMM"
        if capability in DATACENTER_BLACKWELL:
            return "FlashInfer"
    is_ragged = capability in DESKTOP_BLACKWELL and not layer.fits(inputs=BLOCK, outputs=BLOCK)
    return "CUTLASS" if capability >= HOPPER and not is_ragged else None


def _weight_only_scheme(layer: ShardedLayer) -> str | None:
    """compressed-tensors' W8A16 scheme, which also takes W8A8 on GPUs without FP8."""
    scheme, inputs = layer.scheme, layer.encoding.activations
    if scheme.strategy == "block":
        if not layer.require(features.CT_WEIGHT_ONLY_BLOCKS, "FP8 blocks on a weight-only kernel"):
            return None
        if not (inputs.dynamic if inputs else layer.has(features.CT_BLOCKS_WITHOUT_INPUTS)):
            message = (
                f"{layer.target.release} takes FP8 blocks only with dynamic activations. It loads "
                'these, and stops with "assert self.is_static_input_scheme is False".'
            )
            layer.refuse("kernel-limit", message, TO_DENSE)
            return None
        if (scheme.block_rows, scheme.group_size) != (BLOCK, BLOCK):
            message = (
                f"vLLM's weight-only FP8 kernels are set up for blocks of 128x128, whatever the "
                f"config says. They stop on {scheme.granularity} after loading."
            )
            layer.refuse("kernel-limit", message, *layer.regroupings()[:1], TO_DENSE)
            return None
    return layer.weight_only("Humming" if layer.has(features.HUMMING_FP8) else "Marlin", NEEDS_ADA)


def refuse_cut_block(
    layer: ShardedLayer, cut: Cut, noun: str, size: int, outcome: Reaction
) -> None:
    message = f"{cut.share(noun)}, which cuts an FP8 block of {size}. {outcome.sentence}"
    cures = *cut.padding(size), *layer.regroupings(cut), TO_DENSE
    layer.report(outcome.consequence, "block-split", message, *cures)


def require_whole_blocks(layer: ShardedLayer, skips_check: bool) -> bool:
    """With `skips_check`, vLLM does not look at the parts of a fused layer."""
    shard, rows, columns = layer.shard, layer.scheme.block_rows, layer.scheme.group_size
    if shard is None:
        return True
    if layer.splits_inputs and shard.inputs.size % columns:
        outcome = layer.stops_with(f"is not divisible by weight quantization block_k = {columns}")
        refuse_cut_block(layer, shard.inputs, "inputs", columns, outcome)
        return False
    # A fused part that ends inside a block shifts the scales of those that follow it.
    parts = shard.outputs if shard.outputs[0].ranks > 1 else shard.outputs[:-1]
    strays = dict.fromkeys(cut for cut in parts if cut.size % rows)
    outcome = layer.stops_with(f"is not divisible by weight quantization block_n = {rows}")
    if skips_check and len(shard.outputs) > 1:
        outcome = _UNCHECKED
    for cut in strays:
        refuse_cut_block(layer, cut, "outputs", rows, outcome)
    return not strays
