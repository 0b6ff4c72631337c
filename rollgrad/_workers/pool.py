"""The backend whose groups live in workers: starts them, replaces them and ends them."""

import contextlib
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._batches.backends import attributes, routing
from rollgrad._batches.backends.protocol import Result, Stepper
from rollgrad._support import forks, seeding
from rollgrad._support.errors import WorkerDiedError
from rollgrad._support.seeding import Seed
from rollgrad._workers import service
from rollgrad._workers.journal import Journal
from rollgrad._workers.transport import Addend, Transport, WorkerLost, added
from rollgrad._workers.worker import State, Worker, arrivals, encode, exchange

# For an interpreter or an actor to come up and import what the factories need.
_BOOT_SECONDS = 120.0
# For a worker to give up an abandoned call, or to close its environments.
_GRACE_SECONDS = 2.0
_CANCEL_TRIES = 4
# Keeps the seeds of the global generators apart from those of episodes.
_GLOBALS = 0x676C6F62


class WorkerPool(routing.RoutedBackend):
    def __init__(
        self,
        transport: Transport,
        factories: Sequence[Callable[[], Any]],
        *,
        n_workers: int | None,
        timeout: float | None,
        max_restarts: int,
        initializer: Callable[[], object] | None,
        seed: Seed | None,
    ) -> None:
        self._owner = forks.Owner("this batch's workers").claim()
        # For constructors that draw from a global generator, as they would from this process's.
        root = int(np.random.randint(2**31)) if seed is None else seed  # noqa: NPY002
        self._transport, self._timeout = transport, timeout
        self._restarts_left = max_restarts
        self._changes: routing.CatchUp = lambda *_: ()
        self._workers: list[Worker] = []
        # Also runs if the batch is dropped without a close, and when Python exits.
        self.close = weakref.finalize(self, _shut_down, transport, self._workers, os.getpid())
        try:
            n_workers = min(n_workers or transport.default_n_workers(), len(factories))
            for index, part in enumerate(np.array_split(np.arange(len(factories)), n_workers)):
                (own_seed,) = seeding.reset_seeds((*seeding.as_tuple(root), _GLOBALS), [index])
                own = [factories[i] for i in part]
                shard = service.Shard(own, int(part[0]), initializer, own_seed)
                self._workers.append(Worker(transport, index, shard))
            layouts = self._build(self._workers)
            super().__init__(layouts)
        except BaseException:
            self.close()
            raise
        self._journals = {
            worker: Journal(layout, keeps_steps=max_restarts > 0)
            for worker, layout in zip(self._workers, layouts, strict=True)
        }

    def run(
        self, function: Callable[[Stepper], Result], only: Sequence[int] | None = None
    ) -> list[Result]:
        request = self._transport.share(encode((function,)))
        workers = self._workers if only is None else [self._workers[index] for index in only]
        return self._call(dict.fromkeys(workers, (function,)), dict.fromkeys(workers, request))

    def visit(
        self, functions: Mapping[int, Callable[[Any], Any]], *, may_import: bool = False
    ) -> dict[int, Any]:
        """Calls each function, which leaves the environments alone, on its worker's group."""
        calls, requests = self._visits(functions)
        answers = self._call(calls, requests, _BOOT_SECONDS * may_import)
        return dict(zip(functions, answers, strict=True))

    def add_up(self, functions: Mapping[int, Callable[[Any], Any]]) -> Addend | None:
        """Returns the sum of what a `visit` gives, or `None` if any answer is not an `Addend`.

        The functions may be called twice.
        """
        self._check_usable()
        # In one order, so that no two workers ever wait for each other.
        calls, requests = self._visits(dict(sorted(functions.items())))
        trouble, restarts_left = None, self._restarts_left
        if all(worker.state is State.IDLE for worker in calls):
            by_channel = {worker.channel: request for worker, request in requests.items()}
            try:
                if total := self._transport.add_up(by_channel, self._timeout):
                    return total
            except WorkerLost as error:
                trouble = str(error)
        # Asking each by itself shows which one has failed, hangs or is lost.
        total = added(self._call(calls, requests))
        if trouble is not None and restarts_left == self._restarts_left:
            warnings.warn(
                "The workers could not add up their gradients among themselves, so each sent its "
                f"own, which is slower. Can all nodes reach each other? {trouble}",
                RuntimeWarning,
                stacklevel=2,
            )
        return total

    def follow(self, changes: routing.CatchUp) -> None:
        self._changes = changes

    def name_of(self, index: int) -> str:
        return self._workers[index].name

    def environment(self, slot: int) -> Any:
        return attributes.RemoteMember(functools.partial(self.apply, [slot]))

    def _visits(
        self, functions: Mapping[int, Callable[[Any], Any]]
    ) -> tuple[dict[Worker, routing.Call], dict[Worker, bytes]]:
        calls = {self._workers[i]: (routing.visit_group, each) for i, each in functions.items()}
        return calls, {worker: encode(call) for worker, call in calls.items()}

    def _check_usable(self) -> None:
        if not self.close.alive:
            raise ValueError("This batch is closed. Make a new one.")
        self._owner.check()

    def _call_groups(self, calls: dict[int, routing.Call]) -> list[Any]:
        by_worker = {self._workers[index]: call for index, call in calls.items()}
        return self._call(by_worker, {worker: encode(call) for worker, call in by_worker.items()})

    def _call(
        self,
        calls: dict[Worker, routing.Call],
        requests: dict[Worker, Any],
        more_seconds: float = 0,
    ) -> list[Any]:
        self._check_usable()
        results: dict[Worker, Any] = {}
        seconds = self._timeout and self._timeout + more_seconds
        try:
            self._settle()
            while pending := {w: request for w, request in requests.items() if w not in results}:
                for worker in pending:
                    if worker.state is not State.IDLE:
                        self._replace(worker, calls[worker])
                for worker, result in exchange(self._transport, pending, seconds):
                    if worker.state is State.LOST:
                        self._check_can_restart(worker)
                    else:
                        results[worker] = result
                        self._journals[worker].record(calls[worker], result)
        except BaseException:
            # Ctrl-C, or another worker's error. The answers are thrown away at the next call.
            self._cancel_busy()
            raise
        return [results[worker] for worker in calls]

    def _settle(self) -> None:
        """Waits a little for the workers that are still on an abandoned call."""
        # More than one request, since the first may have come before the call began.
        for _ in range(_CANCEL_TRIES):
            if not self._cancel_busy():
                return
            list(arrivals(self._transport, self._workers, _GRACE_SECONDS / _CANCEL_TRIES))
        for worker in self._cancel_busy():
            worker.state = State.TORN

    def _cancel_busy(self) -> list[Worker]:
        busy = [worker for worker in self._workers if worker.state is State.BUSY]
        for worker in busy:
            worker.channel.cancel()
        return busy

    def _check_can_restart(self, worker: Worker) -> None:
        if not self._restarts_left:
            raise WorkerDiedError(
                f"The {worker.name} {worker.fate}. Close this batch and make a new one; "
                "a higher max_restarts has workers replaced."
            )

    def _replace(self, worker: Worker, next_call: routing.Call) -> None:
        journal = self._journals[worker]
        if worker.state is State.LOST:
            self._check_can_restart(worker)
            self._restarts_left -= 1
        else:
            worker.fate = "did not come back from an interrupted call"
            journal.forget_episodes()
        warnings.warn(
            f"The {worker.name} {worker.fate}. A new one takes over, with the settings that its "
            "environments were given, but without what they remembered by themselves.",
            RuntimeWarning,
            stacklevel=2,
        )
        try:
            worker.restart()
            (layout,) = self._build([worker])
            changes = self._changes(layout.first_slot, layout.n_slots)
            first = [(routing.apply_in_group, *each) for each in changes]
            (recovered,) = self._ask({worker: journal.replay_call(first, next_call)}, self._timeout)
        except BaseException:
            if worker.state is not State.LOST:
                worker.state = State.TORN
            raise
        if not recovered:
            journal.forget_episodes()
            raise WorkerDiedError(
                f"The {worker.name} {worker.fate}, and its episodes in progress did not repeat in "
                "the new one, as only seeded episodes can. Call reset() to go on."
            )

    def _build(self, workers: Sequence[Worker]) -> list[Any]:
        self._ask({worker: ("load", worker.shard) for worker in workers}, _BOOT_SECONDS)
        return self._ask(dict.fromkeys(workers, ("build",)), self._timeout)

    def _ask(self, calls: Mapping[Worker, routing.Call], seconds: float | None) -> list[Any]:
        """Makes calls that are not worth a restart."""
        results = {}
        requests = {worker: encode(call) for worker, call in calls.items()}
        for worker, result in exchange(self._transport, requests, seconds):
            if worker.state is State.LOST:
                raise WorkerDiedError(f"While it was starting, the {worker.name} {worker.fate}.")
            results[worker] = result
        return [results[worker] for worker in calls]


def _shut_down(transport: Transport, workers: list[Worker], owner: int) -> None:
    if os.getpid() != owner:
        return  # A fork of the parent is exiting; the workers are not its own.
    with contextlib.ExitStack() as stack:
        stack.callback(transport.close)
        for worker in workers:
            stack.callback(worker.channel.kill)
        # An environment may have files to finish; one that takes too long is killed all the same.
        with contextlib.suppress(Exception):
            list(arrivals(transport, workers, _GRACE_SECONDS / _CANCEL_TRIES))
            idle = [worker for worker in workers if worker.state is State.IDLE]
            for worker in idle:
                worker.send(encode(("close",)), _GRACE_SECONDS)
            list(arrivals(transport, idle, _GRACE_SECONDS))
