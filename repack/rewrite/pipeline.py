"""Chains the transforms that a plan's choices call for on one module or tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from msgspec import Struct

from repack.arrays import Array
from repack.checkpoint.tensor import Shape, Values
from repack.formats.methods.detect import METHODS
from repack.formats.spec import Scheme
from repack.formats.weight import Weight
from repack.model.axis_map import AxisMap, remap_tensor
from repack.model.module import Module
from repack.model.resize import side_maps
from repack.rewrite.conversion import Conversion
from repack.rewrite.planner.choices import Choices
from repack.rewrite.planner.source_index import SourceIndex
from repack.rewrite.transforms.fold import SortedColumns, SortedRows, sorting_order
from repack.rewrite.transforms.pad import Padded


class ModuleJob(Struct, frozen=True, gc=False):
    """All that it takes to rewrite one module. It holds no values, and it pickles."""

    module: Module
    conversion: Conversion | None = None
    """None if the plan changes no module, so that old layouts stay as they are."""

    padding: tuple[AxisMap, AxisMap] | None = None
    """The maps of its rows and columns, if either grows."""

    down: Module | None = None
    """The module whose act-order is folded into this one, if any."""

    def weight(self) -> Weight:
        """The module as it will be written. This is the source's own reader if nothing changes."""
        weight: Weight = self.module.weight()
        if self.down is not None:
            is_down = self.down.name == self.module.name
            weight = SortedColumns(weight) if is_down else SortedRows(weight, self.down.weight())
        if self.conversion:
            weight = self.conversion.apply(weight)
        return Padded(weight, *self.padding) if self.padding else weight

    def bias(self, stored: Values) -> Values:
        """The module's bias, which follows its rows."""
        assert self.module.spec
        length = self.module.spec.shape[0]
        rows = self.padding[0] if self.padding else AxisMap.extended(length, length)
        down = self.down if self.down and self.down.name != self.module.name else None
        return stored if rows.is_identity and down is None else _MovedVector(stored, (rows,), down)


def module_job(source_index: SourceIndex, choices: Choices, module: Module, kind: str) -> ModuleJob:
    """The job for `module`, which is of the source_index's `kind`."""
    if choices == Choices(source_index.model.method.name):
        return ModuleJob(module)
    is_dense, orders = choices.is_all_dense or kind in choices.dense, choices.orders_columns
    is_regrouped = module.slot is not None or METHODS[choices.method].has_one_scheme
    method = source_index.model.method
    served = method.served_activations(module.declared) if choices.states_activations else None
    conversion = Conversion(
        choices.method,
        choices.converted,
        choices.group_size if is_regrouped else 0,
        choices.channel_scales,
        choices.ordered,
        requantize=orders and module.name in source_index.unfoldable,
        dense_dtype=source_index.float_dtype if is_dense else None,
        shared_scheme=source_index.shared_schemes.get(module.name)
        if choices.matches_fused
        else None,
        activations=served,
    )
    down = source_index.folds.get(module.name) if orders else None
    return ModuleJob(module, conversion, _padding(source_index, choices, module), down)


def kind_jobs(source_index: SourceIndex, choices: Choices, kind: str) -> Iterator[ModuleJob]:
    """The job of each module of a kind. Thousands of experts differ only in their tensors."""
    jobs: dict[Scheme | None, ModuleJob] = {}
    shared = source_index.shared_schemes if choices.matches_fused else {}
    for module in source_index.kinds[kind]:
        if (scheme := shared.get(module.name)) not in jobs:
            jobs[scheme] = module_job(source_index, choices, module, kind)
        job = jobs[scheme]
        down = job.down and source_index.folds[module.name]
        yield ModuleJob(module, job.conversion, job.padding, down)


def padded_vector(source_index: SourceIndex, choices: Choices, name: str, stored: Values) -> Values:
    """A tensor that is no matrix, such as a stack's biases or a sink for each head."""
    slot = source_index.architecture.vectors.get(name)
    sides = (
        slot and slot.blueprint.shape and side_maps(source_index.architecture, choices.sizes, slot)
    )
    return _MovedVector(stored, sides) if sides else stored


def _padding(
    source_index: SourceIndex, choices: Choices, module: Module
) -> tuple[AxisMap, AxisMap] | None:
    sides = module.slot and side_maps(source_index.architecture, choices.sizes, module.slot)
    return (sides[0], sides[1]) if sides else None


@dataclass(frozen=True)
class _MovedVector:
    source: Values
    sides: tuple[AxisMap, ...]
    down: Module | None = None

    @property
    def dtype(self) -> str:
        return self.source.dtype

    @property
    def shape(self) -> Shape:
        return tuple(side.length for side in self.sides)

    @property
    def nbytes(self) -> int:
        return self.source.nbytes // prod(self.source.shape) * prod(self.shape)

    def array(self) -> Array:
        values = self.source.array().reshape([side.source_length for side in self.sides])
        if self.down:
            values = values[sorting_order(self.down.weight(), len(values))]
        return remap_tensor(values, self.sides)
