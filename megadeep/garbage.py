"""Keeping Python's garbage collector away from a deep model's objects, which it would walk repeatedly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """Pauses the garbage collector, for work that makes many objects and few cycles.

    Several threads may use it at once.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def sparing_older_objects() -> Iterator[None]:
    """Collections look only at what is made from now on."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
