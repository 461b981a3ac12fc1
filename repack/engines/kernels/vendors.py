"""The formats that one model class loads: gpt-oss's MXFP4, DeepSeek V4's and Mistral's FP8."""

from repack.engines import features
from repack.engines.kernels import float_experts, fp8
from repack.engines.kernels.sharded_layer import (
    BLACKWELL,
    DESKTOP_BLACKWELL,
    HOPPER,
    TO_COMPRESSED_TENSORS,
    TO_DENSE,
    ShardedLayer,
)

_RELEASES = {
    "mxfp4-blocks": features.GPT_OSS_MXFP4,
    "deepseek-fp8": features.DEEPSEEK_V4_FORMATS,
    "deepseek-fp4": features.DEEPSEEK_V4_FORMATS,
    "mistral-fp8": features.MISTRAL_FP8_NAMES,
}


def fp8_linear(layer: ShardedLayer) -> str | None:
    return fp8.fp8(layer) if _is_loaded(layer) else None


def fp8_experts(layer: ShardedLayer) -> str | None:
    return float_experts.fp8_experts(layer) if _is_loaded(layer) else None


def experts_only(layer: ShardedLayer) -> str | None:
    layer.refuse_scheme(
        f"vLLM reads {layer.encoding} for routed experts only.", TO_COMPRESSED_TENSORS
    )
    return None


def gpt_oss_experts(layer: ShardedLayer) -> str | None:
    """Any width will do: each rank takes whole blocks, and the kernels pad them."""
    if not (
        _is_loaded(layer)
        and layer.require_gpu(80, "gpt-oss's MXFP4")
        and layer.require_method_dtype("bfloat16", "mxfp4", TO_DENSE)
    ):
        return None
    if layer.has_trtllm:
        return "FlashInfer"
    is_desktop = layer.capability in DESKTOP_BLACKWELL
    return "Triton" if layer.capability >= HOPPER and not is_desktop else "Marlin"


def deepseek_fp4_experts(layer: ShardedLayer) -> str | None:
    if not (
        _is_loaded(layer)
        and layer.require_gpu(layer.marlin_floor, "MXFP4")
        and layer.require_whole_groups(layer.wrong_scales, *layer.expert_cuts)
    ):
        return None
    if layer.target.cuda_toolkit and layer.capability >= BLACKWELL:
        return "FlashInfer" if layer.has_trtllm else "DeepGEMM"
    return layer.marlin_or_humming


def _is_loaded(layer: ShardedLayer) -> bool:
    format = layer.encoding.format
    return layer.require(_RELEASES[format], f"the {format} format", TO_COMPRESSED_TENSORS)
