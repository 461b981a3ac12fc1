import pytest

from tests.support.editing import copy_checkpoint


@pytest.fixture
def copy(tmp_path):
    """Makes a writable copy of a fixture."""
    return lambda name: copy_checkpoint(name, tmp_path / name)
