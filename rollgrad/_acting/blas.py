"""A step's products are too small for threads, which would spin on the cores that others need."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import threadpoolctl

_lock = threading.RLock()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Holds BLAS to one thread, unless another thread of this process is doing so.

    The setting is the process's, and threadpoolctl lets only the thread that changed it undo that.
    """
    if not _lock.acquire(blocking=False):
        yield
        return
    try:
        with _controller().limit(limits=1):
            yield
    finally:
        _lock.release()


@functools.cache
def _controller() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
