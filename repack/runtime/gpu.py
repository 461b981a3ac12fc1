"""Decodes weights on a GPU. Threads send the packed codes ahead, through pinned memory."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from repack.checkpoint.tensor import NUMPY_DTYPES, Array
from repack.formats.spec import WeightSpec, ceil_div
from repack.formats.weight import FLOAT_CODES, Weight
from repack.model.module import Module
from repack.runtime.device import Compute
from repack.runtime.strips import Strip, open_weight, read_scaling, row_ranges, torch_dtype

PARCEL_BYTES = 128 << 20
PARCELS_AHEAD = 12
PINNED_BYTES = 8 << 20
SENDERS = 8


@dataclass(frozen=True)
class Parcel:
    """Some rows of a weight on the device, still packed. `grids` is empty if it is dense."""

    spec: WeightSpec
    words: torch.Tensor
    grids: tuple[torch.Tensor, ...] = ()
    run: int = 0


def pack_parcel(weight: Weight, rows: slice, send: Callable[[Array], torch.Tensor]) -> Parcel:
    words = send(weight.words(rows, slice(0, weight.spec.shape[1])).view(np.int32))
    if weight.spec.encoding.weights is None:
        return Parcel(weight.spec, words)
    scaling = read_scaling(weight, rows)
    grids = send(scaling.factors), send(scaling.zero_points), send(scaling.groups)
    return Parcel(weight.spec, words, grids, scaling.run)


def decode_parcel(parcel: Parcel, rows: slice, dtype: torch.dtype) -> torch.Tensor:
    """`Weight.values` of some of the parcel's rows, rounded once to `dtype`."""
    spec, width = parcel.spec, parcel.spec.shape[1]
    words = parcel.words[rows]
    data = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    if not parcel.grids:
        return data.view(torch_dtype(NUMPY_DTYPES[spec.dtype]))[:, :width].to(dtype)

    codes = _unpack(data, spec.scheme.bits, width)
    factors, zeros, groups = parcel.grids[0][rows], parcel.grids[1][rows], parcel.grids[2]
    if parcel.run and width % parcel.run == 0:
        codes = torch.unflatten(codes, 1, (-1, parcel.run))
        factors, zeros = factors[..., None], zeros[..., None]
    else:
        factors, zeros = factors.index_select(1, groups), zeros.index_select(1, groups)
    if spec.scheme.type == "int":
        values = codes.float().sub_(zeros)
    elif spec.scheme.bits == 8:
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        values = _fp4_numbers(codes.device)[codes.int()]
    return torch.mul(values, factors, out=values.new_empty(values.shape, dtype=dtype)).flatten(1)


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
    return torch.tensor(FLOAT_CODES[4], device=device)


class GpuDecoder:
    def __init__(self, compute: Compute, order: Iterable[Module]) -> None:
        """`order` is the order in which modules are likely to be asked for."""
        self._compute = compute
        self._route: list[tuple[Module, slice]] = []
        self._stops: dict[str, range] = {}
        for module in order:
            self._plan(module)
        self._sent: dict[int, Future[Parcel]] = {}
        self._kept: set[int] = set()
        self._senders = ThreadPoolExecutor(SENDERS)
        self._stream = torch.cuda.Stream(compute.device)  # type: ignore[no-untyped-call]
        self._local = threading.local()

    def strips(self, module: Module, keep: bool) -> Iterator[Strip]:
        for stop in self._plan(module):
            parcel, first = self._receive(stop), self._route[stop][1].start
            if keep:
                self._kept.add(stop)
            height, width = len(parcel.words), parcel.spec.shape[1]
            for rows in row_ranges(height, width, self._compute.strip_weights):
                values = decode_parcel(parcel, rows, self._compute.dtype)
                yield slice(first + rows.start, first + rows.stop), values

    def close(self) -> None:
        self._senders.shutdown(cancel_futures=True)
        self._sent.clear()

    def _plan(self, module: Module) -> range:
        if module.name not in self._stops:
            assert module.spec
            height, width = module.spec.shape
            most = ceil_div(height * width, ceil_div(module.nbytes, PARCEL_BYTES))
            first = len(self._route)
            self._route += [(module, rows) for rows in row_ranges(height, width, most)]
            self._stops[module.name] = range(first, len(self._route))
        return self._stops[module.name]

    def _receive(self, stop: int) -> Parcel:
        ahead = range(stop + 1, min(stop + PARCELS_AHEAD, len(self._route)))
        for wanted in (stop, *(later for later in ahead if later not in self._kept)):
            if wanted not in self._sent:
                self._sent[wanted] = self._senders.submit(self._pack, *self._route[wanted])
        for passed in [sent for sent in self._sent if abs(sent - stop) > PARCELS_AHEAD]:
            self._sent.pop(passed).cancel()  # such as an expert that no token chose
        parcel = self._sent.pop(stop).result()
        computing = torch.cuda.current_stream(self._compute.device)
        for tensor in (parcel.words, *parcel.grids):
            tensor.record_stream(computing)
        # A parcel's memory is not free until the GPU has used it, so do not run far ahead.
        computing.synchronize()
        return parcel

    def _pack(self, module: Module, rows: slice) -> Parcel:
        with torch.cuda.stream(self._stream):
            return pack_parcel(open_weight(module), rows, self._send)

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
