"""Decodes weights on the CPU, a strip at a time, on all of torch's threads."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from repack.checkpoint.tensor import NUMPY_DTYPES, Array
from repack.formats.bits import row_major
from repack.formats.weight import FLOAT_CODES, Weight
from repack.model.module import Module
from repack.runtime.device import Compute
from repack.runtime.strips import Scaling, Strip, as_tensor, open_weight, read_scaling, row_ranges

TASK_WEIGHTS = 1 << 20
INTEGERS = np.arange(256, dtype=np.float32)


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
            stored = as_tensor(weight.codes(rows).view(NUMPY_DTYPES[weight.spec.dtype]))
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
        bits = out.view(torch.uint8).numpy().view(f"u{out.itemsize}")
        scaling = read_scaling(weight, rows)

        def decode_part(part: slice) -> None:
            stored_rows = slice(rows.start + part.start, rows.start + part.stop)
            _decode_rows(weight, stored_rows, scaling.part(part), bits[part])

        parts = row_ranges(len(out), out.shape[1], TASK_WEIGHTS)
        list((self._threads.map if len(parts) > 1 else map)(decode_part, parts))
        return out


def _decode_rows(weight: Weight, rows: slice, scaling: Scaling, out: Array) -> None:
    from repack.runtime import kernels  # a dense model is spared Numba's import

    scheme, width = weight.spec.scheme, weight.spec.shape[1]
    factors, zeros = _frozen(scaling.factors), _frozen(scaling.zero_points)
    in_whole_bytes = scaling.run > 0 and scaling.run % 2 == 0 and width % 2 == 0
    if (scheme.type, scheme.bits) == ("int", 4) and in_whole_bytes:
        pairs = row_major(weight.words(rows, slice(0, width))).view(np.uint8)[:, : width // 2]
        kernels.decode_nibbles(_frozen(pairs), factors, zeros, scaling.run // 2, out)
    else:
        numbers = INTEGERS if scheme.type == "int" else FLOAT_CODES[scheme.bits]
        codes = _frozen(weight.codes(rows))
        kernels.decode_codes(codes, numbers, factors, zeros, scaling.groups, out)


def _frozen(array: Array) -> Array:
    """Contiguous and read-only, as Numba compiles anew for each kind of array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
