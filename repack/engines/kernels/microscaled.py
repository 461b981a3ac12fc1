"""Linear layers with a scale for every 16 or 32 floats: NVFP4, MXFP4 and MXFP8."""

from repack.engines import features
from repack.engines.kernels.sharded_layer import BLACKWELL, Reaction, ShardedLayer

NEEDS_BLACKWELL = "FP4 needs sm_100 (B200)"
MXFP8_NEEDS_BLACKWELL = "MXFP8 needs sm_100 (B200) and a CUDA toolkit"
_FLASHINFER_MXFP8_SIDE = 128


def nvfp4(layer: ShardedLayer) -> str | None:
    return nvfp4_kernel(layer, layer.wrong_scales) if accepts_nvfp4(layer) else None


def accepts_nvfp4(layer: ShardedLayer) -> bool:
    scheme, inputs = layer.scheme, layer.encoding.activations
    parts = (scheme, inputs) if inputs else (scheme,)
    if not all(s.global_scale and s.symmetric and (s.bits, s.group_size) == (4, 16) for s in parts):
        layer.refuse_as_unknown()
        return False
    is_known = layer.require(features.CT_NVFP4, "NVFP4")
    return is_known and layer.require_gpu(layer.marlin_floor, "NVFP4")


def nvfp4_kernel(layer: ShardedLayer, cut_group: Reaction) -> str | None:
    if not layer.require_whole_groups(cut_group):
        return None
    if layer.encoding.activations and layer.capability >= BLACKWELL:
        return "FlashInfer" if layer.target.cuda_toolkit else "CUTLASS"
    if layer.has_trtllm:
        return "FlashInfer"
    return layer.weight_only(layer.marlin_or_humming, NEEDS_BLACKWELL)


def mxfp4(layer: ShardedLayer) -> str | None:
    if not accepts_mxfp4(layer) or not layer.require_gpu(80, "MXFP4"):
        return None
    return mxfp4_kernel(layer, layer.wrong_scales, quantizes_inputs=True)


def accepts_mxfp4(layer: ShardedLayer) -> bool:
    if layer.scheme.group_size != 32 or not layer.scheme.symmetric:
        layer.refuse_as_unknown()
        return False
    return layer.require(features.CT_MXFP4, "MXFP4")


def mxfp4_kernel(layer: ShardedLayer, cut_group: Reaction, *, quantizes_inputs: bool) -> str | None:
    if not layer.require_whole_groups(cut_group):
        return None
    if quantizes_inputs and layer.target.cuda_toolkit and layer.capability >= BLACKWELL:
        return "FlashInfer"
    return layer.weight_only(layer.marlin_or_humming, f"{NEEDS_BLACKWELL} and a CUDA toolkit")


def mxfp8(layer: ShardedLayer) -> str | None:
    return mxfp8_kernel(layer, layer.wrong_scales) if accepts_mxfp8(layer) else None


def accepts_mxfp8(layer: ShardedLayer) -> bool:
    scheme = layer.scheme
    if not (scheme.microscaled and scheme.symmetric and scheme.group_size == 32):
        layer.refuse_as_unknown()
        return False
    return layer.require(features.CT_MXFP8, "MXFP8") and layer.require_gpu(75, "MXFP8")


def mxfp8_kernel(layer: ShardedLayer, cut_group: Reaction) -> str | None:
    if not layer.require_whole_groups(cut_group):
        return None
    shard = layer.shard
    is_narrow = shard and min(shard.inputs.size, shard.width) < _FLASHINFER_MXFP8_SIDE
    is_tiled = layer.has_trtllm or layer.fits(outputs=32)
    if layer.target.cuda_toolkit and layer.capability >= BLACKWELL and is_tiled and not is_narrow:
        return "FlashInfer"
    return layer.weight_only(layer.marlin_or_humming, MXFP8_NEEDS_BLACKWELL)
