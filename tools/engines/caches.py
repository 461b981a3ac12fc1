"""Records the cache that real vLLM plans for each architecture. Run it with vLLM's Python.

It writes fixtures/vllm/caches.jsonl.gz, to which the tests hold repack's own figures.
"""

import gc
import gzip
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from repack.checkpoint.json_file import Json
from repack.engines.oracle import vllm_host
from repack.model.catalog import MODEL_CLASSES
from tools.architectures.vendors import REAL_SETTINGS, vendor_keys

RECORDED = Path(__file__).parents[2] / "fixtures/vllm/caches.jsonl.gz"
BATCH_TOKENS = 8192
SERVER = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "distributed_executor_backend": "mp",
    "max_num_batched_tokens": BATCH_TOKENS,
}
FAMILIES = """
    llama mistral3 qwen3_moe qwen3_next qwen3_5 qwen3_5_moe gemma3 gemma4 nemotron_h gpt_oss llama4
    deepseek_v3 deepseek_v32 deepseek_v4 glm4_moe glm4_moe_lite glm_moe_dsa kimi_k25 kimi_linear
    minimax_m2 laguna
""".split()  # noqa: SIM905
"""These are also asked about with more ranks, and with an FP8 cache."""


def build(folder: str, options: Json) -> tuple[Any, Any]:
    """vLLM's config, and the first rank's model on the meta device."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.torch_utils import set_default_torch_dtype

    from repack.engines.oracle.tensors import Redirect
    from repack.engines.oracle.vllm_steps import construct

    engine, redirect = (
        EngineArgs(folder, **SERVER | options).create_engine_config(),
        Redirect("meta"),
    )
    with (
        set_current_vllm_config(engine),
        set_default_torch_dtype(engine.model_config.dtype),
        redirect,
    ):
        return engine, construct(engine, 0, redirect.device)


def plan(config: Json, options: Json) -> Json:
    """The steps of vLLM's `_initialize_kv_caches` that need no GPU."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends import utils
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        engine, model = build(folder, options)
    with set_current_vllm_config(engine):
        current_platform.update_block_size_for_backend(engine)
        layers = get_kv_cache_layer_configs(engine)
        layouts = utils.get_supported_kv_cache_layouts(get_current_attn_backends(engine))
        names = [[layout.name for layout in layouts]]
        layout = utils.resolve_kv_cache_layout(engine, names, list(layers.values()))
        engine.cache_config.kv_cache_layout = layout.name
        groups = planning.get_global_kv_cache_groups(engine, [layers])
        builder = planning.get_kv_cache_config_builder(engine)
        block_bytes = planning._pool_bytes_per_block_from_builder(builder, engine, groups)
    blocks = sum(group.max_allocated_blocks_per_request(engine) for group in groups)
    return {
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "max_model_len": engine.model_config.max_model_len,
        "request_bytes": blocks * block_bytes,
    }


def default_config(model_type: str) -> Json:
    """Only what a published config adds to the defaults."""
    from transformers import AutoConfig

    config = {"model_type": model_type, "dtype": "bfloat16"} | REAL_SETTINGS.get(model_type, {})
    with suppress(Exception):  # then vLLM refuses it too, and says why
        whole = AutoConfig.for_model(**deepcopy(config)).to_dict()
        if "text_config" not in whole:
            # vLLM's own class for Kimi Linear has none of the defaults.
            return (whole if model_type == "kimi_linear" else config) | vendor_keys(whole)
        text_type = whole["text_config"]["model_type"]
        config["text_config"] = {"model_type": text_type} | vendor_keys(whole["text_config"])
    return config


def cases(model_types: list[str]) -> Iterator[tuple[Json, Json]]:
    """Each class's default config, which is most often that of a real model."""
    for model_type in model_types:
        model_class = MODEL_CLASSES[model_type][0]
        if not model_class.failure:
            config = default_config(model_type) | {"architectures": model_class.classes[:1]}
            yield config, {}
            if model_type in FAMILIES:
                yield config, {"tensor_parallel_size": 8, "max_model_len": 2000}
                yield config, {"tensor_parallel_size": 4, "kv_cache_dtype": "fp8"}


def main() -> None:
    vllm_host.pretend("sm_90", 90, has_toolkit=False)
    import torch
    from vllm.v1.worker.workspace import init_workspace_manager

    torch.accelerator.empty_cache = lambda: None
    init_workspace_manager(torch.device("meta"))
    gc.freeze()
    lines = []
    for config, options in cases(sorted(MODEL_CLASSES)):
        try:
            lines.append(json.dumps({"config": config, "options": options} | plan(config, options)))
        except Exception as error:
            print(f"{config['model_type']} {options}: {error!r:.150}", file=sys.stderr)
    RECORDED.write_bytes(gzip.compress("\n".join(lines).encode(), mtime=0))
    print(f"{RECORDED.name}: {len(lines)} plans", file=sys.stderr)


if __name__ == "__main__":
    main()
