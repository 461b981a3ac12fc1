"""A tensor on disk, and the dtypes that safetensors knows."""

from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray

from repack.errors import CheckpointError, UsageError
from repack.mapping import map_file

Array = NDArray[Any]
Shape = tuple[int, ...]

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(kind)
    for name, kind in {
        "BOOL": np.bool_,
        "U8": np.uint8,
        "I8": np.int8,
        "U16": np.uint16,
        "I16": np.int16,
        "U32": np.uint32,
        "I32": np.int32,
        "U64": np.uint64,
        "I64": np.int64,
        "F16": np.float16,
        "BF16": ml_dtypes.bfloat16,
        "F32": np.float32,
        "F64": np.float64,
        "C64": np.complex64,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
        "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    }.items()
}
DTYPE_BITS = {name: 8 * dtype.itemsize for name, dtype in NUMPY_DTYPES.items()} | {
    "F4": 4,
    "F6_E2M3": 6,
    "F6_E3M2": 6,
}
FLOAT_DTYPES = ("BF16", "F16", "F32", "F64")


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
    def data(self) -> NDArray[np.uint8]:
        if self.path is None:
            raise UsageError(f"{self.name}: only its header was fetched")
        try:
            return np.asarray(map_file(self.path))
        except OSError as error:
            raise CheckpointError(f"{self.path}: {error.strerror}") from None

    def has(self, offset: int, nbytes: int) -> bool:
        return True

    def read(self, offset: int, nbytes: int) -> NDArray[np.uint8]:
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

    def raw(self) -> NDArray[np.uint8]:
        """The stored bytes, as a read-only view."""
        return self.file.read(self.offset, self.nbytes)

    def array(self) -> Array:
        """The values, as a read-only view. Sub-byte dtypes stay flat bytes."""
        dtype = NUMPY_DTYPES.get(self.dtype)
        return self.raw() if dtype is None else np.ndarray(self.shape, dtype, self.raw())
