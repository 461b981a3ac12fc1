"""Models that do not fit their GPUs."""

from collections.abc import Iterator
from dataclasses import replace

from repack import wording
from repack.engines.gpus import find_gpu
from repack.engines.memory.budget import CONTEXT_STEP, Memory, plan_memory
from repack.engines.memory.context import longest_allowed
from repack.engines.predict import predict
from repack.engines.problem import NOT_KNOWN, REFUSED, Problem
from repack.engines.target import Target
from repack.validate.subject import Subject, config_rule

OUT_OF_MEMORY = "out-of-memory"
_MORE_RANKS = (2, 4, 8, 16)
_LARGER_CARDS = ("L40S", "H100", "H200", "B200")

config_rule.describe(
    OUT_OF_MEMORY,
    """The weights, or the cache for one request of `--max-model-len`, do not fit on each GPU.

    It is judged when `--gpu` names a card. The engine's own share is an estimate, so the verdict is
    `incomplete` for what only just fits.
    """,
    remedy="Use more GPUs, a shorter context or fewer bits. `repack plan` lists the schemes.",
    blame="target",
    symptoms=(
        r"(CUDA|HIP) out of memory|torch\.(cuda\.)?OutOfMemoryError|CUDA error: out of memory",
        r"No available memory for the cache blocks",
        r"KV cache is needed, which is larger than the available KV cache memory",
        r"larger than the maximum number of tokens that can be stored in KV cache",
        r"is less than desired GPU memory utilization",
        r"exceeds available Mamba cache blocks",
        r"not enough GPU memory available to serve|Failed to load model - not enough GPU memory",
        r"Not enough (GPU )?memory\b.{0,80}mem.fraction.static",
        r"leave no GPU memory for the KV cache",
    ),
)


def memory_problems(subject: Subject) -> Iterator[Problem]:
    architecture, wanted = subject.model.architecture, subject.target.max_model_len
    if wanted and architecture and wanted > (allowed := longest_allowed(architecture) or wanted):
        yield Problem(
            REFUSED,
            f"--max-model-len is {wanted:,}, and the config allows {allowed:,} tokens.",
            code="flag-conflict",
        )
    elif (memory := subject.memory) and memory.verdict != "pass":
        message = " ".join([shortage(memory), *_ways_to_fit(subject, memory)])
        yield Problem(
            REFUSED if memory.verdict == "fail" else NOT_KNOWN, message, code=OUT_OF_MEMORY
        )
    elif memory and wanted and memory.pool is None:
        message = f"repack does not know this model's cache, nor so whether {wanted:,} tokens fit."
        yield Problem(NOT_KNOWN, message, code=OUT_OF_MEMORY)


def shortage(memory: Memory) -> str:
    context = memory.context or CONTEXT_STEP
    needs = {
        "the weights": memory.weight_bytes,
        "the engine": memory.overhead_bytes,
        f"a request of {context:,} tokens": memory.request_bytes(context),
    }
    shares = wording.listing(f"{wording.size(n)} for {what}" for what, n in needs.items() if n)
    edge = "" if memory.verdict == "fail" else " That is too close to tell."
    usable = wording.size(memory.usable_bytes)
    return f"Each {memory.target.gpu} has {usable} to give, and it takes {shares}.{edge}"


def _ways_to_fit(subject: Subject, memory: Memory) -> Iterator[str]:
    model, target, dtype = subject.model, subject.target, subject.prediction.dtype

    def fits(other: Target) -> bool:
        found = plan_memory(model, other, dtype)
        is_no_worse = predict(model, other).runs or not subject.prediction.runs
        return found is not None and found.verdict == "pass" and is_no_worse

    if memory.pool and memory.longest_context:
        yield f"Up to {memory.longest_context:,} tokens fit."
    with_ranks = (
        f"at TP {tp}" for tp in _MORE_RANKS if tp > target.tp and fits(replace(target, tp=tp))
    )
    on_cards = (f"on {name}" for name in _LARGER_CARDS if fits(replace(target, gpu=find_gpu(name))))
    is_halved = target.max_model_len and fits(replace(target, kv_cache_dtype="fp8"))
    ways = is_halved and "with --kv-cache-dtype fp8", next(with_ranks, None), next(on_cards, None)
    if any(ways):
        yield f"It fits {wording.listing(filter(None, ways), 'or')}."
