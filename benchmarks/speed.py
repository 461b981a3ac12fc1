"""Times repack and its peers in turn, as whole processes, and prints a Markdown table.

Run it from the repository's root: python -m benchmarks.speed [--only WORD ...]
"""

import argparse
import os
import shlex
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from benchmarks.models import GEOMETRIES, write_layers
from benchmarks.process import Run, run_process
from repack import wording

ROOT = Path(__file__).parents[1]
SLOW_PEER_SECONDS = 20  # a peer that takes longer is run once
PEERS = {
    "cat": "cat {source}/*.safetensors > /dev/null",
    "torch script": "{python} {root}/benchmarks/peers.py scan {source}",
    "cp + sync": "cp -r {source} {out} && sync",
    "convert_checkpoint": "{python} {root}/benchmarks/peers.py convert {source} {out}",
    "vLLM on meta": "mkdir {out} && cp {source}/config.json {out} && "
    "{vllm} {root}/tools/vllm_oracle.py {out}",
}


@dataclass(frozen=True)
class Source:
    geometry: str
    scheme: str
    layers: int
    """At the large size. The small one has a tenth as many."""

    values: bool = True


@dataclass(frozen=True)
class Job:
    source: Source
    command: str
    options: dict = field(default_factory=dict)
    peers: tuple[str, ...] = ()

    def __str__(self) -> str:
        command = shlex.join([self.command, *self.flags()])
        return f"`{command}`, {self.source.geometry} {self.source.scheme}"

    def flags(self) -> list[str]:
        pairs = ((f"--{key.replace('_', '-')}", value) for key, value in self.options.items())
        return [str(word) for pair in pairs for word in pair if word is not True]

    def through(self, interface: str, source: Path, out: Path) -> list[object]:
        paths = [
            str(path)
            for path in {"fix": (source, out), "diff": (source, source)}.get(self.command, [source])
        ]
        if interface == "CLI":
            return [sys.executable, "-m", "repack", self.command, *paths, *self.flags()]
        call = f"print(repack.{self.command}(*{paths!r}, **{self.options!r}).to_json())"
        return [sys.executable, "-c", f"import repack; {call}"]


def all_jobs() -> list[Job]:
    def scan(source: Source, *more_peers: str) -> Job:
        return Job(source, "check", {"depth": "weights"}, ("cat", *more_peers))

    def fix(source: Source, *more_peers: str, **options: object) -> Job:
        return Job(source, "fix", options, ("cp + sync", *more_peers))

    jobs = []
    for source in (Source("70B", "w4a16", 80, False), Source("MoE", "w4a16", 94, False)):
        options = {"depth": "headers", "gpu": "a100"}
        jobs += [Job(source, "check", options, ("vLLM on meta",)), Job(source, "inspect")]
    whole, moe = Source("8B", "w4a16", 32), Source("narrow-MoE", "w4a16", 90)
    jobs += [
        scan(whole, "torch script"),
        Job(whole, "diff", peers=("cat",)),
        fix(whole, format="gptq"),
    ]
    for source in (moe, Source("30B-wide-MoE", "w4a16", 20)):
        jobs += [scan(source), fix(source, tp=4, gpu="a100")]
    for scheme in ("w4a16", "gptq", "awq"):
        source = Source("72B-wide", scheme, 10)
        jobs += [scan(source), fix(source, tp=8, gpu="a100")]
    fp8, heads = Source("8B-wide", "fp8", 20), Source("7B-wide", "fp8-block", 20)
    jobs += [
        scan(fp8, "torch script"),
        fix(fp8, scales="channel"),
        scan(heads),
        fix(heads, tp=8, gpu="h100"),
    ]
    layers = {"dense": 10, "dense 2:4": 10, "w4a16 2:4": 40, "nvfp4": 40, "w8a8": 20}
    jobs += [scan(Source("8B-wide", *kind)) for kind in layers.items()]
    awq, gptq, packed = (Source("8B-wide", scheme, 10) for scheme in ("awq", "gptq", "w4a16"))
    return [
        *jobs,
        fix(awq, "convert_checkpoint", format="compressed-tensors"),
        fix(gptq, format="compressed-tensors"),
        fix(packed, format="awq"),
        fix(packed, format="dense"),
        fix(Source("8B-wide", "gptq-act-order", 10), allow_lossy=True),
    ]


def evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(job: Job, source: Path, arguments: argparse.Namespace) -> dict[str, list[Run]]:
    out = source.with_name("out")
    commands = {interface: job.through(interface, source, out) for interface in ("CLI", "API")}
    words = {
        "source": source,
        "out": out,
        "python": sys.executable,
        "root": ROOT,
        "vllm": arguments.vllm,
    }
    quoted = {key: shlex.quote(str(word)) for key, word in words.items()}
    for peer in job.peers:
        if (
            not (arguments.vllm is None and "{vllm}" in PEERS[peer])
            and peer not in arguments.without
        ):
            commands[peer] = ["sh", "-c", PEERS[peer].format(**quoted)]
    runs = {name: [] for name in commands}
    for _ in range(arguments.repeat):
        for name, command in commands.items():
            if name in job.peers and runs[name] and runs[name][0].seconds > SLOW_PEER_SECONDS:
                continue
            os.sync()
            if arguments.cold:
                evict(source)
            elif job.source.values:
                run_process("sh", "-c", PEERS["cat"].format(**quoted))
            runs[name].append(run_process(*command))
            shutil.rmtree(out, ignore_errors=True)
    return runs


def ratio(ours: float, theirs: float) -> str:
    return f"{theirs / ours:.1f}x faster" if theirs > ours else f"{ours / theirs:.1f}x its time"


def row(job: Job, source: Path, runs: dict[str, list[Run]]) -> str:
    seconds = {name: statistics.median(run.seconds for run in each) for name, each in runs.items()}
    ours, api = seconds.pop("CLI"), seconds.pop("API")
    peers = "; ".join(
        f"{name} {time:.2f} s ({ratio(ours, time)})" for name, time in seconds.items()
    )
    size = wording.size(sum(path.stat().st_size for path in source.iterdir()))
    memory = wording.size(max(run.anonymous for run in runs["CLI"] + runs["API"]))
    return f"| {job} | {size} | {ours:.2f} s | {api:.2f} s | {memory} | {peers} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="jobs whose name has one of these")
    parser.add_argument("--without", nargs="*", default=[], help="peers to leave out")
    parser.add_argument(
        "--sizes", nargs="*", default=["small", "large"], choices=["small", "large"]
    )
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="evict the source before each run")
    parser.add_argument("--vllm", help="the Python of the environment that has vLLM")
    arguments = parser.parse_args()
    jobs = [job for job in all_jobs() if any(word in str(job) for word in arguments.only)]
    print("| Job | Size | CLI | API | Memory | Peers |\n|---|---|---|---|---|---|")
    for source, members in groupby(jobs, key=lambda job: job.source):
        members = list(members)
        for size in arguments.sizes:
            layers = source.layers if size == "large" else round(source.layers / 10)
            with tempfile.TemporaryDirectory() as scratch:
                config, folder = GEOMETRIES[source.geometry], Path(scratch, "source")
                write_layers(folder, config, source.scheme, layers, values=source.values)
                for job in members:
                    print(row(job, folder, measure(job, folder, arguments)), flush=True)


if __name__ == "__main__":
    main()
