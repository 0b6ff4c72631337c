"""`checkpoint.npz`: a run's state, its description and its history."""

import dataclasses
import pathlib

import numpy as np

from rollgrad._files import array_files
from rollgrad._runs import migrations, run_folder, run_state
from rollgrad._runs.cohorts import Cohorts
from rollgrad._runs.run_description import RunDescription
from rollgrad._runs.run_history import History, Row
from rollgrad._support import state
from rollgrad._support.state import State

FORMAT_VERSION = 5
# The collector's arrays have paths of their own, which stand in the file as they are.
_OPEN_EPISODES = "segments"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A run between two iterations.

    Attributes:
        state: What `LiveRun.get_state` gave.
        description: What the run is.
        history: Its metrics and evaluations.
        best_policy: The bytes of `best_policy.keras`, which nothing else could bring back.
        cohorts: The returns that `stop_at_return` goes by in segments.
    """

    state: State
    description: RunDescription
    history: History
    best_policy: bytes | None = None
    cohorts: Cohorts = dataclasses.field(default_factory=Cohorts)

    @property
    def metrics(self) -> list[Row]:
        return self.history.metrics

    @property
    def evaluations(self) -> list[Row]:
        return self.history.evaluations

    def write(self, path: pathlib.Path) -> None:
        arrays = state.flatten(self.state | {"open_episodes": None})
        arrays |= array_files.with_prefix(_OPEN_EPISODES, self.state["open_episodes"])
        if self.best_policy:
            arrays["best_policy"] = np.frombuffer(self.best_policy, np.uint8)
        stored = self.history.store(path.with_name(run_folder.HISTORY))
        stored |= {"description": dataclasses.asdict(self.description), "arrays": list(arrays)}
        stored["cohorts"] = vars(self.cohorts)
        arrays["history"] = state.as_leaf(stored)
        array_files.write(path, "checkpoint", FORMAT_VERSION, arrays)

    @staticmethod
    def read(path: pathlib.Path) -> "Checkpoint":
        arrays = array_files.read(path, "checkpoint", FORMAT_VERSION)
        try:
            stored = state.from_leaf(arrays.pop("history"))
            history = History.load(path.with_name(run_folder.HISTORY), stored)
            arrays, stored = migrations.upgraded(arrays, stored, path.parent)
            for name in stored["arrays"]:
                if name not in arrays:
                    raise KeyError(name)
            description = RunDescription.from_json(stored["description"])
            cohorts = Cohorts.from_json(stored.get("cohorts", vars(Cohorts())))
            best = arrays.pop("best_policy").tobytes() if "best_policy" in arrays else None
            tree = {"env": {}} | state.unflatten(arrays)
            tree.pop(_OPEN_EPISODES, None)
            tree["open_episodes"] = array_files.under_prefix(_OPEN_EPISODES, arrays)
            run_state.dials_in(tree)  # It reads them.
        except run_state.MALFORMED as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is damaged: {cause}.") from None
        return Checkpoint(tree, description, history, best, cohorts)
