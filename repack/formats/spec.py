"""The weight model's first level: what config and headers say about a weight."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Literal

Matrix = tuple[int, int]
"""Outputs, then inputs."""

Strategy = Literal["tensor", "channel", "group", "block", "token"]
Sparsity = Literal["2:4", "unstructured"]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True)
class Scheme:
    """How weights, activations or the KV cache are quantized."""

    type: Literal["int", "float"]
    bits: int
    strategy: Strategy
    group_size: int = 0
    """The inputs that share a scale, for the group and block strategies."""

    block_rows: int = 1
    symmetric: bool = True
    act_order: bool = False
    """Columns are assigned to groups by a stored index, not by position."""

    global_scale: bool = False
    """NVFP4's second level: one more scale for the whole tensor."""

    dynamic: bool = False
    per_head: bool = False
    """Each attention head counts as a tensor of its own."""

    microscaled: bool = False
    """MXFP8, whose scales are powers of two. FP4 without a global scale has such scales anyway."""

    @property
    def midpoint(self) -> int:
        """The stored code that means zero, unless a zero point says otherwise."""
        return 1 << (self.bits - 1) if self.type == "int" else 0

    def tile(self, shape: Matrix) -> Matrix:
        """The rows and columns that one scale covers."""
        rows = shape[0] if self.strategy == "tensor" else self.block_rows
        return max(rows, 1), max(self.group_size or shape[1], 1)

    def grid(self, shape: Matrix) -> Matrix:
        """The shape of the scales."""
        rows, columns = self.tile(shape)
        return ceil_div(shape[0], rows), ceil_div(shape[1], columns)

    def regrouped(self, strategy: Strategy, group_size: int = 0, block_rows: int = 1) -> "Scheme":
        return replace(self, strategy=strategy, group_size=group_size, block_rows=block_rows)

    @property
    def granularity(self) -> str:
        return {
            "group": f"groups of {self.group_size}",
            "block": f"blocks of {self.block_rows}x{self.group_size}",
        }.get(self.strategy, f"per {'head' if self.per_head else self.strategy}")

    def __str__(self) -> str:
        number = "int" if self.type == "int" else "mxfp" if self.microscaled else "fp"
        traits = {
            "asymmetric": not self.symmetric,
            "act-order": self.act_order,
            "dynamic": self.dynamic,
        }
        held = (trait for trait, holds in traits.items() if holds)
        return ", ".join([f"{number}{self.bits}", self.granularity, *held])


FP8_PER_TENSOR = Scheme("float", 8, "tensor")
FP8_PER_CHANNEL = Scheme("float", 8, "channel")
FP8_PER_TOKEN = Scheme("float", 8, "token", dynamic=True)
MXFP8 = Scheme("float", 8, "group", 32, microscaled=True)
MXFP4 = Scheme("float", 4, "group", 32)
NVFP4 = Scheme("float", 4, "group", 16, global_scale=True)


class Quirk(StrEnum):
    """A way in which stored bytes depart from what the format's writer produces today."""

    PADDED_WORDS = "3-, 5-, 6- or 7-bit fields that do not run across words"
    UNPACKED_ZEROS = "zero points that are not packed"
    TRANSPOSED_SCALES = "transposed scales"
    RESHAPED_SCALES = "scales with a missing or extra dimension"
    DIVIDING_SCALES = "scales that divide"
    PLAIN_SCALE_ORDER = "group scales that were not permuted for the kernel"
    UNKNOWN_SCALE_ORDER = "group scales that may or may not be permuted"
    NO_GROUP_INDEX = "no g_idx"
    V2_ZEROS = "GPTQ v2 zero points"
    BORROWING_ZEROS = "GPTQ v1 zero points, offset word by word"
    CLOBBERING_ZEROS = "GPTQ v1 zero points, where a 0 overwrites its neighbours"
    UNLABELLED = "a convention that no config states"


@dataclass(frozen=True)
class Encoding:
    """How a module is stored, whatever its shape."""

    format: str
    weights: Scheme | None = None
    activations: Scheme | None = None
    sparsity: Sparsity | None = None
    quirks: frozenset[Quirk] = frozenset()

    def with_quirks(self, *quirks: Quirk) -> "Encoding":
        return replace(self, quirks=self.quirks.union(quirks))

    def __str__(self) -> str:
        words = [f"{self.format} {self.weights or ''}".strip()]
        if self.activations:
            words.append(f"activations {self.activations}")
        if self.sparsity:
            words.append(f"{self.sparsity} sparse")
        return "; ".join(words)


DENSE = Encoding("dense")


@dataclass(frozen=True)
class WeightSpec:
    shape: Matrix
    encoding: Encoding
    dtype: str
    """The safetensors dtype of the scales or, if there are none, of the values."""

    @property
    def scheme(self) -> Scheme:
        assert self.encoding.weights, "the weight is not quantized"
        return self.encoding.weights

    @property
    def midpoint(self) -> int:
        return self.scheme.midpoint if self.encoding.weights else 0

    @cached_property
    def tile(self) -> Matrix:
        return self.scheme.tile(self.shape)

    @cached_property
    def grid(self) -> Matrix:
        return self.scheme.grid(self.shape)
