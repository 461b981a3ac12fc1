"""Fills the byte ranges that tensors have been given in their shards."""

import ctypes
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from repack.arrays import Array, np

BLOCK_BYTES = 512 << 10  # it stays in a core's cache, so each write holds its file only briefly

# Not `os.posix_fallocate`, which writes to every page where the file system cannot do it.
_fallocate = getattr(ctypes.CDLL(None), "fallocate", None)


class Place(Struct, frozen=True, gc=False):
    path: Path
    offset: int
    nbytes: int


Filling = tuple[Place, Iterable[Array]]
"""A tensor's place, and its consecutive pieces."""


def fill_places(fillings: Iterable[Filling]) -> None:
    """A file takes one writer at a time, so bytes are gathered first, and written in blocks."""
    block = np.empty(BLOCK_BYTES, np.uint8).data
    for run in _runs(fillings):
        first = run[0][0]
        offset, file = first.offset, os.open(first.path, os.O_WRONLY)
        try:
            _reserve(file, offset, sum(place.nbytes for place, _ in run))
            for data in _in_blocks(_bytes_of(run), block, offset % BLOCK_BYTES):
                while data:
                    written = os.pwrite(file, data, offset)
                    data, offset = data[written:], offset + written
        finally:
            os.close(file)


def _bytes_of(run: list[Filling]) -> Iterator[memoryview]:
    for place, pieces in run:
        nbytes = 0
        for piece in pieces:
            nbytes += piece.nbytes
            yield piece.ravel().view(np.uint8).data
        assert nbytes == place.nbytes, "a format wrote other sizes than it declared"


def _in_blocks(pieces: Iterable[memoryview], block: memoryview, start: int) -> Iterator[memoryview]:
    """Fills `block` again and again, the first time from `start`."""
    end = start
    for data in pieces:
        while data:
            part, data = data[: len(block) - end], data[len(block) - end :]
            block[end : (end := end + len(part))] = part
            if end == len(block):
                yield block[start:]
                start = end = 0
    yield block[start:end]


def _runs(fillings: Iterable[Filling]) -> list[list[Filling]]:
    """Joins each place to the one that ends where it starts, if that came before."""
    by_end: dict[tuple[Path, int], list[Filling]] = {}
    for place, pieces in fillings:
        if not place.nbytes:
            continue
        run = by_end.pop((place.path, place.offset), [])
        run.append((place, pieces))
        by_end[place.path, place.offset + place.nbytes] = run
    return list(by_end.values())


def _reserve(descriptor: int, offset: int, nbytes: int) -> None:
    """Spares the writes a third of their time. If it fails, they will tell why."""
    if _fallocate and nbytes > BLOCK_BYTES:
        _fallocate(descriptor, 0, ctypes.c_int64(offset), ctypes.c_int64(nbytes))
