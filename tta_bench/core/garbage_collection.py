"""Keeps the garbage collector from traversing imported modules, which live as long as the process.

With torch imported, a full collection takes longer than a small job.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_collection() -> Iterator[None]:
    """Disable automatic collection within the context, which must create no large reference cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """If the context imports a module, exclude every object that outlives the context from later collections.

    The effect is permanent, so use it only in a process that the suite started.
    """
    module_count = len(sys.modules)
    yield
    if len(sys.modules) > module_count:
        gc.collect()
        gc.freeze()
