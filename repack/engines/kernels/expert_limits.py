"""What an expert kernel refuses or gets wrong after vLLM has chosen it and loaded the weights."""

from math import gcd

from repack.engines import features
from repack.engines.kernels import limits
from repack.engines.kernels.integer_experts import SMALLEST_GROUP
from repack.engines.kernels.sharded_layer import MARLIN_GROUPS, TO_DENSE, ShardedLayer
from repack.engines.problem import NOT_KNOWN, REFUSED, SUSPICIOUS, WRONG_NUMBERS
from repack.engines.sharding import Shard
from repack.formats.spec import round_up
from repack.model.needs import Need, Regroup, Relabel

_ROUTES_INSIDE_THE_LAYER = ("deepseek_v", "qwen3_", "glm4_moe", "glm_moe_dsa", "kimi_k2")
"""Model types, by their beginnings, whose router sees the hidden states as the kernel pads them."""


def check_experts(layer: ShardedLayer, kernel: str) -> None:
    if kernel == "Marlin":
        limits.check_marlin(layer)
    elif kernel == "Humming":
        limits.check_humming(layer)
    shard, scheme = layer.shard, layer.scheme
    if shard is None:
        return
    if scheme.type == "int":
        _check_integers(layer, shard, kernel)
    elif kernel == "Marlin":
        _check_marlin_tiles(layer, shard)
    elif scheme.strategy == "block":
        if layer.fits(inputs=scheme.block_rows):  # otherwise the blocks were shrunk to fit
            limits.require_input_groups(layer, outputs=scheme.group_size)
    elif kernel == "CUTLASS" and scheme.bits == 8:
        outcome = 'CUTLASS stops with "misaligned address" at the first forward pass.'
        layer.require_tile("kernel-limit", outcome, inputs=16, outputs=16)
    elif scheme.global_scale and layer.is_gated and kernel != "Humming" and not layer.has_trtllm:
        outcome = 'vLLM stops with "Intermediate size padding for w1 and w3" after loading.'
        layer.require_tile("kernel-limit", outcome, inputs=64)


def _check_integers(layer: ShardedLayer, shard: Shard, kernel: str) -> None:
    if kernel in ("Marlin", "Humming") and layer.scheme.bits in (4, 8):
        _check_single_group(layer, shard, kernel)
    if kernel == "Marlin":
        _check_static_order(layer)
    elif kernel == "Triton" and layer.scheme.bits == 4:
        _check_small_batch_kernel(layer, shard)


