"""Any Gymnasium `VectorEnv` as a group.

A vector environment steps all its members together and revives those that end. Those that are
not live get a filler action here, one that their mask allows, and what they
give is dropped.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import vector

from rollgrad._batches.backends import attributes, protocol, raw_rewards, time_limits
from rollgrad._batches.backends.protocol import Infos, Layout, Outcome, Result
from rollgrad._batches.backends.vector_infos import VectorInfos, row_of
from rollgrad._spaces import action_masks, spaces
from rollgrad._spaces.action_masks import KEY, METHOD
from rollgrad._support import trees
from rollgrad._support.trees import Tree


class VectorGroup(protocol.LocalBackend):
    def __init__(self, env: Any) -> None:
        if not isinstance(env, vector.VectorEnv):
            raise TypeError(f"Expected a gymnasium.vector.VectorEnv, got {env!r}.")
        self.vector_env: Any = env
        inner: Any = self.vector_env.unwrapped
        mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = vector.AutoresetMode(mode or vector.AutoresetMode.NEXT_STEP)
        if (
            not getattr(inner, "shared_memory", True)
            and self._mode is vector.AutoresetMode.NEXT_STEP
        ):
            raise ValueError(
                "With shared_memory=False in next-step mode, AsyncVectorEnv resets an ended "
                "environment a second time in place of its first step. Use shared_memory=True, "
                "or another autoreset_mode."
            )
        self._has_members = isinstance(inner, vector.SyncVectorEnv | vector.AsyncVectorEnv)
        spaces.check_supported(env.single_observation_space, "The observation space")
        spaces.check_supported(env.single_action_space, "The action space")
        # Vector wrappers and natively vectorised environments may ignore or refuse `reset_mask`.
        reset_size = 1 if self._has_members and env is inner else env.num_envs
        members = getattr(inner, "envs", ()) if self._has_members else ()
        self._unscaled_members = list(map(raw_rewards.inside_normalizer, members))
        self._unscaled = raw_rewards.inside_normalizer(env)
        is_remote = isinstance(inner, vector.AsyncVectorEnv)
        self.layout = Layout(
            env.num_envs,
            env.single_observation_space,
            env.single_action_space,
            reset_size=reset_size,
            seeds_each_slot=self._has_members or env.num_envs == 1,
            members_declare_spaces=isinstance(env, vector.SyncVectorEnv),
            has_raw_rewards=not (is_remote and any(inner.call("has_wrapper_attr", "return_rms"))),
        )
        self._filler = spaces.example(env.single_action_space, env.num_envs)
        self._write = spaces.make_writer(env.single_observation_space, "The final observation")
        self._started = False
        self._can_mask = action_masks.can_be_masked(env.single_action_space)
        self._observes_masks = action_masks.observations_hold_them(
            env.single_observation_space, env.single_action_space
        )
        self._has_mask_method = self._has_members and all(inner.call("has_wrapper_attr", METHOD))
        # To ask a worker for what it lacks would end that worker.
        has_limits = is_remote and all(inner.call("has_wrapper_attr", time_limits.NAME))
        self._limit = {time_limits.NAME: max(inner.call(time_limits.NAME))} if has_limits else {}

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        by_slot = dict(zip(slots.tolist(), seeds, strict=True))
        seed = list(map(by_slot.get, range(self.layout.n_slots))) if self._has_members else seeds[0]
        if self._started and self.layout.reset_size == 1:
            mask = np.isin(np.arange(self.layout.n_slots), slots)
            options = {**(options or {}), "reset_mask": mask}
        observations, infos = self.vector_env.reset(seed=seed, options=options)
        self._started = True
        self._follow_masks(observations, infos)
        return self._rows(observations, slots), VectorInfos(infos, slots)

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        if self._has_mask_method and self._can_mask and len(slots) < self.layout.n_slots:
            self._fill_by(dict(enumerate(self.vector_env.unwrapped.call(METHOD))))
        all_actions = trees.copy(self._filler)
        trees.put(all_actions, slots, actions)
        meter = None if self._unscaled is None else raw_rewards.Meter.start_on(self._unscaled)
        has_meters = any(each is not None for each in self._unscaled_members)
        meters = raw_rewards.start_meters(self._unscaled_members, slots) if has_meters else None
        observations, rewards, terminated, truncated, infos = self.vector_env.step(all_actions)
        self._follow_masks(observations, infos)
        observations = self._rows(observations, slots)
        rewards = np.asarray(rewards, np.float64)[slots]
        raw = rewards if meter is None else meter.total[slots]
        raw = raw if meters is None else raw_rewards.read_meters(meters, raw)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        ended = terminated | truncated
        if self._mode is vector.AutoresetMode.SAME_STEP:
            for row in np.flatnonzero(ended[slots]).tolist():
                self._write(observations, row, row_of(infos, slots[row])["final_obs"])
        elif self._mode is vector.AutoresetMode.DISABLED and ended.any():
            # Or the next step would be refused.
            self._follow_masks(*self.vector_env.reset(options={"reset_mask": ended}))
        flags = terminated[slots], truncated[slots]
        return Outcome(observations, rewards, raw, *flags, VectorInfos(infos, slots))

    def apply(self, slots: Sequence[int], function: Callable[[Any], Result]) -> list[Result]:
        inner = self.vector_env.unwrapped
        if isinstance(inner, vector.SyncVectorEnv):
            return [function(inner.envs[slot]) for slot in slots]
        ask_all = functools.cache(lambda: inner.call(METHOD))

        def member(slot: int) -> attributes.ReadOnlyMember:
            methods = {METHOD: lambda: ask_all()[slot]} if self._has_mask_method else {}
            return attributes.ReadOnlyMember(inner, **methods, **self._limit)

        return [function(member(slot)) for slot in slots]

    def close(self) -> None:
        self.vector_env.close()

    def _follow_masks(self, observations: Tree, infos: Any) -> None:
        n_slots = self.layout.n_slots
        if self._observes_masks:
            self._fill_by(dict(enumerate(action_masks.in_observations(observations, (n_slots,)))))
        elif self._can_mask and infos and (not isinstance(infos, dict) or KEY in infos):
            self._fill_by({slot: row_of(infos, slot).get(KEY) for slot in range(n_slots)})

    def _fill_by(self, masks: dict[int, Any]) -> None:
        space = self.layout.action_space
        for slot, given in masks.items():
            mask = action_masks.flatten(given)
            if mask is not None and len(mask) == spaces.flat_size(space):
                self._filler[slot] = action_masks.first_allowed(space, mask)

    def _rows(self, observations: Tree, slots: np.ndarray) -> Tree:
        return spaces.conform(self.layout.observation_space, observations, slots)
