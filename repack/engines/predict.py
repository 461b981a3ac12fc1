"""What vLLM will do with a model on a target."""

from dataclasses import dataclass, field

from repack.engines.obstacle import Obstacle
from repack.engines.target import Target
from repack.model.geometry import ROLE_AXES
from repack.model.model import Model
from repack.model.needs import Align, Regroup, SplitHeads

__all__ = ["Obstacle", "Prediction", "predict"]


@dataclass(frozen=True)
class Prediction:
    obstacles: tuple[Obstacle, ...] = ()
    kernels: dict[str, str] = field(default_factory=dict)
    slow: int = 0
    dtype: str | None = None
    notes: tuple[str, ...] = ()


def predict(model: Model, target: Target) -> Prediction:
    dtype = {"F16": "float16"}.get(model.dtype or "F16", "bfloat16")
    dtype = dtype if target.dtype == "auto" else target.dtype
    if model.architecture is None:
        return Prediction(dtype=dtype)
    geometry, tp, obstacles = model.architecture.geometry, target.tp, []
    if geometry.heads % tp or (geometry.kv_heads % tp and tp % geometry.kv_heads):
        message = f"{geometry.heads} heads do not share out among {tp} ranks."
        obstacles.append(Obstacle("head-split", message, (SplitHeads(tp),)))
    seen = set()
    for module in model.modules.values():
        scheme = module.declared.weights
        role = module.slot.role if module.slot else ""
        if role in ("o", "down", "expert_down") and role not in seen and scheme:
            seen.add(role)
            axis, size = ROLE_AXES[role][1], scheme.group_size
            if size and geometry.size(axis) % (size * tp):
                cures = Align(axis, size * tp), Regroup(size // 2)
                obstacles.append(Obstacle("group-split", "A group is cut.", cures, (module.name,)))
    return Prediction(tuple(obstacles), dtype=dtype)
