"""Keeps Python's collector of cycles out of work that makes many objects and frees few."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Checking and planning keep most of what they make, and each full collection walks all of PyTorch's heap."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
