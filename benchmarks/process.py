"""Runs a command as a whole process, and measures it."""

import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

POLL_SECONDS = 0.03


@dataclass
class Run:
    seconds: float = 0
    cpu_seconds: float = 0
    anonymous: int = 0
    resident: int = 0
    """Includes the pages of mapped files."""

    gpu: int = 0
    output: str = ""

    def __str__(self) -> str:
        return (
            f"{self.seconds:6.1f} s, {self.cpu_seconds:6.1f} s of CPU, "
            f"{self.anonymous / 1e9:.2f} GB anonymous, {self.resident / 1e9:.2f} GB resident"
        ) + (f", {self.gpu / 1e9:.2f} GB of GPU memory" if self.gpu else "")


def run_process(
    *command: object, statuses: tuple[int, ...] = (0,), gpu_bytes: Callable[[], int] = int
) -> Run:
    """Stops the benchmark if the command exits with another status."""
    run, is_over = Run(), threading.Event()

    def watch() -> None:
        while not is_over.wait(POLL_SECONDS):
            with suppress(psutil.Error):
                memory = process.memory_info()
                run.anonymous = max(run.anonymous, memory.rss - memory.shared)
                run.resident = max(run.resident, memory.rss)
                run.cpu_seconds = sum(process.cpu_times()[:2])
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
            raise SystemExit(f"{command} failed:\n{run.output[-2000:]}\n{errors[-3000:]}")
    return run


def run_python(*arguments: object, **options: object) -> Run:
    return run_process(sys.executable, *arguments, **options)
