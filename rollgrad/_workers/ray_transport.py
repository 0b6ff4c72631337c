"""Workers as Ray actors."""

import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rollgrad._workers import service
from rollgrad._workers.ray_connection import RayConnection
from rollgrad._workers.transport import SINGLE_THREADED, Addend, WorkerLost, added

# Enough to keep workers off nodes without CPUs. A whole CPU each would make a second batch, or
# the replacement of a lost worker, wait for ever on a full cluster.
_CPUS_PER_WORKER = 0.01
# A message that travels inside its call costs the parent a fraction of one in the object store.
# Ray's limit for that is 100 kB, and each process has its own.
_LONGEST_DIRECT_REQUEST = 100_000
_DIRECT_ANSWERS = {"RAY_max_direct_call_object_size": "4000000"}

# An actor's request, and those for each of its children's branches.
_Branch = tuple[bytes, list["_Branch"]]


class _RayService(service.Service):
    def __init__(self, paths: list[str]) -> None:
        super().__init__()
        sys.path += [path for path in paths if path not in sys.path]
        self._children: list[Any] = []

    def adopt(self, children: list[Any]) -> None:
        self._children = children

    def total(self, branch: _Branch, seconds: float | None) -> Addend | None:
        """Returns the sum of its own answer and those of all the actors below it."""
        import ray

        request, branches = branch
        pairs = zip(self._children, branches, strict=True)
        below = [child.total.remote(each, seconds) for child, each in pairs]
        return added([pickle.loads(self.handle(request)), *ray.get(below, timeout=seconds)])


class RayTransport:
    def __init__(self, address: str | None) -> None:
        self._connection = RayConnection(address)
        self._ray = ray = self._connection.ray
        self._tree: list[RayChannel] = []
        self._actor_class = ray.remote(_RayService).options(
            num_cpus=_CPUS_PER_WORKER,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": SINGLE_THREADED | _DIRECT_ANSWERS},
            enable_task_events=False,
        )

    def default_n_workers(self) -> int:
        return self._connection.n_cpus()

    def start(self) -> "RayChannel":
        paths = [os.path.abspath(path) for path in sys.path]
        return RayChannel(self._ray, self._actor_class.remote(paths))

    def share(self, request: bytes) -> Any:
        return request if len(request) <= _LONGEST_DIRECT_REQUEST else self._ray.put(request)

    def wait(self, channels: Sequence["RayChannel"], seconds: float) -> list[Any]:
        by_answer = {channel.answer: channel for channel in channels}
        # For all of them, since each wait costs in step with the workers.
        ready, _ = self._ray.wait(list(by_answer), num_returns=len(by_answer), timeout=seconds)
        return [by_answer[answer] for answer in ready]

    def add_up(
        self, requests: Mapping["RayChannel", bytes], seconds: float | None
    ) -> Addend | None:
        """The actors form a binary tree, so the parent makes one call however many they are."""
        _check_running(self._ray)
        channels = list(requests)
        try:
            if self._tree != channels:
                self._tree = []
                adopting = [
                    channel.actor.adopt.remote(
                        [channels[i].actor for i in _children(channels, index)]
                    )
                    for index, channel in enumerate(channels)
                ]
                self._ray.get(adopting, timeout=seconds)
                self._tree = channels
            total = channels[0].actor.total.remote(_branch(list(requests.values()), 0), seconds)
            return self._ray.get(total, timeout=seconds)
        except self._ray.exceptions.RayError as error:
            raise WorkerLost(f"Ray says: {error}") from None

    def close(self) -> None:
        self._connection.close()


class RayChannel:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self.actor = ray, actor
        self.answer: Any = None

    def send(self, request: Any, seconds: float | None) -> None:
        _check_running(self._ray)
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


def _children(nodes: Sequence[Any], index: int) -> range:
    return range(len(nodes))[2 * index + 1 : 2 * index + 3]


def _branch(requests: Sequence[bytes], index: int) -> _Branch:
    return requests[index], [_branch(requests, child) for child in _children(requests, index)]


def _check_running(ray: Any) -> None:
    # Any Ray call after a shutdown would start a new Ray.
    if not ray.is_initialized():
        raise ValueError("Ray has been shut down, and this batch with it. Make a new one.")
