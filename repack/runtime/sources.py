"""The ways in which a checkpoint's tensors make up a parameter."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch.nn import functional

from repack.arrays import Array
from repack.checkpoint.tensor import Shape
from repack.errors import CheckpointError, RepackError
from repack.model.module import Module
from repack.runtime.device import Compute
from repack.runtime.padding import PaddedBatch
from repack.runtime.peaks import Peaks
from repack.runtime.rotating import Rotations, rotate
from repack.runtime.rounding import Rounding, make_rounding
from repack.runtime.streamed import ParameterSource
from repack.runtime.strips import Decoder, Strip, as_tensor, open_weight


@dataclass
class DecodeContext:
    """What the matrices of one model share."""

    compute: Compute
    unrounded: frozenset[str] = frozenset()
    """The modules whose activations are left as they are."""

    batch: PaddedBatch | None = None
    peaks: Peaks = field(default_factory=Peaks)
    keeps_weights: bool = False
    kept: dict[str, list[Strip]] = field(default_factory=dict)
    decoder: Decoder = field(init=False)


class Matrix(ParameterSource):
    """One stored module, in any format."""

    def __init__(
        self, module: Module, context: DecodeContext, rotations: Rotations | None = None
    ) -> None:
        self.module = module
        self._spec = module.weight().spec
        self.shape = self._spec.shape
        self.is_quantized = self._spec.encoding.weights is not None
        self._context = context
        self._rotations = rotations or Rotations()

    def matrices(self) -> list["Matrix"]:
        return [self]

    def whole(self) -> torch.Tensor:
        parts = [strip for _, strip in self._strips(together=True)]
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        values = rotate(values, [block.T for block in reversed(self._rotations.inputs)])
        return rotate(values.T, self._rotations.outputs).T

    def rounded(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._rounding(inputs) if self._rounding else inputs

    def product(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        multiply, batch = partial(self._product, bias=bias), self._context.batch
        return batch.on_real_tokens(multiply, inputs) if batch else multiply(inputs)

    def _product(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        peaks, name = self._context.peaks, self.module.name
        inputs = rotate(inputs, self._rotations.inputs)
        peaks.see(name, inputs, is_input=True)
        inputs = self.rounded(inputs)
        outputs = inputs.new_empty(*inputs.shape[:-1], self.shape[0])
        for rows, strip in self._strips():
            part = functional.linear(inputs, strip, None if bias is None else bias[rows])
            if len(strip) == self.shape[0]:
                outputs = part
            else:
                outputs[..., rows] = part
        peaks.see(name, outputs)
        return rotate(outputs, self._rotations.outputs)

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        compute, weight = self._context.compute, open_weight(self.module)
        wanted, places = torch.unique(ids, return_inverse=True)
        rows = np.concatenate([weight.values(slice(row, row + 1)) for row in wanted.tolist()])
        values = torch.from_numpy(rows).to(compute.device, compute.dtype)
        return rotate(values, self._rotations.outputs)[places]

    def _strips(self, together: bool = False) -> Iterable[Strip]:
        context, name = self._context, self.module.name
        if not context.keeps_weights:
            return context.decoder.strips(self.module, keep=together)
        if name not in context.kept:
            context.kept[name] = list(context.decoder.strips(self.module, keep=True))
        return context.kept[name]

    @cached_property
    def _rounding(self) -> Rounding | None:
        name, scheme = self.module.name, self._spec.encoding.activations
        if scheme is None or name in self._context.unrounded:
            return None
        tensors = {f"{name}.{role}": part for role, part in self.module.weight().companions.items()}
        return make_rounding(scheme, tensors, f"{name}.input", self._context.compute.device)


class Combined(ParameterSource):
    """A parameter that is made of others."""

    def __init__(self, members: Sequence[ParameterSource], shape: Shape) -> None:
        self.members, self.shape = members, shape
        self.is_plain = all(member.is_plain for member in members)

    @abstractmethod
    def combine(self, tensors: list[torch.Tensor]) -> torch.Tensor: ...

    def whole(self) -> torch.Tensor:
        return self.combine([member.whole() for member in self.members])

    def load(self) -> torch.Tensor:
        return self.combine([member.load() for member in self.members])

    def matrices(self) -> list[Matrix]:
        return [matrix for member in self.members for matrix in member.matrices()]


class Joined(Combined):
    """Matrices end to end along their outputs, as transformers joins an expert's gate and up."""

    def __init__(self, parts: Sequence[ParameterSource], is_interleaved: bool = False) -> None:
        super().__init__(parts, (sum(part.shape[0] for part in parts), *parts[0].shape[1:]))
        self._is_interleaved = is_interleaved

    def combine(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(tensors, 1).flatten(0, 1) if self._is_interleaved else torch.cat(tensors)

    def product(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        parts = [part.product(inputs, None) for part in self.members]
        outputs = (
            torch.stack(parts, -1).flatten(-2) if self._is_interleaved else torch.cat(parts, -1)
        )
        return outputs if bias is None else outputs + bias


class InputMajor(Combined):
    """A matrix that the model holds as `[inputs, outputs]`."""

    def __init__(self, upright: ParameterSource) -> None:
        super().__init__([upright], upright.shape[::-1])

    def combine(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return tensors[0].T

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.members[0].product(inputs, None)


class StackedExperts(Combined):
    """Experts, which transformers holds as one parameter."""

    def __init__(self, members: Sequence[ParameterSource]) -> None:
        super().__init__(members, (len(members), *members[0].shape))

    def upright(self) -> "StackedExperts":
        return StackedExperts(
            [m.members[0] if isinstance(m, InputMajor) else m for m in self.members]
        )

    def combine(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(tensors)

    def member(self, index: int) -> ParameterSource:
        return self.members[index]

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        if inputs.ndim != 3 or len(inputs) != len(self.members):
            return super().multiply(inputs)
        return torch.stack([m.multiply(x) for m, x in zip(self.members, inputs, strict=True)])


class Converted(Combined):
    """What one of transformers' rarer conversions makes of some tensors, each time it is used."""

    def __init__(
        self,
        parts: Mapping[str, ParameterSource],
        convert: Callable[[Mapping[str, torch.Tensor]], torch.Tensor],
        shape: Shape,
    ) -> None:
        super().__init__(list(parts.values()), shape)
        self._keys, self._convert = list(parts), convert

    def combine(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        values = self._convert(dict(zip(self._keys, tensors, strict=True)))
        if values.shape != self.shape:
            found, wanted = list(values.shape), list(self.shape)
            raise CheckpointError(f"{self._keys[0]} gives {found}, and the config needs {wanted}")
        return values

    def product(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        first = self.members[0]
        return super().product(first.rounded(inputs) if isinstance(first, Matrix) else inputs, bias)


class Stored(ParameterSource):
    """A tensor that is not a module's matrix."""

    is_plain = True

    def __init__(self, array: Array, compute: Compute) -> None:
        self.array = array
        self.shape = array.shape
        self._compute = compute

    def load(self) -> torch.Tensor:
        return as_tensor(self.array)

    def whole(self) -> torch.Tensor:
        return self.load().to(self._compute.device, self._compute.dtype)

    def member(self, index: int) -> ParameterSource:
        return Stored(self.array[index], self._compute)


class Unusable(ParameterSource):
    """A parameter that cannot be had. If transformers can do without it, text may not reach it."""

    def __init__(self, shape: Shape, error: RepackError, is_optional: bool) -> None:
        self.shape = shape
        self.error = error
        self.is_optional = is_optional

    def whole(self) -> torch.Tensor:
        raise self.error
