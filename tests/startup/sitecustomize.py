"""Every Python process that a test starts imports this first, because conftest.py puts it on PYTHONPATH.

Collecting garbage while PyTorch is imported, and again at exit, takes 40% of such a short process.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
