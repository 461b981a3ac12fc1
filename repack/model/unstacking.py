"""A model with stacked experts, read as if it had been saved with a module for each."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from repack.checkpoint.tensor import Tensor
from repack.errors import UnsupportedError
from repack.formats.derived import halves
from repack.model.model import Model, read_model
from repack.model.module import Module


def unstacked(model: Model) -> Model:
    """Raises UnsupportedError if the experts cannot be taken apart."""
    stacked = {tensor.name for stack in model.stacks.values() for tensor in stack.tensors.values()}
    tensors = {name: t for name, t in model.checkpoint.tensors.items() if name not in stacked}
    for name in model.stacks:
        if f"{name}_bias" in model.tensors or f"{name}.bias" in model.tensors:
            raise UnsupportedError("Loaders read experts that have biases only as stacks")
    for module in model.modules.values():
        if module.stack:
            tensors |= {part.name: part for part in _taken_apart(module)}
    return read_model(replace(model.checkpoint, tensors=tensors))


def _taken_apart(module: Module) -> Iterator[Tensor]:
    names, spec = module.listed_names, module.weight().spec
    is_fused, scheme = len(names) == 2, spec.encoding.weights
    if is_fused and spec.shape[0] % (2 * (scheme.block_rows if scheme else 1)):
        raise UnsupportedError(f"The gate and up of {module.name} share a block of scales")
    for suffix, tensor in module.parts.items():
        has_rows = is_fused and tensor.shape[:1] not in ((), (1,))
        pieces = halves(tensor) if has_rows else [tensor] * len(names)
        for name, piece in zip(names, pieces, strict=True):
            yield msgspec.structs.replace(piece, name=f"{name}.{suffix}")
