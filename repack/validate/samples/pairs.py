"""Which of the base's modules and vectors each of a model's was made from."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeGuard

import numpy as np

from repack.arrays import Array
from repack.checkpoint.tensor import FLOAT_DTYPES, Shape, Tensor, Values
from repack.errors import CheckpointError, UnsupportedError
from repack.formats.spec import Encoding
from repack.model.architecture import Sizes
from repack.model.axis_map import AxisMap
from repack.model.model import Model
from repack.model.module import Module
from repack.model.names import KV_SUFFIXES
from repack.model.resize import grown_sizes, side_maps
from repack.model.slots import Slot
from repack.model.unstacking import unstacked
from repack.validate.base_model import names_in_base
from repack.wording import layer_of

LONGEST_VECTOR = 1 << 16
"""Of a longer tensor that is no matrix, such as a convolution, only the start is compared."""

_NOT_WEIGHTS = ("inv_freq", *KV_SUFFIXES)
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "dense", "wo", "c_proj", "proj")
_MLP_OUTPUTS = ("down_proj", "w2", "fc2", "linear_fc2", "dense_4h_to_h", "output_linear")


@dataclass(eq=False)
class Pair:
    """Rows and columns are numbered as in the base."""

    ours: Module
    theirs: Module
    row_places: Array | None = None
    column_places: Array | None = None
    """Where each of the base's rows and columns lies in a padded module. None if at the start."""

    @property
    def name(self) -> str:
        return self.ours.name

    @property
    def encoding(self) -> Encoding:
        assert self.ours.spec
        return self.ours.spec.encoding

    @cached_property
    def shape(self) -> tuple[int, int]:
        assert self.ours.spec and self.theirs.spec
        rows, columns = map(min, self.ours.spec.shape, self.theirs.spec.shape)
        return rows, columns

    @cached_property
    def block(self) -> str:
        """Its attention, MLP or expert."""
        return self.ours.listed_names[0].rpartition(".")[0]

    @property
    def ends_attention(self) -> bool:
        return self.ours.listed_names[0].rpartition(".")[2] in _ATTENTION_OUTPUTS

    @property
    def ends_mlp(self) -> bool:
        return self.ours.listed_names[0].rpartition(".")[2] in _MLP_OUTPUTS

    @property
    def is_lossy(self) -> bool:
        return bool(self.encoding.weights or self.encoding.sparsity)

    @property
    def is_float(self) -> bool:
        """On both sides."""
        return not (self.is_lossy or (self.theirs.spec and self.theirs.spec.encoding.weights))

    @property
    def is_outside_layers(self) -> bool:
        return not layer_of(self.name)

    def our_rows(self, rows: Array) -> Array:
        return rows if self.row_places is None else self.row_places[rows]

    def our_columns(self, columns: Array) -> Array:
        return columns if self.column_places is None else self.column_places[columns]


@dataclass(frozen=True, eq=False)
class VectorPair:
    name: str
    ours: Tensor
    theirs: Tensor
    places: Array | None = None

    @cached_property
    def values(self) -> tuple[Array, Array]:
        first, second = (t.array().reshape(-1)[:LONGEST_VECTOR] for t in (self.ours, self.theirs))
        first = first if self.places is None else first[self.places]
        return first.astype(np.float32), second.astype(np.float32)


def pair_modules(model: Model, base: Model) -> list[Pair]:
    if bool(model.stacks) != bool(base.stacks):
        with suppress(UnsupportedError, CheckpointError):
            model, base = (unstacked(each) if each.stacks else each for each in (model, base))
    names = names_in_base(model, base, model.modules, base.modules)
    if base.naming.head not in base.modules and base.naming.embedding in base.modules:
        names[model.naming.head] = base.naming.embedding
    padding, pairs = _Padding(model, base), []
    for name, ours in model.modules.items():
        other = base.modules.get(names.get(name, ""))
        if not (other and (shape := _decoded_shape(ours)) and (own := _decoded_shape(other))):
            continue
        if shape == own[::-1] != own:  # quantizers turn GPT-2's matrices, and square ones hide it
            return []
        if shape == own or (not layer_of(name) and shape[1] == own[1]):
            pairs.append(Pair(ours, other))  # a vocabulary may be padded or cut at its end
        elif places := padding.places(other.slot, own, shape):
            pairs.append(Pair(ours, other, *places))
    return pairs


def pair_vectors(model: Model, base: Model) -> list[VectorPair]:
    names = names_in_base(model, base, model.tensors, base.tensors)
    slots = base.architecture.vectors if base.architecture else {}
    padding, pairs = _Padding(model, base), []
    for name, ours in model.tensors.items():
        other = names.get(name, "")
        theirs = base.tensors.get(other)
        if not (_is_float(ours) and _is_float(theirs)) or name.endswith(_NOT_WEIGHTS):
            continue
        if ours.shape == theirs.shape:
            pairs.append(VectorPair(name, ours, theirs))
        elif len(ours.shape) == 1 and ours.shape[0] <= LONGEST_VECTOR:
            places = padding.places(slots.get(other), theirs.shape, ours.shape)
            pairs += (VectorPair(name, ours, theirs, each) for each in places)
    return pairs


class _Padding:
    def __init__(self, model: Model, base: Model) -> None:
        self._base, self._sizes = base.architecture, Sizes()
        if base.architecture and model.architecture:
            self._sizes = grown_sizes(base.architecture, model.architecture)

    def places(self, slot: Slot | None, before: Shape, after: Shape) -> list[Array]:
        """For each side of a tensor, if `fix` would have padded it to this shape."""
        with suppress(CheckpointError):
            if self._base and slot and slot.blueprint.shape:
                sides = side_maps(self._base, self._sizes, slot) or ()
                lengths = [(side.source_length, side.length) for side in sides]
                if lengths == list(zip(before, after, strict=False)):
                    return [_places(side) for side in sides]
        return []


_places = lru_cache(maxsize=64)(AxisMap.places)


def _decoded_shape(module: Module) -> Shape | None:
    spec = module.spec
    return (
        spec.shape
        if module.parts and spec and module.reading.decodable and all(spec.shape)
        else None
    )


def _is_float(values: Values | None) -> TypeGuard[Tensor]:
    return isinstance(values, Tensor) and values.dtype in FLOAT_DTYPES and values.nbytes > 0
