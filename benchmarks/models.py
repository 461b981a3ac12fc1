"""Checkpoints with real geometries and random values."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from repack.arrays import Array
from repack.checkpoint.places import fill_places
from repack.checkpoint.source import open_checkpoint
from repack.checkpoint.tensor import Tensor
from repack.checkpoint.writer import Entry, create_shards
from repack.formats.methods.auto_round import PACKINGS
from repack.formats.methods.modelopt import ALGORITHMS
from repack.formats.spec import MXFP4, Encoding
from tests.support.editing import edit_json, edit_tensors, raw
from tests.support.families import family_config
from tests.support.synthetic import integer, write_checkpoint

SHARD_BYTES = 1_000_000_000  # so that a peer that works file by file can use every core
PRUNED = " 2:4"
TINY = " tiny"
"""A float16 model, many of whose weights are subnormal there."""

MORE_SCHEMES = {
    "auto-round": ("auto-round", replace(PACKINGS["auto_round:auto_gptq"], weights=integer())),
    "modelopt-fp8": ("modelopt", ALGORITHMS["FP8"]),
    "modelopt-nvfp4": ("modelopt", ALGORITHMS["NVFP4"]),
    "mxfp8": ("compressed-tensors", ALGORITHMS["MXFP8"]),
    "quark-mxfp4": ("quark", Encoding("quark-mxfp4", MXFP4)),
}


def geometry(family, hidden, mlp, heads, kv_heads, vocabulary, **more):
    return family_config(
        family,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        **more,
    )


GEOMETRIES = {
    "8B": geometry("llama", 4096, 14336, 32, 8, 128256),
    "70B": geometry("llama", 8192, 28672, 64, 8, 128256),
    "MoE": geometry(
        "qwen3_moe", 4096, 12288, 64, 4, 151936, num_experts=128, moe_intermediate_size=1536
    ),
    "1T": geometry("deepseek_v3", 7168, 18432, 64, 64, 163840)
    | {"n_routed_experts": 384, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    | {"q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128, "n_group": 1, "topk_group": 1}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
    # These keep a small vocabulary, so that a few layers are most of the bytes.
    "8B-wide": geometry("llama", 4096, 14336, 32, 8, 4096),
    "7B-wide": geometry("qwen2", 3584, 18944, 28, 4, 4096),
    "72B-wide": geometry("qwen2", 8192, 29568, 64, 8, 4096),
    "30B-wide-MoE": geometry(
        "qwen3_moe", 2048, 6144, 32, 4, 4096, num_experts=128, moe_intermediate_size=768
    ),
    "narrow-MoE": geometry(
        "qwen3_moe", 512, 1024, 8, 4, 4096, num_experts=128, moe_intermediate_size=384
    ),
}


def write_one_layer(folder: Path, config: dict, scheme: str) -> Path:
    name = scheme.removesuffix(PRUNED).removesuffix(TINY)
    if scheme.endswith(TINY):
        config = config | {"torch_dtype": "float16"}
    write_checkpoint(folder, config | {"num_hidden_layers": 1}, MORE_SCHEMES.get(name, name))
    if scheme.endswith(PRUNED):
        _prune(folder)
    return folder


def repeat_layer(seed: Path, folder: Path, layers: int, *, values: bool = True) -> Path:
    """Every layer has the rows of the seed's, rotated. Without `values` files take no room."""
    checkpoint = open_checkpoint(seed)
    shutil.copytree(seed, folder, ignore=shutil.ignore_patterns("model*"))
    (folder / "config.json").write_text(json.dumps(_deepened(checkpoint.config, layers)))
    modules, turns = {}, {}
    for layer in range(layers):
        for name, tensor in checkpoint.tensors.items():
            name = name.replace(".layers.0.", f".layers.{layer}.")
            modules.setdefault(name.rpartition(".")[0], {})[name] = tensor
            turns[name] = layer
    groups = ({n: Entry(t.dtype, t.shape) for n, t in parts.items()} for parts in modules.values())
    places = create_shards(folder, groups, SHARD_BYTES)
    tensors = {name: tensor for parts in modules.values() for name, tensor in parts.items()}
    scattered = sorted(tensors, key=lambda name: name[::-1])  # so threads write to different files
    with ThreadPoolExecutor() as threads:
        copies = threads.map(
            lambda n: fill_places([(places[n], _rotated(tensors[n], turns[n]))]),
            scattered if values else (),
        )
        list(copies)
    return folder


def _rotated(tensor: Tensor, rows: int) -> list[Array]:
    """Its bytes, in pieces. `check` would compare equal layers in full, and warn of them."""
    cut = (
        tensor.nbytes // tensor.shape[0] * (rows % tensor.shape[0]) if len(tensor.shape) > 1 else 0
    )
    return [tensor.raw()[cut:], tensor.raw()[:cut]]


def _prune(folder: Path) -> None:
    """Zeros two of every four weights in a dense or 4-bit checkpoint, and declares it."""
    with edit_tensors(folder) as tensors:
        for name, values in tensors.items():
            if name.endswith("_proj.weight"):
                values[:, ::2] = 0
            elif name.endswith(".weight_packed"):
                raw(values)[::2] = 0x88
    with edit_json(folder / "config.json") as config:
        labels = config.setdefault("quantization_config", {"quant_method": "compressed-tensors"})
        labels["sparsity_config"] = {"format": "dense", "sparsity_structure": "2:4"}


def _deepened(config: dict, layers: int) -> dict:
    """The config for more layers, each with the first one's ignored modules."""
    labels = config.get("quantization_config", {})
    for ignored in (
        labels.get(key) or [] for key in ("ignore", "ignored_layers", "modules_to_not_convert")
    ):
        ignored[:] = {n.replace(".0.", f".{layer}."): 0 for n in ignored for layer in range(layers)}
    return config | {"num_hidden_layers": layers}
