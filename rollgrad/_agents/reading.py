"""Reads what a batch and a spec do to observations and actions."""

import dataclasses
import functools
import weakref
import zlib
from collections.abc import Iterator

import gymnasium as gym
import numpy as np

from rollgrad._agents import formulas, gym_parts, parts, probing
from rollgrad._agents.parts import AgentPart
from rollgrad._batches.batch import BatchEnv
from rollgrad._batches.core import Core
from rollgrad._spaces import conversions
from rollgrad._support.errors import WorkerError
from rollgrad.env_spec import EnvSpec
from rollgrad.wrappers import BatchWrapper, GraphStage, Normalize

# A policy is also saved after its batch has been closed, or has lost its workers.
_last_read = weakref.WeakKeyDictionary[Core, dict[bool, list[AgentPart]]]()


def read(env: BatchEnv, spec: EnvSpec, *, probe: bool) -> list[AgentPart]:
    """Returns the parts, innermost first. Gymnasium's wrappers are those of the first slot.

    Args:
        env: The batch.
        spec: The spec.
        probe: Try unknown wrappers out, and leave out those that change nothing. Otherwise each is
            taken to change observations and actions.
    """
    found = list(_of_environments(env.batch_core, probe))
    for place, wrapper in enumerate(reversed(env.batch_wrappers)):
        found += _of_batch_wrapper(wrapper, place, probe)
    return [*found, *of_spec(spec)]


def _of_environments(core: Core, probe: bool) -> list[AgentPart]:
    known = _last_read.setdefault(core, {})
    try:
        found = core.ask_first(functools.partial(gym_parts.read, probe=probe))
        known[probe] = found + gym_parts.of_vector_env(core.vector_env)
    except (WorkerError, ValueError):
        request = core.description.request
        if not (known or (request and isinstance(request.env, str) and not request.wrappers)):
            raise
    return known.get(probe, known.get(not probe, []))


def _of_batch_wrapper(wrapper: BatchWrapper, place: int, probe: bool) -> Iterator[AgentPart]:
    if not wrapper.has_stage:
        return
    stage, changes_actions = wrapper.graph_stage(), False
    if isinstance(wrapper, Normalize) and stage is not None:
        changes_observations = wrapper.n_observations_seen is not None
    elif stage is not None:
        changes_observations = type(stage).observe is not GraphStage.observe
    elif wrapper.observation_space != wrapper.env.observation_space:
        changes_observations = True
    else:
        verdict = probing.of_batch_wrapper(wrapper) if probe else (True, True)
        changes_observations, changes_actions = (
            verdict[0] and not wrapper.keeps_observations,
            verdict[1],
        )
    if changes_observations:
        yield parts.of_batch_wrapper(wrapper, place)
    if changes_actions:
        acted = wrapper.action_space
        yield AgentPart(type(wrapper).__name__, parts.BATCH, acted, acted, of_actions=True)


def of_spec(spec: EnvSpec) -> Iterator[AgentPart]:
    found, space = spec.numpy_conversions(), spec.observation_space
    part = AgentPart(type(spec).__name__, parts.SPEC, space, space)
    if isinstance(own := found.featurize, conversions.FourierFeaturizer):
        outer = gym.spaces.Box(-np.inf, np.inf, own.shape)
        stage = formulas.Fourier(space, outer, own.frequencies, own.phases)
        signature = f"the features {zlib.crc32(own.frequencies.tobytes()):08x}"
        yield dataclasses.replace(part, outer=outer, stage=stage, signature=signature)
    elif not isinstance(own, conversions.Featurizer):
        yield part
    if found.converts_actions:
        acted = spec.action_space
        yield dataclasses.replace(part, inner=acted, outer=acted, of_actions=True)
