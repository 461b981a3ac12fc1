"""Rounds activations and the KV cache as a scheme says, by compressed-tensors' own functions."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from repack.checkpoint.tensor import Values
from repack.errors import CheckpointError
from repack.formats.methods.compressed_tensors import write_scheme
from repack.formats.spec import Scheme, ceil_div
from repack.runtime.strips import as_tensor

Rounding = Callable[[torch.Tensor], torch.Tensor]

PIECE_VALUES = 1 << 24  # the library makes several copies of what it rounds

KV_ATTENTION = "repack_rounded_kv"
"""The name that transformers knows `_attend` by."""


def make_rounding(
    scheme: Scheme, tensors: Mapping[str, Values], stem: str, device: torch.device
) -> Rounding:
    """Any stored scales are in `tensors`, under `stem` and `_scale`, `_zero_point` and so on."""
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    def stored(kind: str, is_needed: bool) -> torch.Tensor | None:
        name = f"{stem}_{kind}"
        if is_needed and name not in tensors:
            raise CheckpointError(f"{name} is missing")
        return as_tensor(tensors[name].array()).to(device) if is_needed else None

    arguments = QuantizationArgs(**write_scheme(scheme) or {})
    global_scale = stored("global_scale", scheme.global_scale)
    scale = stored("scale", not scheme.dynamic)
    zero_point = stored("zero_point", not (scheme.dynamic or scheme.symmetric))

    def round_piece(piece: torch.Tensor) -> torch.Tensor:
        # Kernels divide in float32. In bfloat16, 3% of FP4 values would get another code.
        rows = piece.float() if scheme.bits == 4 else piece
        if scale is None:
            grid = compute_dynamic_scales_and_zp(rows, arguments, None, global_scale)
        else:
            grid = scale.to(rows.dtype), zero_point
        rounded: torch.Tensor = fake_quantize(rows, *grid, arguments, global_scale=global_scale)
        return rounded.to(piece.dtype)

    def round_values(values: torch.Tensor) -> torch.Tensor:
        rows = values.reshape(1, -1, values.shape[-1]) if scheme.dynamic else values
        if not scheme.dynamic or scheme.strategy == "tensor" or rows.numel() <= PIECE_VALUES:
            return round_piece(rows).view(values.shape)
        rounded, step = torch.empty_like(rows), ceil_div(PIECE_VALUES, rows.shape[-1])
        for start in range(0, rows.shape[1], step):
            rounded[:, start : start + step] = round_piece(rows[:, start : start + step])
        return rounded.view(values.shape)

    return round_values


def round_kv_cache(attention: torch.nn.Module, keys: Rounding, values: Rounding) -> None:
    """Takes effect in a model that was built with `KV_ATTENTION`."""
    vars(attention)["kv_roundings"] = keys, values


def _attend(
    module: torch.nn.Module, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    if roundings := vars(module).get("kv_roundings"):
        key, value = roundings[0](key), roundings[1](value)
    attend = sys.modules[type(module).__module__].eager_attention_forward
    return attend(module, query, key, value, *args, **kwargs)


AttentionInterface.register(KV_ATTENTION, _attend)
AttentionMaskInterface.register(KV_ATTENTION, eager_mask)
