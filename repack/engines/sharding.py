"""How tensor parallelism cuts each layer into shards."""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import NamedTuple

from repack.engines import features
from repack.engines.layers import Layer
from repack.engines.target import Target
from repack.formats.spec import round_up
from repack.model.architecture import Architecture
from repack.model.axes import COUNT, Axis
from repack.model.catalog import OutputPart, Sharing
from repack.model.needs import Align, Need
from repack.model.settings import keys_of
from repack.model.slots import Blueprint

ANY_MODULE = "A module"
"""It stands in a message until the layer is known."""

VOCABULARY_STEP = 64
KIMI_EXPERT_WIDTH = 256


class Cut(NamedTuple):
    """One stretch of a matrix's side, shared out among `ranks`."""

    axis: Axis
    whole: int
    ranks: int = 1

    @property
    def size(self) -> int:
        return self.whole // self.ranks

    def padding(self, multiple: int) -> tuple[Need, ...]:
        """The cure that makes each rank's share a multiple of `multiple`, if there is one."""
        step, axis = multiple * self.ranks, self.axis
        return (Align(axis.key, step // gcd(step, axis.unit)),) if axis.key else ()

    def share(self, noun: str) -> str:
        if self.ranks == 1:
            return f"{ANY_MODULE} has {self.whole} {noun}"
        may_be_copied = self.axis.kind == "kv heads"
        each = "Each" if may_be_copied else f"At TP {self.ranks} each"
        return f"{each} rank gets {self.size} of {self.whole} {noun}"


class Shard(NamedTuple):
    """One rank's piece of a matrix or a fused layer. For experts, it is that of `down`."""

    inputs: Cut
    outputs: tuple[Cut, ...]

    @property
    def width(self) -> int:
        return sum(cut.size for cut in self.outputs)


class Count(NamedTuple):
    """A number of heads, groups or experts that ranks take whole."""

    key: str
    value: int
    sharing: Sharing

    def suits(self, tp: int) -> bool:
        match self.sharing:
            case "copied":
                return not (self.value % tp and tp % self.value)
            case "single":
                return self.value == 1 or not self.value % tp
            case "at least":
                return self.value >= tp
        return self.sharing == "any" or not self.value % tp


def shard_of(layer: Layer, architecture: Architecture, target: Target) -> Shard | None:
    """None if vLLM's layer is not known, or does not share out evenly."""
    blueprints = layer.cut_blueprints
    shards = [cut_matrix(blueprint, architecture, target) for blueprint in blueprints]
    if block := _padded_block(layer, architecture, target):
        shards = [
            Shard(_in_blocks(s.inputs, block), (_in_blocks(s.outputs[0], block),)) for s in shards
        ]
    cuts = [cut for shard in shards for cut in (shard.inputs, *shard.outputs)]
    counts = (count for blueprint in blueprints for count in counts_of(blueprint, architecture))
    if not shards or any(cut.whole % cut.ranks or not cut.whole for cut in cuts):
        return None
    if not all(count.suits(target.tp) for count in counts):
        return None
    return Shard(shards[0].inputs, tuple(cut for shard in shards for cut in shard.outputs))


def _padded_block(layer: Layer, architecture: Architecture, target: Target) -> int:
    """On NVIDIA, DeepSeek V4's class pads its shared experts to whole FP8 blocks on each rank."""
    is_padded = (
        architecture.model_type == "deepseek_v4"
        and layer.role.startswith("shared_")
        and layer.encoding.format == "deepseek-fp8"
        and target.release.has(features.DEEPSEEK_V4_PADS_BLOCKS)
        and (target.gpu is None or target.gpu.chip.platform == "CUDA")
    )
    return layer.encoding.weights.block_rows if is_padded and layer.encoding.weights else 0


def least_expert_width(model_type: str, target: Target) -> int:
    """What the model's class pads each rank's part of an expert to."""
    pads = model_type == "kimi_linear" and target.release.has(features.KIMI_LINEAR_PADS_EXPERTS)
    return KIMI_EXPERT_WIDTH if pads and target.tp > 1 and not target.expert_parallel else 0


def _in_blocks(cut: Cut, block: int) -> Cut:
    return cut._replace(whole=round_up(cut.whole, block * cut.ranks)) if cut.ranks > 1 else cut


def cut_matrix(blueprint: Blueprint, architecture: Architecture, target: Target) -> Shard:
    """What one rank holds of a module. One that vLLM was not seen to cut is taken to be whole."""
    spec, tp = blueprint.spec, target.tp
    assert spec.shape
    split = spec.placement.split if spec.placement else "whole"
    if split == "experts" and not target.expert_parallel:
        split = "inputs" if blueprint.role == "expert_down" else "outputs"

    def cut(formula: str, ranks: int = 1) -> Cut:
        whole = architecture.settings.evaluate(formula, blueprint.indices)
        first = architecture.axes.of_formula(formula, blueprint.indices)[0]
        axis = first if first.length == whole else Axis(None, whole)
        if whole % ranks and _gives_way(formula, architecture):
            return Cut(axis, round_up(whole, ranks), ranks) if spec.experts else Cut(axis, whole)
        return Cut(axis, whole, ranks)

    def cut_part(part: OutputPart) -> Cut:
        count = _count_of(part, blueprint, architecture)
        if part.sharing == "any" or (count and count.sharing == "any" and count.value % tp):
            return cut(part.size)
        is_copied = count and count.sharing in ("copied", "single")
        return cut(part.size, min(tp, count.value) if count and is_copied else tp)

    rows, inputs = spec.shape[0], cut(spec.shape[1], tp if split == "inputs" else 1)
    if split == "vocabulary":
        padded = round_up(blueprint.matrix[0], VOCABULARY_STEP)
        if padded % tp and target.release.has(features.PADS_VOCABULARY_TO_TP):
            padded = round_up(padded, VOCABULARY_STEP * tp)
        return Shard(inputs, (Cut(Axis(next(iter(keys_of(rows)), None), padded), padded, tp),))
    if split == "outputs" and spec.placement and spec.placement.parts:
        parts: Sequence[OutputPart] = spec.placement.parts
        if blueprint.role == "gate_up" and not target.release.has(features.TRANSFORMERS_BACKEND):
            parts = _as_gate_and_up(parts)
        return Shard(inputs, tuple(map(cut_part, parts)))
    return Shard(inputs, (cut(rows, tp if split == "outputs" else 1),))


def _as_gate_and_up(parts: Sequence[OutputPart]) -> Sequence[OutputPart]:
    """An engine's own class holds two parts where transformers' class has one matrix."""
    half = parts[0].size.removeprefix("2 * ")
    return parts if half == parts[0].size else [OutputPart(half)] * 2


def counts_of(blueprint: Blueprint, architecture: Architecture) -> Iterator[Count]:
    """The counts that must suit TP for this module to be cut."""
    spec, sharing = blueprint.spec, architecture.model_class.sharing
    if spec.placement is None or spec.placement.split == "whole":
        return
    parts = (_count_of(part, blueprint, architecture) for part in spec.placement.parts)
    own = {count.key: count for count in parts if count}
    yield from own.values()
    layer = architecture.settings.in_layer(blueprint.layer)
    keys = {key for formula in (*(spec.shape or ()), spec.experts) for key in keys_of(formula)}
    for key in sorted(keys & sharing.keys() - own.keys()):
        value = layer.get(key)
        if type(value) is int and value and (COUNT.search(key) or sharing[key] == "at least"):
            yield Count(key, value, sharing[key])


def _count_of(part: OutputPart, blueprint: Blueprint, architecture: Architecture) -> Count | None:
    value = part.heads and architecture.settings.count(part.heads, blueprint.indices)
    if not value:
        return None
    key = next(reversed(keys_of(part.heads)), "")
    if (
        part.sharing == "copied" and key == architecture.axes.heads_key
    ):  # as in multi-query attention
        return Count(architecture.axes.kv_heads_key, value, part.sharing)
    return Count(key, value, architecture.model_class.sharing.get(key, part.sharing))


def _gives_way(formula: str, architecture: Architecture) -> bool:
    """Whether vLLM pads such a width, or keeps it whole, where it does not share out."""
    sharing = architecture.model_class.sharing
    return any(sharing.get(key) == "any" for key in keys_of(formula) if not key.endswith("experts"))
