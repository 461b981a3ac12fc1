"""Finds from the values, not from any plan, how one block of a model lines up with another's."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, reduce

import numpy as np

from repack.formats.weight import Weight
from repack.model.geometry import ROLE_AXES, Axis, Geometry
from repack.rewrite.proof.exact import is_zero
from repack.rewrite.proof.pairing import Pairing

SAMPLE_ROWS = 8

_DOWNS: dict[str, Axis] = {"down": "mlp", "expert_down": "expert", "shared_down": "shared"}
_leading = lru_cache(maxsize=64)(Pairing.leading)


def side_by_side(a: Weight, b: Weight) -> tuple[Pairing, Pairing]:
    """The pairings of rows and of columns, for weights that start alike."""
    (rows_a, columns_a), (rows_b, columns_b) = a.spec.shape, b.spec.shape
    return _leading(rows_a, rows_b), _leading(columns_a, columns_b)


class Alignment:
    def __init__(self, block: Mapping[str, tuple[Weight, Weight]], a: Geometry, b: Geometry):
        """`block` has both models' weights for each role of one attention block or MLP."""
        self._block, self._geometries = block, (a, b)
        self._pairings: dict[Axis, Pairing] = {}
        is_regrouped = (a.heads, a.kv_heads) != (b.heads, b.kv_heads)
        has_like_heads = a.head_dim == b.head_dim and not (a.latent or b.latent)
        if "o" in block and is_regrouped and has_like_heads and self._fits():
            self._pair_heads()
        for role in _DOWNS.keys() & block.keys():
            if (channels := _pair_channels(*block[role])).shuffled_side is not None:
                self._pairings[_DOWNS[role]] = channels

    def of(self, role: str) -> tuple[Pairing, Pairing]:
        outputs, inputs = ROLE_AXES[role]
        if (not self._pairings and len(outputs) == 1) or not self._fits():
            return side_by_side(*self._block[role])
        return reduce(Pairing.followed_by, map(self._along, outputs)), self._along(inputs)

    def _along(self, axis: Axis) -> Pairing:
        return self._pairings.get(axis) or _leading(*self._sizes(axis))

    def _sizes(self, axis: Axis) -> tuple[int, int]:
        return self._geometries[0].size(axis), self._geometries[1].size(axis)

    def _fits(self) -> bool:
        """Whether the weights have the shapes that their configs give."""
        return all(
            weight.spec.shape == geometry.shape(role)
            for role, pair in self._block.items()
            for weight, geometry in zip(pair, self._geometries, strict=True)
        )

    def _pair_heads(self) -> None:
        """Live heads match in order, and so must the KV head that each one reads."""
        a, b = self._geometries
        heads = list(zip(self._live_heads(0), self._live_heads(1), strict=False))
        kv_heads = [(i * a.kv_heads // a.heads, j * b.kv_heads // b.heads) for i, j in heads]
        query = Pairing.of_blocks(heads, a.head_dim, self._sizes("query"))
        kv = Pairing.of_blocks(kv_heads, a.head_dim, self._sizes("kv"))
        self._pairings |= {"query": query, "attended": query, "kv": kv}

    def _live_heads(self, side: int) -> Iterator[int]:
        geometry, output = self._geometries[side], self._block["o"][side]
        queries = [self._block[role][side] for role in ("q", "qkv") if role in self._block]
        hidden = slice(0, geometry.hidden)
        for head in range(geometry.heads):
            span = slice(head * geometry.head_dim, (head + 1) * geometry.head_dim)
            if not (
                is_zero(output, hidden, span) and all(is_zero(q, span, hidden) for q in queries)
            ):
                yield head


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
