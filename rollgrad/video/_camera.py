"""A batch wrapper that films each episode of a collection."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollgrad._batches.backends.protocol import Infos, Outcome, StageFactory, Stepper
from rollgrad._support.trees import Tree
from rollgrad.batch_env import BatchEnv
from rollgrad.video import _writer
from rollgrad.wrappers import BatchWrapper, Stage


class Camera(BatchWrapper):
    """Films the fewest slots that can run by themselves, with one video for each world."""

    keeps_observations = takes_whole_worlds = True
    runs_in_workers = False  # The files are open here.

    def __init__(self, env: BatchEnv, paths: Sequence[pathlib.Path], fps: float) -> None:
        super().__init__(env)
        n_slots = max(self.batch_layout.world_size, self.batch_layout.reset_size)
        self.batch_layout = dataclasses.replace(self.batch_layout, n_slots=n_slots)
        self._paths, self._fps = iter(paths), fps
        self._files: dict[int, contextlib.ExitStack] = {}
        self._writers: dict[int, Callable[[Any], None]] = {}
        self._all_files = contextlib.ExitStack()

    def filming(self) -> contextlib.ExitStack:
        """Returns a context that completes the open videos, or drops them after an error."""
        return self._all_files

    def stage_factory(self) -> StageFactory:
        return lambda inner: _CameraStage(inner, len(self), self._film)

    def _film(self, slots: np.ndarray, *, is_reset: bool) -> None:
        worlds, rows = np.unique(slots // self.batch_layout.world_size, return_index=True)
        for world, frame in zip(worlds.tolist(), self.env.render(slots[rows]), strict=True):
            if not is_reset:
                self._writers[world](frame)
                continue
            if world not in self._files:
                self._files[world] = self._all_files.enter_context(contextlib.ExitStack())
            self._files[world].close()
            video = _writer.open_video(next(self._paths), frame, self._fps)
            self._writers[world] = self._files[world].enter_context(video)


class _CameraStage(Stage):
    def __init__(self, inner: Stepper, n_slots: int, film: Callable[..., None]) -> None:
        super().__init__(inner)
        self.layout = dataclasses.replace(self.layout, n_slots=n_slots)
        self._film, self.apply = film, getattr(inner, "apply", None)

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        result = self.inner.reset(slots, seeds, options)
        self._film(slots, is_reset=True)
        return result

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        outcome = self.inner.step(slots, actions)
        self._film(slots, is_reset=False)
        return outcome
