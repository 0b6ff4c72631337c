"""The episodes in progress while a caller steps a batch by hand."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollgrad._batches.backends.protocol import Infos, Outcome, ReportingStepper, Stepper
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree


class Transition(NamedTuple):
    """One step of every slot.

    Attributes:
        obs: The new observations. An ended slot keeps its final one.
        rewards: float64; 0 for a slot that had already ended.
        terminated: Whether the slot's episode has reached a terminal state, now or earlier.
        truncated: Whether it has been cut off, now or earlier.
        live: Whether the slot took this step: the mask, 1 on an episode's last step too.
        infos: One dict for each slot; empty for a slot that had already ended.
    """

    obs: Tree
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    live: np.ndarray
    infos: list[dict[str, Any]]


class ReportingAtOnce:
    """Stands around a wrapper's stage, and hands its report in after each reset and step."""

    def __init__(self, stage: ReportingStepper, wrapper: Any) -> None:
        self._stage, self._wrapper, self.layout = stage, wrapper, stage.layout

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        return self._after_report(self._stage.reset(slots, seeds, options))

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        return self._after_report(self._stage.step(slots, actions))

    def _after_report(self, result: Any) -> Any:
        self._wrapper.absorb([self._stage.report()], learn=True)
        return result


class Stepping:
    """Steps only the slots whose episodes have not ended.

    Attributes:
        observations: Each slot's latest.
        reset_infos: The `info` of each slot's latest reset.
        is_broken: A step failed half way, so nobody knows which environments moved.
    """

    def __init__(self, stepper: Stepper) -> None:
        n_slots = stepper.layout.n_slots
        self._stepper = stepper
        self.observations = spaces.zeros(stepper.layout.observation_space, n_slots)
        self.reset_infos: list[dict[str, Any]] = [{} for _ in range(n_slots)]
        self.is_broken = False
        self._started, self._terminated, self._truncated = np.zeros((3, n_slots), bool)

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> None:
        self._started[slots] = False
        observations, infos = self._stepper.reset(slots, seeds, options)
        spaces.check_declared(self._stepper.layout.observation_space, observations)
        trees.put(self.observations, slots, observations)
        for slot, info in zip(slots, infos, strict=True):
            self.reset_infos[slot] = trees.snapshot(info)
        self._started[slots] = True
        self._terminated[slots] = self._truncated[slots] = False

    def advance(self, actions: Any, check_box_bounds: bool) -> tuple[Transition, np.ndarray]:
        """Takes one step. Returns it, and its rewards from before any batch wrapper."""
        if not self._started.all():
            waiting = np.flatnonzero(~self._started).tolist()
            raise ValueError(f"Slots {waiting} have not been reset. Call reset() before step().")
        live = ~(self._terminated | self._truncated)
        slots, n_slots = np.flatnonzero(live), len(live)
        space = self._stepper.layout.action_space
        actions = spaces.check_actions(space, actions, n_slots, slots, check_box_bounds)
        rewards, raw_rewards = np.zeros(n_slots), np.zeros(n_slots)
        infos: list[dict[str, Any]] = [{} for _ in range(n_slots)]
        if len(slots):
            self.is_broken = True
            outcome = self._stepper.step(slots, actions)
            self.is_broken = False
            trees.put(self.observations, slots, outcome.observations)
            rewards[slots], raw_rewards[slots] = outcome.rewards, outcome.raw_rewards
            self._terminated[slots] = outcome.terminated
            self._truncated[slots] = outcome.truncated
            for slot, info in zip(slots.tolist(), outcome.infos, strict=True):
                infos[slot] = trees.snapshot(info)
        flags = self._terminated.copy(), self._truncated.copy()
        return Transition(trees.copy(self.observations), rewards, *flags, live, infos), raw_rewards
