"""A view of a batch that starts a new episode whenever one ends."""

import time
from typing import Any, NamedTuple

import numpy as np

from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad.batch_env import BatchEnv


class AutoResetStep(NamedTuple):
    """One step of every slot.

    Attributes:
        obs: What to act on next: for a slot that was reset, its new episode's first observation.
        rewards: Of this step.
        terminated: Whether the slot's episode is over and reached a terminal state.
        truncated: Whether it is over and was cut off.
        infos: Of this step.
        final_obs: The observations before any reset.
        was_reset: Which slots were reset. Their `info` is in `env.reset_infos`.
        episodes: For each slot whose episode is over: its raw return `"r"`, its length `"l"`,
            and the seconds `"t"` since this view was made.
    """

    obs: Tree
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: list[dict[str, Any]]
    final_obs: Tree
    was_reset: np.ndarray
    episodes: dict[int, dict[str, float]]


class AutoResetEnv:
    """An endless stream of steps, for trainers that want one. No step joins two episodes.

    The agents of a world reset together. One that leaves early idles, with reward 0 and
    `info["live"] = False`, and its episode is reported as over when its world's is.

    Box actions outside the bounds go to the environment as they are.

    Args:
        env: The batch.
        delay_reset: Reset an ended slot in place of its next step, and not within its last one.

    Attributes:
        env: The batch.
    """

    def __init__(self, env: BatchEnv, *, delay_reset: bool = False) -> None:
        if not isinstance(env, BatchEnv):
            raise TypeError(f"Expected a BatchEnv, got {env!r}. Pass BatchEnv([env]).")
        if (agents := env.batch_layout.agents) is not None:
            agents.check_are_alike()
            if agents.take_turns:
                raise ValueError(
                    "The agents of this batch take turns, but other trainers step every slot at "
                    "each call. Train it with rollgrad's own collector."
                )
        self.env = env
        self._delay_reset = delay_reset
        self._returns = np.zeros(len(env))
        self._lengths = np.zeros(len(env), np.int64)
        self._is_due = np.zeros(len(env), bool)
        self._start_time = time.monotonic()

    def __len__(self) -> int:
        return len(self.env)

    def reset(self, indices: Any = None, *, seed: Any = None, options: Any = None) -> Tree:
        """As `BatchEnv.reset`."""
        observations = self.env.reset(indices, seed=seed, options=options)
        slots = self.env.batch_core.slots(indices)
        self._returns[slots] = self._lengths[slots] = self._is_due[slots] = False
        return observations

    def step(self, actions: Any) -> AutoResetStep:
        """Steps every slot, and resets those whose episodes are over."""
        core = self.env.batch_core
        moved, raw_rewards = core.advance_by_hand(self.env, actions, check_box_bounds=False)
        self._returns += raw_rewards
        self._lengths += moved.live
        is_over = (moved.terminated | moved.truncated) & ~self._is_due
        if (size := self.env.batch_layout.reset_size) > 1:
            is_over = is_over.reshape(-1, size).all(axis=1).repeat(size)
            for slot in np.flatnonzero(~moved.live & ~self._is_due):
                moved.infos[slot]["live"] = False
        elapsed = time.monotonic() - self._start_time
        episodes = {
            slot: {"r": float(self._returns[slot]), "l": int(self._lengths[slot]), "t": elapsed}
            for slot in is_over.nonzero()[0].tolist()
        }
        was_reset = self._is_due.copy() if self._delay_reset else is_over
        self._is_due |= is_over
        observations = moved.obs
        if len(slots := was_reset.nonzero()[0]):
            observations = trees.copy(observations)
            trees.put(observations, slots, self.reset(slots))
        flags = moved.terminated & is_over, moved.truncated & is_over
        return AutoResetStep(
            observations, moved.rewards, *flags, moved.infos, moved.obs, was_reset, episodes
        )

    def close(self) -> None:
        """Closes the batch."""
        self.env.close()
