"""Runs independent tasks on local processes or a Dask cluster, and reports their progress."""

import os
import queue
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from repack.errors import ClusterError, MissingExtraError, UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[str, int, int], None]
"""Told the name of a piece of long work, how much of it is done, and its total."""

BATCH_BYTES = 64 << 20
BATCH_ITEMS = 512
CONNECT_SECONDS = 10
POLL_SECONDS = 1
RESTART_SECONDS = 20

_NO_SCHEDULER = "--scheduler: the connection to the Dask scheduler was lost."


def no_progress(label: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Workers:
    progress: Progress = no_progress
    cluster: Any = None
    meanwhile: Callable[[], object] | None = None
    """What this process can do while it waits for the others. It may be called again."""

    def run(
        self,
        label: str,
        task: Callable[[Item], Result],
        items: Iterable[Item],
        nbytes: Callable[[Item], int],
    ) -> list[Result]:
        """`task` of every item, in order. It runs in other processes, so results must pickle.

        On a cluster the task and the items must too, and an item may run twice.
        """
        batches = list(_batches(items, nbytes))
        run_all = self._run_on_cluster if self.cluster else _run_here
        results: dict[int, list[Result]] = {}
        done, total = 0, sum(size for _, size in batches)
        finished = run_all(task, [batch for batch, _ in batches])
        with ThreadPoolExecutor(1) as aside, closing(finished):
            for number, batch_results in finished:
                if self.meanwhile and not results and len(batches) > 1:
                    aside.submit(self.meanwhile)  # only now, as a fork would copy its locks
                results[number] = batch_results
                done += batches[number][1]
                self.progress(label, done, total)
        return [result for number in sorted(results) for result in results[number]]

    def _run_on_cluster(
        self, task: Callable[[Item], Result], batches: list[list[Item]]
    ) -> Generator[tuple[int, list[Result]]]:
        executor = self.cluster.get_executor(pure=False)
        futures: dict[Future[list[Result]], int] = {}
        finished: queue.SimpleQueue[Future[list[Result]]] = queue.SimpleQueue()
        try:
            with self._naming_outages():
                for number, batch in enumerate(batches):
                    future = executor.submit(_run_batch, task, batch)
                    futures[future] = number
                    future.add_done_callback(finished.put)
                for _ in batches:
                    future = self._next(finished)
                    yield futures[future], future.result()
        finally:
            for future in futures:
                future.cancel()

    def require_visible(self, path: Path) -> None:
        """Refuse a cluster that does not share this machine's view of `path`."""
        if self.cluster is None:
            return
        with self._naming_outages():
            blind = [worker for worker, seen in self.cluster.run(path.exists).items() if not seen]
        if blind:
            raise UsageError(
                f"The Dask worker at {blind[0]} cannot see {path}. "
                "Every worker needs the same files at the same paths."
            )

    def _next(self, finished: "queue.SimpleQueue[Future[Result]]") -> Future[Result]:
        """Dask waits for ever for a worker to come back, so look at the cluster meanwhile."""
        while True:
            try:
                return finished.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if self.cluster.status != "running":
                    raise ClusterError(_NO_SCHEDULER) from None
            try:
                self.cluster.wait_for_workers(1, timeout=RESTART_SECONDS)
            except TimeoutError:
                raise ClusterError(
                    f"--scheduler: the Dask cluster has had no workers for {RESTART_SECONDS} s."
                ) from None

    @contextmanager
    def _naming_outages(self) -> Iterator[None]:
        from distributed import KilledWorker
        from distributed.comm import CommClosedError

        try:
            yield
        except KilledWorker:
            raise ClusterError(
                "--scheduler: Dask workers keep dying at one task. Their logs have the cause, "
                "such as too little memory or a file that was cut short."
            ) from None
        except Exception as error:
            is_cut_off = isinstance(error, CommClosedError | CancelledError)
            if is_cut_off or self.cluster.status != "running":
                raise ClusterError(_NO_SCHEDULER) from None
            raise


@contextmanager
def start_workers(
    scheduler: str | None = None,
    progress: Progress = no_progress,
    meanwhile: Callable[[], object] | None = None,
) -> Iterator[Workers]:
    if scheduler is None:
        yield Workers(progress, meanwhile=meanwhile)
    else:
        with _connect(scheduler) as client:
            yield Workers(progress, client, meanwhile)


def _connect(scheduler: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise MissingExtraError("--scheduler", "cluster") from None
    if not re.fullmatch(r"((tcp|tls)://)?[^/\s]+:\d{1,5}", scheduler):
        raise UsageError(f"--scheduler must be an address like tcp://host:8786, not {scheduler!r}")
    try:
        client = Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
        client.wait_for_workers(1, timeout=CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise UsageError(f"No Dask scheduler with workers at {scheduler}: {error}") from None
    return client


def _run_here(
    task: Callable[[Item], Result], batches: list[list[Item]]
) -> Generator[tuple[int, list[Result]]]:
    def run(number: int) -> list[Result]:
        return _run_batch(task, batches[number])

    if (processes := min(_core_count(), len(batches))) > 1:
        from repack.forks import run_forked

        yield from run_forked(run, len(batches), processes)
    else:
        yield from enumerate(map(run, range(len(batches))))


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _batches(
    items: Iterable[Item], nbytes: Callable[[Item], int]
) -> Iterator[tuple[list[Item], int]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += nbytes(item)
        if size >= BATCH_BYTES or len(batch) >= BATCH_ITEMS:
            yield batch, size
            batch, size = [], 0
    if batch:
        yield batch, size


def _run_batch(task: Callable[[Item], Result], batch: Sequence[Item]) -> list[Result]:
    return [task(item) for item in batch]
