"""From a distribution's parameters and noise to a policy's raw actions, without TensorFlow."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollgrad._distributions.families import Bernoulli, Categorical, Family, Parameters
from rollgrad._spaces import action_masks, conversions, spaces
from rollgrad._support import trees
from rollgrad._support.checks import all_finite
from rollgrad._support.trees import Tree

EDGE = 1 - 2.0**-24  # The last float32 below 1.
_TINY = float(np.finfo(np.float32).tiny)


def bend(xp: Any, kind: str | None, values: Any) -> Any:
    """Applies `"tanh"`, `"sigmoid"` or nothing. A sigmoid never quite reaches 0 or 1."""
    if kind == "sigmoid":
        inside = 1 / (1 + xp.exp(-xp.maximum(values, np.float32(-80))))
        return xp.minimum(inside, np.float32(EDGE))
    return xp.tanh(values) if kind else values


def _unbend(kind: str | None, values: np.ndarray) -> np.ndarray:
    if kind == "sigmoid":
        values = np.clip(values, _TINY, EDGE)
        return np.log(values) - np.log1p(-values)
    return np.arctanh(np.clip(values, -EDGE, EDGE)) if kind else values


def _log_slope(kind: str | None, values: np.ndarray) -> np.ndarray:
    """In forms that survive saturation."""
    if kind == "sigmoid":
        return -2 * np.logaddexp(values / 2, -values / 2)
    return 2 * (math.log(2) - np.logaddexp(values, -values)) if kind else np.zeros_like(values)


@dataclasses.dataclass(frozen=True)
class Part:
    """One leaf of an action: a family's draw `x`, then `shift + scale * bend(x)` for each bend.

    Its parameters are the family's, and then a shift and a scale for each bend.
    """

    family: Family
    n_parameters: int
    shape: tuple[int, ...]
    dtype: Any
    bends: tuple[str | None, ...] = ()

    def values(self, xp: Any, parameters: Parameters, draws: Any) -> list[Any]:
        """Returns the draws, and what each bend makes of them."""
        values = [draws]
        for kind, shift, scale in self._bends(parameters):
            values.append(bend(xp, kind, values[-1]) * scale + shift)
        return values

    def as_action(self, values: np.ndarray) -> np.ndarray:
        """Returns `[B, size]` values in the shape and the dtype of the distribution's samples."""
        if values.shape[1:] != self.shape:
            values = values.reshape(-1, *self.shape)
        return values if values.dtype == self.dtype else values.astype(self.dtype)

    def draws_of(self, parameters: Parameters, actions: np.ndarray) -> np.ndarray:
        """The inverse of `values`."""
        for kind, shift, scale in self._bends(parameters)[::-1]:
            actions = _unbend(kind, (actions - shift) / scale)
        return actions

    def of_family(self, parameters: Parameters) -> Parameters:
        return parameters[: self.n_parameters - 2 * len(self.bends)]

    def finish(self, parameters: Parameters, draws: np.ndarray) -> tuple[Any, np.ndarray]:
        """Returns the values before a last tanh or sigmoid, and the log-probabilities."""
        values = self.values(np, parameters, draws)
        log_probs = self.family.log_prob(self.of_family(parameters), draws).sum(axis=1)
        for (kind, _, scale), before in zip(self._bends(parameters), values, strict=False):
            log_probs = log_probs - (_log_slope(kind, before) + np.log(np.abs(scale))).sum(axis=1)
        is_squashed = self.bends and self.bends[-1]
        return values[-2].reshape(-1, *self.shape) if is_squashed else None, log_probs

    def _bends(self, parameters: Parameters) -> list[tuple[Any, Any, Any]]:
        own = parameters[self.n_parameters - 2 * len(self.bends) :]
        return list(zip(self.bends, own[::2], own[1::2], strict=True))


