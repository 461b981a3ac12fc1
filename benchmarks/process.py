"""Runs a command as a whole process, and measures it."""

import compileall
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import repack

POLL_SECONDS = 0.1


class CommandError(Exception):
    pass


@dataclass
class Run:
    seconds: float = 0
    anonymous: int = 0
    """Summed over its processes, so what they share counts more than once."""

    gpu: int = 0
    output: str = ""

    def __str__(self) -> str:
        on_gpu = f", {self.gpu / 1e9:.2f} GB of GPU memory" if self.gpu else ""
        return f"{self.seconds:.1f} s, {self.anonymous / 1e9:.2f} GB{on_gpu}"


def run_process(
    *command: object,
    statuses: tuple[int, ...] = (0,),
    watches_memory: bool = True,
    gpu_bytes: Callable[[], int] = int,
) -> Run:
    """Raises CommandError if the command exits with another status."""
    run, is_over = Run(), threading.Event()

    def watch() -> None:
        while watches_memory and not is_over.wait(POLL_SECONDS):
            with suppress(psutil.Error):
                uses = [each.memory_info() for each in (process, *process.children())]
                run.anonymous = max(run.anonymous, sum(use.rss - use.shared for use in uses))
            run.gpu = max(run.gpu, gpu_bytes())

    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=log)
        threading.Thread(target=watch).start()
        try:
            status = process.wait()
        finally:
            is_over.set()
        run.seconds = time.perf_counter() - start
        output.seek(0), log.seek(0)
        run.output, errors = output.read(), log.read()
        if status not in statuses or (status and not run.output):
            raise CommandError(f"{command} failed:\n{run.output[-2000:]}\n{errors[-3000:]}")
    return run


def run_python(*arguments: object, **options: object) -> Run:
    return run_process(sys.executable, *arguments, **options)


def compile_repack() -> None:
    """As installing it does, so that no run is timed compiling its source."""
    compileall.compile_dir(Path(repack.__file__).parent, quiet=1)
