"""Linear layers with NVFP4 or MXFP4 weights."""

from repack.engines import features
from repack.engines.kernels.eight_bit import BLACKWELL, DATACENTER_BLACKWELL, weight_only
from repack.engines.kernels.placement import Placement

NEEDS_BLACKWELL = "FP4 needs sm_100 (B200)"


def nvfp4(layer: Placement) -> str | None:
    if not accepts_nvfp4(layer) or not layer.require_whole_groups(layer.wrong_scales):
        return None
    has_toolkit = layer.target.cuda_toolkit
    if layer.encoding.activations and layer.capability >= BLACKWELL:
        return "FlashInfer" if has_toolkit else "CUTLASS"
    if has_toolkit and layer.capability in DATACENTER_BLACKWELL:
        return "FlashInfer"
    return weight_only(layer, layer.marlin_or_humming, NEEDS_BLACKWELL)


def accepts_nvfp4(layer: Placement) -> bool:
    scheme, inputs = layer.scheme, layer.encoding.activations
    parts = (scheme, inputs) if inputs else (scheme,)
    if not all(s.global_scale and s.symmetric and (s.bits, s.group_size) == (4, 16) for s in parts):
        layer.refuse_as_unknown()
        return False
    return layer.require(features.CT_NVFP4, "NVFP4") and layer.require_gpu(
        layer.marlin_floor, "NVFP4"
    )


def mxfp4(layer: Placement) -> str | None:
    if not accepts_mxfp4(layer) or not layer.require_gpu(80, "MXFP4"):
        return None
    if not layer.require_whole_groups(layer.wrong_scales):
        return None
    if layer.target.cuda_toolkit and layer.capability >= BLACKWELL:
        return "FlashInfer"
    return weight_only(layer, layer.marlin_or_humming, f"{NEEDS_BLACKWELL} and a CUDA toolkit")


def accepts_mxfp4(layer: Placement) -> bool:
    if layer.scheme.group_size != 32 or not layer.scheme.symmetric:
        layer.refuse_as_unknown()
        return False
    return layer.require(features.CT_MXFP4, "MXFP4")
