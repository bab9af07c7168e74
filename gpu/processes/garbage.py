"""Keeps Python's garbage collector from slowing large imports down.

Importing torch, transformers or Prefect makes a million objects that stay, and it would scan them again and again.
As a program, this runs the module that it is given with few collections.
"""

import gc
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


def collect_seldom() -> None:
    """For a process that holds no GPU memory, which garbage could keep in use."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)


@contextmanager
def importing() -> Iterator[None]:
    """What the imports in this block make is never scanned."""
    known = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > known:
            gc.freeze()
        gc.enable()


if __name__ == "__main__":
    collect_seldom()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
