"""Which of the base's modules and vectors each of a model's was made from."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from repack.checkpoint.tensor import FLOAT_DTYPES, Array, Tensor
from repack.errors import CheckpointError, UnsupportedError
from repack.formats.spec import Encoding
from repack.model.model import Model
from repack.model.module import Module
from repack.model.names import stem_of
from repack.model.unstacking import unstacked
from repack.wording import layer_of

LONGEST_VECTOR = 1 << 16
"""Of a longer tensor that is no matrix, such as a convolution, only the start is compared."""

_BLOCK_OUTPUTS = {
    *("o_proj", "out_proj", "dense", "wo", "c_proj"),
    *("down_proj", "w2", "fc2", "linear_fc2", "dense_4h_to_h", "output_linear"),
}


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
    def ends_block(self) -> bool:
        """Its columns take what its neighbours' rows give, so the two can trade factors."""
        return self.ours.listed_names[0].rpartition(".")[2] in _BLOCK_OUTPUTS

    @property
    def is_vocabulary(self) -> bool:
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

    @cached_property
    def values(self) -> tuple[Array, Array]:
        first, second = (t.array().reshape(-1)[:LONGEST_VECTOR] for t in (self.ours, self.theirs))
        return first.astype(np.float32), second.astype(np.float32)


def pair_modules(model: Model, base: Model) -> list[Pair]:
    if bool(model.stacks) != bool(base.stacks):
        with suppress(UnsupportedError, CheckpointError):
            model, base = (unstacked(each) if each.stacks else each for each in (model, base))
    theirs = {_stem(name): module for name, module in base.modules.items() if module.parts}
    if embedding := theirs.get("embed_tokens"):
        theirs.setdefault("lm_head", embedding)
    pairs = [
        Pair(ours, other)
        for name, ours in model.modules.items()
        if (other := theirs.get(_stem(name))) and _decodes(ours) and _decodes(other)
    ]
    if any(map(_is_turned, pairs)):  # quantizers turn GPT-2's matrices, and square ones hide it
        pairs = [pair for pair in pairs if pair.is_vocabulary]
    return [pair for pair in pairs if _has_like_shapes(pair)]


def pair_vectors(model: Model, base: Model) -> list[VectorPair]:
    theirs = {_stem(name): tensor for name, tensor in base.tensors.items()}
    return [
        VectorPair(name, ours, other)
        for name, ours in model.tensors.items()
        if isinstance(ours, Tensor) and isinstance(other := theirs.get(_stem(name)), Tensor)
        if ours.shape == other.shape and ours.nbytes and not name.endswith("inv_freq")
        if ours.dtype in FLOAT_DTYPES and other.dtype in FLOAT_DTYPES
    ]


def _stem(name: str) -> str:
    return stem_of(name).replace(".vision_model.", ".")


def _decodes(module: Module) -> bool:
    return bool(
        module.parts and module.spec and module.reading.decodable and all(module.spec.shape)
    )


def _is_turned(pair: Pair) -> bool:
    assert pair.ours.spec and pair.theirs.spec
    return pair.ours.spec.shape == pair.theirs.spec.shape[::-1] != pair.theirs.spec.shape


def _has_like_shapes(pair: Pair) -> bool:
    """A vocabulary may have been padded or cut at its end."""
    assert pair.ours.spec and pair.theirs.spec
    ours, theirs = pair.ours.spec.shape, pair.theirs.spec.shape
    return ours == theirs or (pair.is_vocabulary and ours[1] == theirs[1])
