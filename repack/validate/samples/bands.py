"""Which rows of a module are sampled, and which stored bytes hold them."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from repack.arrays import Array
from repack.checkpoint.ranges import ByteSpan
from repack.checkpoint.tensor import Tensor
from repack.formats.derived import Rows, Transposed, as_stored
from repack.formats.format import Format
from repack.formats.spec import Quirk, ceil_div

SEED = 0
ROWS = 32
REMOTE_ROWS = 16
VOCABULARY_BANDS = 8
REMOTE_COLUMNS = 16
WHOLE_BYTES = 4 << 10

_SCATTERED_FORMATS = ("marlin-24", "sparse-bitmask", "sparse-24-bitmask")


@dataclass(frozen=True)
class Bands:
    """Runs of rows, spread evenly from the first row to the last.

    Their places depend only on the length, so one module's rows meet the next one's columns. In a
    file, the last band of a tensor and the first of the next one take a single request.
    """

    count: int
    is_remote: bool = False

    def rows(self, length: int, *, inner: bool = False) -> Array:
        """`inner` leaves out both ends, where a vocabulary has its added tokens."""
        rows = REMOTE_ROWS if self.is_remote else ROWS
        count = max(self.count, VOCABULARY_BANDS) if inner else self.count
        return _positions(length, count, ceil_div(rows, count), inner)

    def columns(self, length: int) -> Array:
        """For a remote module that is stored by columns. They include `rows(length)`."""
        return _positions(length, self.count, REMOTE_COLUMNS, False)


@lru_cache(maxsize=256)
def _positions(length: int, count: int, width: int, inner: bool) -> Array:
    draw = random.Random(SEED)
    if inner:
        places = [(band + draw.uniform(0.25, 0.75)) / count for band in range(count)]
    else:
        between = ((band + draw.uniform(-0.25, 0.25)) / (count - 1) for band in range(1, count - 1))
        places = [0, *between, 1]
    width = min(width, length)
    starts = np.array([int(place * (length - width)) for place in places])
    return np.unique(starts[:, None] + np.arange(width))


def runs(positions: Array) -> list[slice]:
    pieces = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return [slice(int(piece[0]), int(piece[-1]) + 1) for piece in pieces]


def is_stored_by_columns(weight: Format) -> bool:
    codes = weight.parts[weight.main]
    return weight.column_major != (isinstance(codes, Rows) and isinstance(codes.whole, Transposed))


def can_fetch_bands(weight: Format) -> bool:
    return weight.name not in _SCATTERED_FORMATS


def banded_parts(weight: Format) -> list[Tensor]:
    """The tensors whose first stored axis runs along the rows, or along the columns."""
    encoding = weight.spec.encoding
    is_shuffled = is_stored_by_columns(weight) and encoding.weights and encoding.weights.act_order
    if is_shuffled or Quirk.TRANSPOSED_SCALES in encoding.quirks:
        return [weight.parts[weight.main]]
    large = (part for part in weight.parts.values() if part.nbytes > WHOLE_BYTES)
    return [part for part in large if len(part.shape) > 1]


def stored_spans(weight: Format, rows: Array, columns: Array) -> Iterator[ByteSpan]:
    """All that must be fetched to decode where these rows and columns meet."""
    banded = banded_parts(weight)
    length = weight.spec.shape[is_stored_by_columns(weight)]
    for part in weight.parts.values():
        if part not in banded:
            yield ByteSpan.of(part.whole if isinstance(part, Rows) else part)
            continue
        for run in runs(columns if is_stored_by_columns(weight) else rows):
            yield _span(part, run, length)


def _span(part: Tensor, run: slice, length: int) -> ByteSpan:
    """A stored line may pack several of the module's, or be the scales of a group of them."""
    whole = part.whole if isinstance(part, Rows) else part
    lines = as_stored(whole).shape[0]
    is_cut = isinstance(part, Rows) and not isinstance(whole, Transposed)
    first, own = (part.first, part.shape[0]) if is_cut and isinstance(part, Rows) else (0, lines)
    slack = 1 if length % own else 0  # the last group is short, so the others start later
    start = first + max(run.start * own // length - slack, 0)
    stop = first + ceil_div(run.stop * own, length)
    line_bytes = whole.nbytes // lines
    return ByteSpan(
        whole.file.name, whole.offset + start * line_bytes, whole.offset + stop * line_bytes
    )
