"""How kernels are compiled. The result is cached beside the source."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

from numba import njit

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function, **options: object) -> Function:
    compiled = njit(nogil=True, error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # no folder can be written, as in a read-only container
        compiled.enable_caching()
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    return kernel(function, forceinline=True)


def reduction(function: Function) -> Function:
    """Its sums may be taken in any order."""
    return kernel(function, fastmath={"reassoc"})


def warm_up() -> None:
    """Start Numba now, so that processes forked later need not each do it."""
    _nothing()


@kernel
def _nothing() -> None:
    pass
