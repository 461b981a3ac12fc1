"""vLLM on AMD GPUs. The profile names each scheme's kernel, and these are their shapes."""

from repack.engines.kernels import awq, float_experts, fp8, gptq, integer_experts, modelopt, packed
from repack.engines.kernels.limits import require_input_groups
from repack.engines.kernels.names import short_name
from repack.engines.kernels.recorded import recorded_class
from repack.engines.kernels.sharded_layer import ShardedLayer

_NO_KERNEL = "Failed to find a kernel that can implement the WNA16 linear layer"


def choose_kernel(layer: ShardedLayer) -> str | None:
    if (chosen := recorded_class(layer)) is None:
        return None
    kernel = short_name(chosen)
    if layer.shard and layer.encoding.weights and layer.encoding.format != "mxfp4-blocks":
        if layer.is_routed:
            _check_experts(layer)
        else:
            _check_linear(layer, kernel)
    return kernel


def _check_linear(layer: ShardedLayer, kernel: str) -> None:
    format = layer.encoding.format
    if format in ("gptq", "awq", "pack-quantized"):
        _check_packed(layer, kernel)
    elif layer.scheme.strategy == "block":
        if format == "modelopt-fp8":
            modelopt.require_whole_blocks(layer)
        elif fp8.require_whole_blocks(layer, layer.has(layer.method.skips_block_check)):
            require_input_groups(layer, inputs=layer.scheme.group_size)
    else:
        layer.require_whole_groups(layer.wrong_scales)


def _check_packed(layer: ShardedLayer, kernel: str) -> None:
    format, refusal = layer.encoding.format, layer.stops_with(_NO_KERNEL)
    if format == "awq":
        awq.require_clean_cuts(layer)
    else:
        (gptq if format == "gptq" else packed).require_whole_words(layer)
        layer.require_whole_groups(layer.wrong_scales if kernel == "RDNA" else refusal)
    if kernel != "AWQ" and not layer.is_refused:
        per_word = 32 // layer.scheme.bits
        inputs = 64 if kernel == "Conch" else per_word
        layer.require_tile("kernel-shape", refusal.sentence, inputs=inputs, outputs=per_word)


def _check_experts(layer: ShardedLayer) -> None:
    format = layer.encoding.format
    if format in ("gptq", "awq"):
        integer_experts.require_whole_words(layer)
        integer_experts.require_halved_groups(layer)
    elif layer.scheme.strategy == "block":
        float_experts.fitted_block(layer)
    elif format == "pack-quantized":
        outcome = layer.stops_with("WNA16 MoE requires the size to be divisible by group_size")
        layer.require_whole_groups(outcome, *layer.expert_cuts)
    else:
        layer.require_whole_groups(layer.wrong_scales, *layer.expert_cuts)
