"""Workers as Ray actors."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from rollgrad.batch_env.backends.workers import service
from rollgrad.batch_env.backends.workers.ray_connection import RayConnection
from rollgrad.batch_env.backends.workers.transport import SINGLE_THREADED, Addend, WorkerLost, added

# Enough to keep workers off nodes without CPUs. A whole CPU each would make a second batch, or
# the replacement of a lost worker, wait for ever on a full cluster.
_CPUS_PER_WORKER = 0.01


class _RayService(service.Service):
    def __init__(self, paths: list[str]) -> None:
        super().__init__()
        sys.path += [path for path in paths if path not in sys.path]
        self._addend, self._children = Addend(), list[Any]()

    def to_send(self, result: Any) -> Any:
        if not isinstance(result, Addend):
            return result
        self._addend = result
        return Addend()

    def adopt(self, children: list[Any]) -> None:
        self._children = children

    def total(self, seconds: float | None) -> Addend:
        """Returns the sum of its own latest addend and those of all the actors below it."""
        import ray

        below = [child.total.remote(seconds) for child in self._children]
        return added([self._addend, *ray.get(below, timeout=seconds)])


class RayTransport:
    def __init__(self, address: str | None) -> None:
        self._connection = RayConnection(address)
        self._ray = ray = self._connection.ray
        self._tree: list[RayChannel] = []
        self._actor_class = ray.remote(_RayService).options(
            num_cpus=_CPUS_PER_WORKER,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": SINGLE_THREADED},
        )

    def default_n_workers(self) -> int:
        return self._connection.n_cpus()

    def start(self) -> "RayChannel":
        paths = [os.path.abspath(path) for path in sys.path]
        return RayChannel(self._ray, self._actor_class.remote(paths))

    def share(self, request: bytes) -> Any:
        return self._ray.put(request)

    def wait(self, channels: Sequence["RayChannel"], seconds: float) -> list[Any]:
        by_answer = {channel.answer: channel for channel in channels}
        ready, others = self._ray.wait(list(by_answer), timeout=seconds)
        if ready and others:  # Each wait costs in step with the workers, so take all that are in.
            ready += self._ray.wait(others, num_returns=len(others), timeout=0)[0]
        return [by_answer[answer] for answer in ready]

    def add_up(
        self, channels: Sequence["RayChannel"], addends: Sequence[Addend], seconds: float | None
    ) -> Addend:
        """The actors form a binary tree, so that none, nor the parent, receives more than two."""
        actors = [channel.actor for channel in channels]
        try:
            if self._tree != list(channels):
                self._tree = []
                adopting = [
                    actor.adopt.remote(actors[2 * index + 1 : 2 * index + 3])
                    for index, actor in enumerate(actors)
                ]
                self._ray.get(adopting, timeout=seconds)
                self._tree = list(channels)
            return self._ray.get(actors[0].total.remote(seconds), timeout=seconds)
        except self._ray.exceptions.RayError as error:
            raise WorkerLost(f"Ray says: {error}") from None

    def close(self) -> None:
        self._connection.close()


class RayChannel:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self.actor = ray, actor
        self.answer: Any = None

    def send(self, request: Any, seconds: float | None) -> None:
        # Any Ray call after a shutdown would start a new Ray.
        if not self._ray.is_initialized():
            raise ValueError("Ray has been shut down, and this batch with it. Make a new one.")
        self.answer = self.actor.handle.remote(request)

    def receive(self) -> bytes:
        answer, self.answer = self.answer, None
        try:
            return self._ray.get(answer)
        except self._ray.exceptions.RayError as error:
            raise WorkerLost(f"was lost. Ray says: {error}") from None

    def cancel(self) -> None:
        pass  # Ray cannot interrupt an actor's call, so the pool replaces a slow worker.

    def kill(self) -> None:
        actor, self.actor, self.answer = self.actor, None, None
        if actor is not None and self._ray.is_initialized():
            self._ray.kill(actor)
