"""What a model is, in words and numbers."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import prod

from repack import wording
from repack.formats.spec import Encoding
from repack.model.model import Model
from repack.rewrite.survey import Survey, stored_bytes


@dataclass(frozen=True)
class ModuleKind:
    roles: list[str]
    encoding: Encoding
    modules: int
    weights: int
    nbytes: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / max(self.weights, 1)


def module_kinds(model: Model) -> list[ModuleKind]:
    """The modules by how they are stored, the most weights first."""
    if model.architecture:
        groups = list(Survey(model, model.architecture).kinds.values())
    else:
        groups = list(model.kinds)
    roles: dict[Encoding, dict[str, None]] = defaultdict(dict)
    totals: dict[Encoding, Counter[str]] = defaultdict(Counter)
    for members in groups:
        first, spec = members[0], members[0].spec
        if spec is not None:
            nbytes = sum(module.nbytes for module in members) or len(members) * stored_bytes(spec)
            roles[spec.encoding][first.slot.role if first.slot else "other"] = None
            weights = len(members) * prod(spec.shape)
            totals[spec.encoding].update(modules=len(members), weights=weights, nbytes=nbytes)
    kinds = (ModuleKind(list(roles[e]), e, **totals[e]) for e in roles)
    return sorted(kinds, key=lambda kind: (kind.encoding.weights is None, -kind.weights))


def describe_geometry(model: Model) -> str:
    if model.architecture is None:
        return "unknown"
    geometry = model.architecture.geometry
    words = [wording.count(geometry.layers, "layer"), f"hidden {geometry.hidden}"]
    words.append(f"{geometry.heads} heads and {geometry.kv_heads} KV heads of {geometry.head_dim}")
    words.append(
        f"{geometry.experts} experts of {geometry.expert}"
        if geometry.experts
        else f"MLP {geometry.mlp}"
    )
    return ", ".join(words)
