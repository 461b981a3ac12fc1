"""The dtype that vLLM computes in on a GPU, and what stops a model there but its kernels."""

from collections.abc import Iterator

from repack.engines import features
from repack.engines.chips import Chip, Feature
from repack.engines.kernels.sharded_layer import DATACENTER_BLACKWELL, FP8_CAPABILITY, HOPPER
from repack.engines.layers import quantizes_at_load
from repack.engines.problem import REFUSED, SUSPICIOUS, Problem
from repack.engines.releases import Release
from repack.engines.target import Target
from repack.model.architecture import Architecture
from repack.model.model import Model
from repack.model.needs import DropKvScheme

TURING = 75
_FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)
_LATENT_SIZE = 576
_SPARSE_HEAD_SIZES = (128, 192)
_SMALL_SHARED_MEMORY = (86, 89)
_UNSTABLE_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
HALVES = {"F16": "float16", "BF16": "bfloat16"}


def resolve_dtype(model: Model, target: Target, chip: Chip) -> str:
    if target.dtype != "auto":
        return target.dtype
    stated = HALVES.get(model.dtype or "")
    if not target.release.has(features.DTYPE_FITS_GPU):
        return stated or ("bfloat16" if _is_unstable(model) else "float16")
    is_usable = {
        "bfloat16": chip.has(Feature.BFLOAT16),
        "float16": not _bans_float16(model, target),
        "float32": True,
    }
    usable = [dtype for dtype in is_usable if is_usable[dtype]]
    return stated if stated and stated in usable else usable[0]


def dtype_problems(
    model: Model, target: Target, chip: Chip, dtype: str, *, is_quantized: bool
) -> Iterator[Problem]:
    model_type = model.config.get("model_type")
    if dtype == "float16" and _bans_float16(model, target):
        yield _refusal(
            f"vLLM stops with \"The model type '{model_type}' does not support float16. Reason: "
            'Numerical instability". Use --dtype bfloat16.'
        )
    if dtype == "bfloat16" and not chip.has(Feature.BFLOAT16):
        yield _refusal(
            'vLLM stops with "Bfloat16 is only supported on GPUs with compute capability of at '
            'least 8.0". Use --dtype float16.'
        )
    if dtype != "float32":
        return
    reason = "" if target.dtype == dtype else f"Without bfloat16, {model_type} runs in float32. "
    if is_quantized:
        yield _refusal(
            f"{reason}Quantized kernels take float16 or bfloat16 only. vLLM stops with "
            '"torch.float32 is not supported for quantization method", or later.'
        )
    if model.architecture and model.architecture.has_latent_attention:
        yield _refusal(
            'Latent attention has no float32 kernel: "No valid attention backend found".'
        )


def _refusal(message: str) -> Problem:
    return Problem(REFUSED, message, code="dtype-refused")


def _is_unstable(model: Model) -> bool:
    return model.config.get("model_type") in _UNSTABLE_IN_FLOAT16


def _bans_float16(model: Model, target: Target) -> bool:
    return _is_unstable(model) and target.release.has(features.FLOAT16_BAN)


