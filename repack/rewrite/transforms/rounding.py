"""The two transforms that round: to floats, and to ordered 8-bit groups."""

from dataclasses import replace

import numpy as np

from repack.caching import cached_property
from repack.checkpoint.tensor import NUMPY_DTYPES, Array
from repack.formats.bits import pack
from repack.formats.spec import DENSE, Scheme, WeightSpec, ceil_div
from repack.formats.weight import Weight

LARGEST_CODE = 127
USUAL_GROUP_SIZE = 128


class Densified(Weight):
    def __init__(self, source: Weight, dtype: str) -> None:
        self.source = source
        self.spec = WeightSpec(source.spec.shape, DENSE, dtype)
        self.column_major = source.column_major

    def words(self, rows: slice, columns: slice) -> Array:
        values = self.source.values(rows, columns)
        return pack(values.astype(NUMPY_DTYPES[self.spec.dtype]), self.bits)


class Requantized(Weight):
    def __init__(self, source: Weight) -> None:
        self.source = source
        self.companions = source.companions
        scheme = Scheme("int", 8, "group", source.spec.scheme.group_size or USUAL_GROUP_SIZE)
        self.spec = replace(source.spec, encoding=replace(source.spec.encoding, weights=scheme))

    @cached_property
    def scales(self) -> Array:
        return self._rounded[1]

    def words(self, rows: slice, columns: slice) -> Array:
        return pack(self._rounded[0][rows, columns], self.bits)

    @cached_property
    def _rounded(self) -> tuple[Array, Array]:
        """The codes and scales of the whole module, from one pass."""
        (height, width), size = self.spec.shape, self.spec.scheme.group_size
        dtype = NUMPY_DTYPES[self.spec.dtype]
        codes, scales = np.empty((height, width), np.uint8), np.empty(self.spec.grid, dtype)
        for band, span in self.source.tiles(slice(0, height), slice(0, width), 4, multiple=size):
            values = self.source.values(band, span)
            peaks = np.maximum.reduceat(np.abs(values), np.arange(0, values.shape[1], size), 1)
            # Rounded up, so that no code is clipped and no scale is zero.
            steps = np.nextafter((peaks / LARGEST_CODE).astype(dtype), dtype.type(np.inf))
            scales[band, span.start // size : ceil_div(span.stop, size)] = steps
            values /= steps.astype(np.float32).repeat(size, axis=1)[:, : values.shape[1]]
            codes[band, span] = np.rint(values, out=values) + self.spec.midpoint
        return codes, scales
