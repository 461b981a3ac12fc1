"""Runs independent tasks on local processes or a Dask cluster, and reports their progress."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from repack.cluster import Cluster

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[str, int, int], None]
"""Told the name of a piece of long work, how much of it is done, and its total."""

BATCH_BYTES = 64 << 20
BATCH_ITEMS = 512


def no_progress(label: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Workers:
    progress: Progress = no_progress
    cluster: "Cluster | None" = None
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
        return self.run_batched(label, partial(_run_each, task), items, nbytes)

    def run_batched(
        self,
        label: str,
        task: Callable[[list[Item]], list[Result]],
        items: Iterable[Item],
        nbytes: Callable[[Item], int],
    ) -> list[Result]:
        """As `run`, for a task that takes consecutive items together. Its results are joined."""
        from concurrent.futures import ThreadPoolExecutor

        batches = list(_batches(items, nbytes))
        run_all = self.cluster.run if self.cluster else _run_here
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

    def require_visible(self, path: Path) -> None:
        if self.cluster:
            self.cluster.require_visible(path)


@contextmanager
def start_workers(
    scheduler: str | None = None,
    progress: Progress = no_progress,
    meanwhile: Callable[[], object] | None = None,
) -> Iterator[Workers]:
    if scheduler is None:
        yield Workers(progress, meanwhile=meanwhile)
    else:
        from repack.cluster import connect

        with connect(scheduler) as cluster:
            yield Workers(progress, cluster, meanwhile)


def _run_here(
    task: Callable[[Item], Result], items: Sequence[Item]
) -> Generator[tuple[int, Result]]:
    if (processes := min(_core_count(), len(items))) > 1:
        from repack.forks import run_forked

        yield from run_forked(lambda number: task(items[number]), len(items), processes)
    else:
        yield from enumerate(map(task, items))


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


def _run_each(task: Callable[[Item], Result], batch: Sequence[Item]) -> list[Result]:
    return [task(item) for item in batch]
