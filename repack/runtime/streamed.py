"""A tensor that stands in for a parameter, and leaves its values on disk until they are used."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from repack.checkpoint.tensor import Shape
from repack.runtime.device import Compute

_MATRIX_PRODUCTS = (torch.bmm, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)


class ParameterSource(ABC):
    """A parameter's values. Subclasses do without the whole of them where they can."""

    shape: Shape
    is_plain = False
    """It is made of stored tensors alone, with no module's matrix."""

    @abstractmethod
    def whole(self) -> torch.Tensor: ...

    def load(self) -> torch.Tensor:
        """The values of a plain source, in their stored dtype."""
        return self.whole()

    def matrices(self) -> list[Any]:
        """The modules' matrices that it is made of."""
        return []

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs @ self.whole()

    def product(self, inputs: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return functional.linear(inputs, self.whole(), bias)

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        return self.whole()[ids]

    def member(self, index: int) -> "ParameterSource | None":
        """One expert of a stack, if it can be had alone."""
        return None


class _Held(ParameterSource):
    """Values that the model has changed, and that therefore stay in memory."""

    def __init__(self, values: torch.Tensor) -> None:
        self._values, self.shape = values, tuple(values.shape)

    def whole(self) -> torch.Tensor:
        return self._values


class Streamed(torch.Tensor):
    """With these for parameters, transformers' model classes run unchanged in bounded memory."""

    source: ParameterSource
    compute: Compute
    _is_param = True  # torch then takes it for a Parameter

    @staticmethod
    def __new__(cls: type["Streamed"], source: ParameterSource, compute: Compute) -> "Streamed":
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, source.shape, dtype=compute.dtype, device=compute.device
        )
        tensor.source, tensor.compute = source, compute
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        match args:
            case (inputs, Streamed() as weight, *bias) if func is functional.linear:
                return weight.source.product(inputs, bias[0] if bias else kwargs.get("bias"))
            case (inputs, Streamed() as weight) if func in _MATRIX_PRODUCTS and not kwargs:
                if not isinstance(inputs, Streamed):
                    return weight.source.multiply(inputs)
            case (ids, Streamed() as weight, *_) if func is functional.embedding:
                return weight.source.lookup(ids)
            case (Streamed() as stack, index) if func is torch.Tensor.__getitem__:
                if _is_number(index) and (member := stack.source.member(int(index))):
                    return Streamed(member, stack.compute)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        changed = args[0] if func._schema.is_mutable and isinstance(args[0], cls) else None
        if changed is not None:  # RWKV rescales some of its weights before its first pass
            changed.source = _Held(changed.source.whole().clone())

        def read(tensor: "Streamed") -> torch.Tensor:
            values = tensor.source.whole()
            return values.clone() if func.is_view else values  # no view of a read-only mapping

        args, kwargs = tree_map_only(cls, read, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return result if changed is None else changed


def _is_number(index: object) -> bool:
    return type(index) is int or (isinstance(index, torch.Tensor) and index.ndim == 0)
