"""How to serve a model that passes, and what it takes on each GPU."""

import shlex

from repack.engines.target import Target
from repack.model.model import Model


def serve_command(source_label: str, model: Model, target: Target) -> str:
    words = ["vllm", "serve", source_label]
    words += ["--tensor-parallel-size", str(target.tp)] * (target.tp > 1)
    return shlex.join(words)


def weight_bytes_per_gpu(model: Model, target: Target) -> int:
    return sum(module.nbytes for module in model.modules.values()) // target.tp
