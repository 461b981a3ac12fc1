"""A tensor on disk, and the dtypes that safetensors knows."""

from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol

import msgspec

from repack.arrays import Array, ml_dtypes, np
from repack.errors import CheckpointError, UsageError
from repack.mapping import map_file

Shape = tuple[int, ...]

NUMPY_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
DTYPE_BITS = {
    name: 8 if name == "BOOL" else int(name.partition("_")[0].lstrip("BCFIU"))
    for name in (*NUMPY_NAMES, "F4", "F6_E2M3", "F6_E3M2")
}
FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")


@cache
def numpy_dtype(name: str) -> "np.dtype[Any]":
    return np.dtype(getattr(ml_dtypes, NUMPY_NAMES[name], NUMPY_NAMES[name]))


class Values(Protocol):
    """A tensor whose values can be had, whether it is stored as such or derived."""

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def nbytes(self) -> int: ...

    def array(self) -> Array: ...


class TensorFile:
    """A safetensors file, mapped on first use. It pickles as its path."""

    is_whole = True
    """False if only some tensors were fetched. The rest of `data` then reads as zeros."""

    def __init__(self, name: str, path: Path | None) -> None:
        self.name = name
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorFile, (self.name, self.path)

    @cached_property
    def data(self) -> Array:
        if self.path is None:
            raise UsageError(f"{self.name}: only its header was fetched")
        try:
            return np.asarray(map_file(self.path))
        except OSError as error:
            raise CheckpointError(f"{self.path}: {error.strerror}") from None

    def has(self, offset: int, nbytes: int) -> bool:
        return True

    def read(self, offset: int, nbytes: int) -> Array:
        stored = self.data[offset : offset + nbytes]
        if len(stored) < nbytes:
            raise CheckpointError(f"{self.path}: it was cut short after its header was read")
        return stored


class Tensor(msgspec.Struct, frozen=True, gc=False):
    name: str
    dtype: str
    shape: Shape
    file: TensorFile
    offset: int
    nbytes: int

    @property
    def is_fetched(self) -> bool:
        """False for a matrix of a repo that is read by ranges, which `raw` would download."""
        return self.file.has(self.offset, self.nbytes)

    def raw(self) -> Array:
        """The stored bytes, as a read-only view."""
        return self.file.read(self.offset, self.nbytes)

    def array(self) -> Array:
        """The values, as a read-only view. Sub-byte dtypes stay flat bytes."""
        if self.dtype not in NUMPY_NAMES:
            return self.raw()
        return np.ndarray(self.shape, numpy_dtype(self.dtype), self.raw())
