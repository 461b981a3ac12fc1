"""How to serve a model that passes, and what its weights take on each GPU."""

import shlex
from math import prod

from repack.checkpoint.tensor import DTYPE_BITS
from repack.engines.catalog import engine_of
from repack.engines.layers import NOT_LINEAR, quantizes_at_load
from repack.engines.sharding import cut_matrix
from repack.engines.target import Target
from repack.formats.reading import FORMATS, full_layout
from repack.formats.spec import Encoding, Matrix, WeightSpec, ceil_div
from repack.model.model import Model

_HALF_BYTES = 2
_DENSE_BYTES = {"float32": 4}


def serve_command(source_label: str, model: Model, target: Target) -> str:
    """The line that serves the model on the target, quoted for a POSIX shell."""
    source = f"./{source_label}" if source_label.startswith("-") else source_label
    options = {
        "--revision": model.checkpoint.store.revision,
        "--tp": target.tp > 1 and target.tp,
        "--dtype": target.dtype != "auto" and target.dtype,
        "--quantization": target.quantization,
        "--expert-parallel": target.expert_parallel,
        "--trust-remote-code": target.trust_remote_code,
        "--max-model-len": target.max_model_len,
        "--kv-cache-dtype": target.kv_cache_dtype != "auto" and target.kv_cache_dtype,
        "--gpu-memory-utilization": target.gpu_memory_utilization,
    }
    engine = engine_of(target)
    words = [*engine.serve_words, "MODEL" if model.checkpoint.config_only else source]
    for option, value in options.items():
        if value:
            words += engine.spell(option, [] if value is True else [str(value)], target)
    return shlex.join(words)


def weight_bytes_per_gpu(model: Model, target: Target) -> int:
    """The weights on the fullest rank, before a kernel pads them. The KV cache comes on top."""
    dense_bytes = _DENSE_BYTES.get(target.dtype, _HALF_BYTES)
    total = sum(prod(tensor.shape) * dense_bytes for tensor in model.tensors.values())
    for kind in model.kinds:
        module, slot = kind[0], kind[0].slot
        if slot is None or model.architecture is None:
            total += sum(each.nbytes for each in kind) // target.tp
            continue
        if slot.role == "head" and model.architecture.tied:
            continue
        count = sum(each.copies for each in kind if each.slot and not each.slot.is_draft)
        if (experts := slot.blueprint.experts) and target.expert_parallel:
            count = count * ceil_div(experts, target.tp) // experts
        shard = cut_matrix(slot.blueprint, model.architecture, target)
        shape = shard.width, shard.inputs.size
        encoding = module.spec.encoding if module.spec else module.declared
        if encoding.weights and encoding.format in FORMATS and all(shape):
            total += count * _packed_bytes(shape, encoding)
        else:
            is_fp8 = quantizes_at_load(model, target) and slot.role not in NOT_LINEAR
            total += count * prod(shape) * (1 if is_fp8 else dense_bytes)
    return total


def _packed_bytes(shape: Matrix, encoding: Encoding) -> int:
    assert encoding.weights
    parts = full_layout(WeightSpec(shape, encoding, "F16")).values()
    if any(part.shape is None for part in parts):  # a bitmask's values, taken as dense
        return prod(shape) * encoding.weights.bits // 8
    return sum(prod(part.shape or ()) * DTYPE_BITS[part.dtype] for part in parts) // 8
