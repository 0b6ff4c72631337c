"""What a worker does, whatever carries its messages: holds a group and runs calls on it."""

import dataclasses
import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import numpy as np

from rollgrad._batches.backends import local, routing
from rollgrad._batches.backends.protocol import Backend, Infos, Layout
from rollgrad._records.records import EpisodeBatch
from rollgrad._support import global_random
from rollgrad._support.errors import WorkerError, summary_of
from rollgrad._support.trees import Tree
from rollgrad._workers import wire


@dataclasses.dataclass(frozen=True)
class Shard:
    """All that a worker needs to make its group, at the start or after a restart."""

    factories: Sequence[Callable[[], Any]]
    first_index: int
    initializer: Callable[[], object] | None
    global_seed: int


@dataclasses.dataclass(frozen=True)
class Failure:
    """An exception in a form that always reaches the parent, even if the exception would not."""

    summary: str
    traceback: str
    pickled_type: bytes | None

    @staticmethod
    def of(error: BaseException) -> "Failure":
        try:
            pickled_type = cloudpickle.dumps(type(error))
        except Exception:
            pickled_type = None
        summary = " ".join([summary_of(error), *getattr(error, "__notes__", ())])
        return Failure(summary, "".join(traceback.format_exception(error)), pickled_type)

    def as_error(self, worker: str) -> WorkerError:
        """Returns a `WorkerError` that the original's `except` clause catches too, if it can."""
        message = f"{self.summary}\n\nIn {worker}:\n{self.traceback}"
        plain = {"__init__": Exception.__init__, "__str__": Exception.__str__}
        try:
            original = pickle.loads(self.pickled_type or b"")
            return type("WorkerError", (WorkerError, original), plain)(message)
        except Exception:
            return WorkerError(message)


class _SeedingGlobals:
    """A group whose seeded resets also decide this process's global generators.

    The parent's `set_random_seed` cannot reach them, and environments may draw from them.
    """

    def __init__(self, group: Backend) -> None:
        self._group, self.layout = group, group.layout
        self.step, self.apply, self.close = group.step, group.apply, group.close
        self.kept: dict[str, Any] = {}

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        # Each collection starts with the first slot, and seeding for every slot would be slow.
        if slots[0] == 0 and seeds[0] is not None:
            global_random.seed(seeds[0])
        return self._group.reset(slots, seeds, options)


class Service:
    def __init__(self) -> None:
        self.group: Any = None

    def handle(self, request: bytes) -> bytes:
        """Answers a pickled `(function, *arguments)` with its pickled result, or a `Failure`."""
        try:
            function, *arguments = pickle.loads(request)
            if isinstance(function, str):
                return cloudpickle.dumps(getattr(self, function)(*arguments))
            return self._pickle(function(self.group, *arguments), function, arguments)
        except Exception as error:
            return cloudpickle.dumps(Failure.of(error))

    def load(self, shard: Shard) -> None:
        """Unpickling a shard may import much, so this is apart from the timed `build`."""
        self._shard = shard

    def build(self) -> Layout:
        global_random.seed(self._shard.global_seed)
        if self._shard.initializer is not None:
            self._shard.initializer()
        group = local.make_group(self._shard.factories, self._shard.first_index)
        self.group = _SeedingGlobals(group)
        return self.group.layout

    def close(self) -> None:
        group, self.group = self.group, None
        if group is not None:
            group.close()

    def _pickle(self, result: Any, function: Any, arguments: list[Any]) -> bytes:
        try:
            return (wire.dumps_step if function is routing.step_group else cloudpickle.dumps)(
                result
            )
        except Exception as error:
            for slot, name, value in self._suspects(result, function, arguments):
                if not _can_pickle(value):
                    raise ValueError(
                        f"Environment {slot}: {name} is a {type(value).__name__}, which cannot be "
                        f"pickled and so cannot leave its worker ({error}). Use plain data."
                    ) from None
            raise

    def _suspects(
        self, result: Any, function: Any, arguments: list[Any]
    ) -> Iterator[tuple[int, str, Any]]:
        """Yields the parts of a result that came from the user's code, with their slots."""
        first_slot = self.group.layout.first_slot
        if function is routing.apply_in_group:
            for slot, value in zip(arguments[0], result, strict=True):
                yield first_slot + slot, "the value asked for", value
            return
        if function in (routing.reset_group, routing.step_group):
            infos = list(zip(arguments[0] + first_slot, result[-1], strict=True))
        else:
            batches = [part for part in result if isinstance(part, EpisodeBatch)]
            episodes = [pair for b in batches for pair in zip(b.slots, b.infos or (), strict=False)]
            infos = [(slot, info) for slot, episode in episodes for info in episode]
        for slot, info in infos:
            for key, value in info.items():
                yield slot, f"info[{key!r}]", value


def _can_pickle(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
