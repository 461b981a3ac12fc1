"""Parts of a Hub repo's weight files, fetched by range requests: its scales, or samples."""

import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from repack.checkpoint.checkpoint import REMOTE_REQUESTS, Checkpoint
from repack.checkpoint.store import Store
from repack.checkpoint.tensor import Tensor, TensorFile
from repack.errors import CheckpointError

REQUEST_BYTES = 32 << 20
NEAR_BYTES = 4 << 10
USUAL_REQUESTS = 2_000
"""The Hub allows some thousands in five minutes. Past this, neighbours are fetched together."""


@dataclass
class Allowance:
    """How many bytes may still be fetched, beyond the scales."""

    nbytes: float
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def spend(self, nbytes: int) -> bool:
        with self._lock:
            if nbytes > self.nbytes:
                return False
            self.nbytes -= nbytes
            return True


class ByteSpan(NamedTuple):
    file: str
    start: int
    stop: int

    @classmethod
    def of(cls, tensor: Tensor) -> "ByteSpan":
        return cls(tensor.file.name, tensor.offset, tensor.offset + tensor.nbytes)


class SparseFile(TensorFile):
    """A local copy of a remote file, which reads as zeros wherever nothing was fetched."""

    is_whole = False

    def __init__(self, name: str, path: Path, store: Store) -> None:
        super().__init__(name, path)
        self._store = store
        with path.open("xb") as file:
            file.truncate(store.tree[name])

    def fetch(self, start: int, stop: int) -> None:
        assert self.path
        with self.path.open("r+b") as file:
            file.seek(start)
            for at in range(start, stop, REQUEST_BYTES):
                file.write(self._store.read(self.name, at, min(REQUEST_BYTES, stop - at)))


class RangedFile(SparseFile):
    """A tensor that is not in it yet comes on demand, within an allowance."""

    def __init__(self, name: str, path: Path, store: Store, allowance: Allowance) -> None:
        super().__init__(name, path, store)
        self.fetched: set[tuple[int, int]] = set()
        self._allowance = allowance

    def has(self, offset: int, nbytes: int) -> bool:
        return (offset, nbytes) in self.fetched

    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
        if not self.has(offset, nbytes):
            if not self._allowance.spend(nbytes):
                raise CheckpointError(f"{self.name}: reading more would pass the download limit")
            self.fetch(offset, offset + nbytes)
            self.fetched.add((offset, nbytes))
        return super().read(offset, nbytes)


class SparseCopy:
    """A remote checkpoint with empty files in `scratch`, which `fetch` fills in."""

    def __init__(self, remote: Checkpoint, scratch: Path) -> None:
        self._files = {
            name: SparseFile(name, path, remote.store) for name, path in _paths(remote, scratch)
        }
        self.checkpoint = _with_files(remote, self._files)
        self.nbytes = 0

    def fetch(self, spans: Iterable[ByteSpan]) -> None:
        """Spans that nearly touch share a request."""
        joined: list[ByteSpan] = []
        for span in sorted(spans):
            last = joined[-1] if joined else None
            if last and last.file == span.file and span.start <= last.stop + NEAR_BYTES:
                joined[-1] = last._replace(stop=max(last.stop, span.stop))
            else:
                joined.append(span)
        _fetch(self._files, joined)
        self.nbytes += sum(span.stop - span.start for span in joined)


def with_scales(checkpoint: Checkpoint, scratch: Path, limit: float) -> Checkpoint:
    """`checkpoint`, with every scale, zero point and vector fetched into `scratch`.

    Those come whatever their size. All else that is read counts against `limit`, in bytes.
    """
    wanted = [tensor for tensor in checkpoint.tensors.values() if _is_scale_or_vector(tensor)]
    allowance = Allowance(limit)
    files = {
        name: RangedFile(name, path, checkpoint.store, allowance)
        for name, path in _paths(checkpoint, scratch)
    }
    _fetch(files, _ranges(wanted, allowance))
    for tensor in wanted:
        files[tensor.file.name].fetched.add((tensor.offset, tensor.nbytes))
    return _with_files(checkpoint, files)


def _paths(checkpoint: Checkpoint, scratch: Path) -> list[tuple[str, Path]]:
    return [(name, scratch / f"{number}.part") for number, name in enumerate(checkpoint.shards)]


def _with_files(checkpoint: Checkpoint, files: Mapping[str, SparseFile]) -> Checkpoint:
    shards = {
        file: {name: msgspec.structs.replace(t, file=files[file]) for name, t in shard.items()}
        for file, shard in checkpoint.shards.items()
    }
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    return replace(checkpoint, shards=shards, tensors=tensors)


def _fetch(files: Mapping[str, SparseFile], spans: Iterable[ByteSpan]) -> None:
    with ThreadPoolExecutor(REMOTE_REQUESTS) as pool:
        list(pool.map(lambda span: files[span.file].fetch(span.start, span.stop), spans))


def _is_scale_or_vector(tensor: Tensor) -> bool:
    suffix = tensor.name.rpartition(".")[2]
    if suffix in ("compressed", "bitmask"):  # the parts of a sparse tensor, flat or not
        return "norm" in tensor.name or ".bias." in tensor.name
    return len(tensor.shape) < 2 or any(word in suffix for word in ("scale", "zero", "shape"))


def _ranges(tensors: Iterable[Tensor], allowance: Allowance) -> list[ByteSpan]:
    """Ranges that cover the tensors. The smallest gaps are bridged, if there would be too many."""
    spans = sorted(map(ByteSpan.of, tensors))
    neighbours = enumerate(pairwise(spans), 1)
    gaps = sorted((b.start - a.stop, at) for at, (a, b) in neighbours if a.file == b.file)
    joined: set[int] = set()
    for gap, at in gaps:
        if gap and (len(spans) - len(joined) <= USUAL_REQUESTS or not allowance.spend(gap)):
            break
        joined.add(at)
    ranges: list[ByteSpan] = []
    for at, span in enumerate(spans):
        ranges.append(ranges.pop()._replace(stop=span.stop) if at in joined else span)
    return ranges
