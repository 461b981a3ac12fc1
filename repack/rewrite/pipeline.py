"""Chains the transforms that a plan's choices call for on one module or tensor."""

from dataclasses import dataclass, replace
from math import gcd

import numpy as np

from repack.checkpoint.tensor import Array, Shape, Values
from repack.formats.methods.compressed_tensors import CompressedTensors, format_for
from repack.formats.methods.detect import METHODS
from repack.formats.spec import DENSE, Encoding, Quirk, Scheme
from repack.formats.weight import Weight
from repack.model.geometry import ROLE_AXES, Geometry
from repack.model.module import Module
from repack.rewrite.choices import Choices
from repack.rewrite.survey import Survey
from repack.rewrite.transforms.axis_map import AxisMap, remap
from repack.rewrite.transforms.fold import SortedColumns, SortedRows, sorting_order
from repack.rewrite.transforms.pad import Padded
from repack.rewrite.transforms.regroup import Regrouped
from repack.rewrite.transforms.relabel import Relabelled
from repack.rewrite.transforms.resize import axis_map
from repack.rewrite.transforms.rounding import Densified, Requantized
from repack.rewrite.transforms.tower import tower_maps

GPTQ_V1_LABELS = frozenset({Quirk.BORROWING_ZEROS, Quirk.CLOBBERING_ZEROS})


@dataclass(frozen=True)
class ModuleJob:
    """All that it takes to rewrite one module. It holds no values, and it pickles."""

    module: Module
    choices: Choices
    source: Geometry
    is_untouched: bool
    """The plan changes no module, so old layouts stay as they are."""

    down: Module | None = None
    """The module whose act-order is folded into this one, if any."""

    requantize: bool = False
    dense_dtype: str | None = None

    def weight(self) -> Weight:
        """The module as it will be written. This is the source's own reader if nothing changes."""
        weight: Weight = self.module.weight()
        if self.is_untouched:
            return weight
        if self.down is not None:
            is_down = self.down.name == self.module.name
            weight = SortedColumns(weight) if is_down else SortedRows(weight, self.down.weight())
        if self.dense_dtype and weight.spec.encoding.weights:
            weight = Densified(weight, self.dense_dtype)
        if self.requantize and weight.spec.encoding.weights:
            weight = Requantized(weight)
        if (encoding := self._label(weight.spec.encoding)) != weight.spec.encoding:
            weight = Relabelled(weight, encoding)
        if encoding.weights and (scheme := self._regroup(encoding)) != encoding.weights:
            weight = Regrouped(weight, scheme)
        rows, columns = self._axis_maps()
        return weight if rows.is_identity and columns.is_identity else Padded(weight, rows, columns)

    def bias(self, stored: Values) -> Values:
        """The module's bias, which follows its rows."""
        rows, _ = self._axis_maps()
        down = self.down if self.down and self.down.name != self.module.name else None
        return stored if rows.is_identity and down is None else _MovedBias(stored, rows, down)

    def _axis_maps(self) -> tuple[AxisMap, AxisMap]:
        module, before, after = self.module, self.source, self.choices.geometry
        if module.slot is None:
            assert module.spec
            return tower_maps(module.name, module.spec.shape, self.choices.tower_width)
        outputs, inputs = ROLE_AXES[module.slot.role]
        return axis_map(before, after, outputs), axis_map(before, after, (inputs,))

    def _label(self, encoding: Encoding) -> Encoding:
        choices, scheme = self.choices, encoding.weights
        if scheme is None:
            return DENSE
        scheme = replace(scheme, act_order=scheme.act_order and not choices.ordered)
        formats, format = METHODS[choices.method].formats, encoding.format
        if choices.method == CompressedTensors.name:
            if choices.converted or format not in formats:
                format = format_for(scheme, encoding.activations)
        elif format not in formats:
            format = formats[0]
        if format == "awq":
            scheme = replace(scheme, symmetric=False)
        kept = GPTQ_V1_LABELS | ({Quirk.V2_ZEROS} if not choices.converted else set())
        quirks = encoding.quirks & kept if format == "gptq" else frozenset()
        return Encoding(format, scheme, encoding.activations, quirks=frozenset(quirks))

    def _regroup(self, encoding: Encoding) -> Scheme:
        scheme, choices = encoding.weights, self.choices
        assert scheme
        has_no_tensor_scales = scheme.type == "int" and encoding.format in ("gptq", "awq")
        if scheme.strategy == "tensor" and (choices.channel_scales or has_no_tensor_scales):
            scheme = scheme.regrouped("channel")
        is_left_alone = self.module.slot is None and choices.method != "awq"  # AWQ has one size
        if not choices.group_size or scheme.act_order or is_left_alone:
            return scheme
        size = gcd(choices.group_size, scheme.group_size)
        if scheme.strategy == "block":
            return scheme.regrouped("block", size, gcd(size, scheme.block_rows))
        is_w8a8 = encoding.format == "int-quantized"
        return scheme.regrouped("group", size) if scheme.type == "int" and not is_w8a8 else scheme


def module_job(survey: Survey, choices: Choices, module: Module, kind: str) -> ModuleJob:
    """The job for `module`, which is of the survey's `kind`."""
    source = survey.architecture.geometry
    is_dense, orders = choices.is_all_dense or kind in choices.dense, choices.orders_columns
    return ModuleJob(
        module,
        choices,
        source,
        is_untouched=choices == Choices(survey.model.method.name, source),
        down=survey.folds.get(module.name) if orders else None,
        requantize=orders and module.name in survey.unfoldable,
        dense_dtype=survey.float_dtype if is_dense else None,
    )


@dataclass(frozen=True)
class _MovedBias:
    source: Values
    rows: AxisMap
    down: Module | None

    @property
    def dtype(self) -> str:
        return self.source.dtype

    @property
    def shape(self) -> Shape:
        return (self.rows.length,)

    @property
    def nbytes(self) -> int:
        return self.source.nbytes // self.rows.source_length * self.rows.length

    def array(self) -> Array:
        values = self.source.array()
        if self.down:
            values = values[sorting_order(self.down.weight(), len(values))]
        return np.ravel(remap(values[:, None], self.rows, AxisMap.extended(1, 1), padding=0))
