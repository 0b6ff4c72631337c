"""A `NativeEnv`'s step and observation as graphs, which are held to the eager ones."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._records.visits import MANY, Visits
from rollgrad._spaces import spaces
from rollgrad._support import forks, trees
from rollgrad._tensorflow import agreement
from rollgrad._tensorflow.graphs import Graph, any_rows
from rollgrad.native_envs import calls
from rollgrad.native_envs._protocol import NativeEnv


class Dynamics:
    """An environment that is not pure runs as a graph only in a collection, which can be redone.

    Args:
        env: The environment.
        states: Any of its states.

    Attributes:
        any_states: As given.
        n_changes: How often a change in the environment has made its graphs useless.
        visits: In such a collection, it takes the states, actions and noise of the steps.
    """

    def __init__(self, env: NativeEnv, states: np.ndarray) -> None:
        self._env, self.any_states, self._graphs = env, states, dict[Hashable, Any]()
        self._traced_with: list[Any] = []
        self.visits: Visits | None = None
        self.n_changes = 0

    @property
    def graphs(self) -> dict[Hashable, Any]:
        """Whatever has the environment's code traced into it. It is emptied when that changes."""
        values = [*vars(self._env).values(), *vars(type(self._env)).values()]
        if list(map(id, values)) != list(map(id, self._traced_with)):
            self.n_changes += bool(self._graphs)
            self._graphs, self._traced_with = {}, values
        return self._graphs

    def observe(self, states: np.ndarray) -> np.ndarray:
        return self._run(_observe, states)[0]

    def step(self, states: np.ndarray, actions: np.ndarray, noise: np.ndarray) -> list[Any]:
        """Returns the next states, their observations, rewards, terminated flags and infos."""
        if self.visits is not None:
            self.visits.note(states, actions, noise)
        return self._run(_step_and_observe, states, actions, noise)

    @contextlib.contextmanager
    def traced(self) -> Iterator[None]:
        """Lasts for one collection, which must call `hold_to_env` before it takes effect."""
        if not self._env.is_pure:
            # This graph stands for all the others, so none of them may be older than it.
            noise = np.zeros((1, self._env.noise_size), np.float32)
            actions = spaces.zeros(self._env.action_space, 1)
            self._graph(_step_and_observe, (self.any_states, actions, noise))
            self.visits = Visits(MANY)
        try:
            yield
        finally:
            self.visits = None

    def hold_to_env(self) -> bool:
        """Says whether the graphs did what the environment does. If not, they are dropped."""
        rows = () if self.visits is None else self.visits.sample()
        if not rows or self._agrees_on(rows) or not self.look_again():
            return True
        if not self._agrees_on(rows):
            raise ValueError(
                f"{type(self._env).__name__} steps otherwise when it is traced. Make step and "
                "observe pure functions, which take all their chance from the noise."
            )
        return False

    def look_again(self) -> bool:
        """Traces the environment again, and drops the graphs if it has changed. Says if it has."""
        before = None if self._env.is_pure else self.graphs.get(_step_and_observe)
        if before is None:
            return False
        now = Graph(functools.partial(_step_and_observe, self._env), tuple(before.specs))
        if now.is_same_as(before):
            return False
        self._graphs, self.n_changes = {_step_and_observe: now}, self.n_changes + 1
        return True

    def _agrees_on(self, rows: tuple[np.ndarray, ...]) -> bool:
        found, rounding = self._graph(_step_and_observe, rows)(*rows), agreement.rounding_of(())
        expected = _step_and_observe(self._env, *map(tf.constant, rows))
        return expected[-1].keys() == found[-1].keys() and agreement.are_close(
            tf.nest.flatten(expected), tf.nest.flatten(found), rounding
        )

    def _run(self, function: Callable[..., Any], *arrays: np.ndarray) -> list[Any]:
        if self.visits is None and not self._env.is_pure:
            forks.TENSORFLOW.check()
            return list(map(trees.copy, function(self._env, *map(tf.constant, arrays))))
        return list(map(trees.copy, self._graph(function, arrays)(*arrays)))

    def _graph(self, function: Callable[..., Any], examples: tuple[Any, ...]) -> Graph:
        graphs = self.graphs
        if function not in graphs:
            graphs[function] = Graph(functools.partial(function, self._env), any_rows(examples))
        return graphs[function]


def _observe(env: NativeEnv, states: tf.Tensor) -> list[tf.Tensor]:
    return [calls.observe(env, states)]


def _step_and_observe(env: NativeEnv, *arguments: tf.Tensor) -> list[Any]:
    states, *others = calls.step(env, *arguments)
    return [states, calls.observe(env, states), *others]
