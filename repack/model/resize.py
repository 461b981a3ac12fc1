"""How the axes of a model map onto those of a wider one that computes the same.

MLPs and experts grow at the end. New heads go inside each KV group, since heads pair with KV
heads by position. A group with too many heads is shared out over copies of its KV head.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from repack.arrays import Array
from repack.formats.spec import ceil_div
from repack.model.architecture import Architecture, Sizes
from repack.model.axes import Axis, Heads, Layout
from repack.model.axis_map import PADDING, AxisMap
from repack.model.slots import Slot

MOST_GROWTH = 4
FEW_HEADS = 64


def side_maps(architecture: Architecture, sizes: Sizes, slot: Slot) -> tuple[AxisMap, ...] | None:
    """The map of each side of a tensor, or None if these sizes leave it as it is."""
    if not sizes:
        return None
    heads = architecture.resized(sizes).axes.heads(slot.blueprint.layer)
    return _maps(architecture.layout(slot), sizes, heads)


def grown_sizes(before: Architecture, after: Architecture) -> Sizes:
    """The settings that `after` has raised, or none if padding could not have made it."""
    axes = before.axes
    keys = {*before.model_class.padding, axes.heads_key, axes.kv_heads_key}
    values = {key: (before.settings.get(key), after.settings.get(key)) for key in keys}
    changed = {
        key: new
        for key, (old, new) in values.items()
        if type(old) is type(new) is int and old != new
    }
    if any(size < values[key][0] for key, size in changed.items()):
        return frozenset()
    if (heads := after.axes.heads()) != axes.heads():
        if not can_grow(axes.heads(), heads):
            return frozenset()
        changed |= with_heads(before, heads)
    return frozenset(changed.items())


def with_heads(architecture: Architecture, heads: Heads) -> dict[str, int]:
    """The settings for other numbers of heads. The size of a head must no longer be implied."""
    axes = architecture.axes
    sizes = {axes.heads_key: heads.heads, axes.kv_heads_key: heads.kv_heads}
    is_implied = axes.head_dim * axes.heads().heads == architecture.size("hidden_size")
    return sizes | ({axes.head_dim_key: axes.head_dim} if is_implied else {})


def head_counts(source: Heads) -> Iterator[Heads]:
    """The numbers of heads and KV heads that the model can grow to, smallest first."""
    for heads in range(source.heads, max(MOST_GROWTH * source.heads, FEW_HEADS) + 1):
        for kv_heads in range(source.kv_heads, heads + 1):
            if can_grow(source, Heads(heads, kv_heads)):
                yield Heads(heads, kv_heads)


def can_grow(before: Heads, after: Heads) -> bool:
    if after.heads % after.kv_heads:
        return False
    copies = ceil_div(before.heads // before.kv_heads, after.heads // after.kv_heads)
    return copies * before.kv_heads <= after.kv_heads


@lru_cache(maxsize=1024)
def _maps(layout: Layout, sizes: Sizes, heads: Heads) -> tuple[AxisMap, ...] | None:
    maps = []
    for side in layout.sides:
        parts, offset = [], 0
        for axis in side:
            sources = _sources(axis, dict(sizes), layout.heads, heads)
            parts.append(np.where(sources == PADDING, PADDING, sources + offset))
            offset += axis.length
        maps.append(AxisMap.from_sources(np.concatenate(parts), offset))
    return None if all(each.is_identity for each in maps) else tuple(maps)


def _sources(axis: Axis, sizes: dict[str, int], before: Heads, after: Heads) -> Array:
    if axis.kind != "width" and before != after:
        heads, kv_heads = _head_sources(before, after)
        chosen = (kv_heads if axis.kind == "kv heads" else heads)[:, None]
        sources = chosen * axis.unit + np.arange(axis.unit)
        return np.where(chosen == PADDING, PADDING, sources).reshape(-1)
    length = axis.unit * sizes[axis.key] if axis.key and axis.key in sizes else axis.length
    return AxisMap.extended(axis.length, length).sources()


def _head_sources(before: Heads, after: Heads) -> tuple[Array, Array]:
    old_group, new_group = before.heads // before.kv_heads, after.heads // after.kv_heads
    copies = ceil_div(old_group, new_group)
    heads, kv_heads = np.full(after.heads, PADDING), np.full(after.kv_heads, PADDING)
    for kv_head in range(before.kv_heads):
        kv_heads[kv_head * copies : (kv_head + 1) * copies] = kv_head
        first = kv_head * copies * new_group
        heads[first : first + old_group] = kv_head * old_group + np.arange(old_group)
    return heads, kv_heads
