"""The ways in which a checkpoint's tensors make up a parameter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch.nn import functional

from repack.checkpoint.tensor import Array, Shape
from repack.errors import RepackError
from repack.model.module import Module
from repack.runtime.device import Compute
from repack.runtime.peaks import Peaks
from repack.runtime.rounding import Rounding, make_rounding
from repack.runtime.streamed import Source
from repack.runtime.strips import Decoder, Strip, as_tensor, open_weight


@dataclass
class Supply:
    """What the matrices of one model share."""

    compute: Compute
    peaks: Peaks = field(default_factory=Peaks)
    keeps_weights: bool = False
    kept: dict[str, list[Strip]] = field(default_factory=dict)
    decoder: Decoder = field(init=False)


class Matrix(Source):
    """One stored module, in any format."""

    def __init__(self, module: Module, supply: Supply) -> None:
        self.module = module
        self._spec = module.weight().spec
        self.shape = self._spec.shape
        self.is_quantized = self._spec.encoding.weights is not None
        self._supply = supply

    def whole(self) -> torch.Tensor:
        parts = [strip for _, strip in self._strips(together=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def product(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        peaks, name = self._supply.peaks, self.module.name
        peaks.see(name, inputs, is_input=True)
        if self._rounding:
            inputs = self._rounding(inputs)
        outputs = inputs.new_empty(*inputs.shape[:-1], self.shape[0])
        for rows, strip in self._strips():
            part = functional.linear(inputs, strip, None if bias is None else bias[rows])
            if len(strip) == self.shape[0]:
                outputs = part
            else:
                outputs[..., rows] = part
        peaks.see(name, outputs)
        return outputs

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        compute, weight = self._supply.compute, open_weight(self.module)
        wanted, places = torch.unique(ids, return_inverse=True)
        rows = np.concatenate([weight.values(slice(row, row + 1)) for row in wanted.tolist()])
        return torch.from_numpy(rows).to(compute.device, compute.dtype)[places]

    def _strips(self, together: bool = False) -> Iterable[Strip]:
        supply, name = self._supply, self.module.name
        if not supply.keeps_weights:
            return supply.decoder.strips(self.module, keep=together)
        if name not in supply.kept:
            supply.kept[name] = list(supply.decoder.strips(self.module, keep=True))
        return supply.kept[name]

    @cached_property
    def _rounding(self) -> Rounding | None:
        if (scheme := self._spec.encoding.activations) is None:
            return None
        name = self.module.name
        tensors = {f"{name}.{role}": part for role, part in self.module.weight().companions.items()}
        return make_rounding(scheme, tensors, f"{name}.input", self._supply.compute.device)


class Joined(Source):
    """Matrices end to end along their outputs, as transformers joins an expert's gate and up."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self._parts = parts
        self.shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]

    def whole(self) -> torch.Tensor:
        return torch.cat([part.whole() for part in self._parts])

    def product(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        outputs = torch.cat([part.product(inputs, None) for part in self._parts], dim=-1)
        return outputs if bias is None else outputs + bias


class Stack(Source):
    """Experts that are stored apart, and that transformers holds as one parameter."""

    def __init__(self, members: Sequence[Source]) -> None:
        self._members = members
        self.shape = len(members), *members[0].shape

    def whole(self) -> torch.Tensor:
        return torch.stack([member.whole() for member in self._members])

    def member(self, index: int) -> Source:
        return self._members[index]


class Stored(Source):
    """A plain tensor that is not a module's matrix, such as experts that are stored stacked."""

    def __init__(self, array: Array, compute: Compute) -> None:
        self.array = array
        self.shape = array.shape
        self._compute = compute

    def whole(self) -> torch.Tensor:
        return as_tensor(self.array).to(self._compute.device, self._compute.dtype)

    def member(self, index: int) -> Source:
        return Stored(self.array[index], self._compute)


class Unusable(Source):
    """A parameter that cannot be had. That matters only if text reaches it."""

    def __init__(self, shape: Shape, error: RepackError) -> None:
        self.shape = shape
        self.error = error

    def whole(self) -> torch.Tensor:
        raise self.error