def gpu_problems(
    model: Model, target: Target, capability: int, *, is_quantized: bool
) -> Iterator[Problem]:
    release = target.release
    if capability < TURING and not is_quantized and release.has(features.BUILT_FROM_TURING_ON):
        message = (
            f"The published build of {release} has kernels for sm_75 (T4) and newer only. "
            "An older GPU needs a build from source."
        )
        yield Problem(REFUSED, message, code="kernel-limit")
    if capability > HOPPER and release.has(features.HOPPER_AND_OLDER_ONLY):
        message = f"{release} has kernels up to sm_90 (H100) only. Blackwell needs 0.8.0 or later."
        yield Problem(REFUSED, message, code="gpu-too-new")

    uses_marlin = 80 <= capability < FP8_CAPABILITY
    crashes = uses_marlin and release.has(features.ONLINE_FP8_MARLIN_CRASH)
    if crashes and quantizes_at_load(model, target):
        yield Problem(
            REFUSED,
            f"Without FP8 hardware {release} uses Marlin, which wants one scale for each "
            "channel, but --quantization fp8 gives it one for each tensor. It stops with "
            "\"shape '[-1, 32]' is invalid for input of size 1\". vLLM 0.5.5 mends that.",
            code="fp8-at-load",
        )

    architecture = model.architecture
    if architecture and architecture.has_latent_attention and release.has(features.ONE_LATENT_SIZE):
        yield from _latent_size(architecture, release)
    if architecture and chooses_fp8_cache(architecture, target, capability):
        yield from _sparse_head_size(architecture)
    has_fp8_cache = model.method.kv_scheme or target.kv_cache_dtype == "fp8"
    if architecture and has_fp8_cache and release.has(features.FP8_CACHE_NEEDS_HARDWARE):
        yield from _fp8_cache(architecture, capability)
    if (
        architecture
        and architecture.model_type == "gemma2"  # its soft-capped attention needed FlashInfer
        and architecture.axes.head_dim >= 256
        and capability in _SMALL_SHARED_MEMORY
        and release.has(features.OLD_FLASHINFER)
    ):
        message = (
            f"{release} runs this model on FlashInfer, whose early releases lack the shared "
            f"memory here for a head size of {architecture.axes.head_dim}. Inputs of 1 or 2 "
            'tokens stop with "Unsupported max_frags_z: 0". Install FlashInfer 0.1.1 or later.'
        )
        yield Problem(SUSPICIOUS, message, code="flashinfer-head-size")


def _latent_size(architecture: Architecture, release: Release) -> Iterator[Problem]:
    size = architecture.size("kv_lora_rank") + architecture.size("qk_rope_head_dim")
    if size != _LATENT_SIZE and architecture.model_type != "minicpm3":  # it expands its latents
        message = (
            f"In {release}, latent attention needs kv_lora_rank and qk_rope_head_dim to add up to "
            f'{_LATENT_SIZE}, not {size}: "No valid attention backend found".'
        )
        remedy = "Serve it with vLLM 0.21.0 or later."
        yield Problem(REFUSED, message, code="no-attention-backend", remedy=remedy)


def chooses_fp8_cache(architecture: Architecture, target: Target, capability: int) -> bool:
    """Whether vLLM takes FP8 for a `--kv-cache-dtype` of auto, whatever the checkpoint says."""
    return (
        architecture.model_type == "glm_moe_dsa"
        and capability in DATACENTER_BLACKWELL
        and target.kv_cache_dtype == "auto"
        and target.release.has(features.GLM_CHOOSES_FP8_CACHE)
    )


def _sparse_head_size(architecture: Architecture) -> Iterator[Problem]:
    if (size := architecture.size("qk_nope_head_dim")) not in _SPARSE_HEAD_SIZES:
        message = (
            "On this GPU vLLM gives the model an FP8 cache, whose sparse attention needs a "
            f'qk_nope_head_dim of 128 or 192, not {size}: "No valid attention backend found".'
        )
        yield Problem(REFUSED, message, code="no-attention-backend")


def _fp8_cache(architecture: Architecture, capability: int) -> Iterator[Problem]:
    head_dim = architecture.axes.head_dim
    has_flashinfer = capability >= 80 and head_dim in _FLASHINFER_HEAD_SIZES
    limit = f"takes sm_80 and head sizes of 64, 128, 256 or 512; this model's is {head_dim}"
    layers = (architecture.text.of_layer(layer) for layer in range(architecture.layers))
    if len({settings.get("head_dim") for settings in layers}) > 1:
        has_flashinfer, limit = False, "vLLM does not use where head sizes differ by layer"
    if capability < FP8_CAPABILITY and not has_flashinfer and not architecture.has_latent_attention:
        message = (
            f"Below sm_89 an FP8 KV cache needs FlashInfer, which {limit}. vLLM stops with "
            '"FP8 KV cache is not supported by the Triton attention backend".'
        )
        yield Problem(REFUSED, message, code="kv-cache-refused", cures=(DropKvScheme(),))
