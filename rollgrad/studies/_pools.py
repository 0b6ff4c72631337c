"""Where jobs run: in processes of this machine, or as Ray tasks."""

import contextlib
import gc
import os
import pickle
import sys
import tempfile
import time
from typing import Any, Protocol

from rollgrad._files import files
from rollgrad._runs import run_folder, study_folder
from rollgrad._workers import process_transport
from rollgrad._workers.process_transport import ProcessChannel, ProcessTransport
from rollgrad._workers.ray_connection import RayConnection
from rollgrad._workers.transport import SINGLE_THREADED, WorkerLost
from rollgrad.studies import _job
from rollgrad.studies._job import Answer, JobCall

# The system libraries of macOS do not survive a fork, so there each call gets a new worker.
_FORKS = sys.platform == "linux"
_POLL_SECONDS = 0.2
_SECONDS_TO_SAVE = 10.0
_RETRIES_ON_RAY = 3
_WRITTEN_FIRST = (run_folder.HISTORY, run_folder.CHECKPOINT)


class Pool(Protocol):
    """Takes calls, and gives their answers in the order in which they end."""

    def default_jobs(self) -> int: ...

    def start(self, call: JobCall) -> None: ...

    def next_answer(self) -> tuple[JobCall, Answer]:
        """Waits for any of the calls that were started."""

    def close(self) -> None:
        """Ends those that still run."""


class LocalPool:
    """A worker loads TensorFlow once, forks for each call, and dies with this process."""

    def __init__(self) -> None:
        self._transport = ProcessTransport()
        self._idle: list[ProcessChannel] = []
        self._busy: dict[ProcessChannel, JobCall] = {}

    def default_jobs(self) -> int:
        return self._transport.default_n_workers()

    def start(self, call: JobCall) -> None:
        channel = self._idle.pop() if self._idle else self._transport.start()
        self._busy[channel] = call
        channel.send(pickle.dumps((_answer_in_worker, call)), None)

    def next_answer(self) -> tuple[JobCall, Answer]:
        while not (ready := self._transport.wait(list(self._busy), _POLL_SECONDS)):
            pass
        channel = ready[0]
        try:
            answer = pickle.loads(channel.receive())
        except WorkerLost as error:
            channel.kill()
            return self._busy.pop(channel), _job.failure(f"its process {error}")
        if _FORKS:
            self._idle.append(channel)
        else:
            channel.kill()
        if not isinstance(answer, Answer):
            answer = _job.failure(answer.summary if answer else "its process was interrupted")
        return self._busy.pop(channel), answer

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for channel in (*self._idle, *self._busy):
                stack.callback(channel.kill)
            for channel in self._busy:
                channel.cancel()  # The trainer then saves its last whole iteration.
            deadline = time.monotonic() + _SECONDS_TO_SAVE
            for channel in self._busy:
                self._transport.wait([channel], max(0.0, deadline - time.monotonic()))


class RayPool:
    """A run is made in a folder of its node and sent back, so nodes need share no file system."""

    def __init__(self, address: str) -> None:
        self._connection = RayConnection(address)
        self._ray = self._connection.ray
        # Ray would otherwise give a process one run after another.
        self._task = self._ray.remote(max_calls=1)(_job.answer_with_files).options(
            num_cpus=1,
            max_retries=_RETRIES_ON_RAY,
            runtime_env={"env_vars": SINGLE_THREADED | {"KERAS_BACKEND": "tensorflow"}},
        )
        self._busy: dict[Any, tuple[JobCall, list[str]]] = {}

    def default_jobs(self) -> int:
        return self._connection.n_cpus()

    def start(self, call: JobCall) -> None:
        sent = {} if call.folder is None else _job.files_in(call.folder)
        paths = [os.path.abspath(path) for path in sys.path]
        self._busy[self._task.remote(call, sent, paths)] = call, list(sent)

    def next_answer(self) -> tuple[JobCall, Answer]:
        while not (ready := self._ray.wait(list(self._busy), timeout=_POLL_SECONDS)[0]):
            pass
        call, sent = self._busy.pop(ready[0])
        try:
            answer: Answer = self._ray.get(ready[0])
        except self._ray.exceptions.RayError as error:
            return call, _job.failure(f"its task was lost. Ray says: {error}")
        if call.folder is not None:
            # Results without their checkpoint could not be resumed, so it is written first.
            for name in sorted(answer.files, key=lambda name: name not in _WRITTEN_FIRST):
                with files.atomic_path(call.folder / name) as partial:
                    partial.write_bytes(answer.files[name])
            for name in set(sent) - {*answer.files, study_folder.OUTCOME}:
                (call.folder / name).unlink(missing_ok=True)
        return call, answer

    def close(self) -> None:
        for task in self._busy:
            self._ray.cancel(task, force=True)
        self._connection.close()


def _answer_in_worker(_: Any, call: JobCall) -> Answer:
    """Answers a call. A worker passes its environments first, and a job has none."""
    if not _FORKS:
        return _job.answer(call)
    _job.load_libraries()
    gc.freeze()  # A collection in the fork would copy every page that it walks.
    with tempfile.TemporaryFile(buffering=0) as file:
        if not (child := os.fork()):
            try:
                file.write(pickle.dumps(_job.answer(call)))
                os._exit(0)
            finally:
                os._exit(1)
        try:
            _, status = os.waitpid(child, 0)
        except BaseException:  # The call is cancelled, and the fork may have a run to save.
            os.kill(child, process_transport.CANCEL_SIGNAL)
            os.waitpid(child, 0)
            raise
        file.seek(0)
        if not status and (pickled := file.read()):
            return pickle.loads(pickled)
    fate = process_transport.describe_exit(os.waitstatus_to_exitcode(status))
    return _job.failure(f"its process {fate}")
