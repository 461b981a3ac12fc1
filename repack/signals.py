"""Makes the command end tidily on a signal: with a message, and with no half-written output."""

import ctypes
import os
import signal
import threading

_first_fault = threading.Lock()


def handle_signals() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    # Python's own handlers wait for the faulting instruction to finish, which it never does.
    ctypes.CDLL(None).signal(int(signal.SIGBUS), _BUS_HANDLER)


def _on_bus_error(_: int) -> None:
    """Runs in the thread that read a mapped file past its end, or from a failing disk."""
    _first_fault.acquire()
    try:
        from repack.checkpoint.mapping import cut_short
        from repack.checkpoint.staging import remove_unfinished

        cause = cut_short() or "a weight file changed while it was being read, or its disk failed"
        remove_unfinished()
        os.write(2, os.fsencode(f"error: {cause}\n"))
    finally:
        os._exit(2)


_BUS_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_bus_error)
