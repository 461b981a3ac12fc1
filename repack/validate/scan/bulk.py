"""The one pass over a tensor's bytes: non-finite numbers, empty cells and 2:4 blocks."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from repack.arrays import Array
from repack.checkpoint.tensor import DTYPE_BITS, Tensor
from repack.engines.problem import Problem
from repack.formats.derived import as_stored
from repack.formats.spec import round_up
from repack.model.module import Module
from repack.validate.scan import damage, sparsity
from repack.validate.scan.floats import FLOAT_BITS, blocks, quote
from repack.validate.scan.holes import CELL, blank_cells, join_cells, may_have_blanks

CHUNK_BYTES = 32 << 20
LARGEST_WEIGHT = 1e4
LARGEST_OTHER = 1e6  # norms and biases reach thousands in real models
_ZERO_POINTS = (".qzeros", ".weight_zero_point")


class Chunk(Struct, frozen=True, gc=False):
    """A range of a tensor's bytes. `module` is set if they are its codes, and it decodes."""

    owner: str
    tensor: Tensor
    module: Module | None
    start: int
    stop: int


class ChunkResult(NamedTuple):
    problems: list[Problem]
    zero_runs: Array | None
    nonzero: int | None
    """How many weights are not zero. It is counted in sparse modules only."""


def chunks(owner: str, tensor: Tensor, module: Module | None) -> Iterator[Chunk]:
    """Ranges of whole cells and, for a matrix, of whole rows."""
    step, tensor = CHUNK_BYTES, as_stored(tensor)
    if tensor.nbytes > step and module and len(tensor.shape) == 2:
        step = round_up(step, int(np.lcm(tensor.nbytes // tensor.shape[0], CELL)))
    for start in range(0, tensor.nbytes, step):
        yield Chunk(owner, tensor, module, start, min(start + step, tensor.nbytes))


def scan_chunk(chunk: Chunk) -> ChunkResult | None:
    """None if there is nothing to tell, as is usual."""
    data = chunk.tensor.raw()[chunk.start : chunk.stop]
    bits = FLOAT_BITS.get(chunk.tensor.dtype)
    module = chunk.module
    counter = None
    if module and module.spec and module.spec.encoding.sparsity:
        counter = sparsity.SparsityCounter(module, chunk.start, chunk.stop)
    peak, is_suspect = 0, False
    for block in blocks(data):  # each stays in cache for all three
        if bits:
            peak = max(peak, bits.peak(block))
        if counter:
            counter.add(block)
        is_suspect = is_suspect or may_have_blanks(block)
    problems = counter.finish() if counter else []
    if peak:
        problems += _judge_peak(chunk, data, peak)
    if module and module.spec and module.spec.midpoint and chunk.tensor.dtype == "I8":
        problems += _check_range(chunk, module, data.view(np.int8))
    cells, erased = blank_cells(data) if is_suspect else (None, None)
    zero_runs = None if cells is None else join_cells(cells) + chunk.start
    if erased is not None and not bits and (module or chunk.tensor.name.endswith(_ZERO_POINTS)):
        start = chunk.tensor.offset + chunk.start + int(erased[0]) * CELL
        detail = f"{chunk.tensor.name} is all 0xFF from byte {start:,} of {chunk.tensor.file.name}"
        problems.append(damage.ERASED.at(chunk.owner, detail))
    if not problems and zero_runs is None and counter is None:
        return None
    return ChunkResult(problems, zero_runs, counter.nonzero if counter else None)


def _check_range(chunk: Chunk, module: Module, codes: Array) -> list[Problem]:
    """W4A8 is saved one code to a byte, where a code may not fit its declared width."""
    assert module.spec
    half = module.spec.scheme.midpoint
    if half == 128 or -half <= codes.min() <= codes.max() < half:
        return []
    first = int(((codes < -half) | (codes >= half)).argmax())
    detail = quote(chunk.tensor.name, chunk.tensor.shape, chunk.start + first, codes[first])
    return [damage.WIDE_CODE.at(chunk.owner, detail)]


def _judge_peak(chunk: Chunk, data: Array, peak: int) -> list[Problem]:
    tensor = chunk.tensor
    bits = FLOAT_BITS[tensor.dtype]
    is_learnt = (
        chunk.module is not None
        or chunk.owner.endswith((".weight", ".bias"))
        or tensor.name.endswith(".weight")
    )
    if peak >= bits.non_finite:
        is_matrix = len(tensor.shape) > 1 and "mask" not in tensor.name
        if not (is_learnt or is_matrix or "scale" in tensor.name or np.isnan(bits.value(peak))):
            return []  # masks and clipping bounds hold infinities on purpose
        kind, least = damage.NON_FINITE_WEIGHT, bits.non_finite
    elif DTYPE_BITS[tensor.dtype] == 8:
        return []
    elif is_learnt and bits.value(peak) > (LARGEST_WEIGHT if chunk.module else LARGEST_OTHER):
        kind, least = damage.HUGE_WEIGHT, peak
    else:
        return []
    first, total = bits.search(data, least)
    position = chunk.start * prod(tensor.shape) // tensor.nbytes + first
    value = float(tensor.array().reshape(-1)[position])
    return [kind.at(chunk.owner, quote(tensor.name, tensor.shape, position, value), total)]
