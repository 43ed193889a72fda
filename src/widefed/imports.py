"""Importing large libraries quickly.

An import makes many objects that live to the end, which the garbage collector would search many times.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_freezes = False


def freeze_imported_objects() -> None:
    """From now on, what `importing` loads is never searched, even at exit. Only the command may ask this."""
    global _freezes
    _freezes = True


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector for a block of imports, and then leave it as it was."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if _freezes and len(sys.modules) > modules:
            gc.freeze()
        if was_enabled:
            gc.enable()
