"""NumPy, for the modules that also read headers. It is imported on its first use.

Headers need none of it, and importing it takes a third as long as all of their check.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Array", "ml_dtypes", "np"]


class _DeferredModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        value = vars(self)[attribute] = getattr(importlib.import_module(self._name), attribute)
        return value


if TYPE_CHECKING:
    import ml_dtypes
    import numpy as np
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    np, ml_dtypes, Array = _DeferredModule("numpy"), _DeferredModule("ml_dtypes"), Any
