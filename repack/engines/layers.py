"""A model's modules, joined into the fused layers that vLLM builds."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from repack.engines import features
from repack.engines.methods import AT_LOAD, handling_of
from repack.engines.target import Target
from repack.formats.reading import Reading
from repack.formats.spec import DENSE, Encoding
from repack.model.model import Model
from repack.model.module import Module
from repack.model.slots import TOWER, Blueprint, Slot

UNPLACED = "other"
"""The role of a module that the architecture does not list."""

ROUTERS = ("router", "shared_router")
NOT_LINEAR = ("embedding", "head", *ROUTERS, TOWER, UNPLACED)


@dataclass
class Layer:
    """All the fused layers of one role that the config treats alike."""

    role: str
    parts: tuple[tuple[Blueprint | None, Encoding], ...]
    """The blueprint and the encoding of each kind of module in it."""

    members: list[list[Module]] = field(default_factory=list)
    """The modules of each of the fused layers."""

    @property
    def blueprints(self) -> list[Blueprint]:
        return list(dict.fromkeys(blueprint for blueprint, _ in self.parts if blueprint))

    @property
    def cut_blueprints(self) -> list[Blueprint]:
        """Those whose cuts stand for the layer's. For experts, down's say it all."""
        placed = (each for each in self.blueprints if each.spec.placement)
        return [each for each in placed if self.role != "experts" or each.role == "expert_down"]

    @property
    def is_built_as_floats(self) -> bool:
        """Whether vLLM's class keeps the quantization config from this linear layer."""
        if self.role == "wk" and (scheme := self.encoding.weights):  # an indexer's, kept in 16 bits
            return (scheme.type, scheme.bits) != ("float", 8)
        return any(blueprint.module_class == "Router" for blueprint in self.blueprints)

    @property
    def is_quantizable(self) -> bool:
        """Whether it is one of the text model's layers that a config quantizes by default."""
        return self.role not in NOT_LINEAR and not self.is_built_as_floats

    @property
    def is_gated(self) -> bool:
        """False for experts with an up and a down projection only."""
        return self.role != "experts" or any("gate" in each.role for each in self.blueprints)

    @property
    def encodings(self) -> list[Encoding]:
        return list(dict.fromkeys(encoding for _, encoding in self.parts))

    @property
    def encoding(self) -> Encoding:
        return self.parts[0][1]

    @cached_property
    def is_mixed(self) -> bool:
        return not all(are_alike(self.encoding, other) for _, other in self.parts)

    @property
    def short_name(self) -> str:
        """What the engine calls it, such as `down_proj`."""
        placements = (each.spec.placement for each in self.blueprints)
        return next((p.layer.rpartition(".")[2] for p in placements if p), "A module")

    @property
    def modules(self) -> list[Module]:
        return [module for fused in self.members for module in fused]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(module.name for fused in self.members for module in fused)


def absent_parts(module: Module, model: Model) -> list[str]:
    """What vLLM takes to be fused to a module, though the architecture has no such tensor."""
    slot, (parent, _, leaf) = module.slot, module.name.rpartition(".")
    placement = slot.blueprint.spec.placement if slot and not slot.is_draft else None
    if not (slot and placement and model.architecture and leaf in placement.members):
        return []
    parts = (f"{parent}.{member}" for member in placement.members)
    matrices = model.architecture.matrices
    return [part for part in parts if part not in matrices] if module.name in matrices else []


def are_alike(first: Encoding, second: Encoding) -> bool:
    """Whether one layer can hold both."""
    return (first.format, first.weights, first.activations) == (
        second.format,
        second.weights,
        second.activations,
    )


def fuse(model: Model, target: Target) -> list[Layer]:
    """The model's layers, in forward order."""
    kinds: dict[tuple[Slot | None, Reading], list[Module]] = defaultdict(list)
    for module in model.modules.values():
        kinds[module.slot, module.reading].append(module)

    is_factored = model.architecture is not None and model.architecture.size("q_lora_rank") > 0
    joins_latent = is_factored and target.release.has(features.FUSED_LATENT_INPUTS)
    fused: dict[tuple[str, Hashable], list[list[Module]]] = defaultdict(list)
    for (slot, reading), modules in kinds.items():
        if slot is None:
            fused[UNPLACED, reading].append(modules)
        elif slot.blueprint.fused_role == "qkv_a" and not joins_latent:
            fused[slot.role, modules[0].name].append(modules)
        elif not slot.is_draft:
            fused[slot.blueprint.fused_role, (slot.fused_name, slot.indices)].append(modules)

    at_load = quantizes_at_load(model, target)
    layers: dict[Hashable, Layer] = {}
    for (role, _), groups in fused.items():
        parts = [(m.slot and m.slot.blueprint, m.declared) for m in (each[0] for each in groups)]
        key = role, *(modules[0].kind for modules in groups)
        if key not in layers:
            layer = Layer(role, tuple(parts))
            if at_load and layer.is_quantizable:
                layer = Layer(role, tuple((each, AT_LOAD.default) for each, _ in parts))
            layers[key] = layer
        layers[key].members.append([module for modules in groups for module in modules])
    return list(layers.values()) or _typical_layer(model)


def quantizes_at_load(model: Model, target: Target) -> bool:
    return target.quantization == AT_LOAD.name and not model.method.raw


def runs_experts_apart(model: Model, target: Target) -> bool:
    """Before it could fuse quantized experts, vLLM ran each of Mixtral's whole, as plain layers."""
    span = handling_of(model.method).fused_experts
    return model.config.get("model_type") == "mixtral" and not target.release.has(span)


def _typical_layer(model: Model) -> list[Layer]:
    """What stands for the modules of a lone config whose architecture is unknown."""
    encoding = model.method.encoding_of(["model.layers.0.mlp.down_proj"], "Linear")
    return [] if encoding == DENSE else [Layer(UNPLACED, ((None, encoding),))]
