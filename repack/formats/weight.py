"""The weight model's second level: the values, read lazily, the same way for every format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from math import lcm

import ml_dtypes
import numpy as np

from repack.caching import cached_property
from repack.checkpoint.tensor import DTYPE_BITS, NUMPY_DTYPES, Array, Values
from repack.formats.bits import RUN, compact, row_major, unpack, word_count, word_span
from repack.formats.derived import Reciprocal
from repack.formats.spec import Quirk, WeightSpec, ceil_div, round_up

STRIP_BYTES = 2 << 20  # small enough for the cache, and large enough that threads seldom meet
TILE_SIDE = 1040  # not a power of two, whose strides would crowd a few cache sets

FLOAT_CODES = {
    4: np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    8: np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32),
}


def strips(length: int, bytes_each: float, multiple: int = 1) -> Iterator[slice]:
    """Cut `length` rows or columns into cache-sized ranges."""
    return _cut(slice(0, length), _per_strip(bytes_each, multiple))


def _per_strip(bytes_each: float, multiple: int) -> int:
    return round_up(max(1, int(STRIP_BYTES / max(bytes_each, 1))), multiple)


def _cut(span: slice, step: int) -> Iterator[slice]:
    return (slice(at, min(at + step, span.stop)) for at in range(span.start, span.stop, step))


class Weight(ABC):
    """A matrix of `[outputs, inputs]`, quantized or not.

    Integer codes are unsigned, and a value is `(code - zero point) * scale`. Float codes are the
    bits of an FP4 or FP8 number. A weight that is not quantized has its own bits as codes.
    """

    spec: WeightSpec
    column_major = False
    """Ranges of columns are cheaper to read than ranges of rows."""

    @abstractmethod
    def words(self, rows: slice, columns: slice) -> Array:
        """Packed codes (see `bits`), in any memory order. `columns` starts on a whole `RUN`."""

    @cached_property
    def scales(self) -> Array:
        """The scales in their stored dtype, shaped `spec.grid`."""
        raise NotImplementedError

    @cached_property
    def zero_points(self) -> Array | None:
        """Unsigned zero points shaped `spec.grid`, or None if all are the scheme's midpoint."""
        return None

    @cached_property
    def group_index(self) -> Array | None:
        """Each column's group, or None if columns are grouped in order."""
        return None

    @cached_property
    def companions(self) -> Mapping[str, Values]:
        """Global and activation scales, with the names and meanings of compressed-tensors."""
        return {}

    def mask(self, rows: slice) -> Array | None:
        """Which positions a sparse format keeps, or None if it stores them all."""
        return None

    @property
    def bits(self) -> int:
        scheme = self.spec.encoding.weights
        return scheme.bits if scheme else DTYPE_BITS[self.spec.dtype]

    def row_strips(self, bytes_per_weight: float | None = None) -> Iterator[slice]:
        rows, columns = self.spec.shape
        return strips(rows, columns * (bytes_per_weight or self.bits / 8), multiple=8)

    def tiles(
        self, rows: slice, columns: slice, bytes_per_weight: float, multiple: int = 1
    ) -> Iterator[tuple[slice, slice]]:
        """Cut a range into cache-sized pieces, of a shape that is cheap to read."""
        if not self.column_major:
            step = _per_strip((columns.stop - columns.start) * bytes_per_weight, 8)
            return ((band, columns) for band in _cut(rows, step))
        step = _per_strip(TILE_SIDE * bytes_per_weight, lcm(RUN, multiple))
        return ((band, span) for band in _cut(rows, TILE_SIDE) for span in _cut(columns, step))

    def packed_rows(self) -> Iterator[Array]:
        """All the words, as consecutive C-ordered pieces of `[outputs, words]`."""
        height, width = self.spec.shape
        if not self.column_major:
            yield from (row_major(self.words(rows, slice(0, width))) for rows in self.row_strips())
            return
        for band in _cut(slice(0, height), TILE_SIDE):
            piece = np.empty((band.stop - band.start, word_count(width, self.bits)), np.uint32)
            for _, span in self.tiles(band, slice(0, width), self.bits / 8):
                piece[:, word_span(span, self.bits)] = compact(self.words(band, span))
            yield piece

    def all_words(self) -> Array:
        """A C-ordered copy of all the words."""
        height, width = self.spec.shape
        words, filled = np.empty((height, word_count(width, self.bits)), np.uint32), 0
        for piece in self.packed_rows():
            words[filled : (filled := filled + len(piece))] = piece
        return words

    def packed_columns(self) -> Iterator[Array]:
        """All the words, as consecutive C-ordered pieces of `[words, outputs]`."""
        height, width = self.spec.shape
        if self.column_major:
            for span in strips(width, height * self.bits / 8, RUN):
                yield row_major(self.words(slice(0, height), span).T)
            return
        for span in _cut(slice(0, width), 2 * TILE_SIDE):
            piece = np.empty((word_count(span.stop - span.start, self.bits), height), np.uint32)
            for band, _ in self.tiles(slice(0, height), span, self.bits / 8):
                piece[:, band] = compact(self.words(band, span)).T
            yield piece

    @property
    def has_output_words(self) -> bool:
        return False

    def output_words(self, rows: slice, columns: slice) -> Array:
        """AWQ's own words, `[columns, rows / 8]`, which are much cheaper for it than `words`."""
        raise NotImplementedError

    def codes(self, rows: slice, columns: slice | None = None) -> Array:
        """Codes, one to an element. `columns` may start anywhere."""
        start, stop = (columns.start, columns.stop) if columns else (0, self.spec.shape[1])
        first = start - start % RUN
        words = self.words(rows, slice(first, stop))
        return unpack(words, self.bits, stop - first)[:, start - first :]

    @cached_property
    def factors(self) -> Array:
        """What the codes are multiplied by, in float32 and shaped `spec.grid`."""
        return self.multipliers(self.scales)

    def multipliers(self, scales: Array) -> Array:
        """The factors that stored scales stand for. No other code knows which scales divide."""
        factors = scales.astype(np.float32, order="C")
        with np.errstate(all="ignore"):
            if Quirk.DIVIDING_SCALES in self.spec.encoding.quirks:
                np.reciprocal(factors, out=factors)
            elif self.spec.scheme.global_scale:
                divisor = self.companions["weight_global_scale"]
                if isinstance(divisor, Reciprocal):
                    factors *= divisor.source.array().astype(np.float32).item()
                else:
                    factors /= divisor.array().astype(np.float32).item()
        return factors

    @cached_property
    def column_groups(self) -> Array:
        """Each column's group, whether it is stored or follows from the order."""
        if self.group_index is not None:
            return self.group_index.astype(np.int32)
        shape = self.spec.shape
        return np.arange(shape[1], dtype=np.int32) // self.spec.scheme.tile(shape)[1]

    def spread(self, grid: Array, rows: slice, columns: slice | None = None) -> Array:
        """Scales or zero points, repeated so that they broadcast against a range of codes."""
        tile_rows, tile_columns = self.spec.scheme.tile(self.spec.shape)
        grid = grid[rows if tile_rows == 1 else np.arange(rows.start, rows.stop) // tile_rows]
        if grid.shape[1] == 1:
            return grid
        start, stop = (columns.start, columns.stop) if columns else (0, self.spec.shape[1])
        if self.group_index is not None:
            return row_major(grid).take(self._group_positions[start:stop], axis=1, mode="clip")
        first = start // tile_columns
        repeated = grid[:, first : ceil_div(stop, tile_columns)].repeat(tile_columns, axis=1)
        return repeated[:, start - first * tile_columns : stop - first * tile_columns]

    @cached_property
    def _group_positions(self) -> Array:
        return self.column_groups.astype(np.intp)

    def zero_codes(self, rows: slice, columns: slice | None = None) -> Array | int:
        """The codes that would decode to zero in a range."""
        if self.zero_points is not None:
            return self.spread(self.zero_points, rows, columns)
        return self.spec.midpoint

    def values(self, rows: slice, columns: slice | None = None) -> Array:
        """A range, decoded to float32."""
        codes = self.codes(rows, columns)
        scheme = self.spec.encoding.weights
        if scheme is None:
            return codes.view(NUMPY_DTYPES[self.spec.dtype]).astype(np.float32)
        if scheme.type == "float":
            values: Array = FLOAT_CODES[scheme.bits].take(codes)
        else:
            values = codes.astype(np.float32)
            values -= self.zero_codes(rows, columns)
        with np.errstate(all="ignore"):
            if Quirk.DIVIDING_SCALES in self.spec.encoding.quirks:  # `factors` would round twice
                values /= self.spread(self.scales, rows, columns).astype(np.float32)
            else:
                values *= self.spread(self.factors, rows, columns)
        return values

    def dequantize(self) -> Array:
        """The whole weight in float32."""
        values = np.empty(self.spec.shape, np.float32)
        for rows in self.row_strips(bytes_per_weight=4):
            values[rows] = self.values(rows)
        return values
