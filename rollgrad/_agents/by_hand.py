"""A policy that its user calls. With no batch to look at, the input's form tells its level."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._agents import agent as agents
from rollgrad._agents import fitted
from rollgrad._agents import parts as kinds
from rollgrad._distributions import distributions
from rollgrad._distributions.stateless_seeds import draw_seed, sampling_generator
from rollgrad._spaces import action_masks as masking
from rollgrad._spaces import conversions, spaces
from rollgrad._spaces.spaces import Space
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tracing import protocols
from rollgrad._tracing.view import PolicyView


@dataclasses.dataclass(frozen=True)
class EnvInterface:
    """The spaces of one environment."""

    observation_space: Space
    action_space: Space


def act(policy: Any, observations: Any, action_masks: Any = None, *, state: Any = None) -> Any:
    """Returns the environment's actions for its observations, as `Policy.act` describes."""
    agent, interface = agents.outside(policy), for_observations(policy, observations)
    if interface is None:
        raise ValueError(
            "This policy does not know its spaces. Build it with make_policy(spec), or use "
            "spec.convert_act_tf_to_gym(policy(spec.convert_obs_gym_to_tf(observations))[0])."
        )
    view = PolicyView(agent.at(_levels_of(agent, observations)) if agent else policy)
    reads_masks = action_masks is None and (not agent or agent.masks == agents.IN_OBSERVATIONS)
    needed = masking.needed_of(interface, view.inputs, with_masks=reads_masks)
    batch = spaces.as_batch(needed, observations, "observations")
    featurize = conversions.Featurizer(
        spaces.narrowed(needed, view.inputs), precise=view.capabilities.normalizes
    )
    features = tf.constant(featurize(batch))
    leading = tuple(features.shape[: -len(featurize.shape)])
    if not leading:
        raise ValueError("act takes a batch of observations. For one, pass [observation].")
    masks = _masks(agent, interface, batch, leading, action_masks)
    if masks is not None and (len(leading) > 1 or not view.capabilities.has_dist):
        raise ValueError("act obeys masks only for one step of a policy with get_dist.")
    if view.capabilities.is_recurrent and state is None:
        raise ValueError(
            "This policy is recurrent or stacks frames, and so needs its state: start from "
            "state = policy.initial_state(n), and at each step call "
            "actions, state = policy.act(observations, state=state)."
        )
    if view.capabilities.has_dist:
        dist, after = view.step(features, masks, state)
        actions = choose(policy, dist, features, len(leading))[0]
    else:
        actions, after = view.policy(features)[0], state
    actions = trees.with_keys_of(spaces.as_tree(interface.action_space), actions)
    actions = conversions.ActionConverter(interface.action_space)(
        trees.map_leaves(np.asarray, actions)
    )
    return actions if state is None else (actions, after)


def choose(policy: Any, dist: Any, features: tf.Tensor, batch_rank: int) -> tuple[Tree, tf.Tensor]:
    """Returns a raw action for each row, and its log-probability."""
    generator = sampling_generator.get()
    seed = None if generator is None or not tf.executing_eagerly() else draw_seed(generator)
    action, log_prob = distributions.act(dist, protocols.is_deterministic(policy), seed, batch_rank)
    if tf.executing_eagerly() and not np.isfinite(log_prob).all():
        conversions.check_not_to_blame("An observation", features)
        conversions.raise_not_finite("log-probability")
    return action, log_prob


def for_observations(policy: Any, observations: Any) -> EnvInterface | None:
    """Returns the spaces of these observations and of the actions for them, if it knows any."""
    if agent := agents.outside(policy):
        return EnvInterface(*agent.surroundings.spaces_at(_levels_of(agent, observations)))
    return getattr(policy, "env_interface", None)


def for_features(policy: Any, given: Any) -> tuple[Any, tf.Tensor, int]:
    """Returns what acts in a loaded policy's place, its features, and how many axes lead them."""
    agent: Any = agents.of(policy)
    ours = agent.surroundings

    def leading(space: Space) -> int | None:
        shape, own = np.shape(as_features(space, given)), conversions.Featurizer(space).shape
        return len(shape) - len(own) if tuple(shape[-len(own) :]) == own else None

    # Features are what a spec gives, so the caller has seen to one that cannot be held.
    start = [
        len(side) if any(x.kind == kinds.SPEC and x.stage is None for x in side) else level
        for side, level in zip(ours.sides, agent.start, strict=True)
    ]
    levels = agent.by_hand(leading, "features of another shape", start)
    acting, space = agent.at(levels), agent.needed_at(levels[0])
    if levels[0] == len(ours.sides[0]):
        with fitted.as_network(policy):
            features = getattr(policy, "as_features", tf.convert_to_tensor)(given)
        shape = getattr(policy, "_feature_shape", None) or features.shape[1:]
        return acting, features, features.shape.rank - len(shape)
    dtype = conversions.Featurizer(space, precise=True).dtype
    features = as_features(space, given)
    features = tf.cast(features if tf.is_tensor(features) else np.asarray(features), dtype)
    return acting, features, leading(space) or 0


def as_features(space: Space, values: Any) -> Any:
    """Turns raw observations into features, where the two differ. Features pass unchanged."""
    if isinstance(space, gym_spaces.Dict | gym_spaces.Tuple):
        is_list_of_nests = isinstance(values, list) and isinstance(values[0], dict | tuple)
        is_raw = is_list_of_nests or isinstance(values, dict | tuple)
    elif tf.is_tensor(values) and not hasattr(values, "numpy"):
        is_raw = False
    elif isinstance(space, gym_spaces.Discrete | gym_spaces.MultiDiscrete):
        is_raw = np.asarray(values).dtype.kind in "iu"
    else:
        is_flattened = len(space.shape or ()) != 1 and not spaces.is_image(space)
        is_raw = is_flattened and np.shape(values)[1:] == space.shape
    if not is_raw:
        return values
    return conversions.Featurizer(space, precise=True)(
        spaces.as_batch(space, values, "observations")
    )


def _levels_of(agent: agents.Agent, observations: Any) -> tuple[int, ...]:
    def leading(space: Space) -> int:
        batch = spaces.as_batch(space, observations, "observations")
        leaf, values = trees.leaves(spaces.as_tree(space))[0], trees.leaves(batch)[0]
        return values.ndim - len(leaf.shape)

    given = f"the shape {observations.shape}" if hasattr(observations, "shape") else "others"
    return agent.by_hand(leading, given, agent.start)


def _masks(
    agent: agents.Agent | None, interface: EnvInterface, batch: Tree, leading: Any, given: Any
) -> np.ndarray | None:
    source = agent.surroundings.masks if agent else agents.IN_OBSERVATIONS
    if given is None and source == agents.GIVEN:
        raise ValueError(
            "This policy was trained with action masks, and might make a forbidden choice. "
            "Pass action_masks=, such as each info['action_mask']; or True to allow all."
        )
    if given is True or (given is None and source != agents.IN_OBSERVATIONS):
        return None
    return masking.for_observations(given, interface, batch, leading)
