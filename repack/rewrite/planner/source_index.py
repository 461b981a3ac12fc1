"""What the planner needs to know about the source, gathered once.

A model repeats a few kinds of module thousands of times. The planner weighs its options on one
module of each kind.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

from repack import wording
from repack.checkpoint.tensor import FLOAT_DTYPES
from repack.checkpoint.writer import Entry
from repack.errors import CheckpointError
from repack.formats.reading import Reading, full_layout
from repack.formats.spec import Scheme, WeightSpec
from repack.model.architecture import Architecture
from repack.model.model import Model
from repack.model.module import Kind, Module
from repack.model.names import KV_SUFFIXES
from repack.rewrite.conversion import common_scheme
from repack.rewrite.transforms.fold import can_sort


@dataclass
class SourceIndex:
    model: Model
    singled_out: frozenset[str] = frozenset()
    """Modules that a finding wants dense, which makes each a kind apart from its fellows."""

    @cached_property
    def architecture(self) -> Architecture:
        return self.model.architecture or Architecture.unknown(self.model.config)

    @cached_property
    def modules(self) -> dict[str, Module]:
        """The modules. For a lone config, they are as its quantizer would store them."""
        if not self.model.checkpoint.config_only:
            return self.model.modules
        readings: dict[Kind, Reading] = {}
        modules = {}
        for name, module in self.model.modules.items():
            assert module.slot
            if (key := module.kind) not in readings:
                shape = module.slot.blueprint.matrix
                readings[key] = Reading(WeightSpec(shape, module.declared, self.float_dtype), ())
            modules[name] = replace(module, reading=readings[key])
        return modules

    @cached_property
    def float_dtype(self) -> str:
        """The config's dtype or, if it states none, that of the norms."""
        stored = (tensor.dtype for name, tensor in self.model.tensors.items() if "norm" in name)
        return self.model.dtype or next((d for d in stored if d in FLOAT_DTYPES), "BF16")

    @cached_property
    def kinds(self) -> dict[str, list[Module]]:
        """The modules of each kind, by the name of the first. Layers that differ stay apart."""
        traits = {name: self._traits(module) for name, module in self.modules.items()}
        layers: dict[int | None, set[Hashable]] = defaultdict(set)
        for name, module in self.modules.items():
            layers[module.slot.layer if module.slot else None].add(traits[name])
        signatures = {layer: frozenset(members) for layer, members in layers.items()}
        numbers = {signature: number for number, signature in enumerate(signatures.values())}
        kinds: dict[Hashable, list[Module]] = defaultdict(list)
        for name, module in self.modules.items():
            layer = numbers[signatures[module.slot.layer if module.slot else None]]
            kinds[layer, traits[name]].append(module)
        return {members[0].name: members for members in kinds.values()}

    @cached_property
    def quantized(self) -> list[WeightSpec]:
        """The spec of each kind that is not floats."""
        return [m.spec for m, *_ in self.kinds.values() if m.spec and m.spec.encoding.weights]

    @cached_property
    def quantizes_attention(self) -> bool:
        method, tensors = self.model.method, self.model.tensors
        has_scales = any(name.endswith(KV_SUFFIXES) for name in tensors)
        return bool(method.kv_scheme or method.attention_groups or has_scales)

    @cached_property
    def nbytes(self) -> int:
        specs = ((members[0].spec, count_modules(members)) for members in self.kinds.values())
        return sum(stored_bytes(spec) * count for spec, count in specs if spec)

    @cached_property
    def folds(self) -> dict[str, Module]:
        """For each module of an MLP whose act-order can be folded away, that MLP's down."""
        downs = {
            block_of(module.name): module
            for module in self._shuffled
            if self._is_output_of_mlp(module)
            if not self._has_values or can_sort(module.weight())
        }
        return {name: downs[block_of(name)] for name in self.modules if block_of(name) in downs}

    @cached_property
    def unfoldable(self) -> frozenset[str]:
        """The act-order modules that must be rounded again, with those that are fused to them."""
        stuck = [module for module in self._shuffled if self.folds.get(module.name) is not module]
        if not (units := {_fused_unit(module) for module in stuck}):
            return frozenset()
        fellows = (module for module in self.modules.values() if _fused_unit(module) in units)
        return frozenset(m.name for m in fellows if m.spec and m.spec.encoding.weights)

    @cached_property
    def shared_schemes(self) -> dict[str, Scheme]:
        """For each module that differs from those it is fused to, a scheme that holds all."""
        units: dict[Hashable, list[Module]] = defaultdict(list)
        for module in self.modules.values():
            units[_fused_unit(module)].append(module)
        return {
            module.name: scheme
            for unit in units.values()
            if (scheme := common_scheme([m.spec.encoding for m in unit if m.spec]))
            for module in unit
            if module.spec and module.spec.scheme != scheme
        }

    def unexpected_in(self, block: str, *, is_text: bool) -> list[str]:
        """The tensors of unknown meaning in such a block of the text model, or of a tower."""
        naming = self.architecture.naming
        return [
            name
            for name in self._unexpected
            if f".{block}." in name and is_text == (naming.is_text(name) or ".mtp" in f".{name}")
        ]

    @cached_property
    def _unexpected(self) -> list[str]:
        vectors = self.architecture.vectors
        return [name for name, module in self.modules.items() if module.slot is None] + [
            name
            for name, tensor in self.model.tensors.items()
            if name not in vectors and name.removesuffix(".bias") not in self.modules
            if tensor.shape not in ((), (1,)) and not name.endswith("inv_freq")
        ]

    def _is_output_of_mlp(self, module: Module) -> bool:
        """Channels that can be padded are independent of each other, so they can be sorted."""
        if module.slot is None or module.stack:
            return False
        key = self.architecture.layout(module.slot).sides[1][0].key
        return self.architecture.model_class.padding.get(key or "") == "width"

    @cached_property
    def _has_values(self) -> bool:
        return self.model.checkpoint.store.folder is not None

    @cached_property
    def _shuffled(self) -> list[Module]:
        return [
            module
            for module in self.modules.values()
            if module.spec and module.spec.encoding.weights and module.spec.scheme.act_order
            if not self._has_values or _is_shuffled(module)
        ]

    def _traits(self, module: Module) -> Hashable:
        name = module.name
        place = module.slot.blueprint if module.slot else wording.name_pattern(name)
        treatment = name in self.singled_out, name in self.folds, name in self.unfoldable
        return place, module.slot and module.slot.is_draft, module.reading, treatment


def block_of(name: str) -> str:
    return name.rpartition(".")[0]


def count_modules(kind: list[Module]) -> int:
    return len(kind) * kind[0].copies


def stored_bytes(spec: WeightSpec) -> int:
    """The size of a module's tensors. An unstructured bitmask is taken to keep half."""
    half = spec.shape[0], spec.shape[1] // 2
    return sum(
        Entry(part.dtype, part.shape or (half if suffix == "compressed" else (2,))).nbytes
        for suffix, part in full_layout(spec).items()
    )


def _is_shuffled(module: Module) -> bool:
    try:
        return module.weight().group_index is not None
    except CheckpointError:  # damage is for the rules to report
        return False


def _fused_unit(module: Module) -> Hashable:
    return (module.fused_name, module.slot and module.slot.is_draft)
