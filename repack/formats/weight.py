"""The weight model's second level: the values, read lazily, the same way for every format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from repack.arrays import Array, np
from repack.checkpoint.tensor import DTYPE_BITS, Values, numpy_dtype
from repack.formats.bits import RUN, frozen, in_rows, row_major, unpack, word_count
from repack.formats.derived import Reciprocal
from repack.formats.spec import Quirk, WeightSpec, ceil_div, round_up

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

STRIP_BYTES = 2 << 20  # fits in cache, and dwarfs the cost of a NumPy call
TILE_SIDE = 1040  # not a power of two, whose strides would crowd a few cache sets
BAND_ROWS = 256
BAND_COLUMNS = 512
"""Reading across the grain takes this many together, so that it uses whole cache lines."""


def every_byte() -> Array:
    return np.arange(256, dtype=np.uint8)


@lru_cache(maxsize=64)
def groups_in_order(columns: int, size: int, dtype: "DTypeLike") -> Array:
    """Each column's group. The array is shared, and so is read-only."""
    return frozen((np.arange(columns) // size).astype(dtype))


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

    @property
    def bits(self) -> int:
        scheme = self.spec.encoding.weights
        return scheme.bits if scheme else DTYPE_BITS[self.spec.dtype]

    def row_strips(self, bytes_per_weight: float | None = None) -> Iterator[slice]:
        rows, columns = self.spec.shape
        return strips(rows, columns * (bytes_per_weight or self.bits / 8), multiple=8)

    def tiles(
        self, rows: slice, columns: slice, bytes_per_weight: float
    ) -> Iterator[tuple[slice, slice]]:
        """Cut a range into cache-sized pieces, of a shape that is cheap to read."""
        if not self.column_major:
            step = _per_strip((columns.stop - columns.start) * bytes_per_weight, 8)
            return ((band, columns) for band in _cut(rows, step))
        step = _per_strip(TILE_SIDE * bytes_per_weight, RUN)
        return ((band, span) for band in _cut(rows, TILE_SIDE) for span in _cut(columns, step))

    def bands(self, rows: slice, bytes_per_weight: float) -> Iterator[slice]:
        """Cut some rows into ranges that are cheap to read at their full width."""
        if self.column_major:
            return _cut(rows, BAND_ROWS)
        return _cut(rows, _per_strip(self.spec.shape[1] * bytes_per_weight, 8))

    def packed_rows(self) -> Iterator[Array]:
        """All the words, as consecutive C-ordered pieces of `[outputs, words]`."""
        height, width = self.spec.shape
        for rows in self.bands(slice(0, height), self.bits / 8):
            yield in_rows(self.words(rows, slice(0, width)))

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
        multiple = RUN if self.column_major else BAND_COLUMNS
        for span in strips(width, height * self.bits / 8, multiple):
            yield in_rows(self.words(slice(0, height), span).T)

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

    @property
    def has_plain_scales(self) -> bool:
        """Whether the stored scales are the factors themselves."""
        divides = Quirk.DIVIDING_SCALES in self.spec.encoding.quirks
        return not (divides or self.spec.scheme.global_scale)

    def multipliers(self, scales: Array) -> Array:
        """The factors that stored scales stand for. No other code knows which scales divide."""
        if scales.itemsize == 1 and scales.size > 256:  # a table is much faster
            table = self.multipliers(every_byte().view(scales.dtype))
            return table.take(scales.view(np.uint8))
        factors = scales.astype(np.float32, order="C")
        if self.has_plain_scales:
            return factors
        with np.errstate(all="ignore"):
            if Quirk.DIVIDING_SCALES in self.spec.encoding.quirks:
                np.reciprocal(factors, out=factors)
            else:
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
        return groups_in_order(self.spec.shape[1], self.spec.tile[1], np.int32)

    def spread(self, grid: Array, rows: slice, columns: slice | None = None) -> Array:
        """Scales or zero points, repeated so that they broadcast against a range of codes."""
        tile_rows, tile_columns = self.spec.tile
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

    def decode(self, rows: slice, columns: slice | None, dtype: str, out: Array) -> Array:
        """Fills `out`, a C-ordered matrix, with a range's values, each rounded once to `dtype`."""
        from repack.formats import coded, kernels

        codes = coded.coded_range(self, rows, columns)
        kernels.decode(codes, coded.FLOATS[dtype], out.view(np.uint8))
        return out

    def values(self, rows: slice, columns: slice | None = None) -> Array:
        """A range, decoded to float32."""
        if self.spec.encoding.weights is None:
            return self.codes(rows, columns).view(numpy_dtype(self.spec.dtype)).astype(np.float32)
        width = columns.stop - columns.start if columns else self.spec.shape[1]
        out = np.empty((rows.stop - rows.start, width), np.float32)
        return self.decode(rows, columns, "F32", out)

    def dequantize(self) -> Array:
        """The whole weight in float32."""
        values = np.empty(self.spec.shape, np.float32)
        for rows in self.bands(slice(0, len(values)), 1):
            self.decode(rows, None, "F32", values[rows])
        return values
