"""`checkpoint.npz`: everything that decides how a run goes on."""

import contextlib
import dataclasses
import json
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._core import array_files, checks, global_random, graphs
from rollgrad._core.array_files import Arrays
from rollgrad._core.errors import WorkerError
from rollgrad.batch_env import BatchEnv, batch_state
from rollgrad.policies.variables import as_tf
from rollgrad.training import _task, run_folder
from rollgrad.training._history import History, Row
from rollgrad.trajectory_collector import Collector
from rollgrad.wrappers import blueprint

FORMAT_VERSION = 4
_SEGMENTS, _STATISTICS, _FLAGS = "segments", "running_statistics", "flag_names"
# What JSON, and the code that takes its values, raise at those of the wrong kind.
_MALFORMED = (LookupError, TypeError, ValueError, OverflowError, RecursionError)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A run between two iterations.

    Attributes:
        arrays: Variables, wrappers' statistics, open episodes and random state.
        options: The run's seed and settings.
        history: Its metrics and evaluations.
        best_policy: The bytes of `best_policy.keras`, which nothing else could bring back.
        started_in: The format version of the run's first checkpoint. It decides what the default
            networks were.
        task: What it began on; `None` before version 4.
    """

    arrays: Arrays
    options: dict[str, Any]
    history: History
    best_policy: bytes | None = None
    started_in: int = FORMAT_VERSION
    task: _task.Task | None = None

    @property
    def metrics(self) -> list[Row]:
        return self.history.metrics

    @property
    def evaluations(self) -> list[Row]:
        return self.history.evaluations

    def write(self, path: pathlib.Path) -> None:
        stored = self.history.store(path.with_name(run_folder.HISTORY))
        stored |= {"options": self.options, "started_in": self.started_in, "task": self.task}
        texts = {"history": json.dumps(stored).encode(), "best_policy": self.best_policy}
        arrays = {name: np.frombuffer(text, np.uint8) for name, text in texts.items() if text}
        array_files.write(path, "checkpoint", FORMAT_VERSION, {**arrays, **self.arrays})

    @staticmethod
    def read(path: pathlib.Path) -> "Checkpoint":
        arrays = array_files.read(path, "checkpoint", FORMAT_VERSION)
        try:
            stored = json.loads(arrays.pop("history").tobytes())
            history = History.load(path.with_name(run_folder.HISTORY), stored)
            started_in = stored.get("started_in", 1)
            checks.check_choice("started_in", started_in, range(1, FORMAT_VERSION + 1))
            options = dict(stored["options"])
            task = _task.as_read(stored["task"]) if stored.get("task") else None
        except _MALFORMED as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is damaged: its history is unreadable ({cause}).") from None
        best = arrays.pop("best_policy").tobytes() if "best_policy" in arrays else None
        if task is None:
            arrays |= _statistics_in(path.with_name(run_folder.POLICY))
        return Checkpoint(arrays, options, history, best, started_in, task)


def _statistics_in(policy: pathlib.Path) -> Arrays:
    """Before version 4, only the policy's file had a `NormalizeObservation`'s, of one slot."""
    stored = None
    with contextlib.suppress(ValueError):  # A run can go on without its policy's file.
        stored = blueprint.Blueprint.read(policy)
    found = {} if stored is None else stored.environments.get("statistics", {})
    return array_files.with_prefix(_STATISTICS, found)


@dataclasses.dataclass
class LiveState:
    """The objects that training changes.

    Attributes:
        variables: Returns them by their owner's name. A learner may make some as it goes.
        env: Its wrappers may hold statistics.
        collector: Its segments leave episodes open.
    """

    variables: Callable[[], Mapping[str, Sequence[Any]]]
    env: BatchEnv
    collector: Collector

    def __post_init__(self) -> None:
        self._reader = graphs.Reader()
        self._has_statistics = bool(batch_state.read_statistics(self.env.batch_core))

    def capture(self) -> Arrays:
        named = self._named()
        held = list(map(as_tf, named.values()))
        arrays = {
            name: np.array(value) for name, value in zip(named, self._reader(held), strict=True)
        }
        for name, wrapper in self._wrappers().items():
            state = {key: np.array(value) for key, value in wrapper.get_state().items()}
            arrays |= array_files.with_prefix(name, state)
        arrays |= array_files.with_prefix(_SEGMENTS, self.collector.get_state())
        if self._has_statistics:
            state = batch_state.read_statistics(self.env.batch_core)
            arrays |= array_files.with_prefix(_STATISTICS, state)
        if names := self.env.batch_core.flag_names:
            arrays[_FLAGS] = np.array(sorted(names))
        # Collections and minibatches are seeded by the iteration. These serve the user's code.
        generators = [self.env.batch_core.seeds.n_drawn, *global_random.get_state()]
        text = json.dumps(generators, default=np.ndarray.tolist)
        return {**arrays, "random": np.frombuffer(text.encode(), np.uint8)}

    def spoilt_variable(self, arrays: Arrays, before: Arrays) -> str | None:
        """Names a variable that has a NaN or an infinity where it had none. Logits may be -inf."""
        for name, variable in self._named().items():
            values, old = arrays[name], before.get(name)
            if not checks.all_finite(values):
                is_new = old is None or old.shape != values.shape or values != old
                if (~np.isfinite(values) & is_new).any():
                    return f"{name} ({variable.name})"
        return None

    def lacks_variables_of(self, arrays: Arrays) -> bool:
        """Says whether the learner had more variables then."""
        owners = self.variables().keys() - {"policy"}
        return any(name.split("/")[0] in owners for name in arrays.keys() - self._named().keys())

    def resume(self, arrays: Arrays, path: pathlib.Path) -> None:
        """Restores a stored state, or else names what is wrong with it and changes no weight."""
        present = self.capture()
        self._check_fits(arrays, present, path)
        if name := self.spoilt_variable(arrays, present):
            raise ValueError(
                f"{path} holds a NaN or an infinity in {name}: it is damaged, or its run had "
                "diverged. Start a new run."
            )
        try:
            n_drawn, *generators = json.loads(arrays["random"].tobytes())
            checks.check_count("The count of seeds", n_drawn, minimum=0)
            with global_random.left_as_found():
                global_random.set_state(generators)
        except _MALFORMED as error:
            raise ValueError(
                f"{path} is damaged: its random state is unreadable ({error})."
            ) from None
        try:
            self.restore(arrays)
        except (LookupError, ValueError) as error:
            cause = f"A wrapper's state lacks {error}." if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is from another set-up, or damaged. {cause}") from None
        self.env.batch_core.seeds.n_drawn = n_drawn
        global_random.set_state(generators)

    def restore(self, arrays: Arrays) -> None:
        """Puts back the wrappers, the open episodes and the variables."""
        for name, wrapper in self._wrappers().items():  # First, since one may refuse.
            wrapper.set_state(array_files.under_prefix(name, arrays))
        self.collector.set_state(array_files.under_prefix(_SEGMENTS, arrays))
        self.env.batch_core.flag_names.clear()
        self.env.batch_core.flag_names.update(map(str, np.ravel(arrays.get(_FLAGS, ()))))
        if self._has_statistics:
            with contextlib.suppress(
                WorkerError
            ):  # A run is also saved after its workers are lost.
                state = array_files.under_prefix(_STATISTICS, arrays)
                batch_state.write_statistics(self.env.batch_core, state)
        for name, variable in self._named().items():
            if name in arrays:
                variable.assign(arrays[name])

    def _check_fits(self, arrays: Arrays, present: Arrays, path: pathlib.Path) -> None:
        found, needed = map(self._outline, (arrays, present))
        for name in sorted(found.keys() | needed.keys()):
            is_for_wrapper = name.startswith("wrappers/") and name not in found
            if found.get(name) != needed.get(name) and not is_for_wrapper:
                raise ValueError(
                    f"{path} is from another set-up, or damaged: its {name} is "
                    f"{found.get(name, 'missing')}, but this run's is "
                    f"{needed.get(name, 'missing')}. Resume with the same policy, learner, "
                    "optimiser and wrappers."
                )

    def _outline(self, arrays: Arrays) -> dict[str, str]:
        """A wrapper judges its own state, so only whether it has one counts here."""
        variables = self._named()
        parts = (name.split("/")[:2] for name in arrays)
        outline = {
            "/".join(each): "there"
            for each in parts
            if each[0] not in (_SEGMENTS, _STATISTICS, _FLAGS)
        }
        for name in variables.keys() & arrays.keys():
            is_text = arrays[name].dtype.kind in "SUMm"
            shape = tf.TensorShape(variables[name].shape)  # Its first axis may be open.
            found = (
                tuple(shape) if shape.is_compatible_with(arrays[name].shape) else arrays[name].shape
            )
            outline[name] = f"{'not numbers' if is_text else 'of shape'} {found}"
        return outline

    def _named(self) -> dict[str, Any]:
        return {
            f"{owner}/{index}": variable
            for owner, variables in self.variables().items()
            for index, variable in enumerate(variables)
        }

    def _wrappers(self) -> dict[str, Any]:
        return {f"wrappers/{depth}": each for depth, each in enumerate(self.env.batch_wrappers)}
