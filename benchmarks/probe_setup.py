"""What the probe's benchmarks share: checkpoints of real geometries, and a measured run."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.models import geometry, repeat_layer, write_one_layer
from benchmarks.process import Run, run_python
from repack.validate.probe.text import USUAL_BITS_PER_BYTE, read_passage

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


def find_tokenizer(folder: Path | None) -> Path:
    return folder or Path(snapshot_download(TOKENIZER, allow_patterns=TOKENIZER_FILES))


def passages() -> list[str]:
    return [read_passage(name) for name in USUAL_BITS_PER_BYTE]


def write_model(folder: Path, size: str, scheme: str, tokenizer: Path) -> Path:
    """Random weights, with a real tokenizer."""
    layers, *sizes, tied = SIZES[size]
    config = geometry("llama", *sizes, tie_word_embeddings=tied, max_position_embeddings=8192)
    seed = write_one_layer(folder.with_name(f"{folder.name}-seed"), config, scheme)
    repeat_layer(seed, folder, layers)
    shutil.rmtree(seed)
    for name in TOKENIZER_FILES:
        shutil.copyfile(tokenizer / name, folder / name)
    return folder


def run_probe(model: Path, device: str, **options: Callable[[], int]) -> tuple[Run, dict]:
    """All of `repack check`, with its header and weight stages."""
    command = "-m", "repack", "check", model, "--device", device, "--json"
    run = run_python(*command, statuses=(1,), **options)  # random weights fail
    return run, json.loads(run.output)["probe"]
