"""Skips a comparison with a library that is too old to read the checkpoint itself."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def from_compressed_tensors(release, *values):
    is_older = Version(version("compressed-tensors")) < Version(release)
    reason = f"compressed-tensors reads this from {release}"
    return pytest.param(*values, marks=pytest.mark.skipif(is_older, reason=reason))
