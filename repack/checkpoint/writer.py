"""Lays tensors out in safetensors shards.

Every tensor's place is fixed before any value is known, so that tasks on any thread or machine
can fill their own byte ranges in any order, and the same input gives the same bytes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path

import msgspec

from repack.checkpoint.checkpoint import Checkpoint
from repack.checkpoint.header import LENGTH_BYTES, METADATA, HeaderEntry
from repack.checkpoint.json_file import dump_json
from repack.checkpoint.manifest import INDEX, SINGLE_FILE
from repack.checkpoint.places import Place
from repack.checkpoint.tensor import DTYPE_BITS, Shape

DEFAULT_SHARD_BYTES = 5_000_000_000


class Entry(msgspec.Struct, frozen=True, gc=False):
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPE_BITS[self.dtype] // 8


def create_shards(
    folder: Path, groups: Iterable[Mapping[str, Entry]], shard_bytes: int = DEFAULT_SHARD_BYTES
) -> dict[str, Place]:
    """Write headers and an index for these tensors, keeping each group in one shard."""
    shards = list(_fill_shards(groups, shard_bytes))
    places: dict[str, Place] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        places |= _create_shard(folder / (name if len(shards) > 1 else SINGLE_FILE), shard)
    if len(shards) > 1:
        files = {name: place.path.name for name, place in places.items()}
        (folder / INDEX).write_bytes(dump_index(files, sum(p.nbytes for p in places.values())))
    return places


def dump_index(files: Mapping[str, str], nbytes: int) -> bytes:
    """The index that gives these files for these tensors."""
    return dump_json(
        {"metadata": {"total_size": nbytes}, "weight_map": dict(sorted(files.items()))}
    )


def index_of(checkpoint: Checkpoint) -> bytes:
    """An index of the checkpoint's shards, which keeps vLLM from loading the files beside them."""
    tensors = checkpoint.tensors.values()
    return dump_index({t.name: t.file.name for t in tensors}, sum(t.nbytes for t in tensors))


def _fill_shards(
    groups: Iterable[Mapping[str, Entry]], shard_bytes: int
) -> Iterator[list[tuple[str, Entry]]]:
    shard: list[tuple[str, Entry]] = []
    used = 0
    for group in groups:
        nbytes = sum(entry.nbytes for entry in group.values())
        if shard and used + nbytes > shard_bytes:
            yield shard
            shard, used = [], 0
        shard += sorted(group.items())
        used += nbytes
    yield shard


def _create_shard(path: Path, entries: Sequence[tuple[str, Entry]]) -> dict[str, Place]:
    header: dict[str, HeaderEntry] = {}
    end = 0
    # Widest dtypes first, so that every tensor is aligned.
    for name, entry in sorted(entries, key=lambda item: -DTYPE_BITS[item[1].dtype]):
        begin, end = end, end + entry.nbytes
        header[name] = HeaderEntry(entry.dtype, entry.shape, (begin, end))
    text = msgspec.json.encode({METADATA: {"format": "pt"}, **header})
    text += b" " * (-len(text) % LENGTH_BYTES)
    data_start = LENGTH_BYTES + len(text)
    with path.open("xb") as file:
        file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
        file.truncate(data_start + end)
    spans = ((name, *entry.data_offsets) for name, entry in header.items())
    return {name: Place(path, data_start + begin, end - begin) for name, begin, end in spans}
