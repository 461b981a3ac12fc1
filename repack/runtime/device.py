"""Where a model runs, in which dtype, and how much of it is held there at once."""

from dataclasses import dataclass

import torch

from repack.errors import UsageError
from repack.runtime.device_names import DEVICES

RESIDENT_CPU_BYTES = 2_000_000_000
RESIDENT_GPU_SHARE = 0.4
FLOAT32_WEIGHTS = 400_000_000
"""Up to this size, a model that is not served in bfloat16 gets float32's precision."""


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype
    flops: float
    """A cautious rate of matrix arithmetic, for estimates."""

    resident_bytes: float
    """Decoded weights are kept if all of them fit in this."""

    strip_weights: int
    """How many weights of a matrix are decoded at once."""

    pass_tokens: int
    """How many tokens go through the model together."""

    pass_overhead: int
    """What one more pass over the weights costs, in tokens."""

    piece_logits: int
    """How many logits exist at once."""

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def find_device(name: str) -> torch.device:
    if name not in DEVICES:
        raise UsageError(f"--device must be auto, cpu or cuda, not {name!r}")
    has_gpu = name != "cpu" and torch.cuda.is_available()
    if name == "cuda" and not has_gpu:
        raise UsageError(f"--device cuda: torch {torch.__version__} finds no GPU")
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")


def start_device(name: str) -> None:
    """A GPU takes a second or more over its first product."""
    if (device := find_device(name)).type == "cuda":
        ones = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
        (ones @ ones).sum().item()


def choose_dtype(device: torch.device, served_in: str | None, weights: int) -> torch.dtype:
    """Never float16: it is slow on a CPU, and an overflow would hide how large a value is."""
    if served_in != "bfloat16" and weights <= FLOAT32_WEIGHTS:
        return torch.float32
    if device.type == "cuda":
        is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_fast = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if is_fast else torch.float32


def describe_compute(device: torch.device, dtype: torch.dtype) -> Compute:
    is_half = dtype == torch.bfloat16
    if device.type == "cuda":
        return Compute(
            device,
            dtype,
            flops=100e12 if is_half else 8e12,
            resident_bytes=RESIDENT_GPU_SHARE * torch.cuda.mem_get_info(device)[0],
            strip_weights=1 << 25,
            pass_tokens=10_240,  # all of the probe's own passages, padded
            pass_overhead=10_240,
            piece_logits=1 << 28,
        )
    return Compute(
        device,
        dtype,
        flops=min(torch.get_num_threads(), 16) * (170e9 if is_half else 50e9),
        resident_bytes=RESIDENT_CPU_BYTES,
        strip_weights=1 << 24,
        pass_tokens=2048,
        pass_overhead=128,
        piece_logits=1 << 26,
    )
