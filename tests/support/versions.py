"""Skips a comparison with a library that is too old to read the checkpoint itself."""

from importlib.metadata import version

import pytest
from packaging.version import Version

with_recorded_transformers = pytest.mark.skipif(
    Version(version("transformers")) < Version("5.27"),
    reason="older releases lack this class, or save it under other names",
)


def from_compressed_tensors(release, *values):
    is_older = Version(version("compressed-tensors")) < Version(release)
    reason = f"compressed-tensors reads this from {release}"
    return pytest.param(*values, marks=pytest.mark.skipif(is_older, reason=reason))
