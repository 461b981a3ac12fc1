"""What the engine keeps of a GPU for itself. The constants are fitted to runs on an H100."""

from typing import NamedTuple

from repack.engines.features import ALWAYS, MEASURES_AFTER_WARMUP, TAKES_92_PERCENT
from repack.engines.gpus import GIB, Gpu
from repack.engines.target import Target
from repack.model.architecture import Architecture

_DRIVER_SHARE = 0.006
_CONTEXT_BYTES = int(0.77 * GIB)
_GRAPH_BYTES = int(0.3 * GIB)
_BYTES_FOR_A_SEQUENCE = 1_450_000
_LEAST_MARGIN, _MARGIN_SHARE = GIB, 0.75


class Batch(NamedTuple):
    """The most that the server takes in one step."""

    tokens: int
    sequences: int


def default_batch(gpu: Gpu) -> Batch:
    memory = gpu.memory or 0
    if memory >= 160 * GIB:
        return Batch(16384, 1024)
    return Batch(8192, 1024) if memory >= 70 * GIB and gpu.name != "A100" else Batch(2048, 256)


def usable_bytes(target: Target, gpu: Gpu) -> int:
    """The share of the card that the engine may take."""
    assert gpu.memory
    shares = {MEASURES_AFTER_WARMUP: 1, TAKES_92_PERCENT: 0.92, ALWAYS: 0.9}
    usual = next(share for span, share in shares.items() if target.release.has(span))
    return int(gpu.memory * (1 - _DRIVER_SHARE) * (target.gpu_memory_utilization or usual))


def overhead_bytes(architecture: Architecture | None, target: Target, gpu: Gpu, state: int) -> int:
    """Of `usable_bytes`, what is neither weights nor cache. `state` counts one layer's values."""
    assert gpu.memory
    batch = default_batch(gpu)
    lasting, peak = _buffers(architecture, target, batch) if architecture else (0, 0)
    lasting += batch.sequences * _BYTES_FOR_A_SEQUENCE + _GRAPH_BYTES
    peak += batch.sequences * state * 8
    if not target.release.has(MEASURES_AFTER_WARMUP):
        return lasting + peak
    unused = int(gpu.memory * (1 - _DRIVER_SHARE)) - usable_bytes(target, gpu)
    margin = max(_LEAST_MARGIN, int(_MARGIN_SHARE * peak))
    return lasting + peak + max(_CONTEXT_BYTES + margin - unused, 0)


def _buffers(architecture: Architecture, target: Target, batch: Batch) -> tuple[int, int]:
    """Those that last, and the peak of those that one step needs."""
    hidden, vocabulary = map(architecture.size, ("hidden_size", "vocab_size"))
    blueprints = [
        each for each in architecture.inventory.blueprints if each.spec.kind and each.shape
    ]
    mlp = max((each.matrix[1] for each in blueprints if each.role == "down"), default=4 * hidden)
    activations = batch.tokens * (3 * mlp // target.tp + 4 * hidden) * 2
    logits = batch.sequences * vocabulary
    routed = architecture.size("num_experts_per_tok") if architecture.experts else 0
    return 4 * logits + 4 * batch.tokens * routed * hidden, max(6 * logits, activations)
