"""The generations of GPU that engines tell apart, and what each can compute."""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Literal

Platform = Literal["CUDA", "ROCm"]


class Feature(Flag):
    BFLOAT16 = auto()
    FP8 = auto()
    FP4 = auto()


@dataclass(frozen=True)
class Chip:
    name: str
    """As its compiler has it: `sm_80` or `gfx942`."""

    platform: Platform
    capability: int
    """What torch reports. It orders the chips of one platform only."""

    features: Feature
    example: str
    like: str | None = None
    """The chip that stands for it in profiles, as engines treat the two alike."""

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    def __str__(self) -> str:
        return f"{self.name} ({self.example})"


def _cuda(capability: int, features: Feature, example: str, like: int | None = None) -> Chip:
    twin = f"sm_{like}" if like else None
    return Chip(f"sm_{capability}", "CUDA", capability, features, example, twin)


_HALF, _AMPERE = Feature(0), Feature.BFLOAT16
_ADA = _AMPERE | Feature.FP8
_BLACKWELL = _ADA | Feature.FP4
CHIPS = {
    chip.name: chip
    for chip in (
        _cuda(60, _HALF, "P100"),
        _cuda(61, _HALF, "P40"),
        _cuda(62, _HALF, "Jetson TX2"),
        _cuda(70, _HALF, "V100"),
        _cuda(72, _HALF, "Jetson Xavier"),
        _cuda(75, _HALF, "T4"),
        _cuda(80, _AMPERE, "A100"),
        _cuda(86, _AMPERE, "A10", like=80),
        _cuda(87, _AMPERE, "Jetson Orin", like=80),
        _cuda(89, _ADA, "L4"),
        _cuda(90, _ADA, "H100"),
        _cuda(100, _BLACKWELL, "B200"),
        _cuda(101, _BLACKWELL, "Thor", like=100),
        _cuda(103, _BLACKWELL, "B300", like=100),
        _cuda(110, _BLACKWELL, "Jetson Thor", like=100),
        _cuda(120, _BLACKWELL, "RTX 5090"),
        _cuda(121, _BLACKWELL, "DGX Spark", like=120),
        Chip("gfx942", "ROCm", 94, _ADA, "MI300X"),
        Chip("gfx950", "ROCm", 95, _BLACKWELL, "MI355X"),
        Chip("gfx1100", "ROCm", 110, _AMPERE, "RX 7900 XTX"),
    )
}


def cuda_chip(capability: int) -> Chip:
    return CHIPS[f"sm_{capability}"]


GENERATIONS = tuple(map(cuda_chip, (60, 61, 70, 75, 80, 86, 89, 90, 100, 120)))
"""The chips that a model is judged on when no GPU is named."""
