"""What the CPU's and the GPU's decoders share: a strip of a weight, as they take it."""

import warnings
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from repack.arrays import Array
from repack.formats.spec import ceil_div, round_up
from repack.formats.weight import Weight
from repack.model.module import Module

ROW_MULTIPLE = 64  # a whole number of every format's tiles, and of the matrix kernels'

Strip = tuple[slice, torch.Tensor]
"""Some rows of a matrix, and their decoded values."""


class Decoder(Protocol):
    def strips(self, module: Module, keep: bool) -> Iterator[Strip]:
        """A module's weight. Unless it is to be kept, each strip may overwrite the last."""

    def close(self) -> None: ...


def open_weight(module: Module) -> Weight:
    """A reader with a file mapping of its own, so that its pages leave the process with it."""
    return replace(module, parts=deepcopy(module.parts)).weight()


def row_ranges(rows: int, columns: int, most_weights: int) -> list[slice]:
    """Ranges of about equal size."""
    pieces = ceil_div(rows * columns, most_weights)
    step = round_up(ceil_div(rows, pieces), ROW_MULTIPLE)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def torch_dtype(dtype: np.dtype[np.generic]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def as_tensor(array: Array) -> torch.Tensor:
    """The array's own memory where possible. It may be mapped read-only: never write to it."""
    bits = np.require(array, requirements=["C", "A"]).view(f"i{array.itemsize}")
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(bits).view(torch_dtype(array.dtype))
