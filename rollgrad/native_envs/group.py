"""The `"tensorflow"` backend: a batch of states, and one `NativeEnv` that steps them."""

import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._core.graphs import Graph, any_rows
from rollgrad._core.trees import Tree
from rollgrad.batch_env.backends import attributes, protocol
from rollgrad.batch_env.backends.protocol import Infos, Layout, Outcome, Result
from rollgrad.native_envs import _classic_control
from rollgrad.native_envs._protocol import NativeEnv


def make(
    source: Any, n_slots: int, env_kwargs: Mapping[str, Any], max_episode_steps: int | None
) -> "NativeGroup":
    factory = _classic_control.BY_ID.get(source) if isinstance(source, str) else source
    env = factory(**env_kwargs) if callable(factory) else factory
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
        graphs: Compiled functions that have the environment's attributes frozen into them.
        users_graphs: The same for a user's `tf.function`s, which cannot be traced again from here.
    """

    def __init__(self, env: NativeEnv, n_slots: int) -> None:
        self.env = env
        self.layout = Layout(n_slots, env.observation_space, env.action_space)
        self._generators = [np.random.default_rng(0)] * n_slots
        self._states = first_states(env, self._generators)
        self._ages = np.zeros(n_slots, np.int64)
        self._graphs: dict[Hashable, Any] = {}
        self._compiled_with: list[Any] = []
        self.users_graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    @property
    def graphs(self) -> dict[Hashable, Any]:
        values = [*vars(self.env).values()]
        if list(map(id, values)) != list(map(id, self._compiled_with)):
            self._graphs, self._compiled_with = {}, values
        return self._graphs

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        if options:
            raise ValueError("A NativeEnv's reset takes no options. Leave them out.")
        for slot, seed in zip(slots.tolist(), seeds, strict=True):
            if seed is not None:
                self._generators[slot] = np.random.default_rng(seed)
        self._states[slots] = first_states(self.env, [self._generators[slot] for slot in slots])
        self._ages[slots] = 0
        (observations,) = self._run(_observe, self._states[slots])
        return observations, [{} for _ in slots]

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        noise = np.zeros((len(slots), self.env.noise_size), np.float32)
        if self.env.noise_size:
            noise[:] = [self._generators[slot].random(self.env.noise_size) for slot in slots]
        self._states[slots], observations, rewards, terminated = self._run(
            _step_and_observe, self._states[slots], actions, noise
        )
        self._ages[slots] += 1
        truncated = self._ages[slots] >= (self.env.max_episode_steps or np.inf)
        rewards = rewards.astype(np.float64)
        return Outcome(observations, rewards, rewards, terminated, truncated, [{} for _ in slots])

    def apply(self, slots: Sequence[int], function: Callable[[Any], Result]) -> list[Result]:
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
        self._graphs.clear()

    def _run(self, function: Callable[..., Any], *arrays: np.ndarray) -> list[np.ndarray]:
        cache = self.graphs
        if function not in cache:
            cache[function] = Graph(functools.partial(function, self.env), any_rows(arrays))
        return [np.array(result) for result in cache[function](*arrays)]


def first_states(env: NativeEnv, generators: Sequence[np.random.Generator]) -> np.ndarray:
    if "reset" not in _ways_to_reset(env):
        noise = [generator.random(env.reset_noise_size) for generator in generators]
        return np.array(reset_from_noise(env, tf.constant(np.array(noise, np.float32))))
    states = np.array([env.reset(generator) for generator in generators], np.float32)
    if states.ndim != 2:
        raise ValueError(
            f"{type(env).__name__}.reset must return a vector, got {states.shape[1:]}."
        )
    return states


def reset_from_noise(env: NativeEnv, noise: tf.Tensor) -> tf.Tensor:
    """Calls `env.reset_from_noise`, and checks what it gives."""
    if "reset_from_noise" not in _ways_to_reset(env):
        raise ValueError(
            f"{type(env).__name__} has no way to reset from tensors. Add reset_from_noise(self, "
            "noise), which turns [B, reset_noise_size] uniform numbers into [B, state size] first "
            "states, and set reset_noise_size."
        )
    states = _checked(env, "first states", env.reset_from_noise(noise), (None,), tf.float32)
    if states.shape[0] not in (None, noise.shape[0]):
        raise ValueError(
            f"{type(env).__name__} gave first states of shape {states.shape}; it must give a row "
            f"for each of the noise's {noise.shape[0]}."
        )
    return tf.ensure_shape(states, (noise.shape[0], None))


def observe(env: NativeEnv, states: tf.Tensor) -> tf.Tensor:
    """Calls `env.observe`, and checks what it gives."""
    space = env.observation_space
    return _checked(env, "observations", env.observe(states), space.shape, space.dtype)


def step(
    env: NativeEnv, states: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor
) -> list[tf.Tensor]:
    """Calls `env.step`, and checks what it gives."""
    next_states, rewards, terminated = env.step(states, actions, noise)
    return [
        _checked(env, "states", next_states, states.shape[1:], tf.float32),
        _checked(env, "rewards", rewards, (), tf.float32),
        _checked(env, "terminated flags", terminated, (), tf.bool),
    ]


def _ways_to_reset(env: NativeEnv) -> set[str]:
    """Only the latest class to define one counts: an inherited one would give the old states."""
    owners = [each for each in (env, *type(env).__mro__) if each is not NativeEnv]
    ways = (vars(owner).keys() & {"reset", "reset_from_noise"} for owner in owners)
    return next(filter(None, ways), set())


def _observe(env: NativeEnv, states: tf.Tensor) -> list[tf.Tensor]:
    return [observe(env, states)]


def _step_and_observe(env: NativeEnv, *arguments: tf.Tensor) -> list[tf.Tensor]:
    states, rewards, terminated = step(env, *arguments)
    return [states, observe(env, states), rewards, terminated]


def _checked(env: NativeEnv, name: str, values: Any, shape: Any, dtype: Any) -> tf.Tensor:
    values = tf.convert_to_tensor(values)
    if not values.shape.is_compatible_with((None, *shape)):
        raise ValueError(
            f"{type(env).__name__} gave {name} of shape {values.shape}; it must be "
            f"{(None, *shape)}, with the batch first."
        )
    return tf.cast(values, dtype)
