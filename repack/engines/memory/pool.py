"""vLLM's pool of cache blocks. Layers that keep the same tokens share a block, in equal groups."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from repack import limits
from repack.engines.memory.layers import LayerCache, Reach, Widths, layer_caches, layer_tensors
from repack.engines.target import Target
from repack.formats.spec import ceil_div, round_up
from repack.model.architecture import Architecture

BLOCK_TOKENS = 64
_BLOCKS_OF_A_STATE = 3  # prefix caching keeps two earlier states
_BATCHES_IN_FLIGHT = 2
_NEARLY_AS_MANY = 1.5
_NOT_MODELLED = (
    *("bert", "bert-generation", "camembert", "data2vec-text", "electra", "ernie", "roberta"),
    *("roberta-prelayernorm", "roc_bert", "xlm-roberta", "xlm-roberta-xl"),
    *("biogpt", "glm5_next_text", "kolibri1_1", "longcat_flash", "minicpm3", "zaya"),
    *("hy_v4", "qwen4_exp_text"),
)
"""Encoders, which keep nothing, and those for which `make caches` shows other figures."""


class CacheGroup(NamedTuple):
    reach: Reach
    block_tokens: int
    tokens: int = 0

    def blocks(self, context: int, batch_tokens: int) -> int:
        """The most that one request holds."""
        in_flight = _BATCHES_IN_FLIGHT * batch_tokens
        match self.reach:
            case "state":
                return _BLOCKS_OF_A_STATE
            case "window":
                return ceil_div(min(self.tokens - 1 + in_flight, context), self.block_tokens) + 1
            case "chunk":
                return ceil_div(min(self.tokens + in_flight, context), self.block_tokens)
        return ceil_div(context, self.block_tokens)


@dataclass(frozen=True)
class Pool:
    groups: tuple[CacheGroup, ...]
    block_bytes: int
    token_bytes: int
    """What all the attention layers store for one token."""

    state_bytes: int = 0
    state_values: int = 0
    """Of the one layer with the largest state."""

    def request_bytes(self, context: int, batch_tokens: int) -> int:
        return self.block_bytes * sum(group.blocks(context, batch_tokens) for group in self.groups)


def plan_pool(architecture: Architecture, target: Target, widths: Widths) -> Pool | None:
    """None if it is not known what the layers keep."""
    is_expanded = architecture.has_latent_attention and not architecture.model_class.is_native
    if is_expanded or architecture.model_type in _NOT_MODELLED:
        return None
    if architecture.model_type == "deepseek_v4":
        return _compressed_pool(architecture)
    layers = layer_caches(architecture, target, widths)
    token_bytes = sum(layer.nbytes for layer in layers if layer.reach != "state")
    state_bytes = sum(layer.nbytes for layer in layers if layer.reach == "state")
    sizes = token_bytes, state_bytes, max((layer.values for layer in layers), default=0)
    if len({(layer.reach, layer.tokens) for layer in layers}) == 1:
        group = CacheGroup(layers[0].reach, BLOCK_TOKENS, layers[0].tokens)
        if not token_bytes:  # a state, and nothing else
            group = CacheGroup("whole", limits.ROWS)
        return Pool((group,), token_bytes * BLOCK_TOKENS + state_bytes, *sizes)
    if not layers:
        return None

    page, kinds = _page_bytes(layers, architecture), Counter(layers)
    fewest, most = min(kinds.values()), max(kinds.values())
    size = most if most < fewest * _NEARLY_AS_MANY else fewest
    groups = (
        CacheGroup(kind.reach, page // kind.nbytes, kind.tokens)
        for kind, count in kinds.items()
        for _ in range(ceil_div(count, size))
    )
    return Pool(tuple(groups), size * page, *sizes)


def _page_bytes(layers: list[LayerCache], architecture: Architecture) -> int:
    """One layer's part of a block. Attention's grows until it holds a state."""
    token = max(layer.nbytes for layer in layers if layer.reach != "state")
    state = max((layer.nbytes for layer in layers if layer.reach == "state"), default=1)
    step = 2 * BLOCK_TOKENS if architecture.has_latent_attention else BLOCK_TOKENS
    return round_up(state, token * step)


def _compressed_pool(architecture: Architecture) -> Pool:
    """DeepSeek V4 keeps a window in FP8, and before it one entry for every few tokens."""
    block_tokens, alignment, entry, index_entry = 256, 576, 584, 132
    compressors = Counter(
        (tensor.matrix[0], index_entry if "indexer" in tensor.spec.name else entry)
        for tensors in layer_tensors(architecture).values()
        for tensor in tensors
        if tensor.spec.name.endswith(("ape", "position_bias"))
    )
    block_bytes = sum(
        count * round_up(block_tokens // ratio * nbytes, alignment)
        for (ratio, nbytes), count in compressors.items()
    )
    windows = architecture.layers * round_up(BLOCK_TOKENS * entry, alignment)
    window = CacheGroup("window", BLOCK_TOKENS, architecture.size("sliding_window"))
    groups = [window] * ceil_div(windows, block_bytes or windows)
    groups += [CacheGroup("whole", block_tokens)] if compressors else []
    # A compressor holds the tokens of its next entry. Those of a ratio of 4 overlap.
    states = {4: CacheGroup("window", 4, 8), 128: CacheGroup("window", 8, 128)}
    groups += [group for ratio, group in states.items() if (ratio, entry) in compressors]
    token_bytes = architecture.layers * entry + block_bytes // block_tokens
    return Pool(tuple(groups), block_bytes or windows, token_bytes)
