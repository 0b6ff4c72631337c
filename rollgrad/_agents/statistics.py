"""Lets an agent's statistics count in a batch that has its wrappers: for a while, or for good."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollgrad._agents import agent as agents
from rollgrad._agents import gym_parts, matching, reading
from rollgrad._agents import parts as kinds
from rollgrad._agents.agent import Agent
from rollgrad._agents.matching import Match, MisfitError
from rollgrad._agents.parts import AgentPart
from rollgrad._batches.batch import BatchEnv
from rollgrad._support import state, trees
from rollgrad.env_spec import EnvSpec
from rollgrad.wrappers import Normalize


@contextlib.contextmanager
def lent(policy: Any, env: BatchEnv, spec: EnvSpec, *, learn: bool) -> Iterator[None]:
    """Has the batch apply the agent's statistics for one collection.

    Afterwards the batch has its own again, unless it had none and the policy is still learning.
    """
    with contextlib.ExitStack() as stack:
        for ours, theirs in _to_lend(policy, env, spec, learn):
            stack.enter_context(_lending(ours, theirs, env))
        yield


def check_none_are_lent(policy: Any, env: BatchEnv, spec: EnvSpec, *, learn: bool) -> None:
    """Raises if `lent` would change anything: a `tf.function` runs after that has ended."""
    for ours, theirs in _to_lend(policy, env, spec, learn):
        stages: Any = ours.stage, theirs.stage
        is_fixed = not (learn and stages[1].reports) or stages[1].is_frozen
        if not (is_fixed and _are_equal(*(each.values for each in stages))):
            raise ValueError(
                f"Inside tf.function, the batch's {theirs.name} cannot use the statistics that the "
                "policy holds. Leave that wrapper out, and the policy applies its own."
            )


def give_for_training(agent: Agent | None, env: BatchEnv, spec: EnvSpec) -> None:
    """Loads an agent's statistics into the batch, so that it acts there as it did before."""
    if agent is None:
        return
    found = agent.matches(reading.read(env, spec, probe=False), spec)[0]
    for part in found.foreign:
        wrapper = _batch_wrapper(env, part)
        if isinstance(wrapper, Normalize) and not part.n_samples:
            wrapper.pass_observations()
            warnings.warn(
                f"The policy was not trained behind this {part.name}, so that leaves observations "
                "as they are. To say so, make it with observations=False.",
                stacklevel=4,
            )
    found = agent.matches(reading.read(env, spec, probe=False), spec)[0]
    if agent.is_whole:
        matching.check_normalizes_once(found, agent.surroundings.parts)
    for ours, theirs in found.pairs:
        if agent.prefers(ours, theirs):
            give(ours, theirs, env)


def give(ours: AgentPart, theirs: AgentPart, env: BatchEnv) -> None:
    """Loads a part's state into the wrapper that `theirs` was read from."""
    wrapper = _batch_wrapper(env, theirs)
    if isinstance(wrapper, Normalize):
        wrapper.take_statistics(ours.state)
    elif wrapper is not None:
        state.restore(wrapper, ours.state)
    else:
        env.batch_core.apply(
            None, functools.partial(gym_parts.set_moments, theirs.place, ours.stage)
        )


def _to_lend(
    policy: Any, env: BatchEnv, spec: EnvSpec, learn: bool
) -> list[tuple[AgentPart, AgentPart]]:
    agent = agents.of(policy)
    found = None if agent is None else _match(agent, env, spec)
    if agent is None or found is None:
        return []
    pairs = [pair for pair in found.pairs if agent.prefers(*pair)]
    if agent.is_whole or not learn:
        return pairs
    # The caller goes on training the policy in a loop of its own.
    for ours, theirs in pairs:
        if (theirs.n_samples or 0) < 1:
            give(ours, theirs, env)
    return []


def _match(agent: Agent, env: BatchEnv, spec: EnvSpec) -> Match | None:
    if agent.is_training_through(spec) or not (agent.is_whole or agent.surroundings.parts):
        return None
    try:
        found = agent.matches(reading.read(env, spec, probe=False), spec)[0]
    except MisfitError:
        if agent.is_whole:
            raise
        return None
    if agent.is_whole:
        matching.check_normalizes_once(found, agent.surroundings.parts)
    return found


@contextlib.contextmanager
def _lending(ours: AgentPart, theirs: AgentPart, env: BatchEnv) -> Iterator[None]:
    wrapper, core = _batch_wrapper(env, theirs), env.batch_core
    with contextlib.ExitStack() as stack:
        if isinstance(wrapper, Normalize) and ours.stage is not None:
            stack.enter_context(wrapper.showing(ours.stage))
        elif wrapper is None:
            core.apply(None, functools.partial(gym_parts.replace_formula, theirs.place, ours.stage))
            stack.callback(
                core.apply, None, functools.partial(gym_parts.put_formula_back, theirs.place)
            )
        elif not _are_equal(ours.state, theirs.state):
            state.restore(wrapper, ours.state)
            stack.callback(state.restore, wrapper, theirs.state)
        yield


def _batch_wrapper(env: BatchEnv, part: AgentPart) -> Any:
    return env.batch_wrappers[::-1][part.place] if part.kind == kinds.BATCH else None


def _are_equal(first: Any, second: Any) -> bool:
    ours, theirs = (dict(trees.named_leaves(each)) for each in (first, second))
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[x], theirs[x]) for x in ours)
