"""Where rewritten experts go that loaders read as stacks: into tensors with an axis for them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from repack.arrays import Array
from repack.checkpoint.places import Place
from repack.checkpoint.writer import Entry
from repack.formats.bits import in_rows
from repack.formats.spec import WeightSpec
from repack.formats.weight import BAND_ROWS, strips
from repack.model.identify import text_config
from repack.model.model import Model
from repack.model.stacks import Stack

ALWAYS_STACKED = {
    "diffusion_gemma",
    "gemma4",
    "gemma4_text",
    "granitemoe",
    "granitemoe_swa",
    "granitemoeshared",
    "hy_v4",
    "llama4",
    "llama4_text",
    "minimax_m3_vl_text",
    "mistral4",
    "qwen3_vl_moe",
}
"""The model types whose experts quantizers take apart, and transformers cannot put together."""

_EXPERT = re.compile(r"(?P<block>.*\.experts)\.(?P<expert>\d+)\.(?P<projection>gate|up|down)_proj")


def can_stack(before: WeightSpec, after: WeightSpec) -> bool:
    """Each producer stacks its own format, and transformers stacks floats."""
    return after.encoding.weights is None or after.encoding.format == before.encoding.format


class Destination(Struct, frozen=True, gc=False):
    """The tensor that one part of a module is written to, and the part's place within it."""

    name: str
    entry: Entry
    expert: int | None = None
    """Its index along the first axis, unless it is the whole tensor."""

    transposed: bool = False

    def place(self, whole: Place) -> Place:
        if self.expert is None:
            return whole
        nbytes = whole.nbytes // self.entry.shape[0]
        return Place(whole.path, whole.offset + self.expert * nbytes, nbytes)

    def arranged(self, pieces: Iterable[Array]) -> Iterable[Array]:
        return self._turned(pieces) if self.transposed else pieces

    def _turned(self, pieces: Iterable[Array]) -> Iterator[Array]:
        columns, rows = self.entry.shape[1:]
        matrix = np.concatenate([piece.ravel() for piece in pieces]).reshape(rows, columns)
        for span in strips(columns, rows * matrix.itemsize, multiple=BAND_ROWS):
            yield in_rows(matrix[:, span].T)


def stacked_destination(stack: Stack, expert: int, suffix: str, part: Entry) -> Destination | None:
    """None for a scale that all experts share, which the first of them writes."""
    # gpt-oss stores its blocks upright, and its floats as transformers holds them.
    is_from_blocks = suffix == "weight" and "blocks" in stack.tails
    name = stack.name + stack.tails.get(suffix, "")
    if suffix in stack.tensors and stack.is_shared(suffix) and part.shape in ((), (1,)):
        return None if expert else Destination(name, part)
    transposed = len(part.shape) == 2 and (stack.transposed or is_from_blocks)
    shape = part.shape[::-1] if transposed else part.shape
    return Destination(name, Entry(part.dtype, (stack.size, *shape)), expert, transposed)


@dataclass(frozen=True)
class NewStack:
    """Float experts that are stored one by one, and are to become one tensor."""

    name: str
    experts: list[list[str]]
    """The modules of each expert: its down, or its gate and up, whose rows follow one another."""

    transposed: bool

    def destination(self, expert: int, spec: WeightSpec) -> Destination:
        shape = len(self.experts[expert]) * spec.shape[0], spec.shape[1]
        entry = Entry(spec.dtype, (len(self.experts), *(shape[::-1] if self.transposed else shape)))
        return Destination(self.name, entry, expert, self.transposed)


def stacks_for_floats(model: Model, written: Iterable[WeightSpec]) -> list[NewStack]:
    """The stacks without which transformers would leave a float output's experts random."""
    types = {str(each.get("model_type")) for each in (model.config, text_config(model.config))}
    if not types & ALWAYS_STACKED or any(spec.encoding.format != "dense" for spec in written):
        return []
    stacks: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, module in model.modules.items():
        if module.slot and not module.slot.is_draft and (found := _EXPERT.fullmatch(name)):
            stack = "down_proj" if found["projection"] == "down" else "gate_up_proj"
            stacks[f"{found['block']}.{stack}"][int(found["expert"])].append(name)
    is_transposed = bool(model.architecture and model.architecture.model_class.transposes_stacks)
    return [
        NewStack(name, [sorted(each[n]) for n in sorted(each)], is_transposed)
        for name, each in stacks.items()
    ]
