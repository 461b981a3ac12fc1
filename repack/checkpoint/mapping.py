"""Maps files into memory. Python's own maps each hold a descriptor, and 1,024 is a usual limit."""

import ctypes
import mmap
import os
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

_maps: "weakref.WeakSet[_Map]" = weakref.WeakSet()


class _Map:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.path, self.size = path, os.fstat(file.fileno()).st_size
            address = _libc.mmap(None, self.size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if address == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, address, self.size).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (self.size,),
            "typestr": "|u1",
        }


def map_file(path: Path) -> NDArray[np.uint8]:
    """A read-only array of the file's bytes, mapped for as long as any view of it lives."""
    mapped = _Map(path)
    _maps.add(mapped)
    return np.asarray(mapped)


def cut_short() -> str | None:
    """Names a file that has shrunk since it was mapped. Reading what it lost is a bus error."""
    for mapped in list(_maps):
        with suppress(OSError):
            if mapped.path.stat().st_size < mapped.size:
                return f"{mapped.path}: it was cut short while it was being read"
    return None
