"""Finds which format a module's tensors are in, and where they fall short of it."""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import cached_property
from math import prod
from operator import attrgetter
from typing import Literal, NamedTuple

from repack import formats
from repack.checkpoint.tensor import FLOAT_DTYPES, Tensor
from repack.formats.dense import Dense
from repack.formats.format import (
    COMPANIONS,
    Format,
    Layout,
    Part,
    Parts,
    companion_layout,
    companion_suffixes,
)
from repack.formats.spec import Encoding, Matrix, Quirk, WeightSpec

for _file in pkgutil.iter_modules(formats.__path__):  # each format registers itself
    if _file.name not in ("coded", "kernels"):  # these import NumPy and Numba
        importlib.import_module(f"{formats.__name__}.{_file.name}")

FORMATS = {each.name: each for each in sorted(Format.all.values(), key=attrgetter("precedence"))}
SCALE_SUFFIXES = tuple(dict.fromkeys(format.scale for format in FORMATS.values()))
_COMPANION_SUFFIXES = frozenset(COMPANIONS).union(
    *(format.companion_names.values() for format in FORMATS.values())
)
SUFFIXES = _COMPANION_SUFFIXES.union(*(format.suffixes for format in FORMATS.values()))
"""The last name components of the tensors that belong to a module's weight."""

FORMER_SUFFIXES = {".act_scale": ".input_scale"}
"""Names that producers have given up, and that loaders no longer look for."""

_INDEX_DTYPES = ("I32", "I64")


class Mismatch(NamedTuple):
    """One tensor of a module that does not fit its format."""

    kind: Literal["missing", "shape", "dtype", "unexpected"]
    suffix: str
    expected: Part | None = None
    found: Part | None = None


@dataclass(frozen=True, eq=False)
class Reading:
    """Modules with the same labels and headers share one, so it is compared by identity."""

    spec: WeightSpec | None
    """None if the tensor that holds the codes is missing."""

    mismatches: tuple[Mismatch, ...]

    @cached_property
    def decodable(self) -> bool:
        if self.spec is None or not self.mismatches:
            return self.spec is not None
        companions = companion_suffixes(self.spec.encoding).items()
        spare = {"weight_shape", *(s for role, s in companions if role.startswith("input"))}
        return all(
            mismatch.kind == "unexpected" or mismatch.suffix in spare
            for mismatch in self.mismatches
        )


def full_layout(spec: WeightSpec) -> Layout:
    return FORMATS[spec.encoding.format].layout(spec) | companion_layout(spec.encoding)


def read_parts(parts: Parts, declared: Encoding, expected: Matrix | None) -> Reading:
    """Read a module's headers, given what the config says of its encoding and shape."""
    for format in FORMATS.values():
        if format.main in parts and format.claims(parts, declared):
            spec = format.infer(parts, declared, expected)
            return Reading(spec, find_mismatches(spec, parts))
    return Reading(None, (Mismatch("missing", FORMATS.get(declared.format, Dense).main),))


def find_mismatches(spec: WeightSpec, parts: Parts) -> tuple[Mismatch, ...]:
    layout = full_layout(spec)
    mismatches = []
    for suffix, wanted in layout.items():
        if (tensor := parts.get(suffix)) is None:
            mismatches.append(Mismatch("missing", suffix, wanted))
        elif not _dtype_fits(suffix, wanted, tensor, spec):
            mismatches.append(Mismatch("dtype", suffix, wanted, _as_part(tensor)))
        elif not _shape_fits(suffix, wanted, tensor, spec) or 0 in spec.shape:
            mismatches.append(Mismatch("shape", suffix, wanted, _as_part(tensor)))
    unexpected = (suffix for suffix in parts if suffix not in layout)
    return (
        *mismatches,
        *(Mismatch("unexpected", suffix, None, _as_part(parts[suffix])) for suffix in unexpected),
    )


def _as_part(tensor: Tensor) -> Part:
    return Part(tensor.dtype, tensor.shape)


def _dtype_fits(suffix: str, wanted: Part, tensor: Tensor, spec: WeightSpec) -> bool:
    if suffix in _COMPANION_SUFFIXES or (spec.encoding.format, suffix) == (
        "uncompressed",
        "weight",
    ):
        return wanted.dtype not in FLOAT_DTYPES or tensor.dtype in FLOAT_DTYPES
    if suffix.endswith(("g_idx", "shape")):
        return tensor.dtype in _INDEX_DTYPES
    return tensor.dtype == wanted.dtype


def _shape_fits(suffix: str, wanted: Part, tensor: Tensor, spec: WeightSpec) -> bool:
    if wanted.shape in (None, tensor.shape) or {wanted.shape, tensor.shape} == {(1,), ()}:
        return True
    excused = spec.encoding.quirks & {Quirk.TRANSPOSED_SCALES, Quirk.RESHAPED_SCALES}
    return bool(excused) and suffix in SCALE_SUFFIXES and prod(tensor.shape) == prod(spec.grid)
