"""Finds from the values, not from any plan, how one block of a model lines up with another's."""

from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from repack.formats.weight import Weight
from repack.model.axes import Axis, Layout
from repack.rewrite.proof.exact import is_zero
from repack.rewrite.proof.pairing import Pairing

SAMPLE_ROWS = 8

Layouts = tuple[Layout, Layout]

_leading = lru_cache(maxsize=64)(Pairing.leading)


def side_by_side(a: Weight, b: Weight) -> tuple[Pairing, Pairing]:
    """The pairings of rows and of columns, for weights that start alike."""
    (rows_a, columns_a), (rows_b, columns_b) = a.spec.shape, b.spec.shape
    return _leading(rows_a, rows_b), _leading(columns_a, columns_b)


class ModulePair(NamedTuple):
    """One module as each of the two models has it."""

    weights: tuple[Weight, Weight]
    layouts: Layouts

    @property
    def fits(self) -> bool:
        """Whether the weights have the shapes that their configs give."""
        a, b = self.weights
        return (a.spec.shape, b.spec.shape) == _shapes(self.layouts)


class Alignment:
    def __init__(self, block: Iterable[ModulePair]) -> None:
        """`block` has the modules of one attention block or MLP."""
        self._block = [pair for pair in block if pair.fits]
        self._heads: dict[str, list[tuple[int, int]]] = {}
        self._channels: dict[str | None, Pairing] = {}
        for pair in self._block:
            a, b = pair.layouts
            inputs = a.sides[1][0]
            if inputs.kind == "heads" and a.heads != b.heads and inputs.unit == b.sides[1][0].unit:
                self._pair_heads(pair)
            elif inputs.kind == "width" and inputs.key:
                channels = _pair_channels(*pair.weights)
                self._channels |= (
                    {inputs.key: channels} if channels.shuffled_side is not None else {}
                )

    def of(self, layouts: Layouts) -> list[Pairing]:
        """The pairing of each side of a tensor in the block."""
        return [
            reduce(Pairing.followed_by, map(self._along, a, b))
            for a, b in zip(layouts[0].sides, layouts[1].sides, strict=True)
        ]

    def _along(self, a: Axis, b: Axis) -> Pairing:
        lengths = a.length, b.length
        if a.kind in self._heads and a.unit == b.unit:
            return Pairing.of_blocks(self._heads[a.kind], a.unit, lengths)
        channels = self._channels.get(a.key)
        return channels if channels and channels.lengths == lengths else _leading(*lengths)

    def _pair_heads(self, output: ModulePair) -> None:
        """Live heads match in order, and so must the KV head that each one reads."""
        a, b = (layout.heads for layout in output.layouts)
        heads = list(zip(self._live_heads(output, 0), self._live_heads(output, 1), strict=False))
        kv_heads = [(i * a.kv_heads // a.heads, j * b.kv_heads // b.heads) for i, j in heads]
        self._heads = {"heads": heads, "kv heads": kv_heads}

    def _live_heads(self, output: ModulePair, side: int) -> Iterator[int]:
        def is_blank(pair: ModulePair, axis: int, head: int) -> bool:
            weight, unit = pair.weights[side], pair.layouts[side].sides[axis][0].unit
            spans = [slice(0, length) for length in weight.spec.shape]
            spans[axis] = slice(head * unit, (head + 1) * unit)
            return is_zero(weight, *spans)

        queries = [pair for pair in self._block if pair.layouts[side].sides[0][0].kind == "heads"]
        for head in range(output.layouts[side].heads.heads):
            if not (is_blank(output, 1, head) and all(is_blank(q, 0, head) for q in queries)):
                yield head


@lru_cache(maxsize=64)
def _shapes(layouts: Layouts) -> tuple[tuple[int, ...], ...]:
    return tuple(layout.shape for layout in layouts)


def are_comparable(a: Layout, b: Layout) -> bool:
    """Whether each side runs along the same kinds of axis in both."""
    first, second = ([[axis.kind for axis in side] for side in each.sides] for each in (a, b))
    return first == second


def _pair_channels(a: Weight, b: Weight) -> Pairing:
    """Channels match in order, unless one side has the other's act-order sorted away."""
    in_order = _leading(a.spec.shape[1], b.spec.shape[1])
    if (a.group_index is None) == (b.group_index is None):
        return in_order
    shuffled = a if a.group_index is not None else b
    if shuffled.spec.shape[1] > len(in_order.a):
        return in_order
    order = np.argsort(shuffled.column_groups, kind="stable")
    sides = (order, in_order.b) if shuffled is a else (in_order.a, order)
    rows = slice(0, min(SAMPLE_ROWS, a.spec.shape[0], b.spec.shape[0]))
    sample_a, sample_b = a.values(rows), b.values(rows)
    return min(
        (in_order, Pairing(sides[0], sides[1], in_order.lengths, int(shuffled is b))),
        key=lambda pairing: float(np.abs(sample_a[:, pairing.a] - sample_b[:, pairing.b]).sum()),
    )
