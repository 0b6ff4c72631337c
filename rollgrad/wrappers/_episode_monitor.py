"""A log of each episode's raw return, length and time."""

import functools
import pathlib
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollgrad._core import checks, trees
from rollgrad._core.array_files import Arrays
from rollgrad._core.files import PathLike
from rollgrad._core.trees import Tree
from rollgrad.batch_env import BatchEnv
from rollgrad.batch_env.backends.protocol import Infos, Outcome, StageFactory, Stepper
from rollgrad.wrappers._batch_wrapper import BatchWrapper
from rollgrad.wrappers._monitor_file import MonitorFile
from rollgrad.wrappers._stage import Stage

# A slot of the whole batch, and its episode's row of the log.
_Episode = tuple[int, dict[str, Any]]


class EpisodeMonitor(BatchWrapper):
    """Logs each episode's raw return, length and time, as Stable-Baselines3's `Monitor` does.

    It leaves out the episodes of an evaluation, and those given up by a `reset` in mid-episode.

    Args:
        env: The batch.
        folder: Where each slot adds to its own `0.monitor.csv`, `1.monitor.csv`, ..., which
            Stable-Baselines3's `load_results(folder)` reads. Without it, nothing is written.
        start_index: The number in the first slot's file name.
        info_keywords: Entries of each episode's last `info` to log too.

    Attributes:
        episode_returns: Of the episodes that this object has seen end, in that order.
        episode_lengths: Likewise.
    """

    keeps_observations = True

    def __init__(
        self,
        env: BatchEnv,
        folder: PathLike | None = None,
        *,
        start_index: int = 0,
        info_keywords: Sequence[str] = (),
    ) -> None:
        super().__init__(env)
        env.batch_core.check_has_raw_rewards()
        checks.check_count("start_index", start_index, minimum=0)
        if isinstance(info_keywords, str) or {"r", "l", "t"} & set(info_keywords):
            raise ValueError(
                f"info_keywords must be a list of names other than r, l and t: {info_keywords!r}."
            )
        self.batch_arguments = {}  # It only watches, so a resumed run may log elsewhere.
        self._keywords = tuple(info_keywords)
        self.episode_returns: list[float] = []
        self.episode_lengths: list[int] = []
        self._files: list[MonitorFile] = []
        if folder is not None:
            if pathlib.Path(folder).is_file():
                raise ValueError(f"{folder} is a file, but a monitor needs a folder.")
            columns, now = ("r", "l", "t", *info_keywords), time.time()
            env_id = getattr(getattr(env, "spec", None), "id", None)
            self._files = [
                MonitorFile(pathlib.Path(folder, f"{index}.monitor.csv"), columns, env_id, now)
                for index in range(start_index, start_index + len(env))
            ]

    def stage_factory(self) -> StageFactory:
        return functools.partial(_Watching, keywords=self._keywords)

    def absorb(self, reports: Sequence[Any], *, learn: bool) -> None:
        if learn:
            episodes = [episode for report in reports for episode in report]
            self._log(sorted(episodes, key=lambda episode: episode[1]["t"]))

    def _log(self, episodes: list[_Episode]) -> None:
        by_slot: dict[int, list[dict[str, Any]]] = {}
        for slot, row in episodes:
            self.episode_returns.append(row["r"])
            self.episode_lengths.append(row["l"])
            by_slot.setdefault(slot, []).append(row)
        if self._files:
            for slot, rows in by_slot.items():
                self._files[slot].append(rows)

    def follow_files(self, old: pathlib.Path, new: pathlib.Path) -> None:
        """Goes on in the folder `new`, if it has logged in `old` so far. It moves no file."""
        self._files = [file.in_folder(new) if file.is_in(old) else file for file in self._files]

    def get_state(self) -> Arrays:
        return {"file_sizes": np.array([file.size() for file in self._files], np.int64)}

    def set_state(self, state: Arrays) -> None:
        sizes = state.get("file_sizes")
        if sizes is None or sizes.ndim != 1 or sizes.dtype.kind != "i" or (sizes < 0).any():
            raise ValueError(f"A monitor needs the sizes of its files, got {state}.")
        for file, size in zip(self._files, sizes.tolist(), strict=False):
            file.rewind(size)


class _Watching(Stage):
    """Keeps the episodes that end for `report`."""

    def __init__(self, inner: Stepper, keywords: Sequence[str]) -> None:
        super().__init__(inner)
        self._keywords = keywords
        n_slots = inner.layout.n_slots
        self._returns, self._times = np.zeros((2, n_slots))
        self._lengths = np.zeros(n_slots, np.int64)
        self._infos: list[dict[str, Any]] = [{}] * n_slots
        self._ended: list[_Episode] = []

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        if not self.layout.by_hand:
            # A collection resets a slot only after its episode, which max_steps may have cut off.
            self._ended += self._end(slots)
        self._returns[slots] = self._lengths[slots] = 0
        return self.inner.reset(slots, seeds, options)

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        outcome = self.inner.step(slots, actions)
        self._returns[slots] += outcome.raw_rewards
        self._lengths[slots] += 1
        self._times[slots] = time.time()
        if self._keywords:
            for slot, info in zip(slots.tolist(), outcome.infos, strict=True):
                self._infos[slot] = trees.snapshot({key: info.get(key) for key in self._keywords})
        if self.layout.by_hand:
            self._ended += self._end(slots[outcome.terminated | outcome.truncated])
        return outcome

    def report(self) -> list[_Episode]:
        ended, self._ended = self._ended, []
        if self.layout.carries_on or self.layout.by_hand:  # Those that have ended are known.
            return ended
        return ended + self._end(np.arange(self.layout.n_slots))

    def _end(self, slots: np.ndarray) -> list[_Episode]:
        columns = {"r": self._returns, "l": self._lengths, "t": self._times}
        return [
            (
                self.layout.first_slot + slot,
                {name: values[slot].item() for name, values in columns.items()} | self._infos[slot],
            )
            for slot in slots[self._lengths[slots] > 0].tolist()
        ]
