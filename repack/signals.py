"""Makes the command end tidily on a signal: with a message, and with no half-written output."""

import os
import signal

from repack.mapping import on_bus_error


def handle_signals() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    on_bus_error(_tidy_up)


def _tidy_up(cause: str) -> None:
    from repack.checkpoint.staging import remove_unfinished

    remove_unfinished()
    os.write(2, os.fsencode(f"error: {cause}\n"))
