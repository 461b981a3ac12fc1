"""A model's sizes, and the shape that they give to each role of module."""

from dataclasses import dataclass
from typing import Literal

from repack import limits
from repack.checkpoint.checkpoint import CONFIG
from repack.checkpoint.json_file import Json
from repack.errors import CheckpointError
from repack.formats.spec import Matrix
from repack.model.families import Family

Axis = Literal[
    "hidden", "vocab", "query", "kv", "attended", "head", "mlp", "expert", "shared", "experts",
    "q_rank", "kv_rank", "kv_rank_and_rope", "latent_kv", "one",
]  # fmt: skip

ROLE_AXES: dict[str, tuple[tuple[Axis, ...], Axis]] = {
    "embedding": (("vocab",), "hidden"),
    "head": (("vocab",), "hidden"),
    "q": (("query",), "hidden"),
    "k": (("kv",), "hidden"),
    "v": (("kv",), "hidden"),
    "qkv": (("query", "kv", "kv"), "hidden"),
    "o": (("hidden",), "attended"),
    "q_a": (("q_rank",), "hidden"),
    "q_b": (("query",), "q_rank"),
    "kv_a": (("kv_rank_and_rope",), "hidden"),
    "kv_b": (("latent_kv",), "kv_rank"),
    "gate": (("mlp",), "hidden"),
    "up": (("mlp",), "hidden"),
    "gate_up": (("mlp", "mlp"), "hidden"),
    "down": (("hidden",), "mlp"),
    "router": (("experts",), "hidden"),
    "expert_gate": (("expert",), "hidden"),
    "expert_up": (("expert",), "hidden"),
    "expert_down": (("hidden",), "expert"),
    "shared_router": (("one",), "hidden"),
    "shared_gate": (("shared",), "hidden"),
    "shared_up": (("shared",), "hidden"),
    "shared_down": (("hidden",), "shared"),
}
"""For each role: the axes that its outputs run along, end to end, and the axis of its inputs."""

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Latent:
    """The sizes of DeepSeek's latent attention. `q_rank` is 0 if queries are not factored."""

    q_rank: int
    kv_rank: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class Geometry:
    layers: int
    hidden: int
    vocab: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    experts: int = 0
    expert: int = 0
    """The width of one routed expert."""

    shared: int = 0
    """The width of the shared experts, which are stored as one MLP."""

    latent: Latent | None = None

    def size(self, axis: Axis) -> int:
        latent = self.latent or Latent(0, 0, 0, self.head_dim)
        derived = {
            "query": self.heads * self.head_dim,
            "kv": self.kv_heads * self.head_dim,
            "attended": self.heads * latent.value_dim,
            "head": self.head_dim,
            "q_rank": latent.q_rank,
            "kv_rank": latent.kv_rank,
            "kv_rank_and_rope": latent.kv_rank + latent.rope_dim,
            "latent_kv": self.heads * (self.head_dim - latent.rope_dim + latent.value_dim),
            "one": 1,
        }
        return derived[axis] if axis in derived else getattr(self, axis)

    def shape(self, role: str) -> Matrix:
        outputs, inputs = ROLE_AXES[role]
        return sum(map(self.size, outputs)), self.size(inputs)


def read_geometry(settings: Json, family: Family) -> Geometry:
    """The sizes in a text config that has the family's defaults filled in."""

    def number(key: str, default: int | None = None, most: int = limits.WIDTH) -> int:
        return read_count(settings, key, default, most)

    hidden, heads = number("hidden_size"), number("num_attention_heads")
    kv_heads, latent = number("num_key_value_heads", heads), None
    if family.attention == "latent":
        rope_dim = number("qk_rope_head_dim")
        latent = Latent(
            number("q_lora_rank", 0), number("kv_lora_rank"), rope_dim, number("v_head_dim")
        )
        kv_heads, head_dim = heads, number("qk_nope_head_dim") + rope_dim
    else:
        head_dim = number("head_dim", hidden // heads)
    if not kv_heads or not head_dim:
        raise CheckpointError(f"{CONFIG}: num_key_value_heads and head_dim must be positive")

    experts = expert = shared = 0
    if family.experts:
        experts = max(number(key, 0, limits.MODULES) for key in EXPERT_COUNT_KEYS)
        expert = number(family.experts.width_key) if experts else 0
        if family.experts.shared == "shared_expert":
            shared = number("shared_expert_intermediate_size", 0)
        elif family.experts.shared:
            shared = expert * number("n_shared_experts", 0)
    layers = number("num_hidden_layers", most=limits.LAYERS)
    if 3 * layers * experts > limits.MODULES:
        raise CheckpointError(f"{CONFIG}: it has more modules than the limit of {limits.MODULES:,}")
    mlp = number("intermediate_size", 0 if experts else None)
    vocab = number("vocab_size")
    return Geometry(
        layers, hidden, vocab, heads, kv_heads, head_dim, mlp, experts, expert, shared, latent
    )


def read_count(settings: Json, key: str, default: int | None, most: int = limits.WIDTH) -> int:
    """A whole number from a config. It may be 0 only if it has a default."""
    value = settings.get(key)
    if value is None and default is not None:
        return default
    if value is None:
        raise CheckpointError(f"{CONFIG}: {key} is missing")
    least = 1 if default is None else 0
    if type(value) is not int or not least <= value <= most:
        raise CheckpointError(
            f"{CONFIG}: {key} must be a whole number from {least} to {most:,}, not {value!r:.40}"
        )
    return value
