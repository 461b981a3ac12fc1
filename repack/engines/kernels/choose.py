"""Sends a layer to the code that vLLM has, on CUDA, for its method and format."""

from collections.abc import Callable

from repack.engines import features
from repack.engines.kernels import (
    auto_round,
    awq,
    float_experts,
    fp8,
    gptq,
    int8,
    integer_experts,
    microscaled,
    modelopt,
    packed,
    quark,
    sparse,
    vendors,
)
from repack.engines.kernels.expert_limits import check_experts
from repack.engines.kernels.limits import check_linear
from repack.engines.kernels.names import UNQUANTIZED
from repack.engines.kernels.recorded import check_against_profile, observed
from repack.engines.kernels.sharded_layer import TO_COMPRESSED_TENSORS, ShardedLayer
from repack.formats.methods.compressed_tensors import BITMASK_FORMATS

Chooser = Callable[[ShardedLayer], str | None]


def _uncompressed(layer: ShardedLayer) -> str | None:
    message = "These weights are floats beside their scales, and vLLM reads only the codes."
    layer.refuse_scheme(message, TO_COMPRESSED_TENSORS)
    return None


_CHOOSERS: dict[str, tuple[Chooser, Chooser]] = {
    "gptq": (gptq.gptq, integer_experts.gptq_experts),
    "awq": (awq.awq, integer_experts.awq_experts),
    "pack-quantized": (packed.pack_quantized, integer_experts.packed_experts),
    "int-quantized": (int8.int8, integer_experts.int8_experts),
    "float-quantized": (fp8.fp8, float_experts.fp8_experts),
    "fp8-scale-inv": (fp8.fp8, float_experts.fp8_experts),
    "nvfp4-pack-quantized": (microscaled.nvfp4, float_experts.nvfp4_experts),
    "mxfp4-pack-quantized": (microscaled.mxfp4, float_experts.mxfp4_experts),
    "mxfp8-quantized": (microscaled.mxfp8, float_experts.mxfp8_experts),
    "uncompressed": (_uncompressed, _uncompressed),
    "modelopt-fp8": (modelopt.fp8_linear, modelopt.fp8_experts),
    "modelopt-nvfp4": (modelopt.nvfp4_linear, modelopt.nvfp4_experts),
    "quark-fp8": (quark.fp8_linear, quark.fp8_experts),
    "quark-mxfp4": (quark.mxfp4_linear, quark.mxfp4_experts),
    "mxfp4-blocks": (vendors.experts_only, vendors.gpt_oss_experts),
    "deepseek-fp4": (vendors.experts_only, vendors.deepseek_fp4_experts),
    "deepseek-fp8": (vendors.fp8_linear, vendors.fp8_experts),
    "mistral-fp8": (vendors.fp8_linear, vendors.fp8_experts),
    "marlin-24": (sparse.marlin24, sparse.marlin24),
    **dict.fromkeys(BITMASK_FORMATS, (sparse.bitmask, sparse.bitmask)),
}
"""For each format: what chooses the kernel of a linear layer, and of routed experts."""

_BORROWED_FORMATS: dict[str, tuple[Chooser, Chooser]] = {
    "gptq": (auto_round.linear, auto_round.experts),
    "awq": (auto_round.linear, auto_round.experts),
    "mxfp8-quantized": (modelopt.mxfp8_linear, modelopt.mxfp8_experts),
}
"""The same, for a method that stores another's format and has its own code in vLLM."""


def choose_kernel(layer: ShardedLayer) -> str | None:
    """The kernel's name, or None if there is none. Problems are recorded in `layer`."""
    format = layer.encoding.format
    if _looks_for_sparsity(layer) and sparse.suits_sparse_cutlass(layer):
        return sparse.sparse_cutlass(layer)
    if format == "dense":
        return UNQUANTIZED
    own = _BORROWED_FORMATS.get(format) if layer.method.has_own_classes else None
    choosers = own or _CHOOSERS.get(format)
    if choosers is None or not (layer.method.is_known or observed(layer)):
        layer.admit_unknown()
        return None
    linear, experts = choosers
    choose, check = (experts, check_experts) if layer.is_routed else (linear, check_linear)
    kernel = choose(layer)
    if kernel and layer.encoding.weights:
        check(layer, kernel)
    check_against_profile(layer)
    return kernel


def _looks_for_sparsity(layer: ShardedLayer) -> bool:
    spans = features.SPARSE_CUTLASS, features.SPARSE_CUTLASS_STUB
    is_declared = layer.context.has_sparse_targets and layer.encoding.format not in BITMASK_FORMATS
    return is_declared and any(map(layer.has, spans))