def _check_single_group(layer: ShardedLayer, shard: Shard, kernel: str) -> None:
    """vLLM lays out the scales of gate and up by the expert width, where it means the hidden size.

    Marlin has one layout for a single group and another for several.
    """
    size, cut = layer.scheme.group_size, shard.inputs
    is_spared = layer.encoding.format == "pack-quantized" and not layer.has(
        features.CT_EXPERTS_SHARE_MARLIN
    )
    suits_marlin = size in MARLIN_GROUPS and layer.fits(inputs=size or 1, outputs=128)
    if (cut.size == size) == (shard.width == size) or is_spared or not suits_marlin:
        return
    if layer.encoding.activations:
        return
    cures: list[Need] = [Regroup(size // 2)] if size > SMALLEST_GROUP else []
    if cut.size == size:
        cures += cut.padding(2 * size)
    fact = f"{(cut if cut.size == size else shard.outputs[0]).share('inputs')}, exactly one group."
    fault = "misplaces the scales of gate and up, and computes wrong numbers without an error"
    message = f"{fact} vLLM prepares these experts for Marlin, {fault}."
    if kernel != "Marlin":
        message = f"{fact} Humming is right here, but on every other kind of GPU vLLM {fault}."
    if kernel == "Marlin" and cut.size == size:  # only test models have a hidden size that small
        layer.report(WRONG_NUMBERS, "kernel-fault", message, *cures, TO_DENSE)
    else:
        layer.report(SUSPICIOUS, "kernel-fault", message, *cures)


def _check_static_order(layer: ShardedLayer) -> None:
    is_affected = layer.context.has_static_order and layer.has(features.STATIC_ORDER_CUTS_EXPERTS)
    if is_affected and layer.splits_inputs and layer.scheme.group_size:
        message = (
            f"{layer.target.release} takes actorder: static for an order that is stored. It gives "
            "each rank all the scales of down, and Marlin stops on them or misreads them."
        )
        layer.refuse("kernel-limit", message, Relabel())


def _check_small_batch_kernel(layer: ShardedLayer, shard: Shard) -> None:
    """For a few tokens, Triton hands over to a CUDA kernel that steps by 1, 2, 4 or 8 groups."""
    width, hidden = shard.inputs.size, shard.width
    size = gcd(layer.scheme.group_size, width, hidden)
    if not layer.has(features.CUDA_INT4_EXPERTS) or size not in (32, 64, 128):
        return
    gate_up = 2 * width if layer.is_gated else width
    steps = _step(layer, hidden, gate_up, size), _step(layer, width, hidden, size)
    if hidden % steps[0] or width % steps[1]:
        error = "size_k must divisible by BLOCK_SIZE_K"
    elif any(step // size not in (1, 2, 4, 8) for step in steps):
        error = "BLOCK_SIZE_K // group_size must be one of [1, 2, 4, 8]"
    else:
        return
    message = (
        f"{shard.inputs.share('inputs')}, and Marlin declines these experts. For a few tokens "
        f'{layer.target.release} uses a kernel that stops with "{error}".'
    )
    cures = *shard.inputs.padding(max(layer.scheme.group_size, 64)), *layer.regroupings()
    layer.refuse("kernel-limit", message, *cures, TO_DENSE)


def _step(layer: ShardedLayer, inputs: int, outputs: int, group_size: int) -> int:
    """The largest BLOCK_SIZE_K that `get_moe_wna16_block_config` picks for a small batch."""
    if inputs % 512 == 0 and (inputs // 128) * (outputs // 128) >= 64:
        return 512
    if not layer.has(features.CUDA_INT4_EXPERTS_FIT_STEP):
        return 128
    return next(step for step in range(128, 0, -group_size) if inputs % step == 0)


def _check_marlin_tiles(layer: ShardedLayer, shard: Shard) -> None:
    """Marlin's tiles are 64 by 128, either way round. For floats, vLLM does not check them."""
    scheme = layer.scheme
    if limits.is_microscaled(layer) and scheme.bits == 4:
        _check_padded_router(layer, shard)
        return
    outcome = "Marlin has no tile for these experts, and stops after loading."
    pads = layer.has(features.MARLIN_PADS if scheme.bits == 4 else features.MARLIN_PADS_EXPERTS)
    if not layer.require_tile("kernel-limit", outcome, inputs=1 if pads else 64, outputs=64):
        return
    is_padded_to_fit = pads and (scheme.bits == 4 or round_up(shard.inputs.size, 64) % 128 == 0)
    if not layer.fits(outputs=128) and not is_padded_to_fit:
        layer.require_tile("kernel-limit", outcome, inputs=128)


def _check_padded_router(layer: ShardedLayer, shard: Shard) -> None:
    if layer.fits(outputs=256) or layer.encoding.format == "mxfp4-blocks":
        return
    is_known = layer.context.model_type.startswith(_ROUTES_INSIDE_THE_LAYER)
    premise = "So" if is_known else "If the model's class routes inside that layer,"
    message = (
        f"For Marlin, vLLM pads the hidden size of MXFP4 experts from {shard.width} to a multiple "
        f'of 256. {premise} the router stops with "shapes cannot be multiplied".'
    )
    consequence = REFUSED if is_known else NOT_KNOWN
    if layer.encoding.format == "deepseek-fp4":  # read from its own class, and never run
        consequence = SUSPICIOUS
    layer.report(consequence, "kernel-limit", message, TO_DENSE)
