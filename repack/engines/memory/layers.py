"""What each layer keeps between tokens, on one rank. `make caches` holds this to real vLLM."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from repack.engines.sharding import cut_matrix
from repack.engines.target import Target
from repack.model.architecture import Architecture
from repack.model.slots import Blueprint

Reach = Literal["whole", "window", "chunk", "state"]

_FLOAT32 = 4
_INDEX_SCALE_BYTES = 4
_FP8_LATENT_BYTES = 656
"""Sparse latent attention's FP8 entry: 512 codes, four scales, and 64 RoPE values in 16 bits."""

_STATE_IN_FLOAT32 = ("nemotron_h", "kimi_linear")
_STATE_SIZES = (
    *("linear_key_head_dim", "linear_head_dim", "ssm_state_size", "mamba_d_state", "state_size"),
)
_QKV_LAYERS = ("qkv", "query_key_value", "c_attn", "Wqkv", "wqkv", "att", "q", "k", "v")


class LayerCache(NamedTuple):
    reach: Reach
    """Whether it keeps every token, the last few, those of the current chunk, or one state."""

    nbytes: int
    """For each token, or of the state."""

    tokens: int = 0
    """The length of the window or the chunk."""

    values: int = 0
    """How many numbers the recurrence keeps."""


class Widths(NamedTuple):
    """The bytes of one value."""

    model: int
    cache: int


def layer_caches(architecture: Architecture, target: Target, widths: Widths) -> list[LayerCache]:
    own_layers = architecture.layers - architecture.size("num_kv_shared_layers")
    return [
        cache
        for layer, tensors in layer_tensors(architecture).items()
        if layer < own_layers
        for cache in _caches_of(layer, tensors, architecture, target, widths)
    ]


def layer_tensors(architecture: Architecture) -> dict[int, list[Blueprint]]:
    """Those of each layer of the text model, but for its experts."""
    layers = defaultdict(list)
    for slot in (*architecture.matrices.values(), *architecture.vectors.values()):
        if not (slot.blueprint.experts or slot.is_draft or slot.layer is None):
            layers[slot.layer].append(slot.blueprint)
    return layers


def _caches_of(
    layer: int, tensors: list[Blueprint], architecture: Architecture, target: Target, widths: Widths
) -> Iterator[LayerCache]:
    roles = {each.role: each for each in tensors if each.spec.kind}
    inputs, values = (size // target.tp for size in _state(tensors, architecture))
    if inputs:
        nbytes = inputs * widths.model + values * _state_width(architecture, widths)
        yield LayerCache("state", nbytes, values=values)
    if latent := roles.get("kv_a"):
        is_sparse_fp8 = widths.cache == 1 and architecture.size("index_topk")
        yield LayerCache(
            "whole", _FP8_LATENT_BYTES if is_sparse_fp8 else latent.matrix[0] * widths.cache
        )
    elif values := _keys_and_values(tensors, architecture, target):
        reach, tokens = _reach(architecture, layer)
        yield LayerCache(reach, values * widths.cache, tokens)
    if latent and (index := roles.get("wk")):
        yield LayerCache("whole", index.matrix[0] + _INDEX_SCALE_BYTES)
    if index := roles.get("index_k"):
        yield LayerCache("whole", index.matrix[0] * widths.model)


def _keys_and_values(tensors: list[Blueprint], architecture: Architecture, target: Target) -> int:
    """The outputs of vLLM's QKV layer that follow the queries. Ranks may have copies of them."""
    members = [each for each in tensors if each.spec.kind and each.fused_role in _QKV_LAYERS]
    members = [each for each in members if not each.role.startswith("index_")]
    cuts = [cut for each in members for cut in cut_matrix(each, architecture, target).outputs]
    if len(cuts) == 1:  # stored head by head, or not seen in vLLM
        text, heads = architecture.text, architecture.size("num_attention_heads")
        kv_heads = (
            1 if text.get("multi_query") else architecture.size("num_key_value_heads") or heads
        )
        return 2 * members[0].matrix[0] // (heads + 2 * kv_heads) * max(kv_heads // target.tp, 1)
    sizes = [cut.size for cut in cuts[1:]]
    return 2 * sizes[0] if len(sizes) == 1 else sum(sizes[-2:])  # Gemma 4 uses its keys as values


def _reach(architecture: Architecture, layer: int) -> tuple[Reach, int]:
    kinds = architecture.text.get("layer_types")
    kind = kinds[layer] if isinstance(kinds, list) and layer < len(kinds) else None
    window, chunk = map(architecture.size, ("sliding_window", "attention_chunk_size"))
    if kind == "chunked_attention" and chunk:
        return "chunk", chunk
    return ("window", window) if window and kind in (None, "sliding_attention") else ("whole", 0)


def _state(tensors: list[Blueprint], architecture: Architecture) -> tuple[int, int]:
    """How many values a layer's convolutions keep, and how many its recurrence does."""
    shapes = (each.shape for each in tensors if each.shape and "conv" in each.spec.name)
    inputs = sum(shape[0] * (shape[2] - 1) for shape in shapes if len(shape) == 3)
    is_recurrent = any(each.spec.name.endswith("A_log") for each in tensors)
    outputs = {each.role: each for each in tensors if each.spec.kind}
    if not (is_recurrent and (output := outputs.get("out") or outputs.get("o"))):
        return inputs, 0
    return inputs, output.matrix[1] * next(filter(None, map(architecture.size, _STATE_SIZES)), 0)


def _state_width(architecture: Architecture, widths: Widths) -> int:
    text = architecture.text
    stated = text.get("mamba_ssm_dtype") or text.get("mamba_ssm_cache_dtype")
    is_wide = stated == "float32" or (not stated and architecture.model_type in _STATE_IN_FLOAT32)
    return _FLOAT32 if is_wide else widths.model
