"""What `fix` promises about its source and its output folder."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import repack
from tests.support.editing import copy_checkpoint
from tests.support.files import fingerprint
from tests.support.paths import CHECKPOINTS

NAME = "gptq-v1-w4-g128"
OPTIONS = {"tp": 2, "gpu": "a100"}

# Runs the command, and signals itself on the nth call of a function of `os`.
SIGNALLED = """
import itertools, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
from repack.cli import main
function, nth, number = sys.argv.pop(1), int(sys.argv.pop(1)), int(sys.argv.pop(1))
real, calls = getattr(os, function), itertools.count(1)
def signalling(*arguments):
    if next(calls) == nth:
        os.kill(os.getpid(), number)
    return real(*arguments)
setattr(os, function, signalling)
main()
"""


@pytest.fixture
def source(tmp_path):
    folder = copy_checkpoint(NAME, tmp_path / NAME)
    before = fingerprint(folder)
    yield folder
    assert fingerprint(folder).items() >= before.items()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("function", "nth", "number"),
    [
        ("pwrite", 1, signal.SIGKILL),
        ("pwrite", 9, signal.SIGKILL),
        ("fsync", 1, signal.SIGKILL),
        ("rename", 1, signal.SIGKILL),
        ("pwrite", 9, signal.SIGINT),
        ("fsync", 1, signal.SIGINT),
        ("pwrite", 9, signal.SIGTERM),
        ("pwrite", 9, signal.SIGHUP),
    ],
)
def test_a_signal_leaves_no_output_and_a_rerun_succeeds(source, tmp_path, function, nth, number):
    out = tmp_path / "out"
    arguments = [function, str(nth), str(int(number)), "fix", source, out, "--tp", "2"]
    arguments += ["--max-shard-size", "1kB"]  # neighbours in one shard share a write
    child = subprocess.run([sys.executable, "-c", SIGNALLED, *arguments], capture_output=True)
    assert child.returncode == (-number if number == signal.SIGKILL else 130)
    assert b"Traceback" not in child.stderr
    assert not out.exists()
    assert number == signal.SIGKILL or names_in(tmp_path) == [NAME]
    repack.fix(source, out, **OPTIONS)
    assert names_in(tmp_path) == [NAME, "out"]


@pytest.mark.parametrize("function", ["pwrite", "fsync"])
def test_a_disk_that_fills_up_leaves_nothing(source, tmp_path, monkeypatch, function):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, function, full)
    with pytest.raises(repack.OutputError, match="No space left"):
        repack.fix(source, tmp_path / "out", **OPTIONS)
    assert names_in(tmp_path) == [NAME]


def test_free_space_is_checked_first(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(repack.OutputError, match=r"it needs 1\.\d MB, and its disk has 1\.0 kB"):
        repack.fix(source, tmp_path / "out")


@pytest.mark.parametrize("out", [NAME, f"{NAME}/inner", "link/inner", "taken"])
def test_an_unsafe_output_is_refused(source, tmp_path, out):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "taken").mkdir()
    with pytest.raises(repack.UsageError, match=r"inside|exists already"):
        repack.fix(source, tmp_path / out)


def test_the_same_input_gives_the_same_bytes_and_the_receipt_holds_no_path(source, tmp_path):
    repack.fix(source, tmp_path / "one", **OPTIONS)
    repack.fix(copy_checkpoint(NAME, tmp_path / "elsewhere"), tmp_path / "two", **OPTIONS)
    assert fingerprint(tmp_path / "one") == fingerprint(tmp_path / "two")
    receipt = json.loads((tmp_path / "one" / "repack.json").read_text())
    assert receipt["schema"] == 1
    assert receipt["proof"]["identical"] == receipt["proof"]["compared"] == 11
    assert "groups of 64" in receipt["steps"][0]["text"]


def test_a_lossy_step_stays_on_record_through_later_fixes(tmp_path):
    repack.fix(CHECKPOINTS / "gptq-v1-w4-desc-act", tmp_path / "one", allow_lossy=True)
    repack.fix(tmp_path / "one", tmp_path / "two", tp=4)
    (earlier,) = json.loads((tmp_path / "two" / "repack.json").read_text())["earlier"]
    assert "lossy" in [step["kind"] for step in earlier["steps"]]


def test_side_files_are_carried_and_stale_ones_are_not(source, tmp_path):
    (tmp_path / "secret").write_text("key")
    (source / "docs").mkdir()
    for name in ("docs/card.md", "pytorch_model.bin", ".env"):
        (source / name).write_text(name)
    (source / "link.txt").symlink_to(tmp_path / "secret")
    result = repack.fix(source, tmp_path / "out", format="compressed-tensors")
    written = fingerprint(tmp_path / "out")
    assert written["tokenizer.json"] == fingerprint(source)["tokenizer.json"]
    assert written.keys() >= {"docs/card.md", "pytorch_model.bin"}
    assert result.outcome.left_behind == ["link.txt", "quantize_config.json"]
    assert not written.keys() & {".env", *result.outcome.left_behind}


def test_shards_keep_to_their_size(source, tmp_path):
    repack.fix(source, tmp_path / "out", max_shard_size="150kB")
    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("model-*-of-*.safetensors")]
    assert len(sizes) > 2
    assert max(sizes) < 155_000


def test_a_dry_run_writes_nothing_and_plans_the_same(source, tmp_path):
    dry = repack.fix(source, tmp_path / "out", dry_run=True, **OPTIONS)
    assert names_in(tmp_path) == [NAME]
    assert dry.steps == repack.fix(source, tmp_path / "out", **OPTIONS).steps != []
