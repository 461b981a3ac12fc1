"""Quark's FP8 and MXFP4."""

from repack.engines import features
from repack.engines.kernels import float_experts, fp8, microscaled
from repack.engines.kernels.sharded_layer import FP8_CAPABILITY, TO_COMPRESSED_TENSORS, ShardedLayer
from repack.formats.spec import MXFP4


def fp8_linear(layer: ShardedLayer) -> str | None:
    what = "Quark's FP8"
    if _accepts_fp8(layer) and layer.require_gpu(FP8_CAPABILITY, what, TO_COMPRESSED_TENSORS):
        return fp8.scaled_kernel(layer)
    return None


def fp8_experts(layer: ShardedLayer) -> str | None:
    if not _accepts_fp8(layer) or not layer.require_gpu(layer.marlin_floor, "FP8 weights"):
        return None
    assert layer.encoding.activations
    pairing = layer.scheme.strategy, layer.encoding.activations.strategy
    if pairing not in (("tensor", "tensor"), ("channel", "token")):
        return layer.refuse_experts(TO_COMPRESSED_TENSORS)
    return float_experts.scaled_experts(layer)


def mxfp4_linear(layer: ShardedLayer) -> str | None:
    if not _accepts_mxfp4(layer):
        return None
    outcome = layer.stops_with("must be divisible by the OCP MX group size 32")
    quantizes_inputs = layer.encoding.activations is not None
    return microscaled.mxfp4_kernel(layer, outcome, quantizes_inputs=quantizes_inputs)


def mxfp4_experts(layer: ShardedLayer) -> str | None:
    return float_experts.mxfp4_kernel(layer) if _accepts_mxfp4(layer) else None


def _accepts_fp8(layer: ShardedLayer) -> bool:
    inputs = layer.encoding.activations
    if inputs is None or inputs.bits != 8 or (inputs.strategy != "tensor" and not inputs.dynamic):
        layer.refuse_scheme(
            f"vLLM has no kernel for {layer.encoding}. "
            'It stops with "No quark compatible scheme was found".',
            TO_COMPRESSED_TENSORS,
        )
        return False
    return layer.require(features.QUARK_FP8, "Quark's FP8", TO_COMPRESSED_TENSORS)


def _accepts_mxfp4(layer: ShardedLayer) -> bool:
    if not layer.require(features.QUARK_MXFP4, "Quark's MXFP4", TO_COMPRESSED_TENSORS):
        return False
    inputs = layer.encoding.activations
    is_usual = inputs is None or (inputs.dynamic and inputs.bits == MXFP4.bits)
    # Earlier releases emulate it, if the amd-quark package is installed.
    if not is_usual or not layer.has(features.QUARK_MXFP4_KERNELS):
        layer.admit_unknown()
        return False
    return layer.require_gpu(layer.marlin_floor, "MXFP4")
