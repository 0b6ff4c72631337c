"""The program that a process worker runs."""

import contextlib
import fcntl
import json
import mmap
import os
import pickle
import select
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

_LINGER_SECONDS = 0.001


class _Cancelled(BaseException):
    """Not an `Exception`, so that an environment's own handlers let it pass."""


class _Server:
    def __init__(self, connection: Connection, shared: mmap.mmap, cancel_signal: int) -> None:
        self._connection, self._shared = connection, shared
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._can_cancel = False
        # A handler, since SIG_IGN would be handed down to the environments' children.
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(cancel_signal, self._cancel)

    def serve(self) -> None:
        from rollgrad._workers import service

        worker = service.Service()
        while True:
            request = self._connection.recv_bytes()
            try:
                self._can_cancel = True
                answer = worker.handle(request)
                self._can_cancel = False
            except _Cancelled:
                answer = pickle.dumps(None)
            sys.stdout.flush()
            self._send(answer)
            self._linger()

    def _linger(self) -> None:
        """Stays awake for the next step: a core that has slept takes it much more slowly."""
        deadline = time.perf_counter() + _LINGER_SECONDS
        while not self._poller.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()

    def _cancel(self, *_: object) -> None:
        if self._can_cancel:
            self._can_cancel = False
            raise _Cancelled

    def _send(self, answer: bytes) -> None:
        fits = len(answer) <= len(self._shared)
        if fits:
            self._shared[: len(answer)] = answer
        os.write(self._connection.fileno(), (len(answer) if fits else 0).to_bytes(8))
        if not fits:
            self._connection.send_bytes(answer)


def _die_with_parent(lifeline: int) -> None:
    if sys.platform == "linux":
        # The kernel kills the group when the pipe closes, even if an environment holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    parent = os.getppid()

    # For other systems, and for a parent whose forks keep the pipe open.
    def watch() -> None:
        # A signal that this thread took would not wake the main one.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    cancel_signal, socket, lifeline, memory = json.loads(sys.argv.pop())
    for descriptor in (socket, lifeline, memory):
        os.set_inheritable(descriptor, False)
    _die_with_parent(lifeline)
    with contextlib.suppress(EOFError, ConnectionError):
        _Server(Connection(socket), mmap.mmap(memory, 0), cancel_signal).serve()


if __name__ == "__main__":
    main()
