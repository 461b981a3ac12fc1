"""A model's modules, joined into the fused layers that vLLM builds."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from repack.engines import features
from repack.engines.target import Target
from repack.formats.methods.fp8 import Fp8Method
from repack.formats.spec import DENSE, Encoding
from repack.model.architecture import FUSED_NAMES, Slot
from repack.model.model import Model
from repack.model.module import Module

UNPLACED = "other"
"""The role of a module that the architecture does not list."""

ROUTERS = ("router", "shared_router")
NOT_LINEAR = ("embedding", "head", *ROUTERS, UNPLACED)
_QUANTIZED_AT_LOAD = Fp8Method({}).default
_FUSED_EXPERTS = {
    "gptq": features.GPTQ_EXPERTS,
    "awq": features.AWQ_EXPERTS,
    "compressed-tensors": features.CT_EXPERTS,
}
_FUSED_NAMES = FUSED_NAMES | {"qkv_a": "fused_qkv_a_proj"}


@dataclass
class Layer:
    """All the fused layers of one role that the config treats alike."""

    role: str
    parts: tuple[tuple[str, Encoding], ...]
    """The role and the encoding of each kind of module in it."""

    members: list[list[Module]] = field(default_factory=list)
    """The modules of each of the fused layers."""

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
    def modules(self) -> list[Module]:
        return [module for fused in self.members for module in fused]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(module.name for fused in self.members for module in fused)

    def fused_name(self, module: str) -> str:
        """What vLLM calls the fused layer that holds `module`."""
        if self.role == "experts":
            return module.rsplit(".", 2)[0]
        parent, _, leaf = module.rpartition(".")
        return f"{parent}.{_FUSED_NAMES.get(self.role, leaf)}"


def are_alike(first: Encoding, second: Encoding) -> bool:
    """Whether one layer can hold both."""
    return (first.format, first.weights, first.activations) == (
        second.format,
        second.weights,
        second.activations,
    )


def fuse(model: Model, target: Target) -> list[Layer]:
    """The model's layers, in forward order."""
    kinds: dict[tuple[Slot | None, int], list[Module]] = defaultdict(list)
    for module in model.modules.values():
        kinds[module.slot, id(module.declared)].append(module)

    latent = model.architecture.geometry.latent if model.architecture else None
    joins_latent = bool(latent and latent.q_rank) and target.release.has(
        features.FUSED_LATENT_INPUTS
    )
    fused: dict[tuple[str, int | None], list[list[Module]]] = defaultdict(list)
    for (slot, identity), modules in kinds.items():
        if slot is None:
            fused[UNPLACED, identity].append(modules)
        elif joins_latent and slot.role in ("q_a", "kv_a"):
            fused["qkv_a", slot.layer].append(modules)
        elif latent and slot.role == "q":
            fused["q", slot.layer].append(modules)
        else:
            fused[slot.fused_role, slot.layer].append(modules)

    at_load = quantizes_at_load(model, target)
    layers: dict[tuple[str, tuple[tuple[Slot | None, int], ...]], Layer] = {}
    for (role, _), groups in fused.items():
        firsts = [modules[0] for modules in groups]
        key = role, tuple((m.slot and Slot(m.slot.role), id(m.declared)) for m in firsts)
        if key not in layers:
            is_requantized = at_load and role not in NOT_LINEAR
            parts = [
                (
                    m.slot.role if m.slot else role,
                    _QUANTIZED_AT_LOAD if is_requantized else m.declared,
                )
                for m in firsts
            ]
            layers[key] = Layer(role, tuple(parts))
        layers[key].members.append([module for modules in groups for module in modules])
    return list(layers.values()) or _typical_layer(model)


def quantizes_at_load(model: Model, target: Target) -> bool:
    return target.quantization == "fp8" and not model.method.raw


def runs_experts_apart(model: Model, target: Target) -> bool:
    """Before it could fuse quantized experts, vLLM ran each of Mixtral's whole, as plain layers."""
    span = _FUSED_EXPERTS.get(model.method.name, features.Span())
    return model.config.get("model_type") == "mixtral" and not target.release.has(span)


def _typical_layer(model: Model) -> list[Layer]:
    """What stands for the modules of a lone config whose architecture is unknown."""
    encoding = model.method.encoding_of(["model.layers.0.mlp.down_proj"], "Linear")
    return [] if encoding == DENSE else [Layer(UNPLACED, ((UNPLACED, encoding),))]
