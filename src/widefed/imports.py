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
    if was_enabled:  # Otherwise another thread may have paused it, and have resumed it by now.
        gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            _mark_objects_as_old()
        if was_enabled:
            gc.enable()


def _mark_objects_as_old() -> None:
    if _freezes:
        gc.freeze()
    elif not gc.get_freeze_count():  # The caller's own frozen objects must stay so.
        # This moves them to the oldest generation, which they would otherwise reach by two searches.
        gc.freeze()
        gc.unfreeze()
