"""Linear layers in AWQ's format."""

from repack.engines import features
from repack.engines.kernels.sharded_layer import (
    MARLIN_GROUPS,
    TO_COMPRESSED_TENSORS,
    Reaction,
    ShardedLayer,
)
from repack.engines.kernels.weight_only import (
    MARLIN_TILE,
    MISALIGNED,
    fits_marlin,
    mixed_precision,
    refuse_marlin_shape,
)


def awq(layer: ShardedLayer) -> str | None:
    scheme = layer.scheme
    if not accepts_awq(layer) or not require_clean_cuts(layer):
        return None

    if is_plain_awq(layer):
        if layer.method.plain_kernel_needs_float16 and not layer.has(features.PLAIN_AWQ_BFLOAT16):
            layer.require_method_dtype("float16", "awq")
        if layer.has(features.AWQ_MARLIN):
            cures = layer.regroupings() if scheme.group_size not in MARLIN_GROUPS else []
            reason = f"Marlin does not take this AWQ config ({scheme}) on this GPU"
            layer.fall_back("the plain AWQ kernel", "Marlin", reason, *cures)
        return "AWQ"
    if not fits_marlin(layer) and layer.has(features.AWQ_FALLS_BACK):
        reason, padding = layer.tile_misfit(**MARLIN_TILE)
        layer.fall_back("the plain AWQ kernel", "Marlin", reason, *padding)
        return "AWQ"
    if layer.has(features.PLAIN_AWQ_BFLOAT16):
        return mixed_precision(layer)
    return "Marlin" if fits_marlin(layer) else refuse_marlin_shape(layer)


def require_clean_cuts(layer: ShardedLayer) -> bool:
    if layer.shard:
        layer.require_whole_words(*layer.shard.outputs, noun="outputs")
    misaligned = layer.stops_with(MISALIGNED)
    return require_uncut_channels(layer, misaligned) and layer.require_whole_groups(misaligned)


def require_uncut_channels(layer: ShardedLayer, outcome: Reaction) -> bool:
    if layer.scheme.group_size or not layer.splits_inputs:
        return True
    message = f"AWQ cannot cut inputs that form one group (group_size -1). {outcome.sentence}"
    cures = *layer.usable_groups(), TO_COMPRESSED_TENSORS
    layer.report(outcome.consequence, "group-split", message, *cures)
    return False


def accepts_awq(layer: ShardedLayer) -> bool:
    bits = layer.scheme.bits
    is_marlin_only = bits == 8 and not is_plain_awq(layer)
    if bits != 4 and not (is_marlin_only and not layer.has(features.PLAIN_AWQ_BFLOAT16)):
        layer.refuse_scheme(
            f'vLLM takes AWQ at 4 bits only: "Unsupported num_bits = {bits}".',
            TO_COMPRESSED_TENSORS,
        )
        return False
    return layer.require_gpu(75, "AWQ")


def is_plain_awq(layer: ShardedLayer) -> bool:
    is_forced = layer.target.quantization == "awq" and not layer.has(features.PLAIN_AWQ_BFLOAT16)
    return (
        is_forced
        or not layer.has(features.AWQ_MARLIN)
        or layer.capability < layer.marlin_floor
        or layer.scheme.symmetric
        or layer.scheme.group_size not in MARLIN_GROUPS
    )
