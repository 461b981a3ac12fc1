"""How the axes of a model map onto those of a wider one that computes the same.

MLPs and experts grow at the end. New heads go inside each KV group, since heads pair with KV
heads by position. A group with too many heads is shared out over copies of its KV head.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from repack.checkpoint.tensor import Array
from repack.formats.spec import ceil_div
from repack.model.geometry import Axis, Geometry
from repack.rewrite.transforms.axis_map import PADDING, AxisMap

HEAD_AXES = ("query", "attended", "kv")
MOST_GROWTH = 4
FEW_HEADS = 64


@lru_cache(maxsize=256)
def axis_map(before: Geometry, after: Geometry, axes: tuple[Axis, ...]) -> AxisMap:
    """The map for axes laid end to end, as in a fused module."""
    parts, offset = [], 0
    for axis in axes:
        sources = _sources(before, after, axis)
        parts.append(np.where(sources == PADDING, PADDING, sources + offset))
        offset += before.size(axis)
    return AxisMap.from_sources(np.concatenate(parts), offset)


def head_counts(geometry: Geometry) -> Iterator[tuple[int, int]]:
    """The numbers of heads and KV heads that the model can grow to, smallest first."""
    per_group = geometry.heads // geometry.kv_heads
    for heads in range(geometry.heads, max(MOST_GROWTH * geometry.heads, FEW_HEADS) + 1):
        for kv_heads in range(geometry.kv_heads, heads + 1):
            copies = ceil_div(per_group, heads // kv_heads)
            if heads % kv_heads == 0 and copies * geometry.kv_heads <= kv_heads:
                yield heads, kv_heads


def _sources(before: Geometry, after: Geometry, axis: Axis) -> Array:
    if axis in HEAD_AXES and (before.heads, before.kv_heads) != (after.heads, after.kv_heads):
        heads, kv_heads = _head_sources(before, after)
        chosen = (kv_heads if axis == "kv" else heads)[:, None]
        sources = chosen * before.head_dim + np.arange(before.head_dim)
        return np.where(chosen == PADDING, PADDING, sources).reshape(-1)
    return AxisMap.extended(before.size(axis), after.size(axis)).sources()


def _head_sources(before: Geometry, after: Geometry) -> tuple[Array, Array]:
    old_group, new_group = before.heads // before.kv_heads, after.heads // after.kv_heads
    copies = ceil_div(old_group, new_group)
    heads, kv_heads = np.full(after.heads, PADDING), np.full(after.kv_heads, PADDING)
    for kv_head in range(before.kv_heads):
        kv_heads[kv_head * copies : (kv_head + 1) * copies] = kv_head
        first = kv_head * copies * new_group
        heads[first : first + old_group] = kv_head * old_group + np.arange(old_group)
    return heads, kv_heads
