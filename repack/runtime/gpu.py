"""Decodes weights on a GPU. Threads prefetch the packed codes, through pinned memory."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from ml_dtypes import float4_e2m1fn

from repack.arrays import Array
from repack.checkpoint.tensor import numpy_dtype
from repack.formats.awq import NIBBLE_OF_OUTPUT
from repack.formats.spec import Quirk, WeightSpec, ceil_div
from repack.formats.weight import Weight, every_byte
from repack.model.module import Module
from repack.runtime.device import Compute
from repack.runtime.strips import Strip, open_weight, row_ranges, torch_dtype

TRANSFER_BYTES = 128 << 20
PREFETCH_DEPTH = 10
PINNED_BYTES = 8 << 20
SENDERS = 8


@dataclass(frozen=True)
class PackedRows:
    """Some rows of a weight on the device, as they are stored. The CPU only copies them."""

    spec: WeightSpec
    words: torch.Tensor
    has_output_words: bool = False
    first_row: int = 0
    """Where in its tile the first row is."""

    grids: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The scales and, if there are any, zero points, columns' groups, and what scales stand for."""


def send_rows(weight: Weight, rows: slice, send: Callable[[Array], torch.Tensor]) -> PackedRows:
    spec, columns = weight.spec, slice(0, weight.spec.shape[1])
    read = weight.output_words if weight.has_output_words else weight.words
    words = send(read(rows, columns).view(np.int32))
    if spec.encoding.weights is None:
        return PackedRows(spec, words)
    height = spec.tile[0]
    tiles = slice(rows.start // height, ceil_div(rows.stop, height))
    scales = weight.scales[tiles]
    grids = {"scales": send(scales.view(f"i{scales.itemsize}"))}
    if scales.itemsize == 1:
        grids["factors"] = send(weight.multipliers(every_byte().view(scales.dtype)))
    if weight.zero_points is not None:
        grids["zeros"] = send(weight.zero_points[tiles])
    if weight.group_index is not None:
        grids["groups"] = send(weight.column_groups)
    return PackedRows(spec, words, weight.has_output_words, rows.start % height, grids)


def decode_rows(packed: PackedRows, rows: slice, dtype: torch.dtype) -> torch.Tensor:
    """`Weight.values` of some of the rows that were sent, rounded once to `dtype`."""
    spec, grids = packed.spec, packed.grids
    if not grids:
        values = _as_bytes(packed.words[rows]).view(torch_dtype(numpy_dtype(spec.dtype)))
        return values[:, : spec.shape[1]].to(dtype)

    codes, (height, size) = _codes(packed, rows), spec.tile
    is_even = "groups" not in grids and spec.shape[1] % size == 0
    codes = torch.unflatten(codes, 1, (-1, size)) if is_even else codes

    def spread(grid: torch.Tensor) -> torch.Tensor:
        if height == 1:
            grid = grid[rows]
        else:
            grid = grid[(_count(rows.stop, grid.device)[rows] + packed.first_row) // height]
        if is_even:
            return grid[..., None]
        groups = (
            grids["groups"] if "groups" in grids else _count(spec.shape[1], grid.device) // size
        )
        return grid.index_select(1, groups)

    if spec.scheme.type == "int":
        values = codes.float().sub_(spread(grids["zeros"]) if "zeros" in grids else spec.midpoint)
    elif spec.scheme.bits == 8:
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        values = _fp4_numbers(codes.device)[codes.int()]
    scales = spread(grids["scales"])
    if "factors" in grids:
        scales = grids["factors"][scales.int()]  # a negative byte counts from the end, rightly
    else:
        scales = scales.view(torch_dtype(numpy_dtype(spec.dtype))).float()
    divides = Quirk.DIVIDING_SCALES in spec.encoding.quirks and "factors" not in grids
    apply = torch.div if divides else torch.mul
    return apply(values, scales, out=values.new_empty(values.shape, dtype=dtype)).flatten(1)


def _codes(packed: PackedRows, rows: slice) -> torch.Tensor:
    if not packed.has_output_words:
        return _unpack(_as_bytes(packed.words[rows]), packed.spec.scheme.bits, packed.spec.shape[1])
    words = packed.words[:, rows.start // 8 : ceil_div(rows.stop, 8)].T.contiguous()
    planes = [(words >> 4 * nibble).to(torch.uint8) for nibble in NIBBLE_OF_OUTPUT]
    return torch.stack(planes, dim=1).flatten(0, 1).bitwise_and_(15)


def _as_bytes(words: torch.Tensor) -> torch.Tensor:
    return words.reshape(-1).view(torch.uint8).view(len(words), -1)


def _count(length: int, device: torch.device) -> torch.Tensor:
    return torch.arange(length, device=device)


def _unpack(data: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    mask = (1 << bits) - 1
    if bits == 8:
        return data[:, :count]
    if 8 % bits == 0:
        fields = [data >> shift & mask for shift in range(0, 8, bits)]
        return torch.stack(fields, dim=-1).flatten(1)[:, :count]
    starts = torch.arange(count, device=data.device) * bits
    low, high = data[:, starts // 8], data[:, (starts + bits - 1) // 8]
    return (low.short() | high.short() << 8) >> (starts % 8).short() & mask


@cache
def _fp4_numbers(device: torch.device) -> torch.Tensor:
    return torch.tensor(every_byte()[:16].view(float4_e2m1fn).astype(np.float32), device=device)


class GpuDecoder:
    def __init__(self, compute: Compute, order: Iterable[Module]) -> None:
        """`order` is the order in which modules are likely to be asked for."""
        self._compute = compute
        self._transfers: list[tuple[Module, slice]] = []
        self._numbers: dict[str, range] = {}
        for module in order:
            self._schedule(module)
        self._prefetched: dict[int, Future[PackedRows]] = {}
        self._kept: set[int] = set()
        self._senders = ThreadPoolExecutor(SENDERS)
        self._stream = torch.cuda.Stream(compute.device)  # type: ignore[no-untyped-call]
        self._local = threading.local()

    def strips(self, module: Module, keep: bool) -> Iterator[Strip]:
        for number in self._schedule(module):
            packed, span = self._receive(number), self._transfers[number][1]
            if keep:
                self._kept.add(number)
            first, height, width = span.start, span.stop - span.start, packed.spec.shape[1]
            for rows in row_ranges(height, width, self._compute.strip_weights):
                values = decode_rows(packed, rows, self._compute.dtype)
                yield slice(first + rows.start, first + rows.stop), values

    def close(self) -> None:
        self._senders.shutdown(cancel_futures=True)
        self._prefetched.clear()

    def _schedule(self, module: Module) -> range:
        if module.name not in self._numbers:
            assert module.spec
            height, width = module.spec.shape
            most = ceil_div(height * width, ceil_div(module.nbytes, TRANSFER_BYTES))
            first = len(self._transfers)
            self._transfers += [(module, rows) for rows in row_ranges(height, width, most)]
            self._numbers[module.name] = range(first, len(self._transfers))
        return self._numbers[module.name]

    def _receive(self, number: int) -> PackedRows:
        ahead = range(number + 1, min(number + PREFETCH_DEPTH, len(self._transfers)))
        for wanted in (number, *(later for later in ahead if later not in self._kept)):
            if wanted not in self._prefetched:
                self._prefetched[wanted] = self._senders.submit(self._transfer, wanted)
        for passed in [each for each in self._prefetched if abs(each - number) > PREFETCH_DEPTH]:
            self._prefetched.pop(passed).cancel()  # such as an expert that no token chose
        packed = self._prefetched.pop(number).result()
        computing = torch.cuda.current_stream(self._compute.device)
        for tensor in (packed.words, *packed.grids.values()):
            tensor.record_stream(computing)
        # A transfer's memory is not free until the GPU has used it, so do not run far ahead.
        computing.synchronize()
        return packed

    def _transfer(self, number: int) -> PackedRows:
        module, rows = self._transfers[number]
        with torch.cuda.stream(self._stream):
            return send_rows(open_weight(module), rows, self._send)

    def _send(self, array: Array) -> torch.Tensor:
        if array.ndim == 2 and array.strides[0] < array.strides[1]:
            return self._send(array.T).T  # the GPU transposes much faster
        step = max(1, PINNED_BYTES // array[:1].nbytes)
        pinned = self._pinned(array[:step].nbytes)
        sent = torch.empty(array.shape, dtype=torch_dtype(array.dtype), device=self._compute.device)
        for start in range(0, len(array), step):
            chunk = array[start : start + step]
            staged = pinned[: chunk.nbytes].view(sent.dtype).view(chunk.shape)
            np.copyto(staged.numpy(), chunk)
            sent[start : start + step].copy_(staged)
        return sent

    def _pinned(self, nbytes: int) -> torch.Tensor:
        buffer: torch.Tensor | None = getattr(self._local, "buffer", None)
        if buffer is None or len(buffer) < nbytes:
            size = max(nbytes, PINNED_BYTES)
            buffer = self._local.buffer = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        return buffer
