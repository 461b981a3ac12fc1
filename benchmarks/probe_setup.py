"""What the probe's benchmarks share: checkpoints of real geometries, and a measured run."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from repack.checkpoint.source import open_checkpoint
from repack.checkpoint.writer import Entry, create_shards, write_tensor
from repack.validate.probe.text import USUAL_BITS_PER_BYTE, read_passage
from tests.support.synthetic import llama, write_checkpoint

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
SIZES = {  # layers, hidden, MLP, heads, KV heads, vocabulary, tied
    "135M": (30, 576, 1536, 9, 3, 49152, True),
    "1B": (16, 2048, 8192, 32, 8, 128256, True),
    "3B": (28, 3072, 8192, 24, 8, 128256, True),
    "8B": (32, 4096, 14336, 32, 8, 128256, False),
    "14B": (48, 5120, 13824, 40, 8, 152064, False),
    "70B": (80, 8192, 28672, 64, 8, 128256, False),
}
POLL_SECONDS = 0.05


def find_tokenizer(folder: Path | None) -> Path:
    return folder or Path(snapshot_download(TOKENIZER, allow_patterns=TOKENIZER_FILES))


def passages() -> list[str]:
    return [read_passage(name) for name in USUAL_BITS_PER_BYTE]


def write_model(folder: Path, size: str, scheme: str, tokenizer: Path) -> Path:
    """Random weights. Every layer is a copy of the first, which is much faster to write."""
    layers, hidden, mlp, heads, kv_heads, vocabulary, tied = SIZES[size]
    config = llama(
        hidden_size=hidden,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
        max_position_embeddings=8192,
    )
    seed = write_checkpoint(folder.with_name(f"{folder.name}-seed"), config, scheme)
    checkpoint = open_checkpoint(seed)
    tensors = {
        name.replace(".layers.0.", f".layers.{layer}."): tensor
        for layer in range(layers)
        for name, tensor in checkpoint.tensors.items()
    }
    folder.mkdir()
    entries = [{name: Entry(tensor.dtype, tensor.shape)} for name, tensor in tensors.items()]
    places = create_shards(folder, entries, shard_bytes=1_000_000_000)
    scattered = sorted(tensors, key=lambda name: name[::-1])  # so threads write to different files
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda name: write_tensor(places[name], [tensors[name].raw()]), scattered))
    (folder / "config.json").write_text(
        json.dumps(checkpoint.config | {"num_hidden_layers": layers})
    )
    for name in TOKENIZER_FILES:
        shutil.copyfile(tokenizer / name, folder / name)
    shutil.rmtree(seed)
    return folder


@dataclass
class Run:
    seconds: float = 0
    cpu_seconds: float = 0
    anonymous: int = 0
    resident: int = 0
    """Includes the pages of mapped files."""

    gpu: int = 0
    output: str = ""

    def __str__(self) -> str:
        return (
            f"{self.seconds:6.1f} s, {self.cpu_seconds:6.1f} s of CPU, "
            f"{self.anonymous / 1e9:.2f} GB anonymous, {self.resident / 1e9:.2f} GB resident"
        ) + (f", {self.gpu / 1e9:.2f} GB of GPU memory" if self.gpu else "")


def run_python(*arguments: object, gpu_bytes: Callable[[], int] = int) -> Run:
    """A whole process. Exit status 1 is allowed, as random weights fail the probe."""
    run, start = Run(), time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                run.anonymous = max(run.anonymous, memory.rss - memory.shared)
                run.resident = max(run.resident, memory.rss)
                run.cpu_seconds = sum(process.cpu_times()[:2])
            run.gpu = max(run.gpu, gpu_bytes())
            time.sleep(POLL_SECONDS)
        run.seconds = time.perf_counter() - start
        output.seek(0), log.seek(0)
        run.output = output.read()
        if process.returncode not in (0, 1) or not run.output:
            raise SystemExit(f"{arguments} failed:\n{run.output[-2000:]}\n{log.read()[-3000:]}")
    return run


def run_probe(model: Path, device: str, **options: Callable[[], int]) -> tuple[Run, dict]:
    """All of `repack check`, with its header and weight stages."""
    run = run_python("-m", "repack", "check", model, "--device", device, "--json", **options)
    return run, json.loads(run.output)["probe"]
