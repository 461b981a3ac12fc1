"""What a model is, in words and numbers."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import prod

from repack import wording
from repack.formats.spec import Encoding
from repack.model.model import Model
from repack.rewrite.planner.source_index import SourceIndex, count_modules, stored_bytes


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
    roles: dict[Encoding, dict[str, None]] = defaultdict(dict)
    totals: dict[Encoding, Counter[str]] = defaultdict(Counter)
    for members in SourceIndex(model).kinds.values() if model.architecture else model.kinds:
        first, spec, count = members[0], members[0].spec, count_modules(members)
        if spec is not None:
            nbytes = sum(module.nbytes for module in members) or count * stored_bytes(spec)
            roles[spec.encoding][first.slot.role if first.slot else "other"] = None
            weights = count * prod(spec.shape)
            totals[spec.encoding].update(modules=count, weights=weights, nbytes=nbytes)
    kinds = (ModuleKind(list(roles[e]), e, **totals[e]) for e in roles)
    return sorted(kinds, key=lambda kind: (kind.encoding.weights is None, -kind.weights))


def describe_geometry(model: Model) -> str:
    if model.architecture is None:
        return "unknown"
    architecture, (heads, kv_heads) = model.architecture, model.architecture.axes.heads()
    words = [
        wording.count(architecture.layers, "layer"),
        f"hidden {architecture.size('hidden_size')}",
    ]
    if architecture.has_latent_attention:
        words.append(f"{heads} heads of latent attention")
    elif architecture.size("num_attention_heads"):
        words.append(f"{heads} heads and {kv_heads} KV heads of {architecture.axes.head_dim}")
    widths = {b.role: b.matrix[1] for b in architecture.inventory.blueprints if b.spec.kind}
    if "expert_down" in widths:
        words.append(f"{architecture.experts} experts of {widths['expert_down']}")
    elif "down" in widths:
        words.append(f"MLP {widths['down']}")
    return ", ".join(words)
