"""The kernels that GPTQ, AWQ and pack-quantized weights share."""

from repack.engines import features
from repack.engines.kernels.placement import (
    HOPPER,
    MARLIN_GROUPS,
    TO_DENSE,
    Placement,
)
from repack.model.needs import Need, OrderColumns

MACHETE_GROUPS = (0, 64, 128)
MARLIN_TILE = {"inputs": 128, "outputs": 64}
MACHETE_TILE = {"inputs": 64, "outputs": 128}
MISALIGNED = 'vLLM stops with "The input size is not aligned with the quantized weight shape".'
NOT_WHOLE_GROUPS = 'vLLM stops with "input_size_per_partition is not divisible by group_size".'


def mixed_precision(layer: Placement) -> str | None:
    """The first kernel in vLLM's list that takes the layer."""
    scheme = layer.scheme
    reorders_shards = scheme.act_order and layer.splits_inputs
    has_machete = layer.capability == HOPPER and layer.has(features.MACHETE)
    best = "Machete" if has_machete and scheme.bits in (4, 8) and not reorders_shards else None
    if best and scheme.group_size in MACHETE_GROUPS and layer.fits(**MACHETE_TILE):
        return best

    marlin_type = scheme.bits == 4 or (scheme.bits == 8 and scheme.symmetric)
    if marlin_type and scheme.group_size in MARLIN_GROUPS and fits_marlin(layer):
        kernel = layer.marlin_or_humming
    elif layer.has(features.HUMMING):
        kernel = "Humming"
    elif layer.has(features.EXLLAMA_FALLBACK) and scheme.symmetric and layer.dtype == "float16":
        kernel = "Exllama"
    elif not marlin_type:
        layer.refuse_scheme(f"{layer.target.release} has no kernel for {scheme} on this GPU.")
        return None
    elif scheme.group_size not in MARLIN_GROUPS:
        return refuse_marlin_groups(layer)
    else:
        return refuse_marlin_shape(layer)

    best = best or (layer.marlin_or_humming if marlin_type else kernel)
    groups, tile = (
        (MACHETE_GROUPS, MACHETE_TILE) if best == "Machete" else (MARLIN_GROUPS, MARLIN_TILE)
    )
    if kernel != best and scheme.group_size not in groups:
        reason = f"{best} takes no groups of {scheme.group_size}"
        layer.fall_back(kernel, best, reason, *layer.regroupings())
    elif kernel != best:
        reason, padding = layer.tile_misfit(**tile)
        layer.fall_back(kernel, best, reason, *padding)
    return kernel


def fits_marlin(layer: Placement) -> bool:
    return layer.has(features.MARLIN_PADS) or layer.fits(**MARLIN_TILE)


def refuse_marlin_groups(layer: Placement, *cures: Need) -> str | None:
    size = layer.scheme.group_size
    layer.refuse_scheme(
        f'Marlin takes groups of 32, 64 or 128: "Marlin does not support group_size = {size}".',
        *layer.usable_groups(),
        *cures,
    )
    return None


def refuse_marlin_shape(layer: Placement) -> str | None:
    reason, padding = layer.tile_misfit(**MARLIN_TILE)
    limit = "min_thread_n = 64" if layer.fits(inputs=128) else "min_thread_k = 128"
    message = f'{reason}. {layer.target.release} stops with "is not divisible by {limit}".'
    layer.refuse("kernel-shape", message, *padding, TO_DENSE)
    return None


def require_act_order(layer: Placement, span: features.Span, setting: str) -> None:
    if layer.scheme.act_order and not layer.has(span):
        message = layer.target.release.lacks(span, f"act-order ({setting})")
        layer.refuse("act-order", message, OrderColumns(), TO_DENSE)


def require_float16(layer: Placement, method: str) -> None:
    if layer.dtype == "bfloat16":
        layer.refuse(
            "dtype-refused",
            f'{layer.target.release} stops with "torch.bfloat16 is not supported for quantization '
            f'method {method}". Use --dtype float16.',
        )
