"""Linear layers with integer weights, one to a byte."""

from repack.engines import features
from repack.engines.kernels.sharded_layer import (
    BLACKWELL,
    TO_COMPRESSED_TENSORS,
    TO_DENSE,
    ShardedLayer,
)
from repack.engines.kernels.weight_only import NOT_WHOLE_GROUPS, require_act_order


def int8(layer: ShardedLayer) -> str | None:
    if layer.scheme.bits == 4 and layer.encoding.activations:
        return _unpacked_int4(layer)
    if not accepts_int8(layer):
        return None
    assert layer.encoding.activations
    if layer.fits(inputs=16, outputs=16):
        if layer.capability >= BLACKWELL:
            message = (
                "vLLM gives INT8 to CUTLASS, which has no INT8 kernel for Blackwell. It stops with "
                '"Int8 not supported on SM100" at the first forward pass.'
            )
            layer.refuse("kernel-limit", message, TO_DENSE)
    elif layer.has(features.INT8_TRITON_FALLBACK) and layer.encoding.activations.symmetric:
        reason, padding = layer.tile_misfit(inputs=16, outputs=16)
        layer.fall_back("Triton", "CUTLASS", reason, *padding)
    else:
        outcome = "vLLM stops with an AssertionError at the first forward pass."
        layer.require_tile("kernel-shape", outcome, inputs=16, outputs=16)
    return "CUTLASS"


def _unpacked_int4(layer: ShardedLayer) -> str | None:
    """W4A8 as llm-compressor saves it, with one code to a byte."""
    scheme, inputs = layer.scheme, layer.encoding.activations
    assert inputs
    if inputs.type == "float":
        message = "vLLM runs int4 weights with FP8 activations in the pack-quantized format only."
        layer.refuse("kernel-limit", message, TO_COMPRESSED_TENSORS, TO_DENSE)
        return None
    is_per_token = (inputs.bits, inputs.strategy, inputs.dynamic) == (8, "token", True)
    if not (is_per_token and scheme.symmetric and scheme.strategy in ("channel", "group")):
        layer.refuse_as_unknown()
        return None
    require_act_order(layer, features.CT_ACT_ORDER, "actorder: group")
    if (
        layer.require(features.HUMMING, "int4 weights with int8 activations")
        and layer.require_gpu(75, "int4 weights")
        and layer.require_whole_groups(layer.stops_with(NOT_WHOLE_GROUPS))
    ):
        message = (
            "These int4 weights are stored one to a byte. vLLM loads them for Humming, which "
            'expects them packed and stops with "weight shape mismatched".'
        )
        layer.refuse("kernel-limit", message, TO_COMPRESSED_TENSORS, TO_DENSE)
    return None


def accepts_int8(layer: ShardedLayer) -> bool:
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
