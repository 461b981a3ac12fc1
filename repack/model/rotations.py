"""Which stored matrix each module's rotations use."""

from collections.abc import Iterator
from typing import NamedTuple

from repack.checkpoint.tensor import Values
from repack.formats.methods.method import Rotation
from repack.model.model import Model, class_of


class Rotated(NamedTuple):
    module: str
    rotation: Rotation
    size: int
    matrix: Values | None
    """None if no module stores a square one of this size."""


def find_rotations(model: Model) -> Iterator[Rotated]:
    """In the order in which they are applied to each module."""
    method = model.method
    if not method.rotations:
        return
    shared = {
        (rotation.name, tensor.shape): tensor
        for name, tensor in model.tensors.items()
        for rotation in method.rotations
        if name.endswith(f".{rotation.suffix}")
    }
    for name, module in model.modules.items():
        if module.spec is None:
            continue
        outputs, inputs = module.spec.shape
        for rotation in method.rotations_of(model.naming.spellings(name), class_of(name)):
            size = rotation.size or (inputs if rotation.location == "input" else outputs)
            own = model.tensors.get(f"{name}.{rotation.suffix}")
            is_own = own is not None and own.shape == (size, size)
            matrix = own if is_own else shared.get((rotation.name, (size, size)))
            yield Rotated(name, rotation, size, matrix)
