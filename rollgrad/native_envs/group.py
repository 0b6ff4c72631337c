"""The `"tensorflow"` backend: a batch of states, and one `NativeEnv` that steps them."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._batches.backends import attributes, protocol
from rollgrad._batches.backends.protocol import Infos, Layout, Outcome, Result
from rollgrad._support.trees import Tree
from rollgrad.native_envs import _classic_control, calls
from rollgrad.native_envs._protocol import NativeEnv
from rollgrad.native_envs.alarm import Alarm
from rollgrad.native_envs.dynamics import Dynamics


def make(
    source: Any, n_slots: int, env_kwargs: Mapping[str, Any], max_episode_steps: int | None
) -> "NativeGroup":
    factory = _classic_control.BY_ID.get(source) if isinstance(source, str) else source
    env: Any = factory(**env_kwargs) if callable(factory) else factory
    env = env.as_native_env() if hasattr(env, "as_native_env") else env
    if not isinstance(env, NativeEnv):
        raise ValueError(
            f'backend="tensorflow" takes one of {", ".join(_classic_control.BY_ID)}, or a '
            f'native_envs.NativeEnv; got {source!r}. For any other, use backend="process".'
        )
    for space in (env.observation_space, env.action_space):
        if not isinstance(space, gym_spaces.Box | gym_spaces.Discrete):
            raise ValueError(f"A NativeEnv's spaces must be Box or Discrete, got {space}.")
    if max_episode_steps is not None:
        env.max_episode_steps = max_episode_steps
    return NativeGroup(env, n_slots)


class NativeGroup(protocol.LocalBackend):
    """Steps from Python, for every actor but `xla`, which reads `env` and compiles it whole.

    Attributes:
        alarm: For the errors of collections under XLA.
        dynamics: The environment's graphs.
        users_graphs: The user's `tf.function`s that collect. They cannot be traced again from here.
    """

    def __init__(self, env: NativeEnv, n_slots: int) -> None:
        self.env = env
        self.layout = Layout(n_slots, env.observation_space, env.action_space)
        self._generators = [np.random.default_rng(0)] * n_slots
        self._states = calls.first_states(env, self._generators)
        self._ages = np.zeros(n_slots, np.int64)
        self.dynamics, self.alarm = Dynamics(env, self._states), Alarm()
        self.users_graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        self.alarm.raise_if_set()
        for slot, seed in zip(slots.tolist(), seeds, strict=True):
            if seed is not None:
                self._generators[slot] = np.random.default_rng(seed)
        self._states[slots] = calls.first_states(
            self.env, [self._generators[slot] for slot in slots], options
        )
        self._ages[slots] = 0
        return self.dynamics.observe(self._states[slots]), [{} for _ in slots]

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        self.alarm.raise_if_set()
        noise = np.zeros((len(slots), self.env.noise_size), np.float32)
        if self.env.noise_size:
            noise[:] = [self._generators[slot].random(self.env.noise_size) for slot in slots]
        self._states[slots], observations, rewards, terminated, infos = self.dynamics.step(
            self._states[slots], actions, noise
        )
        self._ages[slots] += 1
        truncated = self._ages[slots] >= (self.env.max_episode_steps or np.inf)
        rewards = rewards.astype(np.float64)
        infos = calls.infos_by_row(infos, len(slots))
        return Outcome(observations, rewards, rewards, terminated, truncated, infos)

    def apply(self, slots: Sequence[int], function: Callable[[Any], Result]) -> list[Result]:
        self.alarm.raise_if_set()
        name = attributes.name_set_by(function)
        if name and len(set(slots)) < self.layout.n_slots:
            raise ValueError("The slots of this backend share one environment: leave indices out.")
        if name and self.users_graphs:
            warnings.warn(
                f"A tf.function that collects from this batch keeps the old {name}. Make a new "
                "one, or hold the value in a tf.Variable and assign to that.",
                stacklevel=2,
            )
        return [function(self.env)] * len(slots)

    def environment(self, slot: int) -> NativeEnv:
        return self.env

    def close(self) -> None:
        self.dynamics.graphs.clear()
        self.alarm.raise_if_set()
