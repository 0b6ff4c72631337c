"""The engines that run a policy's own code, and the actor that keeps their scores on the tape.

Taping each step is the slow way to a gradient, and the reference for the fast ones.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._acting.actor import Actor, SlotStates
from rollgrad._distributions import distributions, stateless_seeds
from rollgrad._records.records import Steps
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tracing.steps import Step
from rollgrad._tracing.view import PolicyView, Snapshot

_ROW = "row of acting"


class EagerEngine:
    """An `actor.Engine` that runs the step untraced, under any tape that is open."""

    def __init__(self, policy: Snapshot, step: Step) -> None:
        self._dist_of = policy.eagerly(step.dist_of)
        self._outputs_of = policy.eagerly(step.outputs_of)
        self.first_state = tf.nest.flatten(policy.eagerly(PolicyView.initial_state)(1))

    def begin(self, n_slots: int) -> None:
        pass

    def __call__(
        self, features: np.ndarray, state: Sequence[Any], masks: Any = None, generator: Any = None
    ) -> tuple[Any, Sequence[Any]]:
        leaves = list(map(tf.convert_to_tensor, state))
        self._dist, leaves = self._dist_of(tf.constant(features), leaves)
        seed = None if generator is None else stateless_seeds.draw_seed(generator)
        with tf.init_scope():
            outputs = self._outputs_of(self._dist, *trees.map_leaves(tf.constant, (masks, seed)))
        return list(map(np.array, outputs)) if seed is None else trees.copy(outputs), leaves

    def scores(self, masks: np.ndarray | None, taken: dict[str, Tree]) -> tuple[Any, Any]:
        """Returns the log-probabilities and entropies of the latest step, on the tape."""
        dist = distributions.with_action_masks(self._dist, masks)
        log_probs = distributions.score(dist, taken["actions"], 1, taken["unsquashed_actions"])
        return log_probs, distributions.entropy(dist, log_probs)


class CallableEngine:
    """The same for a policy that is only a function from features to a scored action."""

    first_state = ()

    def __init__(self, policy: Snapshot) -> None:
        self._call = policy.eagerly(lambda view, features: view.policy(features))
        self._given_weights, self._is_checked = policy.given_weights, False

    def begin(self, n_slots: int) -> None:
        pass

    def __call__(
        self, features: np.ndarray, state: Sequence[Any], masks: Any = None, generator: Any = None
    ) -> tuple[Any, Sequence[Any]]:
        token = stateless_seeds.sampling_generator.set(generator)
        try:
            call = self._checked_call if not self._is_checked else self._plain_call
            actions, *self._scores = call(tf.constant(features))
        finally:
            stateless_seeds.sampling_generator.reset(token)
        drawn = {"actions": actions, "unsquashed_actions": None, "log_probs": self._scores[0]}
        return trees.copy(drawn), state

    def scores(self, masks: np.ndarray | None, taken: dict[str, Tree]) -> Sequence[Any]:
        return self._scores

    def _plain_call(self, features: tf.Tensor) -> tuple[Any, ...]:
        return _check_outputs(self._call(features), len(features))

    def _checked_call(self, features: tf.Tensor) -> tuple[Any, ...]:
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(self._given_weights)
            outputs = self._plain_call(features)
        with tf.init_scope():
            sources = [*tape.watched_variables(), *self._given_weights]
            _check_constant_sample(tape, sources, *outputs[:2])
        self._is_checked = True
        return outputs


class TapingActor(Actor):
    """An actor on one of those engines, which scores each step as it takes it."""

    engine: Any

    def begin(self, n_slots: int) -> None:
        super().begin(n_slots)
        self._states = _TapedStates(self.engine.first_state, n_slots)
        self._scores: list[Sequence[tf.Tensor]] = []

    def act(self, observations: Tree, masks: np.ndarray | None) -> Tree:
        actions = super().act(observations, masks)
        self._scores.append(self.engine.scores(masks, self.sampler.latest()))
        return actions

    def finish(self) -> dict[str, Tree]:
        columns = super().finish()
        return columns | {"extras": {_ROW: np.arange(len(columns["log_probs"]))}}

    def take_rows(self, steps: Steps) -> Steps:
        """Returns the steps without this actor's own column, which says where their scores are."""
        extras = dict(steps.extras)
        self._rows = extras.pop(_ROW)[:, None]
        return dataclasses.replace(steps, extras=extras)

    def packed_scores(self) -> list[tf.Tensor]:
        """Returns the log-probabilities and the entropies of those steps."""
        by_tick = zip(*self._scores, strict=True)
        return [tf.gather_nd(tf.concat(each, 0), self._rows) for each in by_tick]


class _TapedStates(SlotStates):
    """Holds the states as tensors, so that a gradient flows from step to step."""

    def __init__(self, first_state: Sequence[Any], n_slots: int) -> None:
        super().__init__(first_state, n_slots)
        self._all = [tf.repeat(leaf, n_slots, axis=0) for leaf in first_state]

    def set_live(self, slots: np.ndarray, ages: np.ndarray) -> None:
        self._all = [
            tf.tensor_scatter_nd_update(stored, self._slots[:, None], latest)
            for stored, latest in zip(self._all, self.live, strict=True)
        ]
        self._slots = slots
        self.live = [
            tf.where(
                (ages == 0).reshape(-1, *[1] * (first.ndim - 1)),
                first,
                tf.gather_nd(stored, slots[:, None]),
            )
            for first, stored in zip(self._first, self._all, strict=True)
        ]


def _check_outputs(outputs: Any, n_rows: int) -> tuple[Any, ...]:
    if not isinstance(outputs, tuple | list) or len(outputs) != 3:
        raise ValueError(
            "A policy without get_dist must return (action, log_prob, entropy), "
            f"got {type(outputs).__name__}."
        )
    actions, log_probs, entropies = outputs
    shapes = [np.shape(leaf) for leaf in (log_probs, entropies, *trees.leaves(actions))]
    if shapes[:2] != [(n_rows,)] * 2 or any(shape[:1] != (n_rows,) for shape in shapes):
        raise ValueError(
            f"For {n_rows} observations the policy gave log_prob {shapes[0]}, entropy {shapes[1]} "
            f"and actions {shapes[2:]}. It must give one of each for every row: sum log_prob and "
            "entropy over the action's dimensions."
        )
    return actions, tf.cast(log_probs, tf.float32), tf.cast(entropies, tf.float32)


def _check_constant_sample(
    tape: tf.GradientTape, weights: list[Any], actions: Tree, log_probs: tf.Tensor
) -> None:
    def depends(target: tf.Tensor, sources: Any) -> bool:
        return any(gradient is not None for gradient in tape.gradient(target, list(sources)))

    for action in trees.leaves(actions):
        is_real = tf.is_tensor(action) and action.dtype.is_floating
        if is_real and depends(action, weights) and depends(log_probs, [action]):
            raise ValueError(
                "The policy's log_prob has a gradient through its own sample, which makes the "
                "policy gradient wrong. Use dist.log_prob(tf.stop_gradient(action))."
            )
