"""A batch as a Gymnasium `VectorEnv`."""

from typing import Any

import numpy as np
from gymnasium import vector

from rollgrad._support import checks, trees
from rollgrad.adapters._auto_reset import AutoResetEnv
from rollgrad.batch_env import BatchEnv

_MODES = (vector.AutoresetMode.NEXT_STEP, vector.AutoresetMode.SAME_STEP)


class GymnasiumAdapter(vector.VectorEnv[Any, Any, Any]):
    def __init__(self, env: BatchEnv, autoreset_mode: Any) -> None:
        self.autoreset_mode = vector.AutoresetMode(autoreset_mode)
        checks.check_choice("autoreset_mode", self.autoreset_mode, _MODES)
        self._is_same_step = self.autoreset_mode is vector.AutoresetMode.SAME_STEP
        self._view = AutoResetEnv(env, delay_reset=not self._is_same_step)
        self.batch = env
        self.num_envs = len(env)
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = vector.utils.batch_space(env.observation_space, len(env))
        self.action_space = vector.utils.batch_space(env.action_space, len(env))
        self.metadata = {**getattr(env, "metadata", {}), "autoreset_mode": self.autoreset_mode}
        self.render_mode = getattr(env, "render_mode", None)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        options = dict(options or {})
        mask = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        # Gymnasium's rule, and not rollgrad's own, so that a seed gives SyncVectorEnv's episodes.
        seeds: Any = seed if np.iterable(seed) else [seed] * self.num_envs
        if isinstance(seed, int | np.integer):
            seeds = range(seed, seed + self.num_envs)
        if mask.shape != (self.num_envs,) or len(seeds) != self.num_envs:
            raise ValueError(f"A reset_mask or a list of seeds needs {self.num_envs} entries.")
        slots = np.flatnonzero(mask).tolist()
        self._view.reset(slots, seed=[seeds[slot] for slot in slots], options=options or None)
        infos: dict[str, Any] = {}
        for slot in slots:
            infos = self._add_info(infos, self.batch.reset_infos[slot], slot)
        return trees.copy(self.batch.batch_core.stepping_of(self.batch).observations), infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        step = self._view.step(actions)
        infos: dict[str, Any] = {}
        for slot, info in enumerate(step.infos):
            if step.was_reset[slot]:
                final = {"final_obs": trees.take(step.final_obs, slot), "final_info": info}
                info = {**(final if self._is_same_step else {}), **self.batch.reset_infos[slot]}
            infos = self._add_info(infos, info, slot)
        return step.obs, step.rewards, step.terminated, step.truncated, infos

    def render(self) -> tuple[Any, ...]:
        return tuple(self.batch.render())

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of each environment, or reads an attribute, as `SyncVectorEnv` does."""
        if callable(getattr(self.batch[0], name, None)) or args or kwargs:
            return tuple(self.batch.env_method(name, *args, **kwargs))
        return tuple(each() if callable(each) else each for each in self.batch.get_attr(name))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets one value on all environments, or those of a list or tuple on one each."""
        if not isinstance(values, list | tuple):
            self.batch.set_attr(name, values)
            return
        if len(values) != self.num_envs:
            raise ValueError(f"Got {len(values)} values for {self.num_envs} environments.")
        for slot, value in enumerate(values):
            self.batch.set_attr(name, value, slot)

    def close_extras(self, **kwargs: Any) -> None:
        self.batch.close()

    def __del__(self) -> None:
        pass  # The batch may outlive this view of it.
