"""Finds from the values, not from any plan, how one block of a model lines up with another's."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from repack.formats.weight import Weight
from repack.model.geometry import Axis, Geometry
from repack.rewrite.proof.exact import is_zero
from repack.rewrite.proof.pairing import Pairing

SAMPLE_ROWS = 8

Block = Mapping[str, Weight]
"""The weights of one attention block or MLP, by role."""

leading = lru_cache(maxsize=64)(Pairing.leading)


def align(a: Block, b: Block, geometry_a: Geometry, geometry_b: Geometry) -> dict[Axis, Pairing]:
    """The pairings of the axes on which the two blocks do not simply start alike."""
    heads_a, heads_b = ((g.heads, g.kv_heads) for g in (geometry_a, geometry_b))
    if "o" in a and "o" in b and heads_a != heads_b and geometry_a.head_dim == geometry_b.head_dim:
        return _pair_heads(a, b, geometry_a, geometry_b)
    downs: dict[str, Axis] = {"down": "mlp", "expert_down": "expert", "shared_down": "shared"}
    return {
        axis: _pair_channels(a[role], b[role])
        for role, axis in downs.items()
        if role in a and role in b
    }


def _pair_heads(a: Block, b: Block, first: Geometry, second: Geometry) -> dict[Axis, Pairing]:
    """Live heads match in order, and so must the KV head that each one reads."""
    heads = list(zip(_live_heads(a, first), _live_heads(b, second), strict=False))
    kv_heads = [
        (head_a * first.kv_heads // first.heads, head_b * second.kv_heads // second.heads)
        for head_a, head_b in heads
    ]
    query = Pairing.of_blocks(heads, first.head_dim, (first.size("query"), second.size("query")))
    kv = Pairing.of_blocks(kv_heads, first.head_dim, (first.size("kv"), second.size("kv")))
    return {"query": query, "attended": query, "kv": kv}


def _live_heads(block: Block, geometry: Geometry) -> list[int]:
    def is_live(span: slice) -> bool:
        query, output = block.get("q") or block.get("qkv"), block["o"]
        if not is_zero(output, slice(0, geometry.hidden), span):
            return True
        return query is not None and not is_zero(query, span, slice(0, geometry.hidden))

    size = geometry.head_dim
    return [
        head for head in range(geometry.heads) if is_live(slice(head * size, (head + 1) * size))
    ]


def _pair_channels(a: Weight, b: Weight) -> Pairing:
    """Channels match in order, unless one side has the other's act-order sorted away."""
    in_order = leading(a.spec.shape[1], b.spec.shape[1])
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
        (in_order, Pairing(sides[0], sides[1], in_order.lengths)),
        key=lambda pairing: float(np.abs(sample_a[:, pairing.a] - sample_b[:, pairing.b]).sum()),
    )
