"""EnvPool's C++ environments as a group. Their seeds are fixed when the pool is made."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from rollgrad._batches.backends import attributes, protocol, time_limits
from rollgrad._batches.backends.protocol import Infos, Layout, Outcome, Result
from rollgrad._batches.backends.vector_infos import VectorInfos
from rollgrad._spaces import spaces
from rollgrad._support import extras, forks
from rollgrad._support.trees import Tree

NO_LIMIT = 2**31 - 1
_REFUSED = {
    "episodic_life": (
        "a reset starts a new game, so only first lives would be played. Leave it out, or use "
        'backend="process" with a wrapper that ends episodes at each life'
    ),
    "seed": "pass it to make_batch_env itself",
}


class EnvPoolGroup(protocol.LocalBackend):
    def __init__(self, env_id: str, seeds: Sequence[int], options: Mapping[str, Any]) -> None:
        envpool = extras.import_extra("envpool", "envpool")
        if env_id not in envpool.list_all_envs():
            raise ValueError(
                f"EnvPool has no environment {env_id!r}; envpool.list_all_envs() lists its ids. "
                'For any other, use backend="process".'
            )
        for name, cure in _REFUSED.items():
            if options.get(name) is not None and (options[name] or name == "seed"):
                raise ValueError(f'backend="envpool" cannot honour {name}: {cure}.')
        # EnvPool calls every end on its last step a truncation, and some of its tasks ignore the
        # limit. So its own limit is a step later, and the steps are counted here.
        own_limit = envpool.make_spec(env_id, **options).config.max_episode_steps
        self._limit = own_limit if 0 < own_limit < NO_LIMIT else None
        if self._limit is not None:
            options = {**options, "max_episode_steps": self._limit + 1}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # EnvPool's own bounds.
            # A seed for each: from a single one, pools with neighbouring seeds share streams.
            self._pool = envpool.make(
                env_id, env_type="gymnasium", num_envs=len(seeds), env_seed=list(seeds), **options
            )
            found = self._pool.observation_space, self._pool.action_space
        config = self._pool.config
        if config["batch_size"] != len(seeds) or config["max_num_players"] != 1:
            raise ValueError("EnvPool's batch_size and multi-player modes are not supported.")
        spaces.check_supported(found[0], "The observation space")
        spaces.check_supported(found[1], "The action space")
        self.layout = Layout(len(seeds), *found, takes_seeds=False, members_declare_spaces=False)
        self._owner = forks.Owner("EnvPool").claim()
        self._ages = np.zeros(len(seeds), np.int64)
        self._is_minigrid = type(self._pool).__name__.startswith("MiniGrid")

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        if options:
            raise ValueError("EnvPool's reset takes no options. Leave them out.")
        self._owner.check()
        self._ages[slots] = 0
        return self._in_order(*self._pool.reset(slots.astype(np.int32)))[:2]

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        self._owner.check()
        observations, rewards, *flags, infos = self._pool.step(actions, slots.astype(np.int32))
        observations, infos, order = self._in_order(observations, infos)
        rewards = rewards[order].astype(np.float64)
        terminated, truncated = flags[0][order], flags[1][order]
        if self._limit is not None:
            self._ages[slots] += 1
            truncated |= self._ages[slots] >= self._limit
            if self._is_minigrid:  # Its pay for success depends on the limit that it was given.
                spent = 0.9 * self._ages[slots]
                is_success = np.abs(rewards - (1 - spent / (self._limit + 1))) < 1e-6
                rewards[is_success] = np.float32(1 - spent[is_success] / self._limit)
        return Outcome(observations, rewards, rewards, terminated, truncated, infos)

    def apply(self, slots: Sequence[int], function: Callable[[Any], Result]) -> list[Result]:
        def member(slot: int) -> attributes.ReadOnlyMember:
            own = {"render": partial(self._render, slot), time_limits.NAME: self._limit}
            return attributes.ReadOnlyMember(self._pool, **own)

        return [function(member(slot)) for slot in slots]

    def _render(self, slot: int) -> np.ndarray | None:
        if self._pool.render_mode is None:
            raise ValueError(
                'To render, make the batch with env_kwargs={"render_mode": "rgb_array"}.'
            )
        frames = self._pool.render(np.array([slot], np.int32))
        return None if frames is None else frames[0]

    def close(self) -> None:
        self._pool.close()
        del self._pool  # Its threads end with it.

    def _in_order(
        self, observations: Tree, infos: dict[str, Any]
    ) -> tuple[Tree, Infos, np.ndarray]:
        order = infos["env_id"].argsort()
        observations = spaces.conform(self.layout.observation_space, observations, order)
        return observations, VectorInfos(infos, order), order
