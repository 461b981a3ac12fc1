"""Gate and up projections that a checkpoint stores as one matrix, though its class has two."""

from collections.abc import Iterator

from msgspec.structs import replace

from repack.model.catalog import Group, ModelClass, TensorSpec
from repack.model.names import StoredNames
from repack.model.settings import Settings
from repack.model.slots import spell

GATE, UP, FUSED = ".gate_proj", ".up_proj", ".gate_up_proj"


def as_stored(model_class: ModelClass, settings: Settings, stored: StoredNames) -> ModelClass:
    """The class, with one matrix in place of each such pair."""
    fused = {group.name for group in model_class.groups if _is_fused(group, settings, stored)}

    def groups() -> Iterator[Group]:
        for group in model_class.groups:
            if group.name in fused:
                yield replace(group, forms=tuple((_joined(form[0]),) for form in group.forms))
            elif not (group.name.endswith(UP) and group.name.replace(UP, GATE) in fused):
                yield group

    return replace(model_class, groups=list(groups())) if fused else model_class


def is_joined(spec: TensorSpec) -> bool:
    """Whether `as_stored` made it."""
    placement = spec.placement
    return spec.name.endswith(FUSED) and placement is not None and placement.members == (FUSED[1:],)


def _is_fused(group: Group, settings: Settings, stored: StoredNames) -> bool:
    gate = group.forms[0][0]
    if not (stored and gate.name.endswith(GATE) and gate.placement and not gate.experts):
        return False
    first = [*settings.rounds(group.scope)][:1]
    names = [spell(form[0].name, indices) for form in group.forms for indices in first]
    is_stored_so = any(name.replace(GATE, FUSED) in stored for name in names)
    return (
        is_stored_so
        and gate.placement.layer.endswith(FUSED)
        and not any(n in stored for n in names)
    )


def _joined(gate: TensorSpec) -> TensorSpec:
    shape = gate.shape and (f"2 * ({gate.shape[0]})", gate.shape[1])
    placement = gate.placement and replace(
        gate.placement, parts=gate.placement.parts * 2, members=(FUSED[1:],)
    )
    return replace(gate, name=gate.name.replace(GATE, FUSED), shape=shape, placement=placement)
