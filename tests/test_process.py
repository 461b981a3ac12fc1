"""The command in a process of its own, when the system around it gives way."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import repack
from tests.support.editing import copy_checkpoint
from tests.support.paths import CHECKPOINTS
from tests.support.synthetic import llama, write_checkpoint

REPACK = (sys.executable, "-m", "repack")
CHECK = (*REPACK, "check", CHECKPOINTS / "ct-w4a16-g128-sym", "--depth", "headers")

# Runs the command, and empties the source's weight file once the output has been begun.
CUTTING = """
import os, sys
from repack.cli import main
real = os.pwrite
def cutting(*arguments):
    os.truncate(sys.argv[2] + "/model.safetensors", 0)
    return real(*arguments) if os.environ["WRITES"] else len(arguments[1])
os.pwrite = cutting
main()
"""


@pytest.mark.parametrize("writes", ["", "yes"], ids=["seen by a read", "seen by a write"])
def test_a_source_that_is_cut_short_is_named_and_nothing_is_left(tmp_path, writes):
    source = copy_checkpoint("gptq-v1-w4-g128", tmp_path / "source")
    command = [sys.executable, "-c", CUTTING, "fix", source, tmp_path / "out", "--tp", "2"]
    environment = os.environ | {"WRITES": writes}
    child = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert child.returncode == 2
    assert "model.safetensors: it was cut short" in " ".join(child.stderr.split())
    assert list(tmp_path.iterdir()) == [source]


def test_there_may_be_more_shards_than_descriptors(tmp_path):
    source = write_checkpoint(tmp_path / "source", llama(num_hidden_layers=12), "gptq")
    repack.fix(source, tmp_path / "shards", max_shard_size="1kB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 100
    subprocess.run(
        [*REPACK, "fix", tmp_path / "shards", tmp_path / "out", "--max-shard-size", "1kB"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)),
        check=True,
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs Linux")
@pytest.mark.parametrize("command", [CHECK, (*CHECK, "--json"), (*REPACK, "--help")])
def test_a_full_disk_under_stdout_is_an_error(command):
    with Path("/dev/full").open("w") as full:
        child = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert child.returncode == 2
    [message] = child.stderr.splitlines()
    assert "No space left" in message


@pytest.mark.parametrize(("flags", "status"), [(["--json"], 0), ([], 0), (["--tp", "7"], 1)])
def test_a_closed_pipe_leaves_the_exit_status_alone(flags, status):
    reader, writer = os.pipe()
    os.close(reader)
    child = subprocess.run([*CHECK, *flags], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (child.returncode, child.stderr) == (status, b"")
