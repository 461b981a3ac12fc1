"""Keeps Python's cycle collector from tracing a huge model's headers again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

RARELY = 1_000_000
"""New objects between collections. Headers become hundreds of thousands, and all live long."""


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Of calls that overlap, as in threads, only the first puts the old threshold back."""
    usual = gc.get_threshold()[0]
    if is_first := 0 < usual < RARELY:
        gc.set_threshold(RARELY)
    try:
        yield
    finally:
        if is_first:
            gc.set_threshold(usual)
