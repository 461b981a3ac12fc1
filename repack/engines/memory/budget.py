"""One GPU's memory, shared among the weights, the engine and the cache."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from repack.checkpoint.json_file import Json
from repack.engines.hosts import chooses_fp8_cache
from repack.engines.memory.context import default_length, longest_allowed
from repack.engines.memory.layers import Widths
from repack.engines.memory.overhead import Batch, default_batch, overhead_bytes, usable_bytes
from repack.engines.memory.pool import Pool, plan_pool
from repack.engines.memory.weights import weight_bytes
from repack.engines.problem import Verdict
from repack.engines.target import Target
from repack.model.model import Model

CONTEXT_STEP = 256
_MARGIN = 0.15
"""The share of the overhead that is held back, in case its estimate is too low."""


@dataclass(frozen=True)
class Memory:
    target: Target
    weight_bytes: int
    overhead_bytes: int
    usable_bytes: int
    batch: Batch
    pool: Pool | None
    """None if the model's cache is not known."""

    default_length: int
    longest_allowed: int | None

    @property
    def cache_bytes(self) -> int:
        return self.usable_bytes - self.weight_bytes - self.overhead_bytes

    def request_bytes(self, context: int) -> int:
        """With the one block that the engine holds back."""
        pool = self.pool
        return pool.request_bytes(context, self.batch.tokens) + pool.block_bytes if pool else 0

    @property
    def longest_context(self) -> int:
        """The longest that the config allows and that surely fits."""
        room, most = self.cache_bytes - self._margin, self.longest_allowed or self.default_length
        if self.request_bytes(most) <= room:
            return most
        steps = range(CONTEXT_STEP, most, CONTEXT_STEP)
        return CONTEXT_STEP * bisect_right(steps, room, key=self.request_bytes)

    @property
    def context(self) -> int:
        """What the serve line gives."""
        return self.target.max_model_len or min(self.default_length, self.longest_context)

    @property
    def verdict(self) -> Verdict:
        """`incomplete` if it fits by less than the estimate may be off."""
        needed = self.request_bytes(self.context or CONTEXT_STEP)
        if needed <= self.cache_bytes - self._margin:
            return "pass"
        return "incomplete" if needed <= self.cache_bytes else "fail"

    @property
    def requests(self) -> float | None:
        """How many requests of `context` tokens the cache holds at once."""
        if self.pool is None:
            return None
        each = self.pool.request_bytes(self.context or CONTEXT_STEP, self.batch.tokens)
        return max(self.cache_bytes, 0) / each

    @property
    def most_sequences(self) -> int | None:
        """With fewer blocks than sequences, vLLM does not start a model that has a state."""
        if not (self.pool and self.pool.state_bytes and self.pool.token_bytes):
            return None
        blocks = (self.cache_bytes - self._margin) // self.pool.block_bytes
        return max(blocks, 1) if blocks < self.batch.sequences else None

    @property
    def _margin(self) -> int:
        return int(_MARGIN * self.overhead_bytes)

    def grown(self, growth: float) -> "Memory":
        """With the weights larger by this share."""
        return replace(self, weight_bytes=int(self.weight_bytes * (1 + growth)))

    def to_dict(self) -> Json:
        pool, requests = self.pool, self.requests
        return {
            "weight_bytes": self.weight_bytes,
            "kv_bytes_per_token": pool and pool.token_bytes,
            "max_model_len": pool and self.longest_context,
            "state_bytes_per_request": pool and pool.state_bytes,
            "overhead_bytes": self.overhead_bytes,
            "cache_bytes": max(self.cache_bytes, 0),
            "usable_bytes": self.usable_bytes,
            "context": pool and self.context,
            "requests": requests and round(requests, 2),
        }


def float_bytes(dtype: str | None) -> int:
    return 4 if dtype == "float32" else 2


def plan_memory(
    model: Model, target: Target, dtype: str | None, weights: int | None = None
) -> Memory | None:
    """None unless the target names a card whose memory is known. `weights` spares their count."""
    gpu, architecture = target.gpu, model.architecture
    if gpu is None or gpu.memory is None or model.unknown_format or model.config_errors:
        return None
    width = float_bytes(dtype)
    is_fp8 = target.kv_cache_dtype == "fp8" or model.method.kv_scheme is not None
    if architecture and gpu.chip.platform == "CUDA":
        is_fp8 |= chooses_fp8_cache(architecture, target, gpu.chip.capability)
    widths, pool = Widths(width, 1 if is_fp8 else width), None
    if architecture and architecture.generates and not architecture.model_class.failure:
        pool = plan_pool(architecture, target, widths)
    return Memory(
        target,
        weights or weight_bytes(model, target, width),
        overhead_bytes(architecture, target, gpu, pool.state_values if pool else 0),
        usable_bytes(target, gpu),
        default_batch(gpu),
        pool,
        default_length(architecture) if architecture else CONTEXT_STEP,
        longest_allowed(architecture) if architecture else None,
    )
