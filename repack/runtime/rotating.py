"""Applies compressed-tensors' online rotations to a module's inputs and outputs."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import sqrt

import torch

from repack.checkpoint.tensor import Values
from repack.errors import CheckpointError
from repack.model.model import Model
from repack.model.rotations import Rotated, find_rotations
from repack.runtime.strips import as_tensor


@dataclass
class Rotations:
    """Orthogonal blocks, in the order in which they multiply."""

    inputs: list[torch.Tensor] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)


def rotate(values: torch.Tensor, blocks: list[torch.Tensor]) -> torch.Tensor:
    for block in blocks:
        runs = torch.unflatten(values, -1, (-1, len(block))).float()
        values = (runs @ block).flatten(-2).to(values.dtype)
    return values


def read_rotations(model: Model, device: torch.device) -> dict[str, Rotations]:
    blocks: dict[tuple[str, Values | None, int], torch.Tensor] = {}
    rotations: dict[str, Rotations] = defaultdict(Rotations)
    for rotated in find_rotations(model):
        if (key := (rotated.rotation.name, rotated.matrix, rotated.size)) not in blocks:
            blocks[key] = _signs(rotated).to(device, torch.float32) / sqrt(rotated.size)
        block = blocks[key].T if rotated.rotation.inverse else blocks[key]
        if rotated.rotation.location == "input":
            rotations[rotated.module].inputs.insert(0, block)  # as the library's hooks run
        else:
            rotations[rotated.module].outputs.append(block)
    return dict(rotations)


def _signs(rotated: Rotated) -> torch.Tensor:
    from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix

    if rotated.matrix is not None:
        return as_tensor(rotated.matrix.array())
    if rotated.rotation.type != "hadamard":
        raise CheckpointError(f"{rotated.module}.{rotated.rotation.suffix} is missing")
    matrix: torch.Tensor = deterministic_hadamard_matrix(rotated.size, torch.float32)
    return matrix
