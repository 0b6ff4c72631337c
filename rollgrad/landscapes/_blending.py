"""Moves a policy's weights towards those of others, and back."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rollgrad._agents import agent as agents
from rollgrad._agents.formulas import Standardizing
from rollgrad._agents.parts import AgentPart
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._tracing import protocols, variables
from rollgrad.env_spec import EnvSpec
from rollgrad.policies import PolicyLike

Mover = Callable[[Sequence[float], Any], None]


class Blender:
    """Blends policies of one architecture.

    What is not trained, such as a fixed spread or a normaliser's statistics, is blended too, so
    that each end is its own policy. But it is never extrapolated: a variance could turn negative.
    An end that is a flat vector has all that from `policy`.
    """

    def __init__(self, policy: PolicyLike, ends: Sequence[Any], spec: EnvSpec) -> None:
        size = len(_flat(policy))
        for end in ends:
            if not isinstance(end, np.ndarray):
                _check_alike(policy, end, spec)
            elif len(end) != size:
                raise ValueError(
                    f"A vector has {len(end):,} weights, but the policy has {size:,} trainable "
                    "ones. Take it with param_utils.get_flat_params from a policy like this one."
                )
        self._policy = policy
        self._weights = np.array([x if isinstance(x, np.ndarray) else _flat(x) for x in ends])
        self._all = [policy if isinstance(end, np.ndarray) else end for end in ends]

    @contextlib.contextmanager
    def moving(self) -> Iterator[Mover]:
        """Yields `move_to(shares, shift)`. Afterwards the policy is as it was."""
        own, fixed = variables.trainable(self._policy), _fixed(self._policy)
        spans = variables.spans(own).values()
        settings = [[np.array(v.numpy()) for v in _fixed(each)] for each in self._all]
        agent, ends = agents.outside(self._policy), list(map(_parts_of, self._all))
        before = agent and agent.surroundings

        def move_to(shares: Sequence[float], shift: Any) -> None:
            mix = np.array([1 - sum(shares), *shares])
            flat = mix @ self._weights + shift
            for variable, span in zip(own, spans, strict=True):
                _assign(variable, flat[span].reshape(variable.shape))
            if not len(shares):
                return
            mix = np.maximum(mix, 0) / np.maximum(mix, 0).sum()
            for variable, *values in zip(fixed, *settings, strict=True):
                _assign(variable, _blend(mix, values))
            if agent and before and all(len(each) == len(ends[0]) for each in ends):
                parts = tuple(_blend_parts(mix, each) for each in zip(*ends, strict=True))
                agent.surroundings = dataclasses.replace(before, parts=parts)

        with variables.restoring([*own, *fixed]):
            try:
                yield move_to
            finally:
                if agent and before:
                    agent.surroundings = before


def _check_alike(policy: PolicyLike, other: PolicyLike, spec: EnvSpec) -> None:
    ours, theirs = (
        [tuple(v.shape) for v in (*variables.trainable(each), *_fixed(each))]
        for each in (policy, other)
    )
    if ours != theirs:
        raise ValueError(
            f"The policies have weights of different shapes, {ours} and {theirs}, so no line joins "
            "them. Use two of one architecture, built for one environment."
        )
    ours_text, theirs_text = (_describe(each, spec) for each in (policy, other))
    if ours_text != theirs_text:
        raise ValueError(
            f"One policy is a {ours_text} and the other a {theirs_text}, so equal weights would "
            "act differently. Use two of one architecture."
        )


def _describe(policy: PolicyLike, spec: EnvSpec) -> str:
    parts = [type(policy).__name__]
    for layer in getattr(policy, "hidden_layers", ())[:1]:
        parts.append(getattr(getattr(layer, "activation", None), "__name__", "custom layers"))
    parts += ["a normaliser" if x.normalizes else x.name for x in agents.waiting(policy, spec)]
    if inputs := protocols.inputs_of(policy):
        parts.append(f"the inputs {sorted(map(str, inputs))}")
    return " with ".join(parts)


def _fixed(policy: PolicyLike) -> list[Any]:
    trained = set(map(id, variables.trainable(policy)))
    untrained = [v for v in getattr(policy, "variables", ()) if id(v) not in trained]
    return [v for v in untrained if "float" in str(v.dtype)]


def _parts_of(policy: PolicyLike) -> Sequence[AgentPart]:
    agent = agents.outside(policy)
    return agent.surroundings.parts if agent else ()


def _flat(policy: PolicyLike) -> np.ndarray:
    own = variables.trainable(policy)
    return np.concatenate([np.ravel(variable.numpy()) for variable in own], dtype=np.float64)


def _assign(variable: Any, value: Any) -> None:
    variable.assign(np.asarray(value, variable.numpy().dtype))


def _blend(mix: np.ndarray, values: Sequence[np.ndarray]) -> np.ndarray:
    # A limit may be infinite, and 0 times that is NaN.
    blended = sum(share * value for share, value in zip(mix, values, strict=True) if share)
    return np.asarray(blended, values[0].dtype)


def _blend_parts(mix: np.ndarray, parts: Sequence[AgentPart]) -> AgentPart:
    """Returns the first, with a blend of their statistics if they are normalisers."""
    stages: list[Any] = [each.stage for each in parts]
    if not all(each.normalizes and each.stage for each in parts):
        return parts[0]
    if isinstance(stages[0], Standardizing):
        moments: Any = {
            name: _blend(mix, [vars(x)[name] for x in stages]) for name in ("mean", "var")
        }
        return dataclasses.replace(parts[0], stage=dataclasses.replace(stages[0], **moments))

    def blend(leaf: Any, *rescalings: Any) -> Any:
        # An image that is not stretched keeps its scale.
        unchanged = tuple(map(np.float64, (0, 1, 0, spaces.top_of_pixels(leaf) or 0)))
        numbers = zip(*(each or unchanged for each in rescalings), strict=True)
        return tuple(_blend(mix, each) for each in numbers) if any(rescalings) else None

    leaves = trees.with_text_keys(spaces.as_tree(parts[0].inner))
    blended = trees.map_leaves(blend, leaves, *(each.values["observations"] for each in stages))
    stage = copy.copy(stages[0])
    stage.values = stage.values | {"observations": blended}
    return dataclasses.replace(parts[0], stage=stage)
