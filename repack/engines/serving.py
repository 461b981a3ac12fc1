"""How to serve a model that passes."""

import shlex

from repack.engines.catalog import engine_of
from repack.engines.features import AUTO_MODEL_LENGTH, MAX_NUM_SEQS, SERVES_TEXT_ALONE
from repack.engines.memory.budget import Memory
from repack.engines.target import Target
from repack.model.model import Model


def serve_command(
    source_label: str, model: Model, target: Target, memory: Memory | None = None
) -> str:
    """The line that serves the model on the target, quoted for a POSIX shell."""
    source = f"./{source_label}" if source_label.startswith("-") else source_label
    release = target.release
    options = {
        "--revision": model.checkpoint.store.revision,
        "--tp": target.tp > 1 and target.tp,
        "--dtype": target.dtype != "auto" and target.dtype,
        "--quantization": target.quantization,
        "--expert-parallel": target.expert_parallel,
        "--trust-remote-code": target.trust_remote_code,
        "--max-model-len": _length(target, memory),
        "--max-num-seqs": release.has(MAX_NUM_SEQS) and memory and memory.most_sequences,
        "--language-model-only": model.lacks_processor and release.has(SERVES_TEXT_ALONE),
        "--kv-cache-dtype": target.kv_cache_dtype != "auto" and target.kv_cache_dtype,
        "--gpu-memory-utilization": target.gpu_memory_utilization,
    }
    engine = engine_of(target)
    words = [*engine.serve_words, "MODEL" if model.checkpoint.config_only else source]
    for option, value in options.items():
        if value:
            words += engine.spell(option, [] if value is True else [str(value)], target)
    return shlex.join(words)


def _length(target: Target, memory: Memory | None) -> int | str | None:
    """None if the model's own length will do, or if it is not known what fits."""
    if target.max_model_len or memory is None:
        return target.max_model_len
    if memory.pool is None:
        return "auto" if target.release.has(AUTO_MODEL_LENGTH) else None
    return memory.context if memory.context < memory.default_length else None