@dataclasses.dataclass(frozen=True)
class Head:
    """Independent parts. Each takes the next parameters, and the next columns of the noise.

    A parameter has a row for each row of the batch, or one for all.

    Attributes:
        tree: A `Part` for each leaf of the action.
    """

    tree: Tree

    @functools.cached_property
    def parts(self) -> list[Part]:
        return trees.leaves(self.tree)

    @functools.cached_property
    def noise_size(self) -> int:
        return sum(part.family.noise_size for part in self.parts)

    @property
    def draws_in_one_piece(self) -> bool:
        return len(self.parts) == 1 and self.parts[0].family.draws_in_one_piece

    def draw_noise(self, generator: np.random.Generator, n_steps: int) -> np.ndarray:
        """Returns `[n_steps, noise_size]`."""
        noise = [part.family.draw_noise(generator, n_steps) for part in self.parts]
        return noise[0] if len(noise) == 1 else np.concatenate(noise, axis=1, dtype=np.float32)

    def stays_in(self, space: spaces.Space) -> bool:
        """Says whether each draw is sure to be a raw action of the space."""
        return all(trees.leaves(trees.map_leaves(_stays_in, spaces.as_tree(space), self.tree)))

    def masked(self, parameters: Parameters, masks: np.ndarray) -> list[np.ndarray]:
        """Takes out the choices that `masks` forbids."""
        family = self.parts[0].family
        if not isinstance(family, Categorical) or family.noise_size != masks.shape[1]:
            action_masks.refuse(type(family).__name__)
        return [np.where(masks, parameters[0], -np.inf), *parameters[1:]]

    def sample(self, parameters: Parameters, noise: np.ndarray) -> tuple[list[Any], Tree]:
        """Returns each part's draws, and the raw actions."""
        draws, actions = [], []
        for part, own, of_family, columns in self._places:
            found = parameters[of_family]
            values = part.family.draw(np, found, noise if columns is None else noise[:, columns])
            draws.append(values)
            is_sound = part.family.is_sound(found, values)
            if part.bends:
                values = part.values(np, parameters[own], values)[-1]
                is_sound = is_sound and all_finite(values)
            if not is_sound:
                conversions.raise_not_finite(part.family.subject)
            actions.append(part.as_action(values))
        return draws, self._nest(actions)

    def take(self, parameters: Parameters, modes: Sequence[Any]) -> tuple[list[Any], Tree]:
        """Returns what `sample` does, for given `[B, size]` actions, unless they are masked."""
        draws, actions = [], []
        for (part, own, of_family, _), values in zip(self._places, modes, strict=True):
            if isinstance(part.family, Categorical) and not part.bends:
                values = part.family.allowed(parameters[of_family], values)
            actions.append(part.as_action(values))
            draws.append(part.draws_of(parameters[own], values))
            if not part.family.is_sound(parameters[of_family], draws[-1]):
                conversions.raise_not_finite(part.family.subject)
        return draws, self._nest(actions)

    def finish(
        self, parameters: Parameters, draws: Sequence[Any], actions: Tree
    ) -> dict[str, Tree]:
        """Returns the record's fields that follow from the rows of all ticks."""
        with np.errstate(all="ignore"):  # The caller looks for NaN.
            unsquashed, log_probs = zip(
                *(
                    part.finish(parameters[own], values)
                    for (part, own, *_), values in zip(self._places, draws, strict=True)
                ),
                strict=True,
            )
        is_squashed = any(each is not None for each in unsquashed)
        return {
            "actions": actions,
            "log_probs": sum(log_probs[1:], log_probs[0]).astype(np.float32),
            "unsquashed_actions": self._nest(unsquashed) if is_squashed else None,
        }

    def _nest(self, leaves: Sequence[Any]) -> Tree:
        return leaves[0] if type(self.tree) is Part else trees.with_leaves(self.tree, leaves)

    @functools.cached_property
    def _places(self) -> list[tuple[Part, slice, slice, slice | None]]:
        """Each part with where its parameters, its family's and its noise are."""
        starts = itertools.accumulate((part.n_parameters for part in self.parts), initial=0)
        columns = itertools.accumulate((part.family.noise_size for part in self.parts), initial=0)
        return [
            (
                part,
                slice(start, start + part.n_parameters),
                slice(start, start + part.n_parameters - 2 * len(part.bends)),
                None if len(self.parts) == 1 else slice(column, column + part.family.noise_size),
            )
            for part, start, column in zip(self.parts, starts, columns, strict=False)
        ]


def _stays_in(leaf: Any, part: Part) -> bool:
    if isinstance(leaf, gym_spaces.Box):
        return True
    if isinstance(leaf, gym_spaces.MultiBinary):
        return isinstance(part.family, Bernoulli)
    return getattr(part.family, "n_choices", None) == spaces.choice_sizes(leaf)
