"""Maps files into memory. Python's own maps each hold a descriptor, and 1,024 is a usual limit."""

import ctypes
import mmap
import os
import signal
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_OTHER_BUS_ERROR = "a weight file changed while it was being read, or its disk failed"

_maps: "weakref.WeakSet[_Map]" = weakref.WeakSet()
_bus_handler: object = None  # C keeps only its address


class _Map:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.path, self.size = path, os.fstat(file.fileno()).st_size
            address = _libc.mmap(None, self.size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if address == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Or Linux promotes each page that was read, under a lock that all workers wait for.
        _libc.madvise(address, self.size, mmap.MADV_SEQUENTIAL)
        weakref.finalize(self, _libc.munmap, address, self.size).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (self.size,),
            "typestr": "|u1",
        }


def map_file(path: Path) -> object:
    """The file's bytes, for `numpy.asarray`: read-only, and mapped as long as any view lives."""
    mapped = _Map(path)
    _maps.add(mapped)
    return mapped


def cut_short() -> str | None:
    """Names a file that has shrunk since it was mapped. Reading what it lost is a bus error."""
    for mapped in list(_maps):
        with suppress(OSError):
            if mapped.path.stat().st_size < mapped.size:
                return f"{mapped.path}: it was cut short while it was being read"
    return None


def on_bus_error(report: Callable[[str], object]) -> None:
    """Report why, and exit, once a thread reads a mapped file past its end or from a bad disk."""
    global _bus_handler
    first_fault = threading.Lock()

    def handle(_: int) -> None:
        first_fault.acquire()
        try:
            report(cut_short() or _OTHER_BUS_ERROR)
        finally:
            os._exit(2)

    # Python's own handlers wait for the faulting instruction to finish, which it never does.
    _bus_handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(handle)
    _libc.signal(int(signal.SIGBUS), _bus_handler)
