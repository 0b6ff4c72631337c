"""The probability of an environment's actions under a policy."""

from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._agents import by_hand
from rollgrad._distributions import distributions
from rollgrad._spaces import spaces
from rollgrad._spaces.action_masks import for_observations, needed_of
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tracing.view import PolicyView
from rollgrad.env_spec import EnvSpec
from rollgrad.policies import PolicyLike


def action_probability(
    policy: PolicyLike,
    observations: Any,
    actions: Any = None,
    *,
    env_spec: EnvSpec | None = None,
    action_masks: Any = None,
    log: bool = False,
) -> Any:
    """Returns the probability of each action at its observation: a number for one, `[B]` for many.

    For real-valued actions it is the density of the policy's sample, before any clipping.

    Args:
        policy: A policy with `get_dist` that is not recurrent.
        observations: One observation as the environment gives it, or a batch of them.
        actions: One for each observation, as the environment takes it. For a Discrete space,
            leave it out to get a last axis with every choice.
        env_spec: Needed unless the policy knows its spaces, as one from `make_policy` does.
        action_masks: For each observation, which choices are allowed; by default as a Dict
            observation's `"action_mask"` says.
        log: Return the logarithm.
    """
    spec = env_spec or _spec_of(policy, observations)
    view = PolicyView.through(policy, spec)
    if not view.capabilities.has_dist or view.capabilities.is_recurrent:
        raise TypeError(
            "action_probability needs a policy with get_dist and no memory. For a recurrent one, "
            "score whole episodes with score_trajectories."
        )
    view.prepare(spec)
    needed = needed_of(spec, view.inputs, with_masks=action_masks is None)
    observations, shape = _as_rows(needed, observations, "observations")
    n_rows = len(trees.leaves(observations)[0])
    masks = for_observations(action_masks, spec, observations, shape)
    dist, _ = view.step(view.features(spec, observations), masks, ())
    if actions is not None:
        log_probs = distributions.log_prob(dist, _raw_actions(spec, actions, shape)).numpy()
    elif isinstance(spec.action_space, gym_spaces.Discrete):
        choices = (np.full(n_rows, choice) for choice in range(spec.action_space.n))
        log_probs = np.stack([distributions.log_prob(dist, each) for each in choices], axis=1)
    else:
        raise ValueError(
            f"Give the actions: only a Discrete space lists its, not {spec.action_space}."
        )
    log_probs = np.where(log_probs < distributions.IMPOSSIBLE / 1e10, -np.inf, log_probs)
    log_probs = log_probs.astype(np.float64).reshape((*shape, *log_probs.shape[1:]))[()]
    return log_probs if log else np.exp(log_probs)


def _spec_of(policy: PolicyLike, observations: Any) -> EnvSpec:
    known = by_hand.for_observations(policy, observations)
    if known is None:
        raise ValueError("This policy does not know its spaces. Pass env_spec=EnvSpec(env).")
    return EnvSpec(known)


def _as_rows(space: spaces.Space, values: Any, name: str) -> tuple[Tree, tuple[int, ...]]:
    """Returns the values with one leading axis, and the leading axes that they came with."""
    tree, batch = spaces.as_tree(space), spaces.as_batch(space, values, name)
    pairs = zip(trees.leaves(tree), trees.leaves(batch), strict=True)
    shapes = {part.shape[: part.ndim - len(leaf.shape)] for leaf, part in pairs}
    if len(shapes) > 1:
        raise ValueError(f"The parts of the {name} have different leading axes: {shapes}.")
    rows = trees.map_leaves(lambda leaf, part: part.reshape(-1, *leaf.shape), tree, batch)
    return rows, shapes.pop()


def _raw_actions(spec: EnvSpec, actions: Any, shape: tuple[int, ...]) -> Tree:
    actions, found = _as_rows(spec.action_space, actions, "actions")
    if found != shape:
        raise ValueError(
            f"The observations have the leading axes {shape}, but the actions have {found}. "
            "Give one action for each observation."
        )

    def raw(leaf: Any, values: np.ndarray) -> np.ndarray:
        if isinstance(leaf, gym_spaces.Box):
            return values.astype(np.float32)
        low, high = spaces.bounds(leaf)
        outside = (values < low) | (values > high) | (values != np.floor(values + 0.0))
        if outside.any():
            raise ValueError(f"The action {values[outside][0]} is not in {leaf}.")
        return values - low

    return trees.map_leaves(raw, spaces.as_tree(spec.action_space), actions)
