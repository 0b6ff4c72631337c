"""The actor that lets TensorFlow sample: from an unknown distribution, or in an opaque callable."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._core import action_masks, conversions, graphs, spaces, trees
from rollgrad._core.conversions import Conversions
from rollgrad._core.trees import Tree
from rollgrad._core.visits import Rows, Visits
from rollgrad._rollout.actors import Paused
from rollgrad.policies import base as policy_module
from rollgrad.policies import distributions
from rollgrad.policies.view import PolicyView, Snapshot
from rollgrad.trajectory_collector._engines import TapedStates


class SamplingActor:
    """Its noise belongs to the collection, and so depends on the batch's size.

    Attributes:
        scores: When taped, the latest log-probabilities and entropies, as the tape saw them.
    """

    def __init__(
        self,
        policy: Snapshot,
        its_conversions: Conversions,
        generator: np.random.Generator,
        *,
        deterministic: bool,
        taped: bool,
        n_visits: int = 0,
    ) -> None:
        self._policy, self._conversions, self._generator = policy, its_conversions, generator
        self._action_tree = spaces.as_tree(policy.spec.action_space)
        self._sample = functools.partial(_sample, deterministic=deterministic, with_entropy=taped)
        self._deterministic, self._taped, self._n_visits = deterministic, taped, n_visits

    def begin(self, n_slots: int) -> None:
        self._form = self._policy.eagerly(PolicyView.initial_state)(1)
        self._states = TapedStates(tf.nest.flatten(self._form), n_slots)
        self._ticks: list[dict[str, Tree]] = []
        self._visits = Visits(self._n_visits)
        # Masks may start to come after the first step, and need a graph of their own.
        self._calls: dict[bool, Callable[..., Any]] = {}

    def start_episode(self, slot: int, generator: np.random.Generator, age: int = 0) -> None:
        pass

    def carry_on(self, paused: Paused) -> bool:
        self._states.restore(paused.memory)
        return True

    def pause(self) -> Paused:
        return Paused(self._states.of_all())

    def set_live(self, slots: np.ndarray, ages: np.ndarray) -> None:
        self._states.set_live(slots, ages)

    def act(self, observations: Tree, masks: np.ndarray | None) -> Tree:
        features = self._conversions.featurize(observations)
        if self._policy.view.capabilities.has_dist:
            actions, unsquashed, *self.scores = self._call(features, masks)
        else:
            (actions, *self.scores), unsquashed = self._call_opaque(tf.constant(features)), None
        log_probs = np.array(self.scores[0], np.float32)
        if not np.isfinite(log_probs).all():
            conversions.check_not_to_blame("An observation", features)
            conversions.raise_not_finite("log-probability")
        actions, unsquashed = (
            trees.with_keys_of(self._action_tree, trees.copy(each))
            for each in (actions, unsquashed)
        )
        conversions.check_raw_actions(self._policy.spec.action_space, actions)
        if masks is not None and not self._policy.view.capabilities.has_dist:
            action_masks.check_obeyed(self._policy.spec.action_space, masks, actions)
        tick = {"actions": actions, "log_probs": log_probs, "unsquashed_actions": unsquashed}
        self._ticks.append(tick)
        return self._conversions.convert_action(actions)

    def finish(self) -> dict[str, Tree]:
        return trees.concatenate(self._ticks)

    def visited(self, share: float) -> Rows:
        return self._visits.sample(share)

    def _call(self, features: np.ndarray, masks: np.ndarray | None) -> Any:
        if self._n_visits:
            self._visits.note(features, *self._states.live)
        state = tf.nest.pack_sequence_as(self._form, self._states.live)
        seed = policy_module.draw_seed(self._generator)
        arguments = state, *trees.map_leaves(tf.constant, (features, masks, seed))
        if (form := masks is None) not in self._calls:
            self._calls[form] = (
                self._policy.eagerly(self._sample)
                if self._taped
                else self._policy.function(
                    ("sample", self._deterministic), self._sample, *arguments
                )
            )
        result, state = self._calls[form](*arguments)
        self._states.live = graphs.present(state)
        return result

    def _call_opaque(self, features: tf.Tensor) -> tuple[Any, ...]:
        call = self._policy.eagerly(lambda view: view.policy(features))
        token = policy_module.sampling_generator.set(self._generator)
        try:
            if self._ticks:
                return _check_outputs(call(), len(features))
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(self._policy.given_weights)
                outputs = _check_outputs(call(), len(features))
        finally:
            policy_module.sampling_generator.reset(token)
        with tf.init_scope():
            sources = [*tape.watched_variables(), *self._policy.given_weights]
            _check_constant_sample(tape, sources, *outputs[:2])
        return outputs


def _sample(
    view: PolicyView,
    state: Any,
    features: tf.Tensor,
    masks: tf.Tensor | None,
    seed: tf.Tensor,
    *,
    deterministic: bool,
    with_entropy: bool,
) -> tuple[Any, Any]:
    dist, state = view.step(features, masks, state)
    actions, unsquashed = distributions.choose(dist, deterministic, tf.ensure_shape(seed, [2]))
    log_probs = distributions.score(dist, actions, unsquashed=unsquashed)
    entropies = distributions.entropy(dist, log_probs) if with_entropy else None
    return (actions, unsquashed, log_probs, entropies), state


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
