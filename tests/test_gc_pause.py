import gc

import pytest

import repack
from repack.gc_pause import RARELY, collecting_rarely


@pytest.fixture(autouse=True)
def usual_threshold():
    before = gc.get_threshold()
    gc.set_threshold(900, 11, 12)
    yield
    gc.set_threshold(*before)


def test_a_call_that_fails_leaves_the_collector_as_it_was(tmp_path):
    with pytest.raises(repack.SourceError):
        repack.check(tmp_path)
    assert gc.get_threshold() == (900, 11, 12)


def test_calls_may_end_in_any_order():
    first, second = collecting_rarely(), collecting_rarely()
    first.__enter__()
    second.__enter__()
    assert gc.get_threshold()[0] == RARELY
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == (900, 11, 12)
