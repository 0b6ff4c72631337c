"""Plays a few short episodes, and returns them as an exported file would see them."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rollgrad._agents import agent as agents
from rollgrad._agents import gym_parts, parts
from rollgrad._agents.agent import Agent, Surroundings
from rollgrad._batches import open_files
from rollgrad._batches.backends import member_state
from rollgrad._batches.core import Core
from rollgrad._exports.step import Episode
from rollgrad._support import global_random, trees
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.policies import RandomPolicy
from rollgrad.trajectory_collector import Collector

_MOST_EPISODES, _MOST_STEPS = 8, 200


def visit(
    policy: Any, env: BatchEnv, surroundings: Surroundings, levels: Sequence[int], use_masks: bool
) -> list[Episode]:
    """Returns episodes at these levels. Statistics and episodes in progress stay as they are."""
    unheld = [x for side, n in zip(surroundings.sides, levels, strict=True) for x in side[:n]]
    depth = max((each.place + 1 for each in unheld if each.kind == parts.BATCH), default=0)
    episodes: list[Episode] = []
    with global_random.left_as_found(), contextlib.ExitStack() as stack:
        core, role = env.batch_core.whole or env.batch_core, env.batch_layout.role
        core = core if depth else stack.enter_context(_idle(core))
        if core.is_closed or core.holder or (role and depth):
            warnings.warn(
                "The batch is closed or in the middle of a segment, and cannot be made again. So "
                "the export is checked only on made-up observations. Pass another batch as env.",
                stacklevel=3,
            )
            return []
        batch = env.batch_wrappers[-depth] if depth else BatchEnv(core)
        own = batch.of_role(role) if role else batch
        spec = agents.naming_parts(own, EnvSpec(own))
        acting = Agent(policy, surroundings, is_whole=True).for_spec(spec)
        if role:
            others = {x: RandomPolicy(batch.of_role(x).action_space) for x in batch.roles}
            acting = others | {role: acting}
        options: dict[str, Any] = {"deterministic": True, "learn": False, "actor": "taped"}
        collector = Collector(
            batch, acting, max_steps=_MOST_STEPS, use_action_masks=use_masks, **options
        )
        stack.enter_context(member_state.left_as_found(core.backend))
        place = _place_of_first(surroundings.sides[0][levels[0] :], spec.batch_parts or ())
        n_steps = 0
        while len(episodes) < _MOST_EPISODES and n_steps < _MOST_STEPS:
            episodes.append(_play(collector, len(episodes), place, role))
            n_steps += len(trees.leaves(episodes[-1][0])[0])
    return episodes


def _place_of_first(
    held: Sequence[parts.AgentPart], present: Sequence[parts.AgentPart]
) -> int | None:
    """Returns the place of the Gymnasium wrapper that hides the file's input, if one does."""
    hiding = [x for x in present if x.kind == parts.GYMNASIUM and held and x.name == held[0].name]
    return next((each.place for each in hiding if each.inner == held[0].inner), None)


def _play(collector: Collector, seed: int, place: int | None, role: str | None) -> Episode:
    core = collector.env.batch_core
    if place is None:
        batch = collector.act(1 if role else core.layout.world_size, seed=seed)
        batch = batch[role] if role else batch
        steps = batch[int(batch.lengths.argmax())].packed
        return steps.observations, steps.action_masks
    core.apply(0, functools.partial(gym_parts.insert_tap, place))
    try:
        steps = collector.act(1, seed=seed)[:1].packed
    finally:
        (seen,) = core.apply(0, gym_parts.remove_tap)
    observations = trees.map_leaves(lambda *each: np.array(each), *seen[: len(steps.rewards)])
    return observations, steps.action_masks


@contextlib.contextmanager
def _idle(core: Core) -> Iterator[Core]:
    """Yields these environments; or others like them, if they are closed or in an episode."""
    other = None
    if not core.is_idle and (
        core.is_closed or not any(core.apply(None, open_files.first_being_written))
    ):
        other = core.remake()
    try:
        yield other or core
    finally:
        if other is not None:
            other.close()
