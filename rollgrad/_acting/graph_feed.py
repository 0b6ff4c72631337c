"""What the compiled loop's episodes draw: their first states and their noise.

Each episode's numbers are drawn in NumPy, exactly as the Python executor draws them. In a segment
each lane also gets a queue of its next episodes, so that one call is usually enough. A queue that
is too long costs drawing in vain, and one that is too short another call. Neither changes a step.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rollgrad._acting.graph_loop import Queue
from rollgrad._acting.noise import EpisodeNoise
from rollgrad._acting.plan import Plan, Start
from rollgrad._acting.unroll import NO_LIMIT, Slots
from rollgrad._distributions.heads import Head
from rollgrad._records import packing
from rollgrad._support import seeding
from rollgrad._tracing.steps import Step
from rollgrad.native_envs import NativeEnv
from rollgrad.native_envs import calls as native

# Of the noise for all the queues' episodes, which each call copies.
_MOST_NUMBERS = 2**18
_LEAST_DEPTH = 2
# For up to this many, a spare episode in each costs less than a call does.
_FEW_LANES = 128


class _Sources(NamedTuple):
    """The numbers that an episode has yet to use; `None` where it needs none."""

    of_actions: EpisodeNoise | None
    of_env: EpisodeNoise | None

    def use_up(self, n_steps: int) -> None:
        for noise in filter(None, self):
            noise.use_up(n_steps)


class Feed:
    """Keeps each lane's sources of chance from one run of the loop to the next.

    Args:
        env: The environment.
        step: Of the policy.
        plan: What to run.
        n_lanes: In the loop.
        most_ticks: That one run may take.

    Attributes:
        n_ticks: The most that one run takes.
        limit: The age at which an episode is truncated.
        pace: The share of steps that terminate an episode: in this segment so far, or else in the
            last. A checkpoint keeps it, since the runs that it decides affect how sums round.
    """

    def __init__(
        self, env: NativeEnv, step: Step, plan: Plan, n_lanes: int, most_ticks: int
    ) -> None:
        self._env, self._plan = env, plan
        self._head = None if step.deterministic else step.head
        self._sizes = step.head.noise_size if step.head else 0, env.noise_size
        self._n_steps = min(most_ticks, env.max_episode_steps or NO_LIMIT)  # Of one episode.
        self.limit = min(plan.max_steps, env.max_episode_steps or NO_LIMIT)
        self.n_ticks, self._depth = self._n_steps, 0
        if plan.n_ticks:
            fitting = _MOST_NUMBERS // (n_lanes * self._n_steps * (1 + sum(self._sizes)))
            self.n_ticks, self._depth = most_ticks, min(most_ticks, max(fitting, _LEAST_DEPTH))
        self.pace, self._n_terminated, self._n_taken = 0.0, 0, 0
        self._sources = [_Sources(None, None)] * n_lanes
        self._by_lane_and_turn: dict[tuple[int, int], _Sources] = {}

    def start(self, lanes: np.ndarray, starts: Iterable[Start], options: Any) -> np.ndarray:
        """Gives the lanes these episodes, and returns their first states."""
        states, sources = self._draw(starts, options)
        for lane, own in zip(lanes.tolist(), sources, strict=True):
            self._sources[lane] = own
        return states

    def for_run(
        self, slots: Slots, budgets: np.ndarray, states: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Queue | None]:
        """Returns the last four fields of `Inputs`. It takes the lanes' present states."""
        # An episode from a stored state may be past the limit already. It takes one last step.
        steps_left = np.clip(self.limit - slots.ages, 1, self.n_ticks + 1).astype(np.int32)
        self._by_lane_and_turn = {(x, 0): self._sources[x] for x in budgets.nonzero()[0].tolist()}
        queue = self._queue(slots.episodes, budgets, steps_left, states) if self._depth else None
        budgets = budgets if queue else np.minimum(budgets, steps_left)
        shape = len(budgets), 1 + self._depth, self._n_steps
        of_actions, of_env = (np.zeros((*shape, size), np.float32) for size in self._sizes)
        n_steps = np.minimum(budgets, self._n_steps).tolist()
        for (lane, turn), sources in self._by_lane_and_turn.items():
            for array, noise in zip((of_actions, of_env), sources, strict=True):
                if noise is not None:
                    array[lane, turn, : n_steps[lane]] = noise.look_at(n_steps[lane])
        return budgets, of_actions, of_env, queue

    def go_on(self, lanes: np.ndarray, turns: np.ndarray, n_steps: np.ndarray) -> None:
        """Notes at which turn of its queue each of these lanes stopped, after how many steps."""
        for lane, turn, used in zip(*(x.tolist() for x in (lanes, turns, n_steps)), strict=True):
            self._sources[lane] = self._by_lane_and_turn[lane, turn]
            self._sources[lane].use_up(used)

    def note_pace(self, n_terminated: int, n_taken: int) -> None:
        self._n_terminated += n_terminated
        self._n_taken += n_taken
        self.pace = self._n_terminated / self._n_taken

    def pause(self) -> tuple[Head | None, list[_Sources]]:
        return self._head, self._sources

    def carry_on(self, slots: Slots, paused: tuple[Head | None, list[_Sources]] | None) -> None:
        """Takes over open episodes, from what `pause` gave or else from their numbers and ages."""
        if paused and paused[0] == self._head:
            self._sources = paused[1]
            return
        self._sources = self._draw(self._plan.starts_of(slots.episodes))[1]
        for sources, age in zip(self._sources, slots.ages.tolist(), strict=True):
            for done in range(0, age, self.n_ticks):
                sources.use_up(min(age - done, self.n_ticks))

    def _queue(
        self, episodes: np.ndarray, budgets: np.ndarray, steps_left: np.ndarray, states: np.ndarray
    ) -> Queue:
        limit, expected = min(self.limit, self.n_ticks + 1), self.pace * budgets
        has_spares = len(budgets) <= _FEW_LANES
        terminations = np.ceil(expected + 1.5 * expected**0.5) if has_spares else np.rint(expected)
        truncations = (budgets - steps_left) // limit + 1
        counts = np.minimum(np.maximum(terminations, truncations), self._depth).astype(np.int32)
        states = np.repeat(states[:, None], self._depth, axis=1)
        if counts.any():
            places, lanes = packing.step_indices(counts)
            starts = self._plan.starts_of(self._plan.later_in_slot(episodes[lanes], places + 1))
            states[lanes, places], sources = self._draw(starts)
            keys = zip(lanes.tolist(), (places + 1).tolist(), strict=True)
            self._by_lane_and_turn.update(zip(keys, sources, strict=True))
        return Queue(states, counts, steps_left, np.int32(limit))

    def _draw(
        self, starts: Iterable[Start], options: Any = None
    ) -> tuple[np.ndarray, list[_Sources]]:
        """Returns these episodes' first states, and their sources."""
        (seeds, of_actions), head, size = zip(*starts, strict=True), self._head, self._sizes[1]
        of_env = seeding.reset_generators(seeds)
        sources = [
            _Sources(
                None if head is None else EpisodeNoise.of_actions(head, ours),
                EpisodeNoise(functools.partial(_uniform, theirs, size)) if size else None,
            )
            for ours, theirs in zip(of_actions, of_env, strict=True)
        ]
        return native.first_states(self._env, of_env, options), sources


def _uniform(generator: np.random.Generator, size: int, n_steps: int) -> np.ndarray:
    return generator.random((n_steps, size))
