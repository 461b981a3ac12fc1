"""The same work on a real Dask scheduler with two worker processes, on the loopback address."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Client, LocalCluster

import repack
from repack import workers
from tests.support.files import fingerprint
from tests.support.synthetic import llama, write_checkpoint

OPTIONS = {"tp": 4, "gpu": "a100", "format": "compressed-tensors", "max_shard_size": "1MB"}


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    config = llama(num_hidden_layers=12, intermediate_size=384)
    return write_checkpoint(tmp_path_factory.mktemp("cluster") / "source", config, "gptq")


@pytest.mark.parametrize("kill_a_worker", [False, True])
def test_a_cluster_writes_the_bytes_of_a_local_run(
    cluster, source, tmp_path, monkeypatch, kill_a_worker
):
    monkeypatch.setattr(workers, "BATCH_ITEMS", 2)
    with Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2)
        victims = list(client.run(os.getpid).values())[: int(kill_a_worker)]

    def progress(label, done, total):
        if label == "Writing" and victims:
            assert done < total
            os.kill(victims.pop(), signal.SIGKILL)

    address = cluster.scheduler_address
    repack.fix(source, tmp_path / "cluster", scheduler=address, progress=progress, **OPTIONS)
    repack.fix(source, tmp_path / "local", **OPTIONS)
    assert not victims
    assert fingerprint(tmp_path / "cluster") == fingerprint(tmp_path / "local")


def test_a_worker_that_cannot_see_the_files_is_named(cluster):
    only_here = f"/proc/self/task/{os.getpid()}"
    with (
        workers.start_workers(cluster.scheduler_address) as pool,
        pytest.raises(repack.UsageError, match=r"worker at tcp://127\.0\.0\.1:\d+ cannot see"),
    ):
        pool.require_visible(Path(only_here))


def test_results_keep_their_order_and_progress_reaches_the_total():
    seen = []
    with workers.start_workers(progress=lambda *update: seen.append(update)) as pool:
        assert pool.run("Counting", abs, range(-5, 0), lambda _: workers.BATCH_BYTES) == [
            5,
            4,
            3,
            2,
            1,
        ]
    assert seen[-1] == ("Counting", 5 * workers.BATCH_BYTES, 5 * workers.BATCH_BYTES)


@pytest.mark.parametrize("lost", ["workers", "scheduler"])
def test_a_cluster_that_dies_is_an_error_and_leaves_nothing(source, tmp_path, monkeypatch, lost):
    monkeypatch.setattr(workers, "BATCH_ITEMS", 2)
    monkeypatch.setattr("repack.cluster.RESTART_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, local = f"tcp://127.0.0.1:{port}", ["--host", "127.0.0.1", "--no-dashboard"]
    local += ["--dashboard-address", "127.0.0.1:0"]
    commands = {
        "scheduler": ["distributed.cli.dask_scheduler", "--port", str(port)],
        "workers": ["distributed.cli.dask_worker", address, "--no-nanny", "--nthreads", "1"],
    }
    processes = {
        name: subprocess.Popen([sys.executable, "-m", *command, *local])
        for name, command in commands.items()
    }

    def progress(label, done, total):
        if label == "Writing":
            processes[lost].kill()

    monkeypatch.setattr("repack.cluster.CONNECT_SECONDS", 60)
    try:
        with pytest.raises(repack.ClusterError, match=f"Dask .*{lost}"):
            repack.fix(source, tmp_path / "out", scheduler=address, progress=progress, **OPTIONS)
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
    assert list(tmp_path.iterdir()) == []
