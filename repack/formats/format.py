"""What a format file provides: how to recognise, lay out, read and write a module's tensors."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import ClassVar, NamedTuple

from repack.arrays import Array, np
from repack.checkpoint.tensor import FLOAT_DTYPES, Shape, Tensor, Values, numpy_dtype
from repack.errors import CheckpointError
from repack.formats.derived import Transposed, reciprocal
from repack.formats.spec import Encoding, Matrix, Quirk, Scheme, WeightSpec, ceil_div
from repack.formats.weight import Weight, groups_in_order

Parts = Mapping[str, Tensor]
"""A module's tensors, by the last component of their names."""

Pieces = dict[str, Iterable[Array]]
"""The consecutive pieces of each tensor to write, by suffix."""

COMPANIONS = ("weight_global_scale", "input_scale", "input_zero_point", "input_global_scale")
USUAL_GROUP_SIZES = (16, 32, 64, 128, 256, 512, 1024)


class Part(NamedTuple):
    """One tensor of a layout. A shape of None cannot be known from headers."""

    dtype: str
    shape: Shape | None


Layout = dict[str, Part]


class Format(Weight):
    """A weight as stored in one format. Class methods work on headers alone."""

    all: ClassVar[dict[str, type["Format"]]] = {}

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """Every tensor that a module in this format may have, apart from its companions."""

    main: ClassVar[str]
    """The suffix of the tensor that holds the codes."""

    precedence: ClassVar[int] = 0
    """Of the formats that claim a module, the one with the lowest reads it."""

    scale: ClassVar[str] = "weight_scale"
    """The suffix of the tensor that holds the scales, if the weight has any."""

    transposes_scales: ClassVar[bool] = False
    """They are stored as `[groups, outputs]`."""

    index: ClassVar[str | None] = None
    """The suffix of the tensor that gives each input's group, if the format has one."""

    companion_names: ClassVar[Mapping[str, str]] = {}
    """The format's own suffix for each of the `COMPANIONS` that it names otherwise."""

    global_scales_multiply: ClassVar[bool] = False
    scalar_shape: ClassVar[Shape] = (1,)
    """The shape that the producer gives a single scale."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            Format.all[cls.name] = cls

    def __init__(self, module: str, spec: WeightSpec, parts: Parts) -> None:
        self.module = module
        self.spec = spec
        self.parts = parts
        if isinstance(parts.get(self.main), Transposed):
            self.column_major = not self.column_major

    @classmethod
    @abstractmethod
    def claims(cls, parts: Parts, declared: Encoding) -> bool:
        """Whether the tensors are of this format. Their main tensor is known to exist."""

    @classmethod
    @abstractmethod
    def infer(cls, parts: Parts, declared: Encoding, expected: Matrix | None) -> WeightSpec:
        """What the tensors hold. The config decides only what their shapes leave open."""

    @classmethod
    @abstractmethod
    def layout(cls, spec: WeightSpec) -> Layout:
        """The tensors that store `spec`, apart from its companions."""

    @classmethod
    def objection(cls, spec: WeightSpec) -> str | None:
        """Why `spec` cannot be written in this format, or None if it can."""
        return f"no current engine reads {cls.name}"

    @classmethod
    def encode(cls, weight: Weight, spec: WeightSpec) -> Pieces:
        """The tensors of `layout(spec)`."""
        raise NotImplementedError

    @classmethod
    def dtype_for_scales(cls, dtype: str) -> str:
        """The dtype in which the format holds, exactly, scales that were in `dtype`."""
        return dtype if dtype in FLOAT_DTYPES else "F32"

    @cached_property
    def companions(self) -> Mapping[str, Values]:
        suffixes = companion_suffixes(self.spec.encoding).items()
        return {
            role: self._convert(role, self.parts[suffix])
            for role, suffix in suffixes
            if suffix in self.parts
        }

    @classmethod
    def encode_companions(cls, weight: Weight) -> Pieces:
        """The tensors of `companion_layout`. Scales widen to float32, if they were narrower."""
        encoding, pieces = weight.spec.encoding, Pieces()
        layout = companion_layout(encoding)
        for role, suffix in companion_suffixes(encoding).items():
            values = cls._convert(role, weight.companions[role]).array()
            pieces[suffix] = [values.astype(numpy_dtype(layout[suffix].dtype))]
        return pieces

    @classmethod
    def _convert(cls, role: str, values: Values) -> Values:
        """From the format's meaning of a companion to that of compressed-tensors, or back."""
        is_inverted = cls.global_scales_multiply and role.endswith("global_scale")
        return reciprocal(values) if is_inverted else values

    @cached_property
    def scales(self) -> Array:
        return self.read_scales()

    def read_scales(self) -> Array:
        stored = self.parts[self.scale].array()
        if self.transposes_scales != (Quirk.TRANSPOSED_SCALES in self.spec.encoding.quirks):
            stored = stored.T
        return stored.reshape(self.spec.grid)

    @cached_property
    def group_index(self) -> Array | None:
        if (suffix := self.index) is None or suffix not in self.parts:
            return None
        index = self.parts[suffix].array()
        if index.tobytes() == groups_in_order(len(index), self.spec.tile[1], index.dtype).tobytes():
            return None
        groups = self.spec.grid[1]
        if (stray := np.flatnonzero((index < 0) | (index >= groups))).size:
            raise CheckpointError(
                f"{self.module}: {suffix} puts input {stray[0]} in group {index[stray[0]]}, "
                f"and the groups are 0 to {groups - 1}"
            )
        return index

    def drop_midpoints(self, zero_points: Array) -> Array | None:
        return None if (zero_points == self.spec.scheme.midpoint).all() else zero_points


