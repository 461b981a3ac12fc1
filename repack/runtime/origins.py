"""Which stored tensors make up each parameter, by transformers' own naming tables."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from repack.checkpoint.tensor import Shape
from repack.model.model import Model
from repack.runtime.library import Network

_EXPERT = re.compile(r"(?P<block>.*experts)\.\d+\.(?P<projection>\w+)\.(?P<kind>weight|bias)")
_STACKED_FROM = (
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("down_proj", ("w2",)),
    *((name, (name,)) for name in ("gate_up_proj", "gate_proj", "up_proj", "down_proj")),
)


@dataclass
class Origin:
    """The stored tensors that make up a parameter: a list for each of the converter's patterns."""

    target: str
    """The parameter that the converter is named for. It may give others too."""

    converter: Any = None
    keys: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))
    is_linearized: bool = False
    """A quantizer took a stack apart, for which transformers has no converter."""

    @property
    def first_key(self) -> str:
        return next(iter(self.keys.values()))[0]

    def convert(
        self, tensors: Mapping[str, torch.Tensor], network: Network
    ) -> dict[str, torch.Tensor]:
        """What transformers makes of these tensors, by the names of its parameters."""
        converter = deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys:
                converter.add_tensor(self.target, key, pattern, tensors[key])
        results = converter.convert(self.target, model=network, config=network.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in results.items()}


def stored_keys(model: Model) -> dict[str, Shape]:
    """The names and shapes that the tensors would have if the model were saved as floats."""
    keys = {name: tensor.shape for name, tensor in model.tensors.items()}
    for name, module in model.modules.items():
        shape = module.spec.shape if module.spec else ()
        if module.stack:
            shape = shape[::-1] if module.stack.transposed else shape
            keys[module.stack.float_name] = module.stack.size, *shape
        elif module.parts:
            keys[f"{name}.weight"] = shape
    return keys


def find_origins(network: Network, model: Model) -> dict[str, Origin]:
    expected, stored = network.state_dict(), stored_keys(model)
    transforms = get_model_conversion_mapping(network)
    renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, WeightConverter)]
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}

    def rename(key: str) -> tuple[str, str | None]:
        prefix = network.base_model_prefix
        renamed = rename_source_key(key, renamings, converters, prefix, expected)
        is_lost = renamed[0] not in expected and key in expected
        return (key, None) if is_lost else renamed

    origins: dict[str, Origin] = {}
    unplaced = []
    for key in sorted(stored, key=dot_natural_key):
        target, pattern = rename(key)
        if target not in expected:
            unplaced.append(key)
            continue
        origin = origins.setdefault(target, Origin(target, pattern and by_pattern[pattern]))
        origin.keys[pattern].append(key)
    for origin in list(origins.values()):
        for target in _other_targets(origin, stored, network):
            origins.setdefault(target, origin)
    for stack, keys in _linearized_stacks(unplaced):
        target = rename(stack)[0]
        origins.setdefault(target, Origin(target, keys=keys, is_linearized=True))
    for pair in network.all_tied_weights_keys.items():
        for absent, present in (pair, pair[::-1]):
            if absent not in origins and present in origins:
                origins[absent] = origins[present]
    return origins


def _other_targets(origin: Origin, stored: Mapping[str, Shape], network: Network) -> list[str]:
    """A converter that splits a tensor tells its targets only by running, so run it on shapes."""
    targets = origin.converter.target_patterns if origin.converter else []
    if len(targets) > 1 or any("*" in target for target in targets):
        keys = (key for keys in origin.keys.values() for key in keys)
        with suppress(RuntimeError, ValueError, IndexError):  # its targets are then missing
            shapes = {key: torch.empty(stored[key], device="meta") for key in keys}
            return list(origin.convert(shapes, network))
    return []


def _linearized_stacks(keys: list[str]) -> Iterator[tuple[str, dict[str | None, list[str]]]]:
    """The stacks that experts saved one by one came from, with the keys of each projection."""
    blocks: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for found in filter(None, map(_EXPERT.fullmatch, keys)):
        blocks[found["block"], found["kind"]][found["projection"]].append(found[0])
    for (block, kind), projections in blocks.items():
        for stack, parts in _STACKED_FROM:
            if all(part in projections for part in parts):
                name = f"{block}.{stack}_bias" if kind == "bias" else f"{block}.{stack}"
                yield name, {part: projections[part] for part in parts}
