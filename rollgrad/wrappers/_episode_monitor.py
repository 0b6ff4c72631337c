"""A log of each episode's raw return, length and time."""

import pathlib
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollgrad._batches.batch import BatchEnv
from rollgrad._batches.watching import EndedEpisode
from rollgrad._files.files import PathLike
from rollgrad._support import checks
from rollgrad._support.trees import Arrays
from rollgrad.wrappers._batch_wrapper import BatchWrapper
from rollgrad.wrappers._monitor_file import MonitorFile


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
        self.info_keywords = tuple(info_keywords)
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

    def episodes_ended(self, episodes: Sequence[EndedEpisode]) -> None:
        by_slot: dict[int, list[dict[str, Any]]] = {}
        for slot, raw_return, length, end, info in episodes:
            self.episode_returns.append(raw_return)
            self.episode_lengths.append(length)
            by_slot.setdefault(slot, []).append({"r": raw_return, "l": length, "t": end} | info)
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
