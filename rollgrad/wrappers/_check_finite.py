"""A check for NaNs and infinities at one place in a stack of wrappers."""

import functools
from collections.abc import Sequence
from typing import Any

from rollgrad._batches import finite_check
from rollgrad._batches.backends.protocol import StageFactory
from rollgrad._batches.batch import BatchEnv
from rollgrad._support import checks
from rollgrad.wrappers._batch_wrapper import BatchWrapper
from rollgrad.wrappers._graph_stage import GraphStage


class CheckFinite(BatchWrapper):
    """Raises or warns at a NaN or infinite reward or observation, naming the slot, step and field.

    Every batch checks what its environments give, as its `on_nonfinite` says. This wrapper checks
    what comes out of the wrappers inside it.

    Args:
        env: The batch.
        mode: `"raise"` a `NonFiniteError`, or `"warn"` and go on.
    """

    keeps_observations = True

    def __init__(self, env: BatchEnv, mode: str = "raise") -> None:
        super().__init__(env)
        checks.check_choice("mode", mode, ("raise", "warn"))
        self._mode = mode

    def stage_factory(self) -> StageFactory:
        return functools.partial(finite_check.FiniteCheck, mode=self._mode, in_wrapper=True)

    def graph_stage(self) -> GraphStage:
        stage = GraphStage()
        stage.on_nonfinite = self._mode
        return stage

    def absorb(self, reports: Sequence[Any], *, learn: bool) -> None:
        finite_check.warn_of(reports)
