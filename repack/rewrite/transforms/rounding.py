"""The two transforms that round: to floats, and to ordered 8-bit groups."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from repack.arrays import Array
from repack.checkpoint.tensor import numpy_dtype
from repack.formats.bits import as_words, pack
from repack.formats.coded import FLOATS
from repack.formats.spec import DENSE, Scheme, WeightSpec
from repack.formats.weight import Weight

LARGEST_CODE = 127
USUAL_GROUP_SIZE = 128


class Densified(Weight):
    def __init__(self, source: Weight, dtype: str) -> None:
        self.source = source
        self.spec = WeightSpec(source.spec.shape, DENSE, dtype)

    def bands(self, rows: slice, bytes_per_weight: float) -> Iterator[slice]:
        return self.source.bands(rows, bytes_per_weight)

    def words(self, rows: slice, columns: slice) -> Array:
        dtype = self.spec.dtype
        if dtype not in FLOATS:
            return as_words(self.source.values(rows, columns).astype(numpy_dtype(dtype)))
        shape = rows.stop - rows.start, columns.stop - columns.start
        out = np.empty(shape, numpy_dtype(dtype))
        return as_words(self.source.decode(rows, columns, dtype, out))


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
        from repack.formats import kernels

        (height, width), size = self.spec.shape, self.spec.scheme.group_size
        dtype = numpy_dtype(self.spec.dtype)
        codes, scales = np.empty((height, width), np.uint8), np.empty(self.spec.grid, dtype)
        for band in self.source.bands(slice(0, height), 4):
            values, peaks = self.source.values(band), np.empty(scales[band].shape, np.float32)
            kernels.find_peaks(values, size, peaks)
            # Rounded up, so that no code is clipped and no scale is zero.
            scales[band] = np.nextafter((peaks / LARGEST_CODE).astype(dtype), dtype.type(np.inf))
            kernels.round_to_bytes(values, size, scales[band].astype(np.float32), codes[band])
        return codes, scales
