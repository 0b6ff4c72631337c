"""Notices an environment that changes its action space after the batch was made."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollgrad._batches import old_api
from rollgrad._batches.backends.protocol import Group, Infos
from rollgrad._spaces.spaces import Space
from rollgrad._support.trees import Tree

_PARAMETERS = ("n", "nvec", "start", "low", "high", "shape")


class ActionSpaceChangedError(ValueError):
    """An environment has another action space than the one that its actions would come from."""


def changed(old: Space, new: Space) -> ActionSpaceChangedError:
    return ActionSpaceChangedError(
        f"The environment's action space was {old}, but is now {new}. Give all environments of the "
        "batch the same one, reset it, and then make the policy, the spec and the collector anew. "
        "To vary the choices from episode to episode, keep one space and give an action mask."
    )


class Watch:
    """Passes calls on to a group, and raises if a reset changes an action space."""

    def __init__(self, group: Group, expected: Space) -> None:
        self._group, self.step, self.apply = group, group.step, group.apply
        self.layout = dataclasses.replace(group.layout, action_space=expected)
        self._fitting = _summary(expected)

    def reset(self, slots: np.ndarray, *arguments: Any) -> tuple[Tree, Infos]:
        result = self._group.reset(slots, *arguments)
        if self.layout.members_declare_spaces:
            for space in self.apply(slots.tolist(), of_env):
                # Comparing two spaces would take as long as a small environment's reset.
                if (summary := _summary(space)) != self._fitting:
                    if others := other_than(self.layout.action_space, [space]):
                        raise changed(self.layout.action_space, others[0])
                    self._fitting = summary
        return result


def of_env(env: Any) -> Any:
    """Returns an environment's action space; for a world, that of its first agent."""
    space = env.action_space
    return space(env.possible_agents[0]) if callable(space) else space


def other_than(known: Space, found: Sequence[Any]) -> list[Space]:
    """Returns the spaces that differ from the known one, each once."""
    summary, distinct = _summary(known), [known]
    for space in found:
        if (
            _summary(space) != summary
            and (own := old_api.to_gymnasium_space(space)) not in distinct
        ):
            distinct.append(own)
    return distinct[1:]


def _summary(space: Any) -> Any:
    """Returns what is quick to compare of a space, also of one from the `gym` package."""
    match type(space).__name__:
        case "Discrete":
            return space.n, getattr(space, "start", 0)
        case "Box":
            return space.low.shape, space.low.tobytes(), space.high.tobytes()
        case "Dict":
            return [(key, _summary(part)) for key, part in space.spaces.items()]
        case "Tuple":
            return list(map(_summary, space.spaces))
    return [np.asarray(getattr(space, name, ())).tobytes() for name in _PARAMETERS]
