"""Where the rewritten experts of a stack go: back into tensors with an axis for them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from repack.checkpoint.tensor import Array
from repack.checkpoint.writer import Entry, Place
from repack.formats.spec import WeightSpec
from repack.model.stacks import Stack


def can_stack(before: WeightSpec, after: WeightSpec) -> bool:
    """Each producer stacks its own format, and transformers stacks floats."""
    return after.encoding.weights is None or after.encoding.format == before.encoding.format


@dataclass(frozen=True)
class Destination:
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

    def arranged(self, pieces: Iterable[Array]) -> Iterator[Array]:
        if not self.transposed:
            yield from pieces
            return
        columns, rows = self.entry.shape[1:]
        yield np.concatenate([piece.ravel() for piece in pieces]).reshape(rows, columns).T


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
