"""How tensor parallelism cuts a model, and the sizes that it cannot cut."""

from collections.abc import Iterator
from typing import NamedTuple

from repack.engines import features
from repack.engines.layers import Layer
from repack.engines.problem import (
    REFUSED,
    Problem,
)
from repack.engines.target import Target
from repack.formats.spec import round_up
from repack.model.architecture import Architecture
from repack.model.geometry import ROLE_AXES, Axis, Geometry
from repack.model.model import Model
from repack.model.needs import Align, AlignTower, Need, SplitHeads

VOCABULARY_STEP = 64
_BY_HEAD = ("query", "kv", "attended", "latent_kv")
_PADDABLE = ("query", "kv", "attended", "mlp", "expert", "shared", "vocab")
_WIDTHS: dict[Axis, str] = {
    "mlp": "The MLP's width",
    "expert": "Each expert's width",
    "shared": "The shared experts' width",
}
_MADE_OF = {
    "experts": ("expert_down",),
    "shared_gate_up": ("shared_gate", "shared_up"),
    "qkv_a": ("q_a", "kv_a"),
}
_CUT_TOWERS = ("llava", "gemma3", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")
"""The model classes that cut their vision tower even if it does not share out."""


class Cut(NamedTuple):
    """One axis of a matrix, shared out among `ranks`."""

    axis: Axis
    whole: int
    ranks: int = 1

    @property
    def size(self) -> int:
        return self.whole // self.ranks

    def padding(self, multiple: int) -> tuple[Need, ...]:
        """The cure that makes each rank's share a multiple of `multiple`, if there is one."""
        return (Align(self.axis, multiple * self.ranks),) if self.axis in _PADDABLE else ()

    def share(self, noun: str) -> str:
        if self.ranks == 1:
            return f"A module has {self.whole} {noun}"
        each = "Each" if self.axis == "kv" else f"At TP {self.ranks} each"  # ranks may share a head
        return f"{each} rank gets {self.size} of {self.whole} {noun}"


class Shard(NamedTuple):
    """One rank's piece of a fused layer. For experts, it is that of `down`."""

    inputs: Cut
    outputs: tuple[Cut, ...]

    @property
    def width(self) -> int:
        return sum(cut.size for cut in self.outputs)


def cut_axis(axis: Axis, architecture: Architecture, target: Target) -> Cut:
    geometry = architecture.geometry
    whole, ranks = geometry.size(axis), target.tp
    if axis == "vocab":
        whole = round_up(whole, VOCABULARY_STEP)
    elif axis == "kv":
        ranks = min(ranks, geometry.kv_heads)  # further ranks hold copies
    elif (
        axis not in _PADDABLE + _BY_HEAD
        or (axis == "expert" and target.expert_parallel)
        or (axis == "shared" and whole % ranks and _copies_odd_shared_expert(architecture, target))
    ):
        ranks = 1
    return Cut(axis, whole, ranks)


def _copies_odd_shared_expert(architecture: Architecture, target: Target) -> bool:
    is_qwen = architecture.model_type == "qwen2_moe"
    return is_qwen and target.release.has(features.TRANSFORMERS_BACKEND)


def shard_of(layer: Layer, architecture: Architecture, target: Target) -> Shard | None:
    """None if the layer's shape is unknown, or does not share out evenly."""
    geometry = architecture.geometry
    if not (axes := _axes(layer)):
        return None
    cuts = [cut_axis(axis, architecture, target) for axis in axes]
    by_head = any(axis in _BY_HEAD for axis in axes)
    if any(cut.whole % cut.ranks or not cut.whole for cut in cuts) or (
        by_head and not _heads_share_out(geometry, target.tp)
    ):
        return None
    is_stored_fused = layer.parts[0][0] == "gate_up"
    if is_stored_fused and target.release.has(features.TRANSFORMERS_BACKEND):
        return Shard(cuts[0], (Cut("mlp", 2 * geometry.mlp, target.tp),))
    return Shard(cuts[0], tuple(cuts[1:]))


def uneven_cuts(model: Model, layers: list[Layer], target: Target) -> Iterator[Problem]:
    """Whatever the ranks cannot share out, whichever way it is quantized."""
    tp = target.tp
    if tp == 1 or model.architecture is None:
        return
    geometry = model.architecture.geometry

    def along(*axes: str) -> tuple[str, ...]:
        cut = (layer for layer in layers if any(axis in axes for axis in _axes(layer)))
        return tuple(name for layer in cut for name in layer.names)

    if not _heads_share_out(geometry, tp):
        message = _describe_heads(geometry, tp)
        yield Problem(
            REFUSED, message, along(*_BY_HEAD), code="head-split", cures=(SplitHeads(tp),)
        )

    for axis, subject in (*_WIDTHS.items(), ("vocab", "The padded vocabulary")):
        cut = cut_axis(axis, model.architecture, target)
        if cut.whole % cut.ranks and (modules := along(axis)):
            error = "an AssertionError" if axis == "expert" else _not_divisible(cut.whole, tp)
            message = (
                f"{subject}, {cut.whole}, does not share out among {tp} ranks. "
                f"vLLM stops with {error}."
            )
            step = VOCABULARY_STEP if axis == "vocab" else 1
            yield Problem(REFUSED, message, modules, code="width-split", cures=cut.padding(step))

    if model.architecture.model_type == "qwen3_moe" and 0 < geometry.experts < tp:
        yield Problem(
            REFUSED,
            f'vLLM stops with "Tensor parallel size {tp} is greater than the number of experts '
            f'{geometry.experts}".',
            code="width-split",
        )
    yield from _uneven_tower(model, tp)


def _axes(layer: Layer) -> list[Axis]:
    """The axis of the layer's inputs, then those of its outputs."""
    roles = _MADE_OF.get(layer.role, (layer.role,))
    if roles[0] not in ROLE_AXES:
        return []
    return [ROLE_AXES[roles[0]][1], *(axis for role in roles for axis in ROLE_AXES[role][0])]


def _heads_share_out(geometry: Geometry, tp: int) -> bool:
    return not geometry.heads % tp and not (geometry.kv_heads % tp and tp % geometry.kv_heads)


def _describe_heads(geometry: Geometry, tp: int) -> str:
    if geometry.heads % tp:
        return (
            f"The {geometry.heads} attention heads do not share out among {tp} ranks. vLLM stops "
            f'with "Total number of attention heads ({geometry.heads}) must be divisible by '
            f'tensor parallel size ({tp})".'
        )
    return (
        f"The {geometry.kv_heads} KV heads can neither be shared out among {tp} ranks nor copied "
        "evenly to them. vLLM stops with an AssertionError."
    )


def _uneven_tower(model: Model, tp: int) -> Iterator[Problem]:
    tower = model.config.get("vision_config")
    if model.config.get("model_type") not in _CUT_TOWERS or not isinstance(tower, dict):
        return
    for key in ("num_attention_heads", "num_heads", "intermediate_size"):
        size = tower.get(key)
        if type(size) is int and size % tp:
            yield Problem(
                REFUSED,
                f"The vision tower's {key}, {size}, does not share out among {tp} ranks. "
                f"vLLM stops with {_not_divisible(size, tp)}.",
                code="tower-split",
                cures=(AlignTower(tp),) * (key == "intermediate_size"),
            )
            return


def _not_divisible(size: int, tp: int) -> str:
    return f'"{size} is not divisible by {tp}"'
