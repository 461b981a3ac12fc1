"""The shapes that SGLang's kernels take. Integers have Marlin alone, and it pads little."""

from repack.engines.kernels import awq, float_experts, fp8, gptq, integer_experts, packed
from repack.engines.kernels.limits import check_marlin, require_input_groups
from repack.engines.kernels.names import short_name
from repack.engines.kernels.recorded import recorded_class
from repack.engines.kernels.sharded_layer import (
    MARLIN_GROUPS,
    TO_COMPRESSED_TENSORS,
    TO_DENSE,
    Reaction,
    ShardedLayer,
)
from repack.engines.kernels.weight_only import MARLIN_TILE, MISALIGNED, refuse_marlin_shape
from repack.engines.problem import WRONG_NUMBERS
from repack.engines.profiles.profile import NAMED_PARTS

_NO_TILE = 'Marlin has no tile for that, and SGLang stops with "No Marlin thread config".'
_NO_SCALES = Reaction("SGLang loads no scales for them, and raises no error.", WRONG_NUMBERS)
_CUT_GROUPS = Reaction(
    "SGLang does not check this for experts: it applies the wrong scales, or fails while loading.",
    WRONG_NUMBERS,
)


def choose_kernel(layer: ShardedLayer) -> str | None:
    if (chosen := recorded_class(layer)) is None:
        return None
    kernel = short_name(chosen)
    if not layer.encoding.weights:
        _check_float_experts(layer)
        return kernel
    if layer.context.is_mixed_precision:  # it has classes of its own, which no profile holds
        _check_mixed_precision(layer)
    _check_microscaled_names(layer)
    if kernel == "Marlin":
        _check_marlin_scheme(layer)
    if layer.shard is None or layer.encoding.format == "mxfp4-blocks":  # those are padded
        return kernel
    if layer.encoding.format == "modelopt-nvfp4" and "flashinfer_cutlass" in chosen:
        outcome = layer.stops_with("needs each rank's gate/up rows to be a multiple of 128")
        layer.require_tile("kernel-shape", outcome.sentence, inputs=64 if layer.is_gated else 1)
    return (_experts if layer.is_routed else _linear)(layer, kernel)


def _check_float_experts(layer: ShardedLayer) -> None:
    if layer.is_routed and layer.method.builds_ignored_experts:
        message = (
            "SGLang builds experts as GPTQ even if the config leaves them out, and has no place "
            "for their floats."
        )
        layer.refuse("misread-config", message, TO_COMPRESSED_TENSORS, TO_DENSE)


def _check_mixed_precision(layer: ShardedLayer) -> None:
    row = layer.target.release.family_row(layer.context.model_type) or {}
    if NAMED_PARTS in row and layer.shard and len(layer.shard.outputs) > 1:
        message = "SGLang looks this fused layer up by its own name, and builds it as floats."
        layer.refuse("misread-config", message, TO_COMPRESSED_TENSORS, TO_DENSE)
    else:
        layer.admit_unknown()


def _check_microscaled_names(layer: ShardedLayer) -> None:
    """ModelOpt's MXFP8 is built as `fp8` in blocks, and shares a class's trouble with those."""
    if not (layer.method.builds_mxfp8_as_blocks and layer.encoding.format == "mxfp8-quantized"):
        return
    row = layer.target.release.family_row(layer.context.model_type) or {}
    if any(observation.unloaded.endswith("scale_inv") for observation in row.values()):
        message = f"For {layer.context.model_type}, SGLang leaves the scales of MXFP8 unloaded."
        layer.report(WRONG_NUMBERS, "class-fault", message, TO_DENSE)


def _check_marlin_scheme(layer: ShardedLayer) -> None:
    """It is compiled from vLLM's source, for the same groups and blocks."""
    check_marlin(layer)
    size = layer.scheme.group_size
    if layer.scheme.type == "int" and size not in MARLIN_GROUPS:
        message = f"SGLang loads these for Marlin, which has no kernel for groups of {size}."
        layer.refuse("kernel-limit", message, *layer.usable_groups(), TO_DENSE)


def _linear(layer: ShardedLayer, kernel: str) -> str:
    format, scheme = layer.encoding.format, layer.scheme
    if format == "gptq":
        gptq.require_whole_words(layer)
        if not layer.fits(**MARLIN_TILE):
            refuse_marlin_shape(layer)
        else:
            layer.require_whole_groups(layer.stops_with("is not divisible by group_size"))
    elif format == "awq":
        return _awq(layer, kernel)
    elif format == "pack-quantized":
        packed.require_whole_words(layer)
        if layer.require_whole_groups(layer.asserts):
            _require_marlin_tiles(layer, pads_outputs=True)
    elif scheme.strategy == "block":
        if fp8.require_whole_blocks(layer, skips_check=False) and kernel == "Marlin":
            _require_marlin_tiles(layer)
        elif not layer.is_refused:
            require_input_groups(layer, inputs=scheme.group_size)
    elif layer.require_whole_groups(layer.wrong_scales) and kernel == "Marlin" and scheme.bits == 8:
        _require_marlin_tiles(layer)
    return kernel


def _awq(layer: ShardedLayer, kernel: str) -> str:
    if kernel == "Marlin" and layer.fits(**MARLIN_TILE):
        awq.require_uncut_channels(layer, _NO_SCALES)
        layer.require_whole_groups(layer.stops_with(MISALIGNED))
        return kernel
    if not layer.scheme.group_size:
        message = "The plain AWQ kernel, which takes this shape, needs groups."
        layer.refuse("kernel-shape", message, *layer.usable_groups(), TO_COMPRESSED_TENSORS)
    elif awq.require_clean_cuts(layer) and kernel == "Marlin":
        reason, padding = layer.tile_misfit(**MARLIN_TILE)
        layer.fall_back("the plain AWQ kernel", "Marlin", reason, *padding)
    return "AWQ"


def _experts(layer: ShardedLayer, kernel: str) -> str:
    scheme = layer.scheme
    if scheme.strategy == "block":
        is_refined = float_experts.fitted_block(layer) not in (None, scheme.block_rows)
        if is_refined and kernel != "Triton":
            outcome = layer.stops_with("is not divisible by weight quantization block_n")
            fp8.refuse_cut_block(layer, layer.expert_cuts[-1], "inputs", scheme.block_rows, outcome)
        return kernel
    if scheme.type == "int":
        integer_experts.require_whole_words(layer)
    is_tiled = layer.fits(inputs=max(scheme.group_size, 64), outputs=128)
    if layer.method.experts_fall_back_to_triton and (kernel != "Marlin" or not is_tiled):
        integer_experts.require_halved_groups(layer)
        return "Triton"
    is_whole = layer.require_whole_groups(_CUT_GROUPS, *layer.expert_cuts)
    is_padded = scheme.global_scale and not layer.is_gated
    if is_whole and kernel == "Marlin" and not is_padded:
        _require_marlin_tiles(layer)
    return kernel


def _require_marlin_tiles(layer: ShardedLayer, *, pads_outputs: bool = False) -> None:
    """Its tiles are 64 by 128, either way round."""
    assert layer.shard
    if layer.require_tile("kernel-shape", _NO_TILE, inputs=64, outputs=1 if pads_outputs else 64):
        is_wide = -layer.shard.width % 128 < 64
        if not (is_wide or layer.fits(inputs=128)):
            reason, longer = layer.tile_misfit(inputs=128, outputs=1)
            _, wider = layer.tile_misfit(inputs=1, outputs=128)
            layer.refuse("kernel-shape", f"{reason}. {_NO_TILE}", *longer, *wider, TO_DENSE)
