"""Every Python that a test starts runs this first; `conftest.py` sees to that.

Collecting garbage among TensorFlow's objects, on import and on exit, takes a third of a short run.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
