"""The matrix of what is timed: each job, the checkpoint that it is given, and its peers."""

import json
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.models import GEOMETRIES, TINY, repeat_layer, write_one_layer


@dataclass(frozen=True)
class Source:
    geometry: str
    scheme: str
    layers: int
    values: bool = True

    def write(self, scratch: Path, share: float = 1) -> tuple[Path, Path]:
        """The folders of one layer of it, and of the whole."""
        small = write_one_layer(scratch / "small", GEOMETRIES[self.geometry], self.scheme)
        layers = max(2, round(self.layers * share))
        return small, repeat_layer(small, scratch / "large", layers, values=self.values)


class LoneConfig(Source):
    def write(self, scratch: Path, share: float = 1) -> tuple[Path, Path]:
        for name, layers in (("small", 2), ("large", self.layers)):
            (scratch / name).mkdir()
            config = GEOMETRIES[self.geometry] | {"num_hidden_layers": layers}
            (scratch / name / "config.json").write_text(json.dumps(config))
        return scratch / "small", scratch / "large"


@dataclass(frozen=True)
class Job:
    source: Source
    command: str
    options: dict = field(default_factory=dict)
    """A value of "SOURCE" stands for the checkpoint's folder."""

    peers: tuple[str, ...] = ()

    def __str__(self) -> str:
        command = shlex.join([self.command, *flags(self.options)])
        return f"`{command}`, {self.source.geometry} {self.source.scheme}"

    def through(self, interface: str, source: Path, out: Path) -> list[object]:
        if isinstance(self.source, LoneConfig):
            source /= "config.json"
        second = {"fix": [out], "diff": [source]}.get(self.command, [])
        paths = [str(path) for path in (source, *second)]
        options = {k: paths[0] if v == "SOURCE" else v for k, v in self.options.items()}
        if interface == "CLI":
            return [sys.executable, "-m", "repack", self.command, *paths, *flags(options)]
        call = f"print(repack.{self.command}(*{paths!r}, **{options!r}).to_json())"
        return [sys.executable, "-c", f"import repack; {call}"]


def flags(options: dict) -> list[str]:
    pairs = ((f"--{key.replace('_', '-')}", value) for key, value in options.items())
    return [str(word) for pair in pairs for word in pair if word is not True]


def scan(source: Source, **options: object) -> Job:
    return Job(source, "check", {"depth": "weights", **options}, ("cat",))


def fix(source: Source, *more_peers: str, **options: object) -> Job:
    return Job(source, "fix", options, ("cp", *more_peers))


def wide(scheme: str, layers: int) -> Source:
    return Source("8B-wide", scheme, layers)


def header_jobs() -> list[Job]:
    sources = [
        Source("70B", "w4a16", 80, values=False),
        Source("MoE", "w4a16", 94, values=False),
        LoneConfig("1T", "config", 61, values=False),
    ]
    return [Job(s, "check", {"depth": "headers", "gpu": "sm_80"}, ("vLLM",)) for s in sources]


def scan_jobs() -> list[Job]:
    """Of 8 GB each."""
    four_bits = ("gptq", "awq", "auto-round", "nvfp4", "modelopt-nvfp4", "quark-mxfp4", "w4a16 2:4")
    eight_bits = ("fp8", "fp8-block", "modelopt-fp8", "mxfp8", "w8a8")
    packed = wide("w4a16", 72)
    return [
        scan(packed),
        scan(packed, base="SOURCE"),
        Job(packed, "diff", peers=("cat",)),
        *(scan(wide(scheme, 72)) for scheme in four_bits),
        *(scan(wide(scheme, 37)) for scheme in eight_bits),
        *(scan(wide(scheme, 19)) for scheme in ("dense", "dense 2:4")),
        scan(Source("30B-wide-MoE", "w4a16", 26)),
        scan(Source("narrow-MoE", "w4a16", 90)),
    ]


def padding_jobs() -> list[Job]:
    """Of about 4 GB."""
    return [
        *(fix(Source("72B-wide", s, 9), tp=8, gpu="a100") for s in ("w4a16", "gptq", "awq")),
        fix(Source("72B-wide", "awq", 9), tp=8, gpu="a100", max_shard_size="1GB"),
        fix(Source("7B-wide", "fp8-block", 17), tp=8, gpu="h100"),
        fix(wide("fp8", 18), scales="channel"),
        fix(Source("30B-wide-MoE", "w4a16", 12), tp=4, gpu="a100"),
        fix(Source("narrow-MoE", "w4a16", 45), tp=4, gpu="a100"),
    ]


def conversion_jobs() -> list[Job]:
    """With outputs of about 4 GB, and beside compressed-tensors at a size that it finishes."""
    packed, to_compressed = wide("w4a16", 36), {"format": "compressed-tensors"}
    return [
        *(fix(wide(scheme, 36), **to_compressed) for scheme in ("awq", "gptq", "modelopt-nvfp4")),
        fix(wide("awq", 18), "convert AWQ", **to_compressed),
        *(fix(packed, format=format) for format in ("gptq", "awq")),
        fix(wide("fp8-block", 8), "dequantize FP8", format="dense"),
        fix(wide(f"fp8-block{TINY}", 8), format="dense"),
        *(fix(wide(s, 9), format="dense") for s in ("w4a16", "awq", "modelopt-nvfp4", "mxfp8")),
        fix(Source("30B-wide-MoE", "fp8-block", 3), format="dense"),
        fix(wide("gptq-act-order", 12), allow_lossy=True),
    ]


GROUPS = {
    "Headers": header_jobs,
    "Values": scan_jobs,
    "Padding": padding_jobs,
    "Conversions": conversion_jobs,
}
