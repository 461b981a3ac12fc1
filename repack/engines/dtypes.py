"""The dtype that vLLM computes in, and the models and GPUs that refuse one."""

from collections.abc import Iterator

from repack.engines import features
from repack.engines.chips import Chip, Feature
from repack.engines.problem import REFUSED, Problem
from repack.engines.target import Target
from repack.model.model import Model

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
