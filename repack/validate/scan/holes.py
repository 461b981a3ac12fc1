"""Finds stretches of zero bytes, and tells those of a broken download from padding."""

from collections.abc import Iterator, Mapping

import numpy as np

from repack import wording
from repack.arrays import Array
from repack.checkpoint.tensor import Tensor
from repack.engines.problem import Problem
from repack.errors import CheckpointError
from repack.formats.bitmask import Bitmask
from repack.formats.format import Format
from repack.formats.spec import ceil_div
from repack.model.model import Model
from repack.model.module import Module
from repack.validate.modules import is_factor
from repack.validate.scan import damage
from repack.validate.scan.padding import is_padding
from repack.validate.scan.sparsity import live_weights

CELL = 512
LEAST_STRETCH = 2 * CELL
"""A stretch this long covers a whole cell wherever it starts, so none can be missed."""

LEAST_SPARSE_STRETCH = 4096
CHANCE_ZEROS = 64  # bytes next to a row of zeros that may be zero by chance
WITNESS_ROWS = 64


def may_have_blanks(data: Array) -> bool:
    """Whether a cell starts as a blank one does. That one word rules out nearly all."""
    firsts = _cells(data)[:, 0] + 1  # as unsigned numbers, both fills are now below 2
    return len(firsts) > 0 and np.minimum.reduce(firsts.view(np.uint64)) < 2


def blank_cells(data: Array) -> tuple[Array | None, Array | None]:
    """The cells that are all 0x00, and those that are all 0xFF."""
    return _filled(_cells(data), 0), _filled(_cells(data), -1)