def companion_suffixes(encoding: Encoding) -> dict[str, str]:
    """The `COMPANIONS` that an encoding calls for, each with the suffix that it is stored under."""
    roles = []
    weights, activations = encoding.weights, encoding.activations
    if weights and weights.global_scale:
        roles.append("weight_global_scale")
    if activations and activations.global_scale:
        roles.append("input_global_scale")
    elif activations and not activations.dynamic:
        roles.append("input_scale")
        if not activations.symmetric:
            roles.append("input_zero_point")
    names = Format.all[encoding.format].companion_names
    return {role: names.get(role, role) for role in roles}


def companion_layout(encoding: Encoding) -> Layout:
    shape = Format.all[encoding.format].scalar_shape
    return {
        suffix: Part("I8" if role == "input_zero_point" else "F32", shape)
        for role, suffix in companion_suffixes(encoding).items()
    }


def matrix_shape(tensor: Tensor) -> Matrix:
    """A tensor's shape as a matrix. Any other rank is then caught as a wrong shape."""
    return (tensor.shape[0], prod(tensor.shape[1:])) if tensor.shape else (1, 1)


def scale_dtype(parts: Parts, suffix: str) -> str:
    return Format.dtype_for_scales(parts[suffix].dtype) if suffix in parts else "F32"


def scale_shape(spec: WeightSpec) -> Shape:
    return (1,) if spec.scheme.strategy == "tensor" else spec.grid


def zero_point_grid(weight: Weight) -> Array:
    """The zero points, spelled out for a format that always stores them."""
    if weight.zero_points is not None:
        return weight.zero_points
    return np.full(weight.spec.grid, weight.spec.scheme.midpoint, np.uint8)


def fit_transposed_scales(encoding: Encoding, shape: Matrix, scales: Tensor | None) -> Encoding:
    """`fit_scales` for a format that stores `[groups, outputs]`."""
    stored = scales.shape[::-1] if scales is not None else None
    return fit_scales(encoding, shape, stored if stored and shape[0] in stored else None)


def fit_scales(encoding: Encoding, shape: Matrix, stored: Shape | None) -> Encoding:
    """`encoding`, with the granularity that scales of the `stored` shape imply."""
    scheme = encoding.weights
    assert scheme
    if stored is None or 0 in stored or len(stored) > 2:
        return encoding
    grid = scheme.grid(shape)
    if prod(stored) == 1 and shape[0] > 1 and grid != (1, 1):
        scheme = scheme.regrouped("tensor")
    elif stored in ((shape[0],), (shape[0], 1)) and grid != (shape[0], 1):
        scheme = scheme.regrouped("channel")
    elif len(stored) == 2 and stored != grid:
        if stored == grid[::-1] and scheme.strategy != "block":
            return encoding.with_quirks(Quirk.TRANSPOSED_SCALES)
        scheme = _tiled(scheme, shape, stored)
    encoding = replace(encoding, weights=scheme)
    usual = ((), (1,)) if scheme.strategy == "tensor" else (scheme.grid(shape),)
    if stored not in usual and 1 in scheme.grid(shape) and prod(stored) == prod(scheme.grid(shape)):
        return encoding.with_quirks(Quirk.RESHAPED_SCALES)
    return encoding


def _tiled(scheme: Scheme, shape: Matrix, grid: Shape) -> Scheme:
    columns = _tile_size(shape[1], grid[1])
    if columns and grid[0] == shape[0]:
        return scheme.regrouped("group", columns)
    rows = _tile_size(shape[0], grid[0])
    return scheme.regrouped("block", columns, rows) if rows and columns else scheme


def _tile_size(length: int, tiles: int) -> int | None:
    return next((size for size in USUAL_GROUP_SIZES if ceil_div(length, size) == tiles), None)
