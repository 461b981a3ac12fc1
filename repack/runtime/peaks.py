"""Records the largest magnitude that enters and leaves each module."""

import math
from typing import NamedTuple

import torch


class Peak(NamedTuple):
    module: str
    is_input: bool
    value: float


class Peaks:
    def __init__(self) -> None:
        self.is_recording = False
        self.highest: dict[str, float] = {}
        """Each module's highest finite peak, in the order that the modules first ran."""

        self.first_non_finite: Peak | None = None
        self._places: list[tuple[str, bool]] = []
        self._extremes: list[torch.Tensor] = []

    def see(self, module: str, values: torch.Tensor, is_input: bool = False) -> None:
        if self.is_recording and values.numel() and values.is_floating_point():
            self._places.append((module, is_input))
            self._extremes += torch.aminmax(values)

    def collect(self) -> None:
        """Take in what was seen. A GPU is waited for only here."""
        if not self._places:
            return
        magnitudes = torch.stack(self._extremes).view(-1, 2).abs().amax(dim=1).tolist()
        for (module, is_input), value in zip(self._places, magnitudes, strict=True):
            if math.isfinite(value):
                self.highest[module] = max(value, self.highest.get(module, 0.0))
            elif self.first_non_finite is None:
                self.first_non_finite = Peak(module, is_input, value)
        self._places, self._extremes = [], []
