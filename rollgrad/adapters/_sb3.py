"""A batch as a Stable-Baselines3 `VecEnv`. Importing this module needs the `sb3` extra."""

import functools
from typing import Any

import numpy as np
from gymnasium.wrappers import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from rollgrad._batches.backends import attributes
from rollgrad._support import trees
from rollgrad.adapters._auto_reset import AutoResetEnv
from rollgrad.batch_env import BatchEnv


class SB3Adapter(VecEnv):
    def __init__(self, env: BatchEnv, episode_infos: bool) -> None:
        self._view, self.batch = AutoResetEnv(env), env
        # A monitor inside knows best where an episode ends: a lost life is no end to it.
        monitors = map(self.env_is_wrapped, (Monitor, RecordEpisodeStatistics))
        self._adds_episode = [episode_infos and not any(has) for has in zip(*monitors, strict=True)]
        super().__init__(len(env), env.observation_space, env.action_space)
        if hasattr(env, "metadata"):
            self.metadata = env.metadata

    def reset(self) -> Any:
        # A reset takes one set of options, so slots with different ones go in turn.
        is_uniform = not any(self._options)
        size = self.num_envs if is_uniform else self.batch.batch_layout.reset_size
        parts = [
            self._view.reset(
                range(first, first + size),
                seed=self._seeds[first : first + size],
                options=self._options[first] or None,
            )
            for first in range(0, self.num_envs, size)
        ]
        self.reset_infos = self.batch.reset_infos
        self._reset_seeds()
        self._reset_options()
        return trees.concatenate(parts)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        step = self._view.step(self._actions)
        hit_limit = (step.truncated & ~step.terminated).tolist()
        for info, flag in zip(step.infos, hit_limit, strict=True):
            info["TimeLimit.truncated"] = flag
        for slot, episode in step.episodes.items():
            step.infos[slot]["terminal_observation"] = trees.take(step.final_obs, slot)
            if self._adds_episode[slot]:
                step.infos[slot].setdefault("episode", episode)
        if step.episodes:
            self.reset_infos = self.batch.reset_infos
        return step.obs, step.rewards.astype(np.float32), step.was_reset, step.infos

    def close(self) -> None:
        self.batch.close()

    def get_images(self) -> list[Any]:
        return self.batch.render() if self.render_mode == "rgb_array" else [None] * self.num_envs

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return self.batch.get_attr(attr_name, indices)

    def has_attr(self, attr_name: str) -> bool:
        # The default fetches the value, and for a method that is the whole environment.
        check = functools.partial(attributes.has_attr, name=attr_name)
        return all(self.batch.batch_core.apply(None, check))

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self.batch.set_attr(attr_name, value, indices)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        return self.batch.env_method(method_name, *args, indices=indices, **kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        if wrapper_class is not Monitor:
            return self.batch.env_is_wrapped(wrapper_class, indices)
        # To unpickle this class, each worker would spend seconds on loading PyTorch.
        check = functools.partial(
            attributes.is_wrapped_by_name, module=Monitor.__module__, name=Monitor.__name__
        )
        return self.batch.batch_core.apply(indices, check)
