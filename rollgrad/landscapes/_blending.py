"""Moves a policy's weights towards those of others, and back."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._tracing import variables
from rollgrad._tracing.dense import Normalization
from rollgrad.policies import PolicyLike

Mover = Callable[[Sequence[float], Any], None]


class Blender:
    """Blends policies of one architecture.

    What is not trained, such as a fixed spread or a normaliser's statistics, is blended too, so
    that each end is its own policy. But it is never extrapolated: a variance could turn negative.
    An end that is a flat vector has all that from `policy`.
    """

    def __init__(self, policy: PolicyLike, ends: Sequence[Any]) -> None:
        size = len(_flat(policy))
        for end in ends:
            if not isinstance(end, np.ndarray):
                _check_alike(policy, end)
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
        normalizations = [_normalizations(each) for each in self._all]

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
            stages = itertools.zip_longest(*normalizations)
            self._normalize_with(tuple(_blend_normalizations(mix, each) for each in stages))

        with variables.restoring([*own, *fixed]):
            try:
                yield move_to
            finally:
                self._normalize_with(normalizations[0])

    def _normalize_with(self, normalizations: tuple[Any, ...]) -> None:
        present = _normalizations(self._policy)
        if (normalizations or present) and normalizations is not present:
            policy: Any = self._policy
            policy.env_interface = dataclasses.replace(
                policy.env_interface, normalizations=normalizations
            )


def _check_alike(policy: PolicyLike, other: PolicyLike) -> None:
    ours, theirs = (
        [tuple(v.shape) for v in (*variables.trainable(each), *_fixed(each))]
        for each in (policy, other)
    )
    if ours != theirs:
        raise ValueError(
            f"The policies have weights of different shapes, {ours} and {theirs}, so no line joins "
            "them. Use two of one architecture, built for one environment."
        )
    ours_text, theirs_text = map(_describe, (policy, other))
    if ours_text != theirs_text:
        raise ValueError(
            f"One policy is a {ours_text} and the other a {theirs_text}, so equal weights would "
            "act differently. Use two of one architecture."
        )


def _describe(policy: PolicyLike) -> str:
    parts = [type(policy).__name__]
    for layer in getattr(policy, "hidden_layers", ())[:1]:
        parts.append(getattr(getattr(layer, "activation", None), "__name__", "custom layers"))
    # A run's first policy lacks the stages that came to stretch its dark images.
    space = getattr(getattr(policy, "env_interface", None), "observation_space", None)
    if space is None or not any(map(spaces.is_image, trees.leaves(spaces.as_tree(space)))):
        parts += ["a normaliser"] * len(_normalizations(policy))
    return " with ".join(parts)


def _fixed(policy: PolicyLike) -> list[Any]:
    trained = set(map(id, variables.trainable(policy)))
    untrained = [v for v in getattr(policy, "variables", ()) if id(v) not in trained]
    return [v for v in untrained if "float" in str(v.dtype)]


def _normalizations(policy: PolicyLike) -> tuple[Any, ...]:
    return getattr(getattr(policy, "env_interface", None), "normalizations", ())


def _flat(policy: PolicyLike) -> np.ndarray:
    own = variables.trainable(policy)
    return np.concatenate([np.ravel(variable.numpy()) for variable in own], dtype=np.float64)


def _assign(variable: Any, value: Any) -> None:
    variable.assign(np.asarray(value, variable.numpy().dtype))


def _blend(mix: np.ndarray, values: Sequence[np.ndarray]) -> np.ndarray:
    # A limit may be infinite, and 0 times that is NaN.
    blended = sum(share * value for share, value in zip(mix, values, strict=True) if share)
    return np.asarray(blended, values[0].dtype)


def _blend_normalizations(mix: np.ndarray, stages: Sequence[Normalization | None]) -> Normalization:
    """One that is missing changes nothing."""
    ones = np.ones_like(next(filter(None, stages)).mean)
    fields = [vars(each or Normalization(0 * ones, ones, np.inf * ones)) for each in stages]
    return Normalization(**{name: _blend(mix, [x[name] for x in fields]) for name in fields[0]})
