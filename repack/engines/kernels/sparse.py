"""Linear layers that are declared 2:4 sparse, or stored with a bitmask."""

from repack.engines import features
from repack.engines.kernels.sharded_layer import (
    HOPPER,
    TO_COMPRESSED_TENSORS,
    TO_DENSE,
    ShardedLayer,
)
from repack.engines.kernels.weight_only import NOT_WHOLE_GROUPS
from repack.model.needs import Relabel

_OUTPUT_TILE = 512
_INPUT_TILE = 128


def marlin24(layer: ShardedLayer) -> str | None:
    scheme, release = layer.scheme, layer.target.release
    if not layer.has(features.MARLIN_24):
        message = release.lacks(features.MARLIN_24, "the marlin-24 format")
        layer.refuse("sparsity-refused", message, TO_COMPRESSED_TENSORS, TO_DENSE)
        return None
    if scheme.bits != 4 or scheme.group_size not in (0, 128):
        message = (
            f"The marlin-24 kernel takes 4 bits, per channel or in groups of 128: not {scheme}."
        )
        layer.refuse_scheme(message, TO_COMPRESSED_TENSORS)
        return None
    if not layer.require_gpu(80, "marlin-24") or not layer.require_whole_groups(
        layer.stops_with(NOT_WHOLE_GROUPS)
    ):
        return None
    if layer.shard and not layer.fits(inputs=_INPUT_TILE, outputs=_OUTPUT_TILE):
        reason, _ = layer.tile_misfit(inputs=_INPUT_TILE, outputs=_OUTPUT_TILE)
        error = f"prob_m = {layer.shard.width} is not divisible by thread_m = {_OUTPUT_TILE}"
        quoted = f' with "{error}"' if layer.fits(inputs=_INPUT_TILE) else ""
        message = f"{reason}. The marlin-24 kernel stops{quoted} at the first forward pass."
        layer.refuse("kernel-shape", message, TO_COMPRESSED_TENSORS, TO_DENSE)
    return "Marlin 2:4"


def bitmask(layer: ShardedLayer) -> str | None:
    format = layer.encoding.format
    cure = TO_COMPRESSED_TENSORS if layer.encoding.weights else TO_DENSE
    if format == "sparse-24-bitmask" and suits_sparse_cutlass(layer):
        if layer.has(features.BITMASK_24):
            return sparse_cutlass(layer)
        message = layer.target.release.lacks(features.BITMASK_24, f"the {format} format")
    else:
        message = f"No release of vLLM reads {layer.encoding}."
    layer.refuse("sparsity-refused", message, *dict.fromkeys((cure, TO_COMPRESSED_TENSORS)))
    return None


def suits_sparse_cutlass(layer: ShardedLayer) -> bool:
    weights, inputs = layer.encoding.weights, layer.encoding.activations
    is_w8a8 = weights and inputs and weights.bits == 8 and not weights.group_size
    return layer.encoding.sparsity == "2:4" and bool(is_w8a8 or weights is None)


def sparse_cutlass(layer: ShardedLayer) -> str | None:
    cures = Relabel(), TO_COMPRESSED_TENSORS, TO_DENSE
    if not layer.has(features.SPARSE_CUTLASS):
        message = layer.target.release.lacks(features.SPARSE_CUTLASS, "2:4 sparsity")
    elif layer.capability != HOPPER:
        message = f"{layer.target.release} runs 2:4 sparsity on sm_90 (H100) only."
    else:
        return "CUTLASS 2:4"
    layer.refuse("sparsity-refused", message, *cures)
    return None
