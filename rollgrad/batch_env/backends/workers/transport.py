"""What the pool needs of a way to start workers and talk to them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

# Each worker has one core's worth of work; thread pools of their own would only fight.
SINGLE_THREADED = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)


class WorkerLost(Exception):
    """A worker is gone. The message says how, as in "exited with status 3"."""


@dataclasses.dataclass(frozen=True)
class Addend:
    """An answer that is only wanted in the sum over the workers.

    Attributes:
        arrays: With `None` in the same places for each worker. Empty if the transport has left
            them where they are.
    """

    arrays: Sequence[Any] = ()


def added(addends: Sequence[Addend]) -> Addend:
    columns = zip(*(each.arrays for each in addends), strict=True)
    return Addend([None if first is None else sum(rest, first) for first, *rest in columns])


class Channel(Protocol):
    """One worker, with at most one request in flight."""

    def send(self, request: Any, seconds: float | None) -> None:
        """Takes bytes, or what `Transport.share` made of them.

        If the worker takes none for `seconds`, it gives up, and no answer will come.
        """

    def receive(self) -> bytes:
        """Returns the answer, once the channel is ready; or raises `WorkerLost`."""

    def cancel(self) -> None:
        """Asks the worker to cut its call short. It still answers."""

    def kill(self) -> None:
        """Ends the worker and frees all that it held. It may be called again."""


class Transport(Protocol):
    def default_n_workers(self) -> int: ...

    def start(self) -> Channel: ...

    def share(self, request: bytes) -> Any:
        """Prepares a request that many workers will get."""

    def wait(self, channels: Sequence[Any], seconds: float) -> list[Any]:
        """Returns the channels that are ready or lost, waiting at most so long for one."""

    def add_up(
        self, channels: Sequence[Any], addends: Sequence[Addend], seconds: float | None
    ) -> Addend:
        """Takes the channels' latest answers. Raises `WorkerLost` if a part cannot be had."""

    def close(self) -> None: ...
