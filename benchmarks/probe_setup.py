"""What the probe's benchmarks share: checkpoints of real geometries, and a measured run."""

import json
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.process import Run, run_python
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


def run_probe(model: Path, device: str, **options: Callable[[], int]) -> tuple[Run, dict]:
    """All of `repack check`, with its header and weight stages."""
    command = "-m", "repack", "check", model, "--device", device, "--json"
    run = run_python(*command, statuses=(1,), **options)  # random weights fail
    return run, json.loads(run.output)["probe"]
