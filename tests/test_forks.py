"""Work in forked processes: what comes back, and what is left when something gives way."""

import os
import signal
import time

import numpy as np
import psutil
import pytest

import repack
from repack import workers
from repack.errors import CheckpointError, WorkerError
from repack.forks import run_forked
from repack.mapping import map_file
from tests.support.files import fingerprint
from tests.support.synthetic import llama, write_checkpoint


@pytest.fixture(autouse=True)
def no_child_is_left():
    before = psutil.Process().children()
    yield
    assert set(psutil.Process().children()) <= set(before)


def test_jobs_are_shared_out_and_need_not_pickle():
    results = dict(run_forked(lambda number: (number * 2, os.getpid()), 9, 3))
    assert [results[number][0] for number in range(9)] == list(range(0, 18, 2))
    assert len({pid for _, pid in results.values()} - {os.getpid()}) == 3


def test_an_error_comes_back_and_stops_the_others():
    with pytest.raises(ZeroDivisionError):
        list(run_forked(lambda number: time.sleep(3600 / number), 2, 2))


def test_a_killed_worker_is_an_error():
    with pytest.raises(WorkerError, match="killed"):
        list(run_forked(lambda number: os.kill(os.getpid(), signal.SIGKILL), 4, 2))


def test_a_file_that_shrinks_under_a_worker_is_named(tmp_path):
    (path := tmp_path / "shard").write_bytes(bytes(1 << 16))

    def read_past_the_end(number):
        data = np.asarray(map_file(path))
        os.truncate(path, 0)
        return data.sum()

    with pytest.raises(CheckpointError, match="shard: it was cut short"):
        list(run_forked(read_past_the_end, 1, 1))


@pytest.mark.parametrize("options", [{"tp": 4, "gpu": "a100"}, {"format": "dense"}])
def test_processes_write_the_bytes_of_one(options, tmp_path, monkeypatch):
    source = write_checkpoint(tmp_path / "source", llama(intermediate_size=384), "awq")
    repack.fix(source, tmp_path / "one", **options)
    monkeypatch.setattr(workers, "BATCH_ITEMS", 2)
    monkeypatch.setattr(workers, "_core_count", lambda: 3)
    repack.fix(source, tmp_path / "many", **options)
    assert fingerprint(tmp_path / "many") == fingerprint(tmp_path / "one")
