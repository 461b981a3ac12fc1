"""Decodes weights on the CPU, a strip at a time, on all of torch's threads."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from repack.checkpoint.tensor import numpy_dtype
from repack.formats.weight import Weight
from repack.model.module import Module
from repack.runtime.device import Compute
from repack.runtime.strips import Strip, as_tensor, open_weight, row_ranges

TASK_WEIGHTS = 1 << 21
_DTYPES = {torch.bfloat16: "BF16", torch.float32: "F32"}


class CpuDecoder:
    def __init__(self, compute: Compute) -> None:
        self._compute = compute
        self._threads = ThreadPoolExecutor(torch.get_num_threads())
        self._scratch = torch.empty(0, dtype=compute.dtype)

    def strips(self, module: Module, keep: bool) -> Iterator[Strip]:
        weight = open_weight(module)
        height, width = weight.spec.shape
        for rows in row_ranges(height, width, self._compute.strip_weights):
            shape = rows.stop - rows.start, width
            if weight.spec.encoding.weights:
                yield rows, self._decode(weight, rows, self._allocate(shape, keep))
                continue
            stored = as_tensor(weight.codes(rows).view(numpy_dtype(weight.spec.dtype)))
            is_ready = stored.dtype == self._compute.dtype
            yield rows, stored if is_ready else self._allocate(shape, keep).copy_(stored)

    def close(self) -> None:
        self._threads.shutdown()

    def _allocate(self, shape: tuple[int, int], keep: bool) -> torch.Tensor:
        if keep:
            return self._scratch.new_empty(shape)
        size = shape[0] * shape[1]  # fresh pages would cost more than decoding into them
        if len(self._scratch) < size:
            self._scratch = self._scratch.new_empty(size)
        return self._scratch[:size].view(shape)

    def _decode(self, weight: Weight, rows: slice, out: torch.Tensor) -> torch.Tensor:
        data, dtype = out.view(torch.uint8).numpy(), _DTYPES[out.dtype]

        def decode_part(part: slice) -> None:
            stored_rows = slice(rows.start + part.start, rows.start + part.stop)
            weight.decode(stored_rows, None, dtype, data[part])

        parts = row_ranges(len(out), out.shape[1], TASK_WEIGHTS)
        list((self._threads.map if len(parts) > 1 else map)(decode_part, parts))
        return out
