"""Gives each parameter of a transformers model its values."""

import re
from collections.abc import Sequence
from functools import partial

import torch
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from repack.checkpoint.tensor import Shape
from repack.errors import CheckpointError, RepackError
from repack.model.model import Model
from repack.model.names import plain_kv_name
from repack.model.stacks import is_transposed
from repack.runtime.library import Network
from repack.runtime.origins import Origin, find_origins
from repack.runtime.rotating import read_rotations
from repack.runtime.rounding import make_rounding, round_kv_cache
from repack.runtime.sources import (
    Converted,
    DecodeContext,
    InputMajor,
    Joined,
    Matrix,
    StackedExperts,
    Stored,
    Unusable,
)
from repack.runtime.streamed import ParameterSource, Streamed

LOADED_VALUES = 1 << 20
"""A plain tensor up to this size is loaded once and for all."""

_ORIENTED_STACKS = (".gate_up_proj", ".down_proj")
"""The stacks whose way up can be told from their shapes, in a checkpoint and in a model."""


class Binding:
    def __init__(self, network: Network, model: Model, context: DecodeContext) -> None:
        self._network, self._model, self._context = network, model, context
        self._shapes = {key: tuple(empty.shape) for key, empty in network.state_dict().items()}
        self._origins = find_origins(network, model)
        self._stacks = {stack.float_name: stack for stack in model.stacks.values()}
        self._rotations = read_rotations(model, context.compute.device)
        self._matrices: dict[str, Matrix] = {}

        self.stored_names: dict[torch.nn.Module, str] = {}
        """For each part of the network with parameters, the checkpoint's name of one of them."""

        self.products: list[Matrix] = []
        """The matrices that inputs are multiplied by, in about the order of their use."""

    def bind(self) -> None:
        self._fill_buffers()
        for prefix, owner in self._network.named_modules():
            for slots in (owner._parameters, owner._buffers):
                for name, empty in slots.items():
                    key = f"{prefix}.{name}".lstrip(".")
                    if empty is not None and (slots is owner._parameters or key in self._origins):
                        slots[name] = self._values(owner, key, empty)
        self._network.tie_weights = lambda *args, **kwargs: None  # they are tied already
        if self._model.method.kv_scheme:
            self._bind_kv_scales()

    def _fill_buffers(self) -> None:
        """Compute what is not stored, such as rotary frequencies, as loading a model does."""
        device = self._context.compute.device
        _initialise_buffers(self._network, self._network)
        for module in self._network.modules():
            for name, buffer in module._buffers.items():
                module._buffers[name] = None if buffer is None else buffer.to(device)

    def _values(self, owner: torch.nn.Module, key: str, empty: torch.Tensor) -> torch.Tensor:
        compute, shape = self._context.compute, tuple(empty.shape)
        try:
            source = self._source(owner, key, shape)
        except RepackError as error:
            may_lack = self._network._keys_to_ignore_on_load_missing or ()
            source = Unusable(shape, error, any(re.search(entry, key) for entry in may_lack))
        is_small = empty.numel() <= LOADED_VALUES or not empty.is_floating_point()
        if source.is_plain and is_small:
            stays_wide = any(
                part in key for part in self._network._keep_in_fp32_modules_strict or ()
            )
            dtype = torch.float32 if stays_wide and empty.is_floating_point() else empty.dtype
            return source.load().to(compute.device, dtype, copy=True)
        return Streamed(source, compute)

    def _source(self, owner: torch.nn.Module, key: str, shape: Shape) -> ParameterSource:
        if (origin := self._origins.get(key)) is None:
            raise CheckpointError(f"{key} is missing")
        self.stored_names.setdefault(owner, origin.first_key)
        source = self._combine(origin, key, owner)
        if isinstance(owner, Conv1D) and isinstance(source, Matrix) and source.is_quantized:
            shape = shape[::-1]  # quantizers store GPT-2's layers as they would a linear one
            owner.forward = partial(_multiply_as_linear, owner)  # type: ignore[method-assign]
        if source.shape != shape:
            raise CheckpointError(
                f"{origin.first_key} gives {list(source.shape)}, and the config needs {list(shape)}"
            )
        if not isinstance(owner, torch.nn.Embedding):
            self.products += source.matrices()
        return source

    def _combine(self, origin: Origin, key: str, owner: torch.nn.Module) -> ParameterSource:
        """The usual conversions are done lazily. transformers itself does the others."""
        operations = origin.converter.operations if origin.converter else []
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in operations]
        patterns = origin.converter.source_patterns if origin.converter else list(origin.keys)
        lists = [[self._open(name) for name in origin.keys.get(each, ())] for each in patterns]
        first = next(members[0] for members in lists if members)
        if origin.is_linearized:
            is_interleaved = not getattr(owner, "is_concatenated", True)
            return self._oriented(_stack(origin, lists, is_interleaved), key)
        is_known = origin.first_key.endswith(_ORIENTED_STACKS)
        match steps:
            case [] | [("Transpose", _)] if is_known and isinstance(first, StackedExperts):
                return self._oriented(first.upright(), key)
            case []:
                return first
            case [("MergeModulelist", 0)] | [("MergeModulelist", 0), ("Concatenate", 1)]:
                return _stack(origin, lists)
            case [("Concatenate", 0)] if all(lists):
                return _join([member for members in lists for member in members])
        if not all(lists):
            raise CheckpointError(f"a tensor that goes with {origin.first_key} is missing")
        parts = {name: self._open(name) for names in origin.keys.values() for name in names}
        return Converted(
            parts, lambda tensors: origin.convert(tensors, self._network)[key], self._shapes[key]
        )

    def _oriented(self, stack: StackedExperts, key: str) -> StackedExperts:
        """Upright experts, turned if the model holds them as `[experts, inputs, outputs]`."""
        is_turned = len(stack.shape) == 3 and is_transposed(key, self._shapes)
        return (
            StackedExperts([InputMajor(member) for member in stack.members]) if is_turned else stack
        )

    def _open(self, key: str) -> ParameterSource:
        if key in self._model.tensors:
            return Stored(self._model.tensors[key].array(), self._context.compute)
        if (stack := self._stacks.get(key)) is None:
            return self._matrix(key.removesuffix(".weight"))
        experts = [self._matrix(f"{stack.name}.{expert}") for expert in range(stack.size)]
        return StackedExperts(
            [InputMajor(each) for each in experts] if stack.transposed else experts
        )

    def _matrix(self, name: str) -> Matrix:
        if name not in self._matrices:
            module, rotations = self._model.modules[name], self._rotations.get(name)
            self._matrices[name] = Matrix(module, self._context, rotations)
        return self._matrices[name]

    def _bind_kv_scales(self) -> None:
        scheme = self._model.method.kv_scheme
        assert scheme
        tensors = {plain_kv_name(name): tensor for name, tensor in self._model.tensors.items()}
        for attention in self._network.modules():
            projection = getattr(attention, "o_proj", None)
            stem = self.stored_names.get(projection, "").removesuffix("o_proj.weight")  # type: ignore[arg-type]
            if stem and (scheme.dynamic or {f"{stem}k_scale", f"{stem}v_scale"} <= tensors.keys()):
                device = self._context.compute.device
                keys, values = (make_rounding(scheme, tensors, stem + end, device) for end in "kv")
                round_kv_cache(attention, keys, values)


def _initialise_buffers(module: torch.nn.Module, within: Network) -> bool:
    """Whether it has any. Some models fill their layers' buffers, so ancestors are asked too."""
    within = module if isinstance(module, PreTrainedModel) else within
    below = [_initialise_buffers(child, within) for child in module.children()]
    own = [name for name, buffer in module._buffers.items() if buffer is not None]
    for name in own:
        module._buffers[name] = torch.zeros_like(module.get_buffer(name), device="cpu")
    if own or any(below):
        within._init_weights(module)
    return bool(own) or any(below)


def _stack(
    origin: Origin, lists: list[list[ParameterSource]], is_interleaved: bool = False
) -> StackedExperts:
    if len({len(members) for members in lists}) > 1:
        raise CheckpointError(f"an expert beside {origin.first_key} lacks a matrix")
    return StackedExperts([_join(parts, is_interleaved) for parts in zip(*lists, strict=True)])


def _join(parts: Sequence[ParameterSource], is_interleaved: bool = False) -> ParameterSource:
    return Joined(parts, is_interleaved) if len(parts) > 1 else parts[0]


def _multiply_as_linear(layer: Conv1D, inputs: torch.Tensor) -> torch.Tensor:
    return functional.linear(inputs, layer.weight, layer.bias)
