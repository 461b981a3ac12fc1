"""Runs numbered jobs in forked processes, which share no interpreter lock.

A child inherits the jobs, so only their results are pickled. The standard pools are no use here:
they refuse to start in a daemon, flush streams that another thread may have locked at the fork,
and cannot be stopped in mid-job.
"""

import gc
import os
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn, TypeVar, cast

from repack.errors import CheckpointError, RepackError, WorkerError
from repack.mapping import cut_short, on_bus_error

Result = TypeVar("Result")


def run_forked(
    job: Callable[[int], Result], count: int, processes: int
) -> Iterator[tuple[int, Result]]:
    """Each number below `count` with its result, as it ends. Closing this stops the children."""
    children: dict[Connection, int] = {}
    waiting = iter(range(count))
    running: dict[Connection, int] = {}

    def hand_out(pipe: Connection) -> None:
        if (number := next(waiting, None)) is not None:
            running[pipe] = number
            pipe.send(number)

    try:
        for _ in range(processes):
            ours, theirs = Pipe()
            if (child := os.fork()) == 0:
                _serve(job, theirs, [ours, *children])
            children[ours] = child
            theirs.close()
            hand_out(ours)
        while running:
            for pipe in cast(list[Connection], wait(running)):
                number = running.pop(pipe)
                try:
                    result, error = pipe.recv()
                    if error is None:
                        hand_out(pipe)
                except (EOFError, ConnectionError):
                    error = WorkerError("A worker process was killed, as when memory runs out.")
                if error:
                    raise error
                yield number, result
    finally:
        for child in children.values():
            os.kill(child, signal.SIGKILL)
        for pipe, child in children.items():
            os.waitpid(child, 0)
            pipe.close()


def _serve(
    job: Callable[[int], object], pipe: Connection, others: Iterable[Connection]
) -> NoReturn:
    """Ends when its pipe closes, so it cannot outlive a killed parent by more than one job."""
    try:
        for other in others:
            other.close()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)  # the parent hears these too, and tidies up
        on_bus_error(lambda cause: pipe.send((None, CheckpointError(cause))))
        gc.freeze()  # tracing inherited objects would copy their pages
        while True:
            pipe.send(_outcome(job, pipe.recv()))
    finally:
        os._exit(0)


def _outcome(job: Callable[[int], object], number: int) -> tuple[object, Exception | None]:
    try:
        return job(number), None
    except RepackError as error:
        return None, error
    except Exception as error:
        error.add_note(traceback.format_exc())
        return None, CheckpointError(cause) if (cause := cut_short()) else error
