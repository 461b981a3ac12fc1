"""Tensors that are another tensor seen differently: transposed, inverted or in another shape."""

from dataclasses import dataclass
from math import prod

from repack.arrays import Array, np
from repack.checkpoint.tensor import Shape, Tensor, Values


class Transposed(Tensor, frozen=True, gc=False):
    """A matrix whose bytes run down its columns. `shape` and `array` have it the right way up."""

    def array(self) -> Array:
        return as_stored(self).array().T


class Rows(Tensor, frozen=True, gc=False):
    """Some rows of a matrix. Their bytes need not be adjacent, so only `array` reads them."""

    whole: Tensor
    first: int

    def array(self) -> Array:
        return self.whole.array()[self.first : self.first + self.shape[0]]


def halves(tensor: Tensor) -> list[Tensor]:
    """A matrix's upper and lower rows."""
    rows, nbytes = tensor.shape[0] // 2, tensor.nbytes // 2
    fields = (
        tensor.name,
        tensor.dtype,
        (rows, *tensor.shape[1:]),
        tensor.file,
        tensor.offset,
        nbytes,
    )
    return [Rows(*fields, tensor, first) for first in (0, rows)]


def as_stored(tensor: Tensor) -> Tensor:
    """The tensor with the shape that its bytes have."""
    if not isinstance(tensor, Transposed):
        return tensor
    shape = tensor.shape[::-1]
    return Tensor(tensor.name, tensor.dtype, shape, tensor.file, tensor.offset, tensor.nbytes)


@dataclass(frozen=True)
class Reciprocal:
    source: Values
    dtype = "F32"

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def nbytes(self) -> int:
        return 4 * prod(self.shape)

    def array(self) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(np.reciprocal(self.source.array().astype(np.float32)))


def reciprocal(values: Values) -> Values:
    """Inverting twice gives the stored values back, with no rounding."""
    return values.source if isinstance(values, Reciprocal) else Reciprocal(values)


@dataclass(frozen=True)
class Reshaped:
    source: Values
    shape: Shape

    @property
    def dtype(self) -> str:
        return self.source.dtype

    @property
    def nbytes(self) -> int:
        return self.source.nbytes

    def array(self) -> Array:
        return self.source.array().reshape(self.shape)
