"""Environments whose episodes are known in advance. No TensorFlow: workers import this module."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollgrad._support import checks

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class ScriptedEnv(gym.Env[Any, Any]):
    """Plays given episodes in turn, whatever the actions. It observes its step count.

    Stepping it after an episode's end raises, so that a test sees the mistake.

    Args:
        *episodes: Each a list of rewards, or a length for that many rewards of 1. After the last,
            the first comes again.
        truncates: End by truncation in place of termination.
        action_space: `Discrete(2)` by default.

    Attributes:
        actions: All those that it was given.
        n_resets: How often it was reset.
    """

    def __init__(
        self, *episodes: int | Sequence[float], truncates: bool = False, action_space: Any = None
    ) -> None:
        if not episodes:
            raise ValueError("Give one or more episodes, as in ScriptedEnv(3, [0.0, 5.0]).")
        self._scripts = [_read_script(episode) for episode in episodes]
        self._truncates = truncates
        self.observation_space = spaces.Box(0.0, np.inf, (1,))
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.actions: list[Any] = []
        self.n_resets = self._time = 0
        self._script: list[float] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._script, self._time = self._scripts[self.n_resets % len(self._scripts)], 0
        self.n_resets += 1
        return np.zeros(1, np.float32), {}

    def step(self, action: Any) -> Step:
        self.actions.append(copy.deepcopy(action))
        is_scripted = self._time < len(self._script)
        reward = self._script[self._time] if is_scripted else self._reward_past_the_end()
        self._time += 1
        ends = self._time == len(self._script)
        observation = np.array([self._time], np.float32)
        return observation, reward, ends and not self._truncates, ends and self._truncates, {}

    def _reward_past_the_end(self) -> float:
        raise RuntimeError("This environment has no episode in progress: reset it before a step.")


class RevivingEnv(ScriptedEnv):
    """Says done once and then comes back to life, paying `late_reward` at every further step.

    Args:
        *episodes: As for `ScriptedEnv`.
        late_reward: Large, so that it shows in any return that counts it.
        **options: As for `ScriptedEnv`.
    """

    def __init__(
        self, *episodes: int | Sequence[float], late_reward: float = 1000.0, **options: Any
    ) -> None:
        super().__init__(*episodes, **options)
        self._late_reward = late_reward

    def _reward_past_the_end(self) -> float:
        return self._late_reward


class IdentityEnv(gym.Env[Any, Any]):
    """Shows a random value of `space`, and pays for giving it back as the action.

    A right choice pays 1, and a MultiDiscrete one the share of its parts that are right. In a Box,
    a step pays 1 less the mean squared error. So the best return is `length`, and it takes a policy
    that sees each observation and whose actions reach the right slot.

    Args:
        space: A Discrete, MultiDiscrete or Box space, for observations and actions alike.
        length: The step at which an episode terminates.
    """

    def __init__(self, space: Any, length: int = 10) -> None:
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.Box):
            raise ValueError(f"space must be a Discrete, MultiDiscrete or Box, got {space!r}.")
        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)
        self._length = checks.check_count("length", length)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self._time = 0
        return self._show(), {}

    def step(self, action: Any) -> Step:
        if np.shape(action) != self._shown.shape:
            raise ValueError(f"The action has shape {np.shape(action)}, not {self._shown.shape}.")
        if isinstance(self.action_space, spaces.Box):
            reward = 1 - np.mean((np.asarray(action, np.float64) - self._shown) ** 2)
        else:
            reward = np.mean(action == self._shown)
        self._time += 1
        return self._show(), float(reward), self._time >= self._length, False, {}

    def _show(self) -> Any:
        observation = self.observation_space.sample()
        self._shown = np.array(observation)
        return observation


def _read_script(episode: Any) -> list[float]:
    if np.ndim(episode) == 0:
        return [1.0] * checks.check_count("An episode's length", episode)
    if np.ndim(episode) != 1 or not len(episode):
        raise ValueError(f"An episode is a length or a list of rewards, got {episode!r}.")
    return [float(reward) for reward in episode]
