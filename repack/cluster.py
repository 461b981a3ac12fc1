"""Runs tasks on a Dask cluster, and says what went wrong when it fails."""

import queue
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from repack.errors import ClusterError, MissingExtraError, UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")

CONNECT_SECONDS = 10
POLL_SECONDS = 1
RESTART_SECONDS = 20

_NO_SCHEDULER = "--scheduler: the connection to the Dask scheduler was lost."


@dataclass(frozen=True)
class Cluster:
    client: Any

    def run(
        self, task: Callable[[Item], Result], items: Sequence[Item]
    ) -> Generator[tuple[int, Result]]:
        """Each item's number with its result, as it ends."""
        executor = self.client.get_executor(pure=False)
        futures: dict[Future[Result], int] = {}
        finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
        try:
            with self._naming_outages():
                for number, item in enumerate(items):
                    future = executor.submit(task, item)
                    futures[future] = number
                    future.add_done_callback(finished.put)
                for _ in items:
                    future = self._next(finished)
                    yield futures[future], future.result()
        finally:
            for future in futures:
                future.cancel()

    def require_visible(self, path: Path) -> None:
        """Refuse a cluster that does not share this machine's view of `path`."""
        with self._naming_outages():
            blind = [worker for worker, seen in self.client.run(path.exists).items() if not seen]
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
                if self.client.status != "running":
                    raise ClusterError(_NO_SCHEDULER) from None
            try:
                self.client.wait_for_workers(1, timeout=RESTART_SECONDS)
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
            if is_cut_off or self.client.status != "running":
                raise ClusterError(_NO_SCHEDULER) from None
            raise


@contextmanager
def connect(scheduler: str) -> Iterator[Cluster]:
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
    with client:
        yield Cluster(client)
