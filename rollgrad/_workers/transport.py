"""What the pool needs of a way to start workers and talk to them."""

import dataclasses
from collections.abc import Mapping, Sequence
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
        arrays: With `None` in the same places for each worker.
    """

    arrays: Sequence[Any]


def added(answers: Sequence[Any]) -> Addend | None:
    """Returns their sum, or `None` if any is not an `Addend`."""
    if not all(isinstance(each, Addend) for each in answers):
        return None
    columns = zip(*(each.arrays for each in answers), strict=True)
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
        """Returns the channels that are ready or lost, after at most so long; sooner if all are."""

    def add_up(self, requests: Mapping[Any, bytes], seconds: float | None) -> Addend | None:
        """Has the workers answer these, by channel, and `added` the answers among themselves.

        It returns `None` if they have no way to, and raises `WorkerLost` if a part cannot be had.
        """

    def close(self) -> None: ...
