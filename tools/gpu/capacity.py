"""Starts whole vLLM on this host's GPU with random weights, and prints what its cache holds.

    python -m tools.gpu.capacity [MODEL...] > capacity.jsonl

The batch sizes are those of `vllm serve` on an H100.
"""

import json
import os
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

from repack.checkpoint.json_file import Json
from tools.gpu.run import FORK, PRELOADED, share_one_gpu

SECONDS_FOR_A_MODEL = 120
ENGINE = {
    "load_format": "dummy",
    "enforce_eager": True,
    "attention_backend": "TRITON_ATTN",
    "gdn_prefill_backend": "triton",
    "skip_tokenizer_init": True,
    "distributed_executor_backend": "external_launcher",
    "max_model_len": 32768,
    "max_num_batched_tokens": 8192,
    "max_num_seqs": 1024,
}
GRAPHS = {"enforce_eager": False, "compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}}


def model(name: str, model_type: str, sizes: tuple[int, ...], **more: object) -> Json:
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    keys += ("num_key_value_heads", "head_dim", "vocab_size")
    return {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": model_type,
        "dtype": "bfloat16",
        "max_position_embeddings": 40960,
        "tie_word_embeddings": False,
        **dict(zip(keys, sizes, strict=True)),
        **more,
    }


QWEN3_8B = model("Qwen3", "qwen3", (36, 4096, 12288, 32, 8, 128, 151936))
MODELS = {
    "dense": (QWEN3_8B, {}),
    "experts": (
        model("Qwen3Moe", "qwen3_moe", (48, 2048, 6144, 32, 4, 128, 151936))
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        {},
    ),
    "hybrid": (
        model("Qwen3Next", "qwen3_next", (24, 2048, 5120, 16, 2, 256, 151936), num_experts=128),
        {},
    ),
    "dense, with graphs": (QWEN3_8B, GRAPHS),
    "large dense, 90%": (
        model("Qwen3", "qwen3", (40, 5120, 17408, 40, 8, 128, 151936)),
        {"gpu_memory_utilization": 0.9},
    ),
    "sliding window": (model("Gemma3", "gemma3_text", (48, 3840, 15360, 16, 8, 256, 262208)), {}),
    "held out: dense": (
        model("Mistral", "mistral", (40, 5120, 32768, 32, 8, 128, 131072), sliding_window=None),
        {},
    ),
    "held out: experts": (
        model("Mixtral", "mixtral", (16, 4096, 14336, 32, 8, 128, 32000), num_local_experts=8),
        {},
    ),
    "held out: hybrid": (
        model(
            "Qwen3_5",
            "qwen3_5_text",
            (32, 4096, 12288, 16, 4, 256, 248320),
            mamba_ssm_dtype="float32",
        ),
        {},
    ),
}
"""The constants of `repack.engines.memory.overhead` were not fitted to those that are held out."""


def measure(config: Json, options: Json) -> Json:
    import torch
    from vllm import LLM
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda job: job()  # spares a second import of vLLM
    folder = Path(tempfile.mkdtemp())
    (folder / "config.json").write_text(json.dumps(config))
    share_one_gpu(0, 1, folder / "store")
    llm = LLM(str(folder), **ENGINE | options)
    cache = llm.llm_engine.vllm_config.cache_config
    [weights] = llm.collective_rpc(lambda worker: int(worker.model_runner.model_memory_usage))
    return {
        "gpu": torch.cuda.get_device_name(),
        "total_bytes": torch.cuda.mem_get_info()[1],
        "weight_bytes": weights,
        "is_extensible": cache.enable_extensible_kv_cache,
        "blocks": cache.num_gpu_blocks,
        "block_size": cache.block_size,
        "tokens": cache.kv_cache_size_tokens,
    }


def run(name: str, answers: int) -> None:
    config, options = MODELS[name]
    start, row = time.monotonic(), {"model": name, "config": config, "options": ENGINE | options}
    try:
        row |= measure(config, options)
    except Exception as error:
        traceback.print_exc()
        row["error"] = f"{type(error).__name__}: {error}"[:600]
    row["seconds"] = round(time.monotonic() - start)
    os.write(answers, json.dumps(row).encode() + b"\n")
    sys.stdout.flush()
    os._exit(0)


def main(names: list[str]) -> None:
    answers = os.dup(1)
    os.dup2(2, 1)
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_USE_DEEP_GEMM="0")
    for module in PRELOADED:
        import_module(module)
    for name in names or MODELS:
        child = FORK.Process(target=run, args=(name, answers))
        child.start()
        child.join(SECONDS_FOR_A_MODEL)
        child.kill()
        child.join()


if __name__ == "__main__":
    main(sys.argv[1:])
