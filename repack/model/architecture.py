"""The modules and vectors that a config calls for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from repack.checkpoint.json_file import Json
from repack.formats.methods.method import ModuleClass
from repack.model.families import MLP, PROJECTIONS, QKV, Experts, Family
from repack.model.geometry import ROLE_AXES, Axis, Geometry, read_count
from repack.model.names import Naming

FUSED_ROLES = {
    **dict.fromkeys(QKV, "qkv"),
    **dict.fromkeys(("gate", "up"), "gate_up"),
    **dict.fromkeys(("shared_gate", "shared_up"), "shared_gate_up"),
    **dict.fromkeys(("expert_gate", "expert_up", "expert_down"), "experts"),
}
"""What engines join each role into. A role that is not listed stands alone."""

FUSED_NAMES = {"qkv": "qkv_proj", "gate_up": "gate_up_proj", "shared_gate_up": "gate_up_proj"}
"""What engines call the module of a fused role."""


class Slot(NamedTuple):
    """Where a matrix sits in the model."""

    role: str
    layer: int | None = None

    @property
    def fused_role(self) -> str:
        return FUSED_ROLES.get(self.role, self.role)


class Vector(NamedTuple):
    """A norm or a bias: the axes that it runs along, end to end."""

    axes: tuple[Axis, ...]
    layer: int | None = None


@dataclass(frozen=True)
class Architecture:
    model_type: str
    """The text model's type. `listed` says whether repack knows it, or matched it to a layout."""

    listed: bool
    family: Family
    geometry: Geometry
    settings: Json
    """The text config, with defaults filled in."""

    naming: Naming
    tied: bool
    draft_layers: int = 0
    """Multi-token prediction layers that are stored after the last real one."""

    generates: bool = True
    """It predicts tokens. An embedding or reward model has no head, or one of its own."""

    @property
    def stores_head(self) -> bool:
        return self.generates and not self.tied

    @cached_property
    def matrices(self) -> dict[str, Slot]:
        """Every module with a matrix, by name, in forward order. A tied head is included."""
        matrices = {f"{self.naming.text}embed_tokens": Slot("embedding")}
        for layer in range(self.geometry.layers + self.draft_layers):
            prefix = self.layer_prefix(layer)
            slots = {role: Slot(role, layer) for role in ROLE_AXES}
            members = self._sparse_layer if self.is_sparse(layer) else self._dense_layer
            matrices.update({prefix + name: slots[role] for name, role in members})
        return matrices | {self.naming.head: Slot("head")}

    @cached_property
    def vectors(self) -> dict[str, Vector]:
        """Every norm and bias, by tensor name."""
        vectors = {}
        if self.family.norms:
            vectors[f"{self.naming.text}norm.weight"] = Vector(("hidden",))
        for layer in range(self.geometry.layers + self.draft_layers):
            prefix = self.layer_prefix(layer)
            for name, axis in self._layer_vectors(layer):
                vectors[prefix + name] = Vector((axis,), layer)
        if biased := self._biased_roles():
            for name, slot in self.matrices.items():
                if slot.role in biased:
                    vectors[f"{name}.bias"] = Vector(ROLE_AXES[slot.role][0], slot.layer)
        return vectors

    def layer_prefix(self, layer: int) -> str:
        return f"{self.naming.text}layers.{layer}."

    def module_class(self, role: str) -> ModuleClass:
        if role == "router":
            return (
                "Linear" if self.family.experts and self.family.experts.linear_router else "Router"
            )
        classes: dict[str, ModuleClass] = {"embedding": "Embedding", "head": "Head"}
        return classes.get(role, "Router" if role == "shared_router" else "Linear")

    def is_sparse(self, layer: int) -> bool:
        """Whether the layer has experts in place of an MLP."""
        settings = self.settings
        dense_layers = settings.get("mlp_only_layers")
        return (
            self.geometry.experts > 0
            and not (isinstance(dense_layers, list) and layer in dense_layers)
            and layer >= read_count(settings, "first_k_dense_replace", 0)
            and (layer + 1) % (read_count(settings, "decoder_sparse_step", 1) or 1) == 0
            and layer % (read_count(settings, "moe_layer_freq", 1) or 1) == 0
        )

    def _biased_roles(self) -> set[str]:
        flags = self.family.bias_flags
        return set(self.family.biased).union(*(flags[k] for k in flags if self.settings.get(k)))

    @cached_property
    def _dense_layer(self) -> list[tuple[str, str]]:
        roles = ("gate_up", "down") if self.family.fused_mlp else MLP
        return self._attention() + [(f"mlp.{role}_proj", role) for role in roles]

    @cached_property
    def _sparse_layer(self) -> list[tuple[str, str]]:
        experts = self.family.experts or Experts()
        members = [*self._attention(), (f"{experts.block}.gate", "router")]
        for expert in range(self.geometry.experts):
            prefix = f"{experts.block}.experts.{expert}"
            members += _mlp(prefix, experts.projections, "expert")
        if self.geometry.shared:
            members += _mlp(f"{experts.block}.{experts.shared}", PROJECTIONS, "shared")
            if experts.shared == "shared_expert":
                members.append((f"{experts.block}.shared_expert_gate", "shared_router"))
        return members

    def _attention(self) -> list[tuple[str, str]]:
        roles: tuple[str, ...] = ("qkv",) if self.family.attention == "fused" else QKV
        if latent := self.geometry.latent:
            roles = (*(("q_a", "q_b") if latent.q_rank else ("q",)), "kv_a", "kv_b")
        return [
            (f"self_attn.{role}_proj" + "_with_mqa" * (role == "kv_a"), role)
            for role in (*roles, "o")
        ]

    def _layer_vectors(self, layer: int) -> Iterator[tuple[str, Axis]]:
        family = self.family
        for norm in family.norms:
            yield f"{norm}.weight", "hidden"
        if family.qk_norm:
            per_head = family.qk_norm == "per head"
            yield "self_attn.q_norm.weight", "head" if per_head else "query"
            yield "self_attn.k_norm.weight", "head" if per_head else "kv"
        if latent := self.geometry.latent:
            yield "self_attn.kv_a_layernorm.weight", "kv_rank"
            if latent.q_rank:
                yield "self_attn.q_a_layernorm.weight", "q_rank"
        if family.experts and family.experts.router_bias and self.is_sparse(layer):
            yield f"{family.experts.block}.gate.e_score_correction_bias", "experts"


def _mlp(prefix: str, projections: tuple[str, ...], kind: str) -> list[tuple[str, str]]:
    pairs = zip(projections, MLP, strict=True)
    return [(f"{prefix}.{projection}", f"{kind}_{role}") for projection, role in pairs]
