"""Repeats scales over smaller groups: tensor to channel, channel to group, or a group split."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from repack.arrays import Array
from repack.formats.bits import take_along
from repack.formats.spec import Scheme, WeightSpec
from repack.formats.weight import Weight
from repack.rewrite.transforms.view import View


class Regrouped(View):
    def __init__(self, source: Weight, scheme: Scheme) -> None:
        """Each tile of `scheme` must lie within one of the source's."""
        super().__init__(source, _regrouped(source.spec, scheme))

    def regrid(self, grid: Array) -> Array:
        sides = zip(self.spec.shape, self.source.spec.tile, self.spec.tile, strict=True)
        for axis, (length, old, new) in enumerate(sides):
            if new != old:
                grid = take_along(grid, _enclosing_tiles(length, old, new), axis)
        return grid


@lru_cache(maxsize=64)  # thousands of experts are alike
def _regrouped(spec: WeightSpec, scheme: Scheme) -> WeightSpec:
    activations = spec.encoding.activations
    if activations and activations.group_size and scheme.strategy == "block":
        # Block kernels quantize activations in groups as wide as the blocks.
        activations = replace(activations, group_size=scheme.group_size)
    return replace(spec, encoding=replace(spec.encoding, weights=scheme, activations=activations))


@lru_cache(maxsize=64)
def _enclosing_tiles(length: int, old: int, new: int) -> Array:
    return np.arange(0, length, new) // old
