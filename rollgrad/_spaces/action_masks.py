"""Action masks: the three places where environments offer them, and their form."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._spaces import spaces
from rollgrad._spaces.spaces import Space
from rollgrad._support import trees

KEY = "action_mask"  # In an info, or in a Dict observation.
METHOD = "action_masks"  # Of an environment, as in sb3-contrib.


def can_be_masked(action_space: Space) -> bool:
    return isinstance(action_space, gym_spaces.Discrete | gym_spaces.MultiDiscrete)


def refuse(distribution: str) -> NoReturn:
    raise ValueError(
        f"The environment gives action masks, which this {distribution} cannot obey. Return a "
        "Categorical with a logit for each flag from get_dist, or pass use_action_masks=False."
    )


def check_obeyed(action_space: Space, masks: np.ndarray, actions: np.ndarray) -> None:
    """Raises if a callable policy, which no mask reaches, has made a forbidden raw choice."""
    sizes = spaces.choice_sizes(action_space)
    choices = np.reshape(actions, (len(masks), -1)).astype(np.intp)
    are_allowed = np.take_along_axis(masks, choices + np.cumsum(sizes) - sizes, 1).all(axis=1)
    if not are_allowed.all():
        row = are_allowed.argmin()
        raise ValueError(
            f"The policy chose {actions[row].tolist()}, which the environment's action mask "
            f"{masks[row].astype(int).tolist()} forbids. A callable cannot be masked: give a "
            "policy with get_dist, or pass use_action_masks=False to let such choices through."
        )


def flatten(mask: Any) -> np.ndarray | None:
    """Puts the masks of a MultiDiscrete's parts end to end."""
    if isinstance(mask, tuple | list):
        return np.hstack([np.ravel(part) for part in mask]) if len(mask) else np.zeros(0)
    return None if mask is None else np.ravel(mask)


def observations_hold_them(observation_space: Space, action_space: Space) -> bool:
    """Says whether a Dict observation has a flag for each choice under `KEY`."""
    if not isinstance(observation_space, gym_spaces.Dict) or KEY not in observation_space.spaces:
        return False
    leaves = trees.leaves(spaces.as_tree(observation_space[KEY]))
    n_flags = sum(int(np.prod(leaf.shape)) for leaf in leaves)
    return can_be_masked(action_space) and n_flags == spaces.flat_size(action_space)


def needed_of(spec: Any, inputs: Collection[Any] | None, *, with_masks: bool) -> Space:
    """Returns the part of the observation space that a policy with these inputs needs to act."""
    space = spec.observation_space
    if inputs is not None and with_masks and observations_hold_them(space, spec.action_space):
        inputs = *inputs, KEY
    return spaces.narrowed(space, inputs)


def in_observations(observations: Mapping[Any, Any], leading: tuple[int, ...]) -> np.ndarray:
    """Returns `[*leading, choices]`."""
    parts = [np.reshape(leaf, (*leading, -1)) for leaf in trees.leaves(observations[KEY])]
    return np.concatenate(parts, axis=-1) != 0


def allows_an_action(action_space: Space, masks: np.ndarray) -> Any:
    """Says of each row whether every part of the action has a choice left."""
    sizes = spaces.choice_sizes(action_space)
    return np.logical_or.reduceat(masks, np.cumsum(sizes) - sizes, axis=-1).all(axis=-1)


def first_allowed(action_space: Any, mask: np.ndarray) -> np.ndarray:
    """Returns an action that one flat mask allows, if it allows any."""
    parts = np.split(mask != 0, np.cumsum(spaces.choice_sizes(action_space))[:-1])
    return np.reshape([part.argmax() for part in parts], action_space.shape) + action_space.start


def for_observations(
    given: Any, spec: Any, observations: Any, leading: tuple[int, ...]
) -> np.ndarray | None:
    """Returns the masks that a caller gave, or else any in the observations, as `[rows, choices]`.

    Args:
        given: The caller's, or `None`.
        spec: Anything with the two spaces.
        observations: A batch of them.
        leading: Its leading axes, as the caller knows them.
    """
    space = spec.action_space
    if given is None:
        if not observations_hold_them(spec.observation_space, space):
            return None
        parts = trees.leaves(spaces.as_tree(spec.observation_space[KEY]))
        if any(np.any(spaces.bounds(part)[0] < 0) for part in parts):
            warnings.warn(
                f"The observations' {KEY!r} may be negative, as under Normalize, so it is not "
                "obeyed here. Pass action_masks=.",
                stacklevel=3,
            )
            return None
        given = in_observations(observations, leading)
    if not can_be_masked(space):
        raise ValueError(f"action_masks need choices to forbid, which {space} lacks.")
    masks, needed = np.asarray(given, bool), (*leading, spaces.flat_size(space))
    if masks.shape != needed or not allows_an_action(space, masks).all():
        raise ValueError(
            f"action_masks must have shape {needed} and allow a choice in each row; "
            f"got shape {masks.shape}."
        )
    return masks.reshape(-1, needed[-1])
