"""Linear layers with FP8 or INT8 weights."""

from repack.engines import features
from repack.engines.kernels.placement import HOPPER, TO_COMPRESSED_TENSORS, TO_DENSE, Placement
from repack.engines.kernels.weight_only import NOT_WHOLE_GROUPS, require_act_order
from repack.engines.problem import SLOW, SUSPICIOUS, WRONG_NUMBERS
from repack.engines.sharding import Cut
from repack.formats.spec import Quirk
from repack.model.needs import Need

FP8_CAPABILITY = 89
BLACKWELL = 100
DATACENTER_BLACKWELL = range(100, 110)
DESKTOP_BLACKWELL = range(120, 130)


def fp8(layer: Placement) -> str | None:
    if not accepts_fp8(layer):
        return None
    scheme, inputs = layer.scheme, layer.encoding.activations
    if scheme.strategy == "block" and not _require_whole_blocks(layer):
        return None
    if inputs is None or layer.capability < FP8_CAPABILITY:
        is_humming = layer.method == "compressed-tensors" and layer.has(features.HUMMING_FP8)
        return weight_only(layer, "Humming" if is_humming else "Marlin", "FP8 needs sm_89 (L4)")
    if scheme.strategy == "block":
        return _block_kernel(layer)
    is_per_tensor = scheme.strategy == "tensor" and not inputs.dynamic
    has_flashinfer = layer.capability >= BLACKWELL and layer.target.cuda_toolkit
    return "FlashInfer" if has_flashinfer and is_per_tensor else "CUTLASS"


def accepts_fp8(layer: Placement) -> bool:
    scheme, inputs = layer.scheme, layer.encoding.activations
    is_static = inputs is not None and not inputs.dynamic
    floor = layer.marlin_floor if layer.has(features.FP8_MARLIN) else FP8_CAPABILITY
    blocks = features.FP8_BLOCKS
    if layer.method == "compressed-tensors":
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
        if is_static and (layer.method == "fp8" or layer.capability >= FP8_CAPABILITY):
            layer.refuse_scheme(
                'vLLM stops with "The block-wise quantization only supports dynamic activation '
                'scheme".'
            )
            return False
        if not layer.require(blocks, f"FP8 blocks under {layer.method}"):
            return False
        floor = floor if layer.has(features.FP8_BLOCK_MARLIN) else FP8_CAPABILITY
    return layer.require_gpu(floor, "FP8 weights")


def weight_only(layer: Placement, kernel: str, reason: str, *cures: Need) -> str:
    """A kernel that leaves activations in 16 bits, which is slower if they were meant not to be."""
    if layer.encoding.activations:
        message = f"{reason}, so activations stay in 16 bits, on a weight-only kernel."
        layer.report(SLOW, "slow-kernel", message, *cures)
    return kernel


def refuse_cut_block(layer: Placement, cut: Cut, noun: str, size: int, outcome: str) -> None:
    message = f"{cut.share(noun)}, which cuts an FP8 block of {size}. {outcome}"
    layer.refuse("block-split", message, *cut.padding(size), *layer.regroupings(cut), TO_DENSE)


def _require_whole_blocks(layer: Placement) -> bool:
    shard, scheme = layer.shard, layer.scheme
    if shard is None:
        return True
    rows, columns = scheme.block_rows, scheme.group_size
    if layer.splits_inputs and shard.inputs.size % columns:
        outcome = f'vLLM stops with "is not divisible by weight quantization block_k = {columns}".'
        refuse_cut_block(layer, shard.inputs, "inputs", columns, outcome)
        return False
    # A fused part that ends inside a block shifts the scales of those that follow it.
    parts = shard.outputs if shard.outputs[0].ranks > 1 else shard.outputs[:-1]
    strays = dict.fromkeys(cut for cut in parts if cut.size % rows)
    is_unchecked = layer.method == "fp8" and layer.has(features.FP8_SKIPS_BLOCK_CHECK)
    outcome = f'vLLM stops with "is not divisible by weight quantization block_n = {rows}".'
    if is_unchecked and len(shard.outputs) > 1:
        outcome = "vLLM does not check this: it applies the wrong scales, or fails while loading."
    for cut in strays:
        refuse_cut_block(layer, cut, "outputs", rows, outcome)
    return not strays


