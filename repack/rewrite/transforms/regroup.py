"""Repeats scales over smaller groups: tensor to channel, channel to group, or a group split."""

from dataclasses import replace

import numpy as np

from repack.arrays import Array
from repack.formats.spec import Scheme
from repack.formats.weight import Weight
from repack.rewrite.transforms.view import View


class Regrouped(View):
    def __init__(self, source: Weight, scheme: Scheme) -> None:
        """Each tile of `scheme` must lie within one of the source's."""
        activations = source.spec.encoding.activations
        if activations and activations.group_size and scheme.strategy == "block":
            # Block kernels quantize activations in groups as wide as the blocks.
            activations = replace(activations, group_size=scheme.group_size)
        encoding = replace(source.spec.encoding, weights=scheme, activations=activations)
        super().__init__(source, replace(source.spec, encoding=encoding))

    def regrid(self, grid: Array) -> Array:
        shape = self.spec.shape
        old_tile, new_tile = self.source.spec.scheme.tile(shape), self.spec.scheme.tile(shape)
        for axis in (0, 1):
            if new_tile[axis] != old_tile[axis]:
                tiles = np.arange(0, shape[axis], new_tile[axis]) // old_tile[axis]
                grid = grid[:, tiles] if axis else grid[tiles]
        return grid
