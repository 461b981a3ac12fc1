"""Parses a safetensors header, refusing at least what the safetensors library refuses."""

import json
from collections import Counter
from math import prod
from operator import attrgetter
from typing import Annotated, Any

import msgspec

from repack import limits
from repack.checkpoint.json_file import refuse_lfs_pointer
from repack.checkpoint.store import Store, size_of
from repack.checkpoint.tensor import DTYPE_BITS, Tensor, TensorFile
from repack.errors import CheckpointError

LENGTH_BYTES = 8
FIRST_READ = 100_000  # holds most headers whole, which saves a remote store a request
METADATA = "__metadata__"
COLONS_PER_ENTRY = 4

Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


class HeaderEntry(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    dtype: str
    shape: Annotated[tuple[Size, ...], msgspec.Meta(max_length=32)]
    data_offsets: tuple[Size, Size]


_split_entries = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_entry = msgspec.json.Decoder(HeaderEntry).decode
_decode_metadata = msgspec.json.Decoder(dict[str, str] | None).decode


def read_header(store: Store, name: str) -> dict[str, Tensor]:
    """The file's tensors, in the order of their bytes."""
    return parse_header(store, name, fetch_header(store, name))


def fetch_header(store: Store, name: str) -> bytes:
    size = size_of(store, name)
    start = store.read(name, 0, min(size, FIRST_READ))
    refuse_lfs_pointer(name, start)
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    data_start = LENGTH_BYTES + length
    if size < LENGTH_BYTES:
        raise CheckpointError(f"{name}: truncated: it has only {size} bytes")
    if length > limits.HEADER_BYTES:
        raise CheckpointError(
            f"{name}: not a safetensors file: it declares a header of {length:,} bytes, "
            f"over the limit of {limits.HEADER_BYTES:,}"
        )
    if data_start > size:
        raise CheckpointError(f"{name}: truncated inside its header of {length:,} bytes")
    if data_start > len(start):
        start += store.read(name, len(start), data_start - len(start))
    return start[LENGTH_BYTES:data_start]


def has_header(store: Store, name: str) -> bool:
    """Whether the file starts as safetensors does, whatever follows."""
    try:
        _split_entries(fetch_header(store, name))
    except (CheckpointError, ValueError, RecursionError):
        return False
    return True


def count_entries(header: bytes) -> int:
    """About how many tensors a header has, without the cost of parsing it."""
    return header.count(b":") // COLONS_PER_ENTRY


def parse_header(store: Store, name: str, header: bytes) -> dict[str, Tensor]:
    data_start = LENGTH_BYTES + len(header)
    file = TensorFile(name, store.folder / name if store.folder else None)
    try:
        tensors = _parse(header, file, data_start)
        _check_tiling(tensors, data_start, size_of(store, name))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name}: {error}") from None
    return {tensor.name: tensor for tensor in tensors}


def _parse(header: bytes, file: TensorFile, data_start: int) -> list[Tensor]:
    colons = header.count(b":")
    try:
        entries = _split_entries(header)
        if (metadata := entries.pop(METADATA, None)) is not None:
            if len(metadata) > limits.CONFIG_BYTES:
                raise ValueError(f"{METADATA} is over the limit of {limits.CONFIG_BYTES:,} bytes")
            colons -= 1 + len(_decode_metadata(metadata) or ())
    except (msgspec.DecodeError, ValueError) as error:
        raise ValueError(f"its header is not valid: {error}") from None

    tensors = []
    for name, raw in entries.items():
        try:
            entry = _decode_entry(raw)
        except msgspec.DecodeError as error:
            raise ValueError(f"the header entry of {name} is not valid: {error}") from None
        begin, end = entry.data_offsets
        if entry.dtype not in DTYPE_BITS:
            raise ValueError(f"{name} has the unknown dtype {entry.dtype}")
        overflows = begin == end and prod(filter(None, entry.shape)) >> 56
        if prod(entry.shape) * DTYPE_BITS[entry.dtype] != 8 * (end - begin) or overflows:
            raise ValueError(
                f"{name} is {entry.dtype} {list(entry.shape)}, which does not fit "
                f"its {end - begin:,} bytes"
            )
        tensors.append(
            Tensor(name, entry.dtype, entry.shape, file, data_start + begin, end - begin)
        )
    # The fast decoder lets a repeated key and a negative zero by. Both leave a trace.
    if colons != COLONS_PER_ENTRY * len(entries) or b"-0" in header:
        json.loads(header.decode(), object_pairs_hook=_refuse_repeats, parse_int=_refuse_signs)
    return sorted(tensors, key=attrgetter("offset", "nbytes"))


def _refuse_signs(number: str) -> None:
    if number.startswith("-"):
        raise ValueError(f"its header has the negative size {number}")


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise ValueError(f"its header has {key} twice")


def _check_tiling(tensors: list[Tensor], position: int, size: int) -> None:
    for tensor in tensors:
        if tensor.offset != position:
            fault = "leaves a gap after" if tensor.offset > position else "overlaps"
            raise ValueError(f"{tensor.name} {fault} the bytes before it")
        position += tensor.nbytes
    if position > size:
        raise ValueError(f"truncated: it has {size:,} of {position:,} bytes")
    if position < size:
        raise ValueError(f"{size - position:,} stray bytes follow its last tensor")
