"""Times jobs on two cores and on all of them. It needs 16 cores and 100 GB to be of use.

From the repository's root, with files in memory: TMPDIR=/dev/shm python -m benchmarks.scaling
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.jobs import Job, Source, fix, scan, wide
from benchmarks.process import compile_repack, run_process
from repack import wording

JOBS = [
    scan(wide("fp8", 320)),
    scan(Source("30B-wide-MoE", "w4a16", 192)),
    fix(wide("awq", 256), format="compressed-tensors"),
    fix(wide("fp8-block", 80), format="dense"),
    fix(wide("gptq-act-order", 64), allow_lossy=True),
]


def row(job: Job, source: Path, out: Path, cores: list[int]) -> str:
    runs = []
    for allowed in (cores, cores[:2], cores):  # the first compiles, and warms the memory
        shutil.rmtree(out, ignore_errors=True)
        command = job.through("CLI", source, out)
        runs.append(run_process(*pinned(allowed), *command, watches_memory=not runs))
    size = wording.size(sum(path.stat().st_size for path in source.iterdir()))
    few, many = (run.seconds for run in runs[1:])
    times = f"{few:.2f} s | {many:.2f} s | {few / many:.1f}x | {wording.size(runs[0].anonymous)}"
    return f"| {job} | {size} | {times} | {plain_gain(source, cores)} |"


def plain_gain(source: Path, cores: list[int]) -> str:
    """What the machine gives `cat`, with a process for each core."""
    script = 'ls "$0"/*.safetensors | xargs -P "$1" -n 1 cat > /dev/null'
    commands = (
        (*pinned(each), "sh", "-c", script, source, len(each)) for each in (cores[:2], cores)
    )
    few, many = (run_process(*command, watches_memory=False).seconds for command in commands)
    return f"{many:.2f} s, {few / many:.1f}x"


def pinned(cores: list[int]) -> tuple[str, ...]:
    return "taskset", "-c", ",".join(map(str, cores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="words of a job")
    parser.add_argument("--share", type=float, default=1, help="of the usual number of layers")
    arguments = parser.parse_args()
    compile_repack()
    cores = sorted(os.sched_getaffinity(0))
    print(f"| Job | Size | 2 cores | {len(cores)} cores | Gain | Memory | `cat` |")
    print("|---|---|---|---|---|---|---|")
    for job in (job for job in JOBS if any(word in str(job) for word in arguments.only)):
        with tempfile.TemporaryDirectory() as scratch:
            _, source = job.source.write(Path(scratch), arguments.share)
            print(row(job, source, Path(scratch, "out"), cores), flush=True)


if __name__ == "__main__":
    main()