def _block_kernel(layer: Placement) -> str:
    scheme, capability = layer.scheme, layer.capability
    kernel = _native_block_kernel(layer) if scheme.block_rows == 128 else None
    if kernel and not layer.fits(inputs=128):
        assert layer.shard
        message = (
            f"{layer.shard.inputs.share('inputs')}, and activations are quantized in groups of "
            '128. By its source, vLLM starts and then fails with "must be divisible by '
            '`group_size`".'
        )
        layer.report(SUSPICIOUS, "kernel-limit", message, *layer.shard.inputs.padding(128))
    if kernel or not layer.has(features.FP8_BLOCK_MARLIN):
        return kernel or "Triton"
    reason = "FP8 blocks need sm_90 (H100)"
    if capability >= HOPPER:
        reason = "The FP8 kernels need whole blocks of 128"
    return weight_only(layer, layer.marlin_or_humming, reason)


def _native_block_kernel(layer: Placement) -> str | None:
    capability = layer.capability
    if layer.target.cuda_toolkit and layer.dtype == "bfloat16" and capability >= HOPPER:
        if layer.fits(inputs=128, outputs=64):
            return "FlashInfer" if capability == HOPPER else "DeepGEMM"
        if capability in DATACENTER_BLACKWELL:
            return "FlashInfer"
    is_ragged = capability in DESKTOP_BLACKWELL and not layer.fits(inputs=128, outputs=128)
    return "CUTLASS" if capability >= HOPPER and not is_ragged else None


def int8(layer: Placement) -> str | None:
    if layer.scheme.bits == 4 and layer.encoding.activations:
        return _unpacked_int4(layer)
    if not accepts_int8(layer):
        return None
    if layer.capability >= BLACKWELL:
        message = (
            'vLLM accepts INT8 on Blackwell, but its CUTLASS kernel has stopped there with "Int8 '
            'not supported on SM100" at the first forward pass.'
        )
        layer.report(SUSPICIOUS, "kernel-limit", message)
    if not layer.fits(inputs=16, outputs=16):
        reason, padding = layer.tile_misfit(inputs=16, outputs=16)
        if layer.has(features.INT8_TRITON_FALLBACK):
            layer.fall_back("Triton", "CUTLASS", reason, *padding)
        else:
            message = f"{reason}. vLLM stops with an AssertionError at the first forward pass."
            layer.refuse("kernel-shape", message, *padding, TO_DENSE)
    return "CUTLASS"


def _unpacked_int4(layer: Placement) -> str | None:
    """W4A8 as llm-compressor saves it, with one code to a byte."""
    scheme, inputs = layer.scheme, layer.encoding.activations
    assert inputs
    if inputs.type == "float":
        message = "vLLM reads int4 weights with FP8 activations in the pack-quantized format only."
        layer.refuse_scheme(message, TO_COMPRESSED_TENSORS)
        return None
    is_per_token = (inputs.bits, inputs.strategy, inputs.dynamic) == (8, "token", True)
    if not (is_per_token and scheme.symmetric and scheme.strategy in ("channel", "group")):
        layer.refuse_as_unknown()
        return None
    require_act_order(layer, features.CT_ACT_ORDER, "actorder: group")
    runs = (
        layer.require(features.HUMMING, "int4 weights with int8 activations")
        and layer.require_gpu(75, "int4 weights")
        and layer.require_whole_groups(NOT_WHOLE_GROUPS)
    )
    return "Humming" if runs else None


def accepts_int8(layer: Placement) -> bool:
    scheme, inputs = layer.scheme, layer.encoding.activations
    if inputs is None:
        message = "vLLM reads weight-only integers in the pack-quantized format only."
        layer.refuse_scheme(message, TO_COMPRESSED_TENSORS)
        return False
    if not (
        (scheme.bits, inputs.bits, inputs.type) == (8, 8, "int")
        and scheme.symmetric
        and scheme.strategy in ("tensor", "channel")
        and inputs.strategy == ("token" if inputs.dynamic else "tensor")
    ):
        layer.refuse_as_unknown()
        return False
    return (
        inputs.symmetric or layer.require(features.CT_ASYMMETRIC_INPUTS, "asymmetric activations")
    ) and layer.require_gpu(75, "INT8 weights")
