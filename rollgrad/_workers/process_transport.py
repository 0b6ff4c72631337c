"""Workers as fresh Python interpreters on this machine.

Requests go through a socket. Answers, and so observations, come back through shared memory that
has no name, and that therefore cannot outlive the two processes.
"""

import contextlib
import json
import math
import mmap
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from rollgrad._workers.transport import SINGLE_THREADED, Addend, WorkerLost

# Pages cost nothing until they are written. A longer answer goes through the socket.
SHARED_BYTES = 32 * 2**20
CANCEL_SIGNAL = getattr(signal, "SIGUSR1", signal.SIGTERM)
# By its path: as a module, it would import the whole package before it could handle a signal.
_PROGRAM = os.path.join(os.path.dirname(__file__), "main.py")


class ProcessTransport:
    def __init__(self) -> None:
        if os.name != "posix":
            raise ValueError('backend="process" needs Linux or macOS. Use "serial" or "ray".')

    def default_n_workers(self) -> int:
        has_affinity = hasattr(os, "sched_getaffinity")
        return len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1

    def start(self) -> "ProcessChannel":
        return ProcessChannel()

    def share(self, request: bytes) -> bytes:
        return request

    def wait(self, channels: Sequence["ProcessChannel"], seconds: float) -> list[Any]:
        poller = select.poll()
        for channel in channels:
            poller.register(channel.fileno, select.POLLIN)
        if ready := dict(poller.poll(1000 * seconds)):
            return [channel for channel in channels if channel.fileno in ready]
        # A dead worker's socket stays open for as long as a child that it forked lives.
        return [channel for channel in channels if channel.process.poll() is not None]

    def add_up(self, requests: Mapping[Any, bytes], seconds: float | None) -> Addend | None:
        return None  # These workers cannot reach each other.

    def close(self) -> None:
        pass


class ProcessChannel:
    def __init__(self) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            our_socket, their_socket = socket.socketpair()
            theirs.enter_context(their_socket)
            self._connection = ours.enter_context(Connection(our_socket.detach()))
            # Nothing is ever written to the lifeline: the worker watches for it to close.
            their_lifeline, our_lifeline = os.pipe()
            theirs.callback(os.close, their_lifeline)
            ours.callback(os.close, our_lifeline)
            memory = _anonymous_file()
            theirs.callback(os.close, memory)
            os.ftruncate(memory, SHARED_BYTES)
            self._shared = ours.enter_context(mmap.mmap(memory, SHARED_BYTES))
            descriptors = their_socket.fileno(), their_lifeline, memory
            self.process = _spawn(descriptors)
            self._resources: contextlib.ExitStack | None = ours.pop_all()
        self.fileno = self._connection.fileno()
        self._patience: float | None = None

    def send(self, request: bytes, seconds: float | None) -> None:
        if seconds != self._patience:
            self._set_patience(seconds)
        # If the worker is gone, `receive` says how it went. If it is stuck, the wait runs out.
        with contextlib.suppress(ConnectionError, BlockingIOError):
            self._connection.send_bytes(request)

    def _set_patience(self, seconds: float | None) -> None:
        """A message longer than the socket's buffer blocks until the other side reads it."""
        microseconds = 0 if seconds is None else math.ceil(min(seconds, 1e9) * 1e6)
        timeval = struct.pack("ll", *divmod(microseconds, 10**6))
        with socket.fromfd(self.fileno, socket.AF_UNIX, socket.SOCK_STREAM) as same:
            same.setblocking(True)  # Whatever socket.setdefaulttimeout says.
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                same.setsockopt(socket.SOL_SOCKET, option, timeval)
        self._patience = seconds

    def receive(self) -> bytes:
        try:
            header = b"" if self.process.returncode is not None else os.read(self.fileno, 8)
            if not header:
                raise EOFError
            size = int.from_bytes(header)
            return self._shared[:size] if size else self._connection.recv_bytes()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(1.0)
            raise WorkerLost(describe_exit(self.process.returncode)) from None

    def cancel(self) -> None:
        self.process.send_signal(CANCEL_SIGNAL)

    def kill(self) -> None:
        resources, self._resources = self._resources, None
        if resources is not None:
            with resources:
                # The whole group, with any children that the environments started.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.process.pid, signal.SIGKILL)
                self.process.wait()


def _spawn(descriptors: tuple[int, ...]) -> "subprocess.Popen[bytes]":
    paths = [os.path.abspath(path) for path in sys.path]
    return subprocess.Popen(
        [sys.executable, "-P", _PROGRAM, json.dumps([CANCEL_SIGNAL, *descriptors])],
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        env={**os.environ, **SINGLE_THREADED, "PYTHONPATH": os.pathsep.join(paths)},
        # Out of the terminal's reach: on Ctrl-C the parent decides what its workers do.
        start_new_session=True,
    )


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rollgrad")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def describe_exit(status: int | None) -> str:
    if status is None:
        return "closed its connection"
    if status < 0:
        return f"was killed by {signal.Signals(-status).name} (exit status {status})"
    return f"exited with status {status}"
