"""Where a tensor sits in a model, and what its instances in all layers have in common."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from repack.checkpoint.tensor import Shape
from repack.formats.methods.method import ModuleClass
from repack.formats.spec import Matrix
from repack.model.catalog import TensorSpec

Indices = tuple[int, ...]
BlockKind = Literal["mixer", "MLP", "experts"]
"""A mixer is attention, or what stands in its place. Shared experts are an MLP."""

TOWER = "tower"
_EXPERT_ROLES = {
    "w1": "gate",
    "w3": "up",
    "w2": "down",
    "input_linear": "gate_up",
    "output_linear": "down",
}
_LEAF = re.compile(r"(\.\{e\})?\.\w+(\.weight|\.bias|\.\{e\})?$")
_MLP = re.compile(r"mlp|feed_forward|ffn|moe|shared_|\.(fc\d|(gate|up|down)_proj)$")
_PROJECTION = re.compile(r"_proj(_with_mqa)?$")


@dataclass(eq=False)
class Blueprint:
    """What the instances of one tensor have in common, in all the layers where they are alike."""

    spec: TensorSpec
    indices: Indices
    """Those of the first such layer."""

    shape: Shape | None
    """For a matrix, `(outputs, inputs)`. None if only the real class knows it."""

    experts: int
    is_text: bool
    aliases: Mapping[str, bool] = field(default_factory=dict)
    """The patterns of its other names: in other ways of saving, and in a loaded model. Each
    with whether vLLM heeds it in an ignore list."""

    has_aligned_tower: bool = True

    @property
    def layer(self) -> int | None:
        """The first of the text model's layers that has it."""
        return self.indices[0] if self.indices and self.is_text else None

    @cached_property
    def is_stacked(self) -> bool:
        return self.spec.name.endswith(".{e}")

    @cached_property
    def matrix(self) -> Matrix:
        assert self.shape
        return self.shape[0], self.shape[1]

    def stored_shape(self, suffixes: Collection[str]) -> Matrix:
        """GPT-2's Conv1D keeps its floats as `[inputs, outputs]`. Packed, it is like any other."""
        if self.spec.kind == "Conv1D" and not self.experts and "weight" in suffixes:
            return self.matrix[1], self.matrix[0]
        return self.matrix

    @cached_property
    def role(self) -> str:
        """A short name for reports, such as `q`, `shared_up` or `expert_down`."""
        spec = self.spec
        steps = spec.name.removesuffix(".{e}").split(".")
        last = _PROJECTION.sub("", steps[-1])
        if spec.kind == "Head":
            return "head"
        if not self.is_text:
            return TOWER
        if spec.kind == "Embedding":
            return "embedding"
        if spec.experts:
            return f"expert_{_EXPERT_ROLES.get(last, last)}"
        if steps[-1] == "shared_expert_gate":
            return "shared_router"
        if steps[-1] == "gate" or "router" in steps[-2:]:
            return "router"
        is_shared = any(step.startswith("shared_") for step in steps[-2:-1])
        return f"shared_{_EXPERT_ROLES.get(last, last)}" if is_shared else last

    @cached_property
    def fused_role(self) -> str:
        """The same for the layer that vLLM loads it into, such as `qkv` or `experts`."""
        placement, role = self.spec.placement, self.role
        if placement is None or role in ("head", "embedding", TOWER) or role.endswith("router"):
            return role
        if placement.split == "experts":
            return "experts"
        last = _PROJECTION.sub("", placement.layer.rpartition(".")[2]).removeprefix("fused_")
        return f"shared_{last}" if role.startswith("shared_") else last

    @cached_property
    def block(self) -> str:
        """The pattern for the name of the MLP, set of experts or mixer that it lies in."""
        return _LEAF.sub("", self.spec.name)

    @cached_property
    def block_kind(self) -> BlockKind:
        if self.experts:
            return "experts"
        return "MLP" if _MLP.search(self.spec.name) and "attn" not in self.spec.name else "mixer"

    @cached_property
    def module_class(self) -> ModuleClass:
        kind, placement = self.spec.kind, self.spec.placement
        if kind == "Head" or kind == "Embedding":
            return kind
        if placement and placement.needs_aligned_tower and not self.has_aligned_tower:
            return "Router"
        is_linear = placement.quantizes if placement else kind != "Router"
        return "Linear" if is_linear else "Router"


class Slot(NamedTuple):
    """Where a tensor sits in the model. All of a layer's experts share one."""

    blueprint: Blueprint
    indices: Indices
    is_draft: bool = False
    """It serves multi-token prediction, and is like its namesake in the last layer."""

    copies: int = 1
    """How many experts each of its modules stands for."""

    @property
    def role(self) -> str:
        return self.blueprint.role

    @property
    def layer(self) -> int | None:
        return self.indices[0] if self.indices and self.blueprint.is_text else None

    @property
    def fused_name(self) -> str:
        """What vLLM calls the layer that holds it."""
        spec = self.blueprint.spec
        return spell(spec.placement.layer if spec.placement else spec.name, self.indices)

    def other_names(self, name: str) -> dict[str, bool]:
        """What the module `name`, which sits here, is called elsewhere. See `aliases`."""
        aliases = {} if self.is_draft else self.blueprint.aliases
        return {self.sibling(name, pattern): heeded for pattern, heeded in aliases.items()}

    def sibling(self, name: str, pattern: str) -> str:
        """`pattern`, filled in with the layer and the expert of the module `name`."""
        start = spell(self.blueprint.spec.name, self.indices).partition("{e}")[0]
        expert = name.removeprefix(start).partition(".")[0]
        return spell(pattern, self.indices).replace("{e}", expert)


def spell(pattern: str, indices: Indices) -> str:
    """A name with its loop variables filled in, but for the expert's number."""
    for variable, index in zip(("{i}", "{j}", "{k}"), indices, strict=False):
        pattern = pattern.replace(variable, str(index))
    return pattern
