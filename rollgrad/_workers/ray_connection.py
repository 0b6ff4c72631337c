"""This process's one connection to Ray, shared by all that use it."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, ClassVar

from rollgrad._support import extras


class RayConnection:
    """Uses the Ray that is running, or joins `address`, or starts one on this machine."""

    # Those that use a connection that rollgrad opened; the last one to close ends it.
    _owners: ClassVar[set["RayConnection"]] = set()
    _address: ClassVar[str | None] = None

    def __init__(self, address: str | None) -> None:
        self.ray = ray = extras.import_extra("ray", "ray")
        if not ray.is_initialized():
            self._owners.clear()
            with _keeping_sigterm_handler():
                _connect(ray, address)
            RayConnection._address = address
            self._owners.add(self)
        else:
            connected = ray.get_runtime_context().gcs_address
            if address not in (None, "auto", connected, self._owners and self._address):
                raise ValueError(
                    f"This process is connected to the Ray at {connected}, so it cannot join "
                    f"{address}. Leave address out, or close the other batches and ray.shutdown()."
                )
            if self._owners:
                self._owners.add(self)

    def n_cpus(self) -> int:
        return max(1, int(self.ray.cluster_resources().get("CPU", 1)))

    def close(self) -> None:
        if self in self._owners:
            self._owners.remove(self)
            if not self._owners:
                with _keeping_sigterm_handler():
                    self.ray.shutdown()


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Ray replaces it when it starts, and its C++ code resets it when it stops."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _connect(ray: Any, address: str | None) -> None:
    if address is None and "RAY_ADDRESS" not in os.environ:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init(address="local", include_dashboard=False)
    else:
        ray.init(address=address)
