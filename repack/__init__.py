"""Check a quantized checkpoint against its engine and your GPUs, and repack it exactly."""

import importlib
from typing import TYPE_CHECKING, Any

from repack.errors import (
    CheckpointError,
    ClusterError,
    FixRefusedError,
    HubError,
    MissingExtraError,
    OutputError,
    RepackError,
    SourceError,
    UnsupportedError,
    UsageError,
)
from repack.version import __version__

if TYPE_CHECKING:
    from repack.api import check, diff, evaluate, fix, inspect, load, plan
    from repack.hub.upload import upload

__all__ = [
    "CheckpointError",
    "ClusterError",
    "FixRefusedError",
    "HubError",
    "MissingExtraError",
    "OutputError",
    "RepackError",
    "SourceError",
    "UnsupportedError",
    "UsageError",
    "__version__",
    "check",
    "diff",
    "evaluate",
    "fix",
    "inspect",
    "load",
    "plan",
    "upload",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'repack' has no attribute {name!r}")
    home = "repack.hub.upload" if name == "upload" else "repack.api"
    return getattr(importlib.import_module(home), name)


def __dir__() -> list[str]:
    return __all__
