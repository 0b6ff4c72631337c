"""Reads one environment's wrappers as parts. It runs where the environment lives."""

import functools
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rollgrad._agents import formulas, probing
from rollgrad._agents.parts import GYMNASIUM, AgentPart, form_of
from rollgrad._batches.backends import attributes
from rollgrad._spaces import spaces
from rollgrad._support import trees

_ONLY_OF_REWARDS = (gym.RewardWrapper, gym.wrappers.NormalizeReward)
_AROUND_A_MADE_ONE = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def read(env: Any, *, probe: bool) -> list[AgentPart]:
    """Returns its parts, innermost first. `probe` is as for `reading.read`."""
    acting, of_task = attributes.acting_wrappers(env), _of_the_task(env)
    found: list[AgentPart] = []
    for place, wrapper in enumerate(acting):
        # What `gym.make` puts on is the task itself, but for statistics that it would lose.
        is_added = found or id(wrapper) not in of_task or hasattr(wrapper, "obs_rms")
        # Sticky actions are noise in the task: they leave each action its meaning.
        is_noise = type(wrapper) is gym.wrappers.StickyAction
        if is_added and isinstance(wrapper, gym.Wrapper) and not is_noise:
            found += _parts_of(wrapper, place, probe)
    return found


def of_vector_env(env: Any) -> list[AgentPart]:
    """Returns its wrappers of observations and actions, none of which an agent can hold."""
    found = []
    for each in reversed(list(attributes.layers(env))):
        for kind, space in (
            (gym.vector.VectorObservationWrapper, "single_observation_space"),
            (gym.vector.VectorActionWrapper, "single_action_space"),
        ):
            if isinstance(each, kind):
                inner, outer = (_if_supported(getattr(side, space)) for side in (each.env, each))
                of_actions = kind is gym.vector.VectorActionWrapper
                found.append(
                    AgentPart(f"vector.{type(each).__name__}", GYMNASIUM, inner, outer, of_actions)
                )
    return found


def set_moments(place: int, formula: Any, env: Any) -> None:
    """Gives the `NormalizeObservation` at that place a formula's statistics."""
    moments = attributes.acting_wrappers(env)[place].obs_rms
    moments.mean, moments.var, moments.count = (
        formula.mean.copy(),
        formula.var.copy(),
        formula.count,
    )


def replace_formula(place: int, formula: Any, env: Any) -> None:
    """Has the normaliser at that place apply a formula, and not learn, until `put_formula_back`."""
    attributes.acting_wrappers(env)[place].observation = functools.partial(_observe, formula)


def put_formula_back(place: int, env: Any) -> None:
    if vars(attributes.acting_wrappers(env)[place]).pop("observation", None) is None:
        raise RuntimeError(
            "A worker was replaced during the collection, and lacked the policy's statistics. "
            "Collect again."
        )


class _Tap(gym.ObservationWrapper[Any, Any, Any]):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.seen: list[Any] = []

    def observation(self, observation: Any) -> Any:
        self.seen.append(trees.snapshot(observation))
        return observation


def insert_tap(place: int, env: Any) -> None:
    """Notes the observations that go into the wrapper at that place, until `remove_tap`."""
    wrapper = attributes.acting_wrappers(env)[place]
    wrapper.env = _Tap(wrapper.env)


def remove_tap(env: Any) -> list[Any]:
    """Undoes `insert_tap`, and returns the observations that were noted."""
    (wrapper,) = (x for x in attributes.layers(env) if isinstance(vars(x).get("env"), _Tap))
    tap, wrapper.env = wrapper.env, wrapper.env.env
    return tap.seen


def _observe(formula: Any, observation: Any) -> np.ndarray:
    return formula.observe((), (), np.asarray(observation)[None])[0][0]


def _of_the_task(env: Any) -> set[int]:
    """Returns the ids of the wrappers that an entry point or a registration has put on."""
    layers = list(attributes.layers(env))
    made = [i for i, each in enumerate(layers) if isinstance(each, _AROUND_A_MADE_ONE)]
    inside = layers[made[0] :] if made else []
    spec = gym.registry.get(getattr(getattr(layers[-1], "spec", None), "id", ""))
    n_registered = len(spec.additional_wrappers) if spec else 0
    outside = [x for x in attributes.acting_wrappers(env) if all(x is not y for y in inside)]
    return set(map(id, (*inside, *outside[:n_registered])))


def _parts_of(wrapper: Any, place: int, probe: bool) -> Iterator[AgentPart]:
    part: Any = functools.partial(AgentPart, type(wrapper).__name__, GYMNASIUM, place=place)
    observed, acted = (
        [_if_supported(getattr(side, name)) for side in (wrapper.env, wrapper)]
        for name in ("observation_space", "action_space")
    )
    of_actions = isinstance(wrapper, gym.ActionWrapper)
    sides = acted if of_actions else observed
    if None not in sides and (known := _formula_of(wrapper, *sides)):
        stage, signature = known
        n_samples = stage.count if isinstance(stage, formulas.Standardizing) else None
        yield part(*sides, of_actions, stage, signature, n_samples)
        return
    changes = [form_of(inner) != form_of(outer) for inner, outer in (observed, acted)]
    changes[0] |= isinstance(wrapper, gym.ObservationWrapper)
    changes[1] |= of_actions
    if not (any(changes) or isinstance(wrapper, _ONLY_OF_REWARDS)):
        changes = list(probing.of_gym_wrapper(wrapper)) if probe else [True, True]
    if changes[0]:
        yield part(*observed)
    if changes[1]:
        yield part(*acted, True)


def _formula_of(wrapper: Any, inner: Any, outer: Any) -> tuple[formulas.Formula, str] | None:
    """Returns what one of Gymnasium's own wrappers does, and its signature."""
    kind, known = type(wrapper), gym.wrappers
    if kind is known.NormalizeObservation:
        seen = wrapper.obs_rms
        moments = np.array(seen.mean), np.array(seen.var), float(seen.count)
        return formulas.Standardizing(inner, outer, *moments, float(wrapper.epsilon)), ""
    if kind in (known.RescaleObservation, known.RescaleAction):
        offset, at_one = (
            np.asarray(wrapper.func(np.full(outer.shape, x)), float) for x in (0.0, 1.0)
        )
        if not np.isfinite(at_one - offset).all():  # Bounds that are equal leave no scale.
            return None
        stage = formulas.Affine(inner, outer, np.array(at_one - offset), np.array(offset))
        return stage, f"the bounds {outer.low.tolist()} and {outer.high.tolist()}"
    if kind is known.FlattenObservation:
        return formulas.Concatenating(inner, outer), ""
    if kind is known.FilterObservation:
        keys = list(outer.spaces if isinstance(outer, gym.spaces.Dict) else wrapper.filter_keys)
        return formulas.Filtering(inner, outer, keys), f"the keys {keys}"
    if kind is known.FrameStackObservation:
        padding = None if wrapper.padding_type == "reset" else wrapper.padding_value
        signature = f"{wrapper.stack_size} frames and the padding {wrapper.padding_type}"
        return formulas.StackingPadded(inner, outer, padding), signature
    # An action is clipped to its environment's bounds in any case.
    if kind in (known.ClipAction, known.ReshapeObservation, known.DtypeObservation):
        return formulas.Formula(inner, outer), ""
    return None


def _if_supported(space: Any) -> Any:
    try:
        spaces.check_supported(space, "A space")
    except (TypeError, ValueError):
        return None
    return space
