"""Linear layers in compressed-tensors' pack-quantized format."""

from repack.engines import features
from repack.engines.kernels.sharded_layer import HOPPER, TO_DENSE, ShardedLayer
from repack.engines.kernels.weight_only import NOT_WHOLE_GROUPS, mixed_precision, require_act_order
from repack.engines.problem import NOT_KNOWN
from repack.model.needs import Convert


def pack_quantized(layer: ShardedLayer) -> str | None:
    if not accepts_packed(layer):
        return None
    if (
        layer.splits_inputs
        and not layer.scheme.group_size
        and layer.has(features.CHANNEL_SCALES_LOST)
    ):
        message = (
            f"At TP {layer.target.tp}, {layer.target.release} gives row-parallel layers an "
            'empty tensor for their per-channel scales, and fails with "illegal memory '
            'access". vLLM 0.5.4 mends that.'
        )
        layer.refuse("channel-scales-lost", message, *layer.usable_groups())
    require_whole_words(layer)
    if not layer.require_whole_groups(layer.stops_with(NOT_WHOLE_GROUPS)):
        return None
    inputs = layer.encoding.activations
    if inputs is None:
        return mixed_precision(layer)
    if inputs.type == "float":
        return _fp8_inputs(layer)
    if not (inputs.dynamic and inputs.symmetric and inputs.bits in (4, 8)) or (
        inputs.strategy not in ("token", "group")
    ):
        layer.refuse_as_unknown()
        return None
    what = "packed weights with integer activations"
    has_kernel = layer.require(features.CT_INT_INPUTS_FOR_PACKED, what)
    return mixed_precision(layer) if has_kernel else None


def require_whole_words(layer: ShardedLayer) -> None:
    """Codes are packed along the inputs, and zero points along the outputs."""
    scheme, shard = layer.scheme, layer.shard
    if shard and layer.splits_inputs and not scheme.group_size:
        layer.require_whole_words(shard.inputs, noun="inputs")
    if shard and not scheme.symmetric and (len(shard.outputs) > 1 or shard.outputs[0].ranks > 1):
        layer.require_whole_words(*shard.outputs, noun="outputs")


def accepts_packed(layer: ShardedLayer) -> bool:
    scheme = layer.scheme
    require_act_order(layer, features.CT_ACT_ORDER, "actorder: group")
    if scheme.strategy not in ("channel", "group") or scheme.dynamic or not 2 <= scheme.bits <= 8:
        layer.refuse_as_unknown()
        return False
    to_gptq = [Convert("gptq")] if layer.has(features.PLAIN_GPTQ) else []
    if not layer.require(features.CT_PACKED, "pack-quantized weights", *to_gptq):
        return False
    if not scheme.symmetric and not layer.require(
        features.CT_ZERO_POINTS, "pack-quantized zero points", Convert("awq"), *to_gptq
    ):
        return False
    if scheme.bits not in (4, 8):
        span = features.CT_ANY_BITS if scheme.symmetric else features.CT_ANY_BITS_ASYMMETRIC
        what = "pack-quantized" if scheme.symmetric else "pack-quantized with zero points"
        if not layer.require(span, f"{scheme.bits}-bit {what}", *to_gptq):
            return False
    return layer.require_gpu(layer.marlin_floor, "pack-quantized weights", *to_gptq)


def _fp8_inputs(layer: ShardedLayer) -> str | None:
    scheme, inputs = layer.scheme, layer.encoding.activations
    assert inputs
    is_w4a8 = (scheme.bits, scheme.group_size, inputs.bits, inputs.strategy) == (4, 128, 8, "token")
    if not (is_w4a8 and scheme.symmetric and inputs.symmetric and inputs.dynamic):
        layer.refuse_as_unknown()
        return None
    if not layer.require(features.CT_FP8_INPUTS_FOR_INT4, "int4 weights with FP8 activations"):
        return None
    if layer.capability != HOPPER:
        layer.refuse_scheme("vLLM runs int4 weights with FP8 activations on sm_90 (H100) only.")
        return None
    if layer.dtype == "bfloat16" and layer.fits(inputs=128, outputs=128):
        message = (
            "CUTLASS takes int4 weights with FP8 activations, and rounds their scales to FP8. That "
            "moved the logits by 9% in one run on an H100. In another they were 81% off, and "
            "repack does not know why."
        )
        layer.report(NOT_KNOWN, "unknown-kernel", message)
        return "CUTLASS"
    reason = "CUTLASS needs bfloat16, and multiples of 128 inputs and outputs on each rank"
    if not layer.has(features.HUMMING):
        layer.refuse("kernel-shape", f"{reason}.", TO_DENSE)
        return None
    layer.fall_back("Humming", "CUTLASS", reason)
    return "Humming"
