"""Experts that are stored as one tensor with an axis for them, read as one matrix each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from repack import limits
from repack.checkpoint.tensor import Shape, Tensor
from repack.formats.derived import Transposed
from repack.formats.reading import SUFFIXES

_CODES = re.compile(
    r"(?P<stack>(?:.*\.)?(?:\w*(?:experts|moe)\.[a-z]\w*?|(?:gate_up|up|down)_proj$))"
    r"(?P<tail>|\.weight|[._]weight_packed|[._]blocks)"
)
_NOT_MATRICES = ("scale", "scales", "scale_inv", "scale_2", "zero_point", "bias", "conv", "conv1d")
_UNFUSED = {
    **dict.fromkeys(("gate_up_proj", "input_linear", "fc1"), ("gate_proj", "up_proj")),
    **dict.fromkeys(("output_linear", "fc2"), ("down_proj",)),
}


@dataclass(frozen=True, eq=False)
class Stack:
    """The tensors of one projection of all of a layer's experts."""

    name: str
    size: int
    tensors: Mapping[str, Tensor]
    """By the suffix that each would have in a module. A single scale may serve all experts."""

    tails: Mapping[str, str]
    """For each suffix, what follows the stack's name in the tensor's: maybe nothing."""

    transposed: bool
    """It is stored as `[experts, inputs, outputs]`."""

    @property
    def float_name(self) -> str:
        """What its tensor is called if it is not quantized."""
        return self.name + self.tails.get("weight", "")

    def parts(self, expert: int) -> dict[str, Tensor]:
        return {suffix: self._slice(tensor, expert) for suffix, tensor in self.tensors.items()}

    def is_shared(self, suffix: str) -> bool:
        return self.tensors[suffix].shape[:1] != (self.size,)

    def _slice(self, tensor: Tensor, expert: int) -> Tensor:
        if tensor.shape[:1] != (self.size,):
            return tensor
        shape, nbytes = tensor.shape[1:], tensor.nbytes // self.size
        name, offset = f"{tensor.name}[{expert}]", tensor.offset + expert * nbytes
        if self.transposed and len(shape) == 2:
            return Transposed(name, tensor.dtype, shape[::-1], tensor.file, offset, nbytes)
        return Tensor(name, tensor.dtype, shape, tensor.file, offset, nbytes)


def unstacked_names(module: str) -> list[str]:
    """What the matrix `STACK.E` is called where experts are stored one by one."""
    block, last, expert = module.rsplit(".", 2)
    block = block if block.endswith("experts") else f"{block}.experts"
    return [f"{block}.{expert}.{projection}" for projection in _UNFUSED.get(last, (last,))]


def stack_of(tensor: str) -> str:
    """The name of the stack that a tensor would be part of, if its scales hang on that name."""
    return "".join(tensor.rpartition("_proj")[:2])


def find_stacks(tensors: Mapping[str, Tensor]) -> list[Stack]:
    shapes: dict[str, Shape] = {}
    for name, tensor in tensors.items():
        if len(tensor.shape) >= 3 and tensor.nbytes and (found := _CODES.fullmatch(name)):
            is_matrices = len(tensor.shape) == 3 or found["tail"].endswith("blocks")
            if is_matrices and not found["stack"].endswith(_NOT_MATRICES):
                shapes[found["stack"]] = tensor.shape
    if sum(shape[0] for shape in shapes.values()) > limits.MODULES:
        return []
    stacks = []
    for name, shape in shapes.items():
        tails = {
            suffix: tail
            for suffix in sorted(SUFFIXES)
            for tail in _spellings(suffix)
            if name + tail in tensors
        }
        stored = {suffix: tensors[name + tail] for suffix, tail in tails.items()}
        stacks.append(Stack(name, shape[0], stored, tails, is_transposed(name, shapes)))
    return stacks


def _spellings(suffix: str) -> list[str]:
    """transformers holds a stack as a bare parameter, so producers hang its scales on its name."""
    short = {"weight": [""], "weight_scale_inv": ["_scale_inv"]}
    return [*short.get(suffix, ()), f"_{suffix}", f".{suffix}"]


def is_transposed(name: str, shapes: Mapping[str, Shape]) -> bool:
    """Upright, gate_up has at least twice as many rows as down has columns, packed or not."""
    block = name.rpartition(".")[0]
    match shapes.get(f"{block}.gate_up_proj"), shapes.get(f"{block}.down_proj"):
        case (_, gate_up_rows, _), (_, _, down_columns):
            return gate_up_rows <= down_columns
    return False
