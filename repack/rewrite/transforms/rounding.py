"""The two transforms that round: to floats, and to ordered 8-bit groups."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from repack.checkpoint.tensor import NUMPY_DTYPES, Array
from repack.formats.bits import pack
from repack.formats.spec import DENSE, Scheme, WeightSpec, ceil_div
from repack.formats.weight import Weight

LARGEST_CODE = 127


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
        scheme = Scheme("int", 8, "group", source.spec.scheme.group_size)
        self.spec = replace(source.spec, encoding=replace(source.spec.encoding, weights=scheme))
        self.column_major = source.column_major

    @cached_property
    def scales(self) -> Array:
        size, dtype = self.spec.scheme.group_size, NUMPY_DTYPES[self.spec.dtype]
        scales = np.empty(self.spec.grid, dtype)
        rows, columns = self.spec.shape
        for band, span in self.tiles(slice(0, rows), slice(0, columns), 4, multiple=size):
            magnitudes = np.abs(self.source.values(band, span))
            peaks = np.maximum.reduceat(magnitudes, np.arange(0, span.stop - span.start, size), 1)
            # Rounded up, so that no code is clipped and no scale is zero.
            steps = (peaks / LARGEST_CODE).astype(dtype)
            groups = slice(span.start // size, ceil_div(span.stop, size))
            scales[band, groups] = np.nextafter(steps, dtype.type(np.inf))
        return scales

    def words(self, rows: slice, columns: slice) -> Array:
        steps = self.source.values(rows, columns) / self.spread(self.factors, rows, columns)
        return pack((np.rint(steps) + self.spec.midpoint).astype(np.uint8), self.bits)
