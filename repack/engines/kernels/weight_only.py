"""The kernels that GPTQ, AWQ and pack-quantized weights share."""

from repack.engines import features
from repack.engines.kernels.names import short_name
from repack.engines.kernels.recorded import observed
from repack.engines.kernels.sharded_layer import HOPPER, MARLIN_GROUPS, TO_DENSE, ShardedLayer
from repack.model.needs import Need, OrderColumns

MARLIN_TILE = {"inputs": 128, "outputs": 64}
MACHETE_TILE = {"inputs": 64, "outputs": 128}
MISALIGNED = "The input size is not aligned with the quantized weight shape"
NOT_WHOLE_GROUPS = "input_size_per_partition is not divisible by group_size"


def mixed_precision(layer: ShardedLayer) -> str | None:
    """The first kernel in vLLM's list that takes the layer."""
    scheme = layer.scheme
    if takes_machete(layer):
        return "Machete"
    if _takes_allspark(layer):
        return "AllSpark"

    marlin_type = scheme.bits == 4 or (scheme.bits == 8 and scheme.symmetric)
    if marlin_type and scheme.group_size in MARLIN_GROUPS and fits_marlin(layer):
        kernel = layer.marlin_or_humming
    elif layer.has(features.HUMMING) and not scheme.act_order:
        kernel = "Humming"
    elif _takes_exllama(layer):
        kernel = "Exllama"
    elif not marlin_type:
        layer.refuse_scheme(f"{layer.target.release} has no kernel for {scheme} on this GPU.")
        return None
    elif scheme.group_size not in MARLIN_GROUPS:
        return refuse_marlin_groups(layer)
    else:
        return refuse_marlin_shape(layer)

    if _suits_machete(layer):
        best, groups, tile = "Machete", _machete_groups(layer), MACHETE_TILE
    else:
        best = layer.marlin_or_humming if marlin_type else kernel
        groups, tile = MARLIN_GROUPS, MARLIN_TILE
    if kernel != best and scheme.group_size not in groups:
        reason = f"{best} takes no groups of {scheme.group_size}"
        layer.fall_back(kernel, best, reason, *layer.regroupings())
    elif kernel != best:
        reason, padding = layer.tile_misfit(**tile)
        layer.fall_back(kernel, best, reason, *padding)
    return kernel


def takes_machete(layer: ShardedLayer) -> bool:
    """It does not check that the inputs are whole groups."""
    has_groups = layer.scheme.group_size in _machete_groups(layer)
    return _suits_machete(layer) and has_groups and layer.fits(**MACHETE_TILE)


def _takes_allspark(layer: ShardedLayer) -> bool:
    """Some releases had it for 8 bits per channel on Ampere."""
    observation = observed(layer)
    is_offered = observation and short_name(observation.kernel) == "AllSpark"
    return bool(is_offered) and layer.fits(inputs=16, outputs=16)


def _takes_exllama(layer: ShardedLayer) -> bool:
    reorders_shards = layer.scheme.act_order and layer.splits_inputs
    is_offered = layer.has(features.EXLLAMA_FALLBACK) and layer.dtype == "float16"
    has_groups = layer.scheme.group_size > 0 or layer.has(features.EXLLAMA_CHANNELS)
    is_its_type = layer.scheme.symmetric and layer.scheme.bits in (4, 8)
    return is_offered and is_its_type and has_groups and not reorders_shards


def _suits_machete(layer: ShardedLayer) -> bool:
    reorders_shards = layer.scheme.act_order and layer.splits_inputs
    has_machete = layer.capability == HOPPER and layer.has(features.MACHETE)
    return has_machete and layer.scheme.bits in (4, 8) and not reorders_shards


def _machete_groups(layer: ShardedLayer) -> tuple[int, ...]:
    return (0, 64, 128) if layer.has(features.MACHETE_GROUPS_OF_64) else (0, 128)


def fits_marlin(layer: ShardedLayer) -> bool:
    pads = layer.has(features.MARLIN_PADS) and not layer.scheme.act_order
    return pads or layer.fits(**MARLIN_TILE)


def refuse_marlin_groups(layer: ShardedLayer, *cures: Need) -> str | None:
    size = layer.scheme.group_size
    layer.refuse_scheme(
        f'Marlin takes groups of 32, 64 or 128: "Marlin does not support group_size = {size}".',
        *layer.usable_groups(),
        *cures,
    )
    return None


def refuse_marlin_shape(layer: ShardedLayer) -> str | None:
    limit = "min_thread_n = 64" if layer.fits(inputs=128) else "min_thread_k = 128"
    outcome = f'{layer.target.release} stops with "is not divisible by {limit}".'
    layer.require_tile("kernel-shape", outcome, **MARLIN_TILE)
    return None


def require_act_order(layer: ShardedLayer, span: features.Span, setting: str) -> None:
    if layer.scheme.act_order and not layer.has(span):
        message = layer.target.release.lacks(span, f"act-order ({setting})")
        layer.refuse("act-order", message, OrderColumns(), TO_DENSE)
