"""Gives each parameter of a transformers model its values, by transformers' own naming tables."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.pytorch_utils import Conv1D

from repack.checkpoint.tensor import Shape
from repack.errors import CheckpointError, RepackError, UnsupportedError
from repack.model.model import Model
from repack.runtime.library import Network
from repack.runtime.rounding import make_rounding, round_kv_cache
from repack.runtime.sources import Joined, Matrix, Stack, Stored, Supply, Unusable
from repack.runtime.streamed import Source, Streamed
from repack.runtime.strips import as_tensor

LOADED_VALUES = 1 << 20
"""A plain tensor up to this size is loaded once and for all."""


@dataclass
class Origin:
    """The stored tensors that make up a parameter: a list for each of the converter's patterns."""

    converter: Any = None
    keys: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def first_key(self) -> str:
        return next(iter(self.keys.values()))[0]


class Binding:
    def __init__(self, network: Network, model: Model, supply: Supply) -> None:
        self._network, self._model, self._supply = network, model, supply
        self._expected = network.state_dict()
        transforms = get_model_conversion_mapping(network)
        self._renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, WeightConverter)]
        self._origins = self._find_origins()
        self._matrices: dict[str, Matrix] = {}

        self.stored_names: dict[torch.nn.Module, str] = {}
        """For each part of the network with parameters, the checkpoint's name of one of them."""

        self.products: list[Matrix] = []
        """The matrices that inputs are multiplied by, in about the order of their use."""

    def bind(self) -> None:
        self._fill_buffers(self._network, self._network)
        for prefix, owner in self._network.named_modules():
            for slots in (owner._parameters, owner._buffers):
                for name, empty in slots.items():
                    key = f"{prefix}.{name}".lstrip(".")
                    if empty is not None and (slots is owner._parameters or key in self._origins):
                        slots[name] = self._values(owner, key, empty)
        self._network.tie_weights = lambda *args, **kwargs: None  # they are tied already
        if self._model.method.kv_scheme:
            self._bind_kv_scales()

    def _rename(self, key: str) -> tuple[str, str | None]:
        prefix = self._network.base_model_prefix
        renamed = rename_source_key(key, self._renamings, self._converters, prefix, self._expected)
        return (
            (key, None) if renamed[0] not in self._expected and key in self._expected else renamed
        )

    def _find_origins(self) -> dict[str, Origin]:
        model = self._model
        converters = {p: one for one in self._converters for p in one.source_patterns}
        origins: dict[str, Origin] = defaultdict(Origin)
        keys = [*(f"{name}.weight" for name in model.modules), *model.tensors]
        for key in sorted(keys, key=dot_natural_key):
            target, pattern = self._rename(key)
            origins[target].converter = pattern and converters[pattern]
            origins[target].keys[pattern].append(key)
        for pair in self._network.all_tied_weights_keys.items():
            for absent, present in (pair, pair[::-1]):
                if absent not in origins and present in origins:
                    origins[absent] = origins[present]
        return dict(origins)

    def _fill_buffers(self, module: torch.nn.Module, within: Any) -> None:
        """Compute what is not stored, such as rotary frequencies, as loading a model does."""
        within = module if isinstance(module, PreTrainedModel) else within
        for child in module.children():
            self._fill_buffers(child, within)
        buffers = dict(module.named_buffers(recurse=False))
        for name, empty in buffers.items():
            module._buffers[name] = torch.zeros_like(empty, device="cpu")
        if buffers:
            within._init_weights(module)
        for name in buffers:
            module._buffers[name] = module.get_buffer(name).to(self._supply.compute.device)

    def _values(self, owner: torch.nn.Module, key: str, empty: torch.Tensor) -> torch.Tensor:
        compute, shape = self._supply.compute, tuple(empty.shape)
        try:
            source = self._source(owner, key, shape)
        except RepackError as error:
            source = Unusable(shape, error)
        if isinstance(source, Stored) and empty.numel() <= LOADED_VALUES:
            stays_wide = any(
                part in key for part in self._network._keep_in_fp32_modules_strict or ()
            )
            dtype = torch.float32 if stays_wide else empty.dtype
            return as_tensor(source.array).to(compute.device, dtype, copy=True)
        return Streamed(source, compute)

    def _source(self, owner: torch.nn.Module, key: str, shape: Shape) -> Source:
        if (origin := self._origins.get(key)) is None:
            raise CheckpointError(f"{key} is missing")
        self.stored_names.setdefault(owner, origin.first_key)
        patterns = origin.converter.source_patterns if origin.converter else [None]
        lists = [[self._open(key) for key in origin.keys[pattern]] for pattern in patterns]
        source = self._combine(origin, lists, shape)
        if isinstance(owner, Conv1D) and isinstance(source, Matrix) and source.is_quantized:
            shape = shape[::-1]  # quantizers store GPT-2's layers as they would a linear one
            owner.forward = partial(_multiply_as_linear, owner)  # type: ignore[method-assign]
        if source.shape != shape:
            raise CheckpointError(
                f"{origin.first_key} gives {list(source.shape)}, and the config needs {list(shape)}"
            )
        if not isinstance(owner, torch.nn.Embedding):
            self.products += [
                one for members in lists for one in members if isinstance(one, Matrix)
            ]
        return source

    def _open(self, key: str) -> Source:
        if key in self._model.tensors:
            return Stored(self._model.tensors[key].array(), self._supply.compute)
        if key not in self._matrices:
            module = self._model.modules[key.removesuffix(".weight")]
            self._matrices[key] = Matrix(module, self._supply)
        return self._matrices[key]

    def _combine(self, origin: Origin, lists: list[list[Source]], shape: Shape) -> Source:
        operations = origin.converter.operations if origin.converter else []
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in operations]
        first = next(members[0] for members in lists if members)
        match steps:
            case []:
                return first
            case [("MergeModulelist", 0)] | [("MergeModulelist", 0), ("Concatenate", 1)]:
                if len({len(members) for members in lists}) > 1:
                    raise CheckpointError(f"an expert beside {origin.first_key} lacks a matrix")
                return Stack([_join(parts) for parts in zip(*lists, strict=True)])
            case [("Concatenate", 0)]:
                return _join(member for members in lists for member in members)
            case [("Transpose", _)] if isinstance(first, Stored):
                step = operations[0]
                if step.check_dims and first.shape == shape:
                    return first
                return Stored(first.array.swapaxes(step.dim0, step.dim1), self._supply.compute)
        raise UnsupportedError(
            f"transformers rearranges {origin.first_key} on loading, so it cannot be streamed"
        )

    def _bind_kv_scales(self) -> None:
        scheme, tensors = self._model.method.kv_scheme, self._model.tensors
        assert scheme
        for attention in self._network.modules():
            projection = getattr(attention, "o_proj", None)
            stem = self.stored_names.get(projection, "").removesuffix("o_proj.weight")  # type: ignore[arg-type]
            if stem and (scheme.dynamic or {f"{stem}k_scale", f"{stem}v_scale"} <= tensors.keys()):
                device = self._supply.compute.device
                keys, values = (make_rounding(scheme, tensors, stem + end, device) for end in "kv")
                round_kv_cache(attention, keys, values)


def _join(parts: Iterable[Source]) -> Source:
    first, *others = parts
    return Joined([first, *others]) if others else first


def _multiply_as_linear(layer: Conv1D, inputs: torch.Tensor) -> torch.Tensor:
    return functional.linear(inputs, layer.weight, layer.bias)
