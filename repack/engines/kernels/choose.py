"""Sends a layer to the kernels of its format."""

from collections.abc import Callable

from repack.engines import features
from repack.engines.kernels import awq, eight_bit, experts, fp4, gptq, packed, sparse
from repack.engines.kernels.placement import Placement
from repack.engines.problem import (
    NOT_KNOWN,
)
from repack.formats.methods.compressed_tensors import BITMASK_FORMATS

Chooser = Callable[[Placement], str | None]

UNQUANTIZED = "unquantized"
_CHOOSERS: dict[str, tuple[Chooser, Chooser]] = {
    "gptq": (gptq.gptq, experts.gptq_experts),
    "awq": (awq.awq, experts.awq_experts),
    "pack-quantized": (packed.pack_quantized, experts.packed_experts),
    "float-quantized": (eight_bit.fp8, experts.fp8_experts),
    "fp8-scale-inv": (eight_bit.fp8, experts.fp8_experts),
    "int-quantized": (eight_bit.int8, experts.int8_experts),
    "nvfp4-pack-quantized": (fp4.nvfp4, experts.nvfp4_experts),
    "mxfp4-pack-quantized": (fp4.mxfp4, experts.mxfp4_experts),
    "marlin-24": (sparse.marlin24, sparse.marlin24),
    **dict.fromkeys(BITMASK_FORMATS, (sparse.bitmask, sparse.bitmask)),
}
"""For each format: what chooses the kernel of a linear layer, and of routed experts."""


def choose_kernel(layer: Placement, *, is_routed: bool, sparse_targets: bool) -> str | None:
    """The kernel's name, or None if there is none. Problems are recorded in `layer`."""
    encoding = layer.encoding
    looks_for_sparsity = layer.has(features.SPARSE_CUTLASS) or layer.has(
        features.SPARSE_CUTLASS_STUB
    )
    is_stored_dense = encoding.format not in BITMASK_FORMATS
    if (
        sparse_targets
        and looks_for_sparsity
        and is_stored_dense
        and sparse.suits_sparse_cutlass(layer)
    ):
        return sparse.sparse_cutlass(layer)
    if encoding.format == "dense":
        return UNQUANTIZED
    if choosers := _CHOOSERS.get(encoding.format):
        return choosers[is_routed](layer)
    message = f"repack does not know which of vLLM's kernels takes {encoding}, if any does."
    layer.report(NOT_KNOWN, "unknown-kernel", message)
    return None
