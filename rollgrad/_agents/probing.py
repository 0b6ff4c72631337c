"""Tries an unknown wrapper on a stand-in, to see whether it changes observations or actions."""

import contextlib
import copy
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from rollgrad._agents.parts import StandIn
from rollgrad._batches.batch import BatchEnv
from rollgrad._spaces import spaces
from rollgrad._support import global_random, trees
from rollgrad.wrappers import BatchWrapper

# Whether it changes observations, and whether actions.
Verdict = tuple[bool, bool]

_N_STEPS = 8
_PLAIN = int | float | str | tuple | list | dict | set | np.ndarray | np.generic
_verdicts = weakref.WeakKeyDictionary[Any, Verdict]()


def of_gym_wrapper(wrapper: Any) -> Verdict:
    """Tries a copy of the wrapper, once. If that fails, only the changes seen until then count."""

    def around(stand_in: StandIn) -> tuple[Callable[..., Any], Callable[..., Any]]:
        real = wrapper.unwrapped
        # Wrappers often read the environment's state.
        for name, value in vars(real).items():
            if isinstance(value, _PLAIN):
                with contextlib.suppress(Exception):
                    vars(stand_in).setdefault(name, copy.deepcopy(value))
        twin = copy.deepcopy(wrapper, {id(wrapper.env): stand_in, id(real): stand_in})
        return (lambda: twin.reset()[0]), (lambda action: twin.step(action)[0])

    if wrapper not in _verdicts:
        _verdicts[wrapper] = _tried(around, wrapper.observation_space, wrapper.action_space)
    return _verdicts[wrapper]


def of_batch_wrapper(wrapper: BatchWrapper) -> Verdict:
    """Tries a new stage of the wrapper. If that fails, it is taken to change observations."""

    def around(stand_in: StandIn) -> tuple[Callable[..., Any], Callable[..., Any]]:
        stage: Any = wrapper.stage_factory()(BatchEnv([stand_in]).batch_core.backend)
        slots = np.zeros(1, np.intp)

        def step(action: Any) -> Any:
            row = trees.map_leaves(lambda leaf: np.asarray(leaf)[None], action)
            return trees.take(stage.step(slots, row).observations, 0)

        return (lambda: trees.take(stage.reset(slots, [0], None)[0], 0)), step

    return _tried(around, wrapper.observation_space, wrapper.action_space, unless_it_runs=True)


def _tried(around: Any, observed: Any, acted: Any, unless_it_runs: bool = False) -> Verdict:
    with global_random.left_as_found(), warnings.catch_warnings(action="ignore"):
        changes_observations = changes_actions = False
        try:
            stand_in = StandIn(observed, acted, _rows_of(observed))
            reset, step = around(stand_in)
            for action in (None, *_rows_of(acted)):
                stand_in.actions.clear()
                seen = reset() if action is None else step(trees.snapshot(action))
                changes_observations |= not _are_equal(seen, stand_in.latest)
                if action is not None:
                    changes_actions |= not all(_are_equal(action, x) for x in stand_in.actions)
        except Exception:
            changes_observations |= unless_it_runs
    return changes_observations, changes_actions


def _rows_of(space: Any) -> list[Any]:
    """Returns valid values. Some are large, so that a clip shows."""
    rows = spaces.varied(space, _N_STEPS)

    def stretched(leaf: Any, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "f":
            values[::2] = np.clip(1e3 * values[::2], *spaces.bounds(leaf))
        return values

    return list(trees.rows(trees.map_leaves(stretched, spaces.as_tree(space), rows)))


def _are_equal(first: Any, second: Any) -> bool:
    is_close = functools.partial(np.allclose, rtol=1e-6, atol=0)
    return all(trees.leaves(trees.map_leaves(is_close, first, second)))
