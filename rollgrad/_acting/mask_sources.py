"""Reading action masks during a collection, from wherever the environments offer them."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollgrad._batches.backends import attributes
from rollgrad._batches.backends.protocol import Group, Infos, Layout, Outcome
from rollgrad._batches.core import Core
from rollgrad._spaces import action_masks, spaces
from rollgrad._spaces.action_masks import KEY, METHOD
from rollgrad._support.trees import Tree

_CALL_METHOD = functools.partial(attributes.call_method, name=METHOD, args=(), kwargs={})


def source_of(core: Core) -> str | None:
    """Returns where the batch offers masks besides `info`: `METHOD`, `KEY` or `None`."""
    layout = core.layout
    if core.has_mask_method:
        if action_masks.can_be_masked(layout.action_space):
            return METHOD
        warnings.warn(
            f"The environment has {METHOD}(), but masks work only with Discrete and MultiDiscrete "
            "actions, so it is not obeyed. Pass use_action_masks=False to say that this is fine.",
            stacklevel=2,
        )
    in_observations = action_masks.observations_hold_them
    return KEY if in_observations(layout.observation_space, layout.action_space) else None


class IntoInfos:
    """Copies masks into the infos, before any batch wrapper can change the observations."""

    def __init__(self, group: Group, source: str) -> None:
        self._group, self._source, self.layout = group, source, group.layout

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        observations, infos = self._group.reset(slots, seeds, options)
        return observations, self._add(infos, observations, slots, np.arange(len(slots)))

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        outcome = self._group.step(slots, actions)
        rows = np.flatnonzero(~(outcome.terminated | outcome.truncated))
        return outcome._replace(infos=self._add(outcome.infos, outcome.observations, slots, rows))

    def _add(self, infos: Infos, observations: Tree, slots: np.ndarray, rows: np.ndarray) -> Infos:
        masks: Any
        if self._source == METHOD:
            masks = self._group.apply(slots[rows].tolist(), _CALL_METHOD)
        else:
            masks = action_masks.in_observations(observations, (len(slots),))[rows]
        added = list(infos)
        for row, mask in zip(rows.tolist(), masks, strict=True):
            added[row] = {KEY: mask, **added[row]}
        return added


def read(layout: Layout, slots: np.ndarray, infos: Infos, ended: np.ndarray) -> np.ndarray:
    """Returns `[len(slots), choices]`: what each slot may do next. Ended slots need no mask."""
    space = layout.action_space
    if not action_masks.can_be_masked(space):
        raise ValueError(
            f"The environment gives info[{KEY!r}], but masks work only with Discrete and "
            f"MultiDiscrete actions, not {space}. Pass use_action_masks=False to ignore it."
        )
    masks = np.ones((len(slots), spaces.flat_size(space)), bool)
    for row in np.flatnonzero(~ended).tolist():
        mask = action_masks.flatten(infos[row].get(KEY))
        if mask is None or mask.shape != masks.shape[1:]:
            problem = f"must have {masks.shape[1]} flags at every step, got {infos[row].get(KEY)!r}"
            raise _error(layout, slots[row], problem)
        masks[row] = mask
    possible = action_masks.allows_an_action(space, masks)
    if not possible.all():
        raise _error(layout, slots[possible.argmin()], "allows no action in a live episode")
    return masks


def _error(layout: Layout, slot: int, problem: str) -> ValueError:
    return ValueError(
        f"Environment {layout.first_slot + slot}: its {KEY} {problem}. "
        "Correct it, or pass use_action_masks=False."
    )
