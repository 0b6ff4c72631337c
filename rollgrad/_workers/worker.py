"""The parent's handle on one worker, and the exchange of messages with several."""

import enum
import pickle
import time
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle

from rollgrad._batches.backends import routing
from rollgrad._support.errors import WorkerTimeoutError
from rollgrad._workers import service, wire
from rollgrad._workers.transport import Transport, WorkerLost

# How often a wait looks for workers that died without a word.
_POLL_SECONDS = 0.1


class State(enum.Enum):
    IDLE = enum.auto()
    BUSY = enum.auto()
    TORN = enum.auto()  # Interrupted in mid-message or mid-restart: beyond talking to.
    LOST = enum.auto()


class Worker:
    def __init__(self, transport: Transport, index: int, shard: service.Shard) -> None:
        self._transport, self.shard = transport, shard
        last = shard.first_index + len(shard.factories) - 1
        self.name = f"worker {index} (environments {shard.first_index} to {last})"
        self.channel = transport.start()
        self.state = State.IDLE
        self.fate = ""

    def restart(self) -> None:
        self.state = State.TORN
        self.channel.kill()
        self.channel = self._transport.start()

    def send(self, request: Any, seconds: float | None) -> None:
        self.state = State.TORN
        self.channel.send(request, seconds)
        self.state = State.BUSY

    def receive(self) -> bytes | None:
        """Returns the answer, or `None` if the worker is lost."""
        self.state = State.TORN
        try:
            answer = self.channel.receive()
        except WorkerLost as error:
            self.lose(str(error))
            return None
        self.state = State.IDLE
        return answer

    def lose(self, fate: str) -> None:
        self.state, self.fate = State.LOST, fate
        self.channel.kill()


def encode(call: routing.Call) -> bytes:
    try:
        is_plain = call[0] in (routing.step_group, routing.visit_group)
        return wire.dumps_step(call) if is_plain else cloudpickle.dumps(call)
    except Exception as error:
        raise ValueError(
            f"Something that must go to the workers cannot be pickled: {error}. Have the factory "
            "open files, locks and connections itself, and pass plain data."
        ) from error


def arrivals(
    transport: Transport, workers: list[Worker], seconds: float | None
) -> Iterator[tuple[Worker, bytes | None]]:
    """Yields the busy workers' answers as they come. Those still busy at the end were too slow."""
    deadline = None if seconds is None else time.monotonic() + seconds
    while waiting := {worker.channel: worker for worker in workers if worker.state is State.BUSY}:
        left = _POLL_SECONDS if deadline is None else deadline - time.monotonic()
        ready = transport.wait(list(waiting), max(0.0, min(left, _POLL_SECONDS)))
        if not ready and left <= 0:
            return
        for channel in ready:
            yield waiting[channel], waiting[channel].receive()


def exchange(
    transport: Transport, requests: Mapping[Worker, Any], seconds: float | None
) -> Iterator[tuple[Worker, Any]]:
    """Sends the requests and yields the results. A lost worker is yielded with `None`."""
    for worker, request in requests.items():
        worker.send(request, seconds)
    for worker, answer in arrivals(transport, list(requests), seconds):
        result = None if answer is None else pickle.loads(answer)
        if isinstance(result, service.Failure):
            raise result.as_error(worker.name)
        yield worker, result
    if late := [worker for worker in requests if worker.state is State.BUSY]:
        for worker in late:
            worker.lose(f"gave no answer within {seconds:g} s")
        raise WorkerTimeoutError(
            f"No answer within {seconds:g} s from {', '.join(worker.name for worker in late)}. "
            "An environment hangs, or the timeout is too short for a whole collection."
        )