def _cells(data: Array) -> Array:
    return np.ndarray((len(data) // CELL, CELL // 8), np.int64, data)


def _filled(cells: Array, word: int) -> Array | None:
    candidates = np.flatnonzero(cells[:, 0] == word)
    batches = np.array_split(candidates, len(candidates) // 1024 + 1)
    filled = np.concatenate([batch[(cells[batch] == word).all(axis=1)] for batch in batches])
    return filled.astype(np.int64) if filled.size else None


def join_cells(cells: Array) -> Array:
    """Consecutive cells joined, as rows of the first byte and the end."""
    breaks = np.flatnonzero(np.diff(cells) != 1)
    firsts, lasts = np.append(cells[0], cells[breaks + 1]), np.append(cells[breaks], cells[-1])
    return np.stack([firsts * CELL, (lasts + 1) * CELL], axis=1)


def find_holes(model: Model, runs: Mapping[tuple[str, Tensor], list[Array]]) -> list[Problem]:
    """Judges each tensor's runs. One certain hole settles the doubtful ones, and leads them."""
    found = [
        problem
        for (owner, tensor), spans in runs.items()
        for problem in _judge(model, owner, tensor, np.concatenate(spans))
    ]
    found.sort(key=lambda problem: problem.cause != damage.HOLE.cause)
    return [found[0].at(problem.modules[0], problem.example) for problem in found]


def _judge(model: Model, owner: str, tensor: Tensor, spans: Array) -> Iterator[Problem]:
    """A problem for the first stretch of this tensor that padding does not explain."""
    module = model.modules.get(owner)
    if module is None and not _must_not_be_zero(model, tensor):
        return
    weight = module.weight() if module and module.reading.decodable else None
    is_sparse = weight is not None and weight.spec.encoding.sparsity == "unstructured"
    least = LEAST_SPARSE_STRETCH if is_sparse and not isinstance(weight, Bitmask) else LEAST_STRETCH
    data = tensor.raw()
    for start, stop in _outside_empty_columns(tensor, _merged(spans)).tolist():
        start, stop = _extended(data, start, stop)
        if stop - start < least:
            continue
        kind: Problem | None = damage.ZERO_STRETCH
        if module and weight:
            kind = _classify(model, module, weight, tensor, slice(start, stop))
        if kind and _runs_on(tensor, start, stop):
            kind = damage.HOLE
        if kind:
            detail = (
                f"{tensor.name} has {wording.count(stop - start, 'zero byte')} in a row, "
                f"from byte {tensor.offset + start:,} of {tensor.file.name}"
            )
            yield kind.at(owner, detail)
            return


def _runs_on(tensor: Tensor, start: int, stop: int) -> bool:
    """Whether a stretch that ends inside this tensor began in another, or the other way round."""
    if (start == 0) == (stop == tensor.nbytes):
        return False
    at = tensor.offset + (stop if start else -LEAST_STRETCH)
    beyond = tensor.file.data[max(at, 0) : at + LEAST_STRETCH]
    return len(beyond) == LEAST_STRETCH and not beyond.any()


def _must_not_be_zero(model: Model, tensor: Tensor) -> bool:
    """Biases are often zero, and so is a fresh norm that adds one to its weight."""
    if not tensor.name.endswith(".weight") or _may_be_padded(model, tensor.name):
        return False
    if len(tensor.shape) > 1:
        return bool(tensor.raw()[:CELL].any() or tensor.raw()[-CELL:].any())
    return is_factor(model, tensor.name)


def _may_be_padded(model: Model, name: str) -> bool:
    """A delta net's convolution has zeros for the heads that `fix` adds."""
    architecture = model.architecture
    if not (architecture and (slot := architecture.vectors.get(name))):
        return False
    axes = (axis for side in architecture.layout(slot).sides for axis in side)
    return any(axis.key in architecture.axes.delta_keys for axis in axes)


def _merged(spans: Array) -> Array:
    """Joins the runs that the borders of chunks cut in two."""
    apart = spans[1:, 0] != spans[:-1, 1]
    return np.stack([spans[np.append(True, apart), 0], spans[np.append(apart, True), 1]], axis=1)


def _outside_empty_columns(tensor: Tensor, spans: Array) -> Array:
    """Drops the stretches that repeat in rows from top to bottom, as a hole in a file does not."""
    if len(tensor.shape) != 2 or tensor.shape[0] < 2:
        return spans
    stored = tensor.raw().reshape(tensor.shape[0], -1)
    width = stored.shape[1]
    witnesses = stored[np.linspace(0, len(stored) - 1, WITNESS_ROWS).astype(np.intp)]
    live_before = np.append(0, np.tile(witnesses.any(axis=0), 2).cumsum())
    start, length = spans[:, 0] % width, spans[:, 1] - spans[:, 0]
    live = live_before[start + np.minimum(length, width)] - live_before[start]
    kept: Array = spans[(live > 0) | (length >= width)]
    return kept


def _extended(data: Array, start: int, stop: int) -> tuple[int, int]:
    before, after = data[max(start - CELL, 0) : start], data[stop : stop + CELL]
    return (
        start - (len(before) - len(np.trim_zeros(before, "b"))),
        stop + (len(after) - len(np.trim_zeros(after, "f"))),
    )


def _classify(
    model: Model, module: Module, weight: Format, tensor: Tensor, span: slice
) -> Problem | None:
    rows, columns = weight.spec.shape
    if len(tensor.shape) < 2:
        return damage.ZERO_STRETCH
    width = tensor.nbytes // tensor.shape[0]
    is_codes = tensor.name == module.parts[weight.main].name
    is_transposed = weight.column_major or weight.name == "marlin-24"

    middle = (span.start + span.stop) // 2
    down, along = (middle // width + 0.5) / tensor.shape[0], (middle % width + 0.5) / width
    row, column = (along, down) if is_transposed else (down, along)
    if not _decodes_to_zero(weight, int(row * rows), int(column * columns)):
        return damage.HOLE if is_codes and not isinstance(weight, Bitmask) else damage.ZERO_STRETCH
    if not is_codes or span.stop - span.start == tensor.nbytes:
        return None  # zero points of empty groups; or an empty module, which is reported as such

    if not is_transposed and _cuts_a_float_row(weight, span, width):
        return damage.HOLE
    first, last = ceil_div(span.start, width), span.stop // width
    overhang = max(first * width - span.start, span.stop - last * width)
    if last <= first or overhang > min(CHANCE_ZEROS, width // 8):
        return damage.ZERO_STRETCH
    empty = slice(first, last)
    if is_transposed or _was_empty(weight, empty) or is_padding(model, module, empty):
        return None
    return damage.ZERO_STRETCH


def _cuts_a_float_row(weight: Format, span: slice, width: int) -> bool:
    """Dead channels are whole rows, and padding ends rows. Floats do not round to long zeros."""
    encoding = weight.spec.encoding
    is_float = encoding.weights is None or (encoding.weights.type, weight.bits) == ("float", 8)
    ends_inside = 4 * CHANCE_ZEROS < span.stop % width < width - 4 * CHANCE_ZEROS
    is_long = span.stop - span.start >= LEAST_SPARSE_STRETCH
    return is_float and is_long and ends_inside and not encoding.sparsity


def _was_empty(weight: Format, rows: slice) -> bool:
    """Quantizers give all rows of zeros one stand-in scale. Trained rows each have their own."""
    if weight.spec.encoding.weights is None or weight.spec.grid[0] != weight.spec.shape[0]:
        return False
    try:
        return len(np.unique(weight.scales[rows])) == 1 < len(np.unique(weight.scales))
    except CheckpointError:
        return False


def _decodes_to_zero(weight: Format, row: int, column: int) -> bool:
    try:
        block = column - column % 4  # of four, so that pruning alone does not empty it
        columns = slice(block, min(block + 4, weight.spec.shape[1]))
        return not live_weights(weight, slice(row, row + 1), columns).any()
    except CheckpointError:  # another rule reports why it does not decode
        return True
