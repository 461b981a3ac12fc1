"""Times repack and its peers in turn, as whole processes, and prints Markdown tables.

Run it from the repository's root: python -m benchmarks.speed [--only WORD ...]
"""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from itertools import groupby
from pathlib import Path

from benchmarks.jobs import GROUPS, Job
from benchmarks.process import CommandError, Run, compile_repack, run_process
from repack import wording

ROOT = Path(__file__).parents[1]
INTERFACES = ("CLI", "API")
FLOORS = ("cat", "cp")
PEERS = {
    "cat": "cat {source}/*.safetensors > /dev/null",
    "cp": "cp -r {out} {copy} && sync",
    "convert AWQ": "{python} {root}/benchmarks/peers.py awq {source} {copy}",
    "dequantize FP8": "{python} {root}/benchmarks/peers.py fp8 {source} {copy}",
    "vLLM": "mkdir {copy} && cp {source}/config.json {copy} && "
    "echo '{{\"path\": \"'{copy}'\"}}' | "
    "{vllm} {root}/repack/engines/oracle/child.py vllm sm_80 80",
}


class Desk:
    """Runs commands on one source, each on a warm cache and with nothing left to flush."""

    def __init__(self, source: Path, vllm: str | None) -> None:
        self.source = source
        self.out, self.copy = source.with_suffix(".out"), source.with_suffix(".copy")
        words = vars(self) | {"python": sys.executable, "root": ROOT, "vllm": vllm}
        self._words = {key: shlex.quote(str(word)) for key, word in words.items()}

    def ours(self, job: Job, interface: str, *, watches_memory: bool = False) -> Run:
        self._settle(job, self.source, self.out)
        command = job.through(interface, self.source, self.out)
        return run_process(*command, watches_memory=watches_memory)

    def peer(self, job: Job, name: str) -> Run:
        self._settle(job, self.out if name == "cp" else self.source, self.copy)
        return run_process("sh", "-c", PEERS[name].format(**self._words), watches_memory=False)

    def _settle(self, job: Job, read: Path, written: Path) -> None:
        os.sync()
        if job.source.values:
            run_process("sh", "-c", PEERS["cat"].format(source=shlex.quote(str(read))))
        # Last of all, as a virtual machine writes several times faster to memory just freed.
        shutil.rmtree(written, ignore_errors=True)


def row(job: Job, large: Desk, small: Desk, arguments: argparse.Namespace) -> str:
    peers = [name for name in job.peers if name != "vLLM" or arguments.vllm]
    little = min(small.ours(job, "CLI").seconds for _ in range(2))  # the first may compile
    times: dict[str, list[float]] = {name: [] for name in (*INTERFACES, *peers)}
    watched = large.ours(job, "API", watches_memory=True)  # watching slows it
    for _ in range(arguments.repeat):
        for interface in INTERFACES:
            times[interface].append(large.ours(job, interface).seconds)
        for name in peers:
            times[name].append(large.peer(job, name).seconds)
    ours, api = (min(times[interface]) for interface in INTERFACES)
    folder = large.out if job.command == "fix" else large.source
    cells = [
        str(job),
        wording.size(sum(path.stat().st_size for path in folder.iterdir())),
        *(f"{seconds:.2f} s" for seconds in (ours, api, little)),
        wording.size(watched.anonymous),
        "; ".join(against(name, min(times[name]), ours) for name in peers),
    ]
    return f"| {' | '.join(cells)} |"


def against(peer: str, theirs: float, ours: float) -> str:
    ratio = f"{ours / theirs:.2f}x" if peer in FLOORS else f"{theirs / ours:.1f}x faster"
    return f"{peer} {theirs:.2f} s: {ratio}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="words of a group or a job")
    parser.add_argument("--repeat", type=int, default=2, help="the best run counts")
    parser.add_argument("--share", type=float, default=1, help="of the usual number of layers")
    parser.add_argument("--vllm", help="the Python of the environment that has vLLM")
    arguments = parser.parse_args()
    compile_repack()
    status = 0
    for title, all_jobs in GROUPS.items():
        jobs = [job for job in all_jobs() if any(w in f"{title} {job}" for w in arguments.only)]
        if jobs:
            print(f"\n## {title}\n\n| Job | Size | CLI | API | Small | Memory | Against |")
            print("|---|---|---|---|---|---|---|")
        for source, members in groupby(jobs, key=lambda job: job.source):
            with tempfile.TemporaryDirectory() as scratch:
                folders = source.write(Path(scratch), arguments.share)
                small, large = (Desk(folder, arguments.vllm) for folder in folders)
                for job in members:
                    try:
                        print(row(job, large, small, arguments), flush=True)
                    except CommandError as error:  # the other rows are still worth having
                        print(f"| {job} | failed |\n{error}", flush=True)
                        status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
