"""The gradient of a user's loss on one batch of episodes after another."""

from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._records import worlds
from rollgrad._support import checks
from rollgrad._support.errors import NonFiniteError
from rollgrad._tracing import protocols
from rollgrad._tracing import variables as variable_utils
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.gradient_checks._gradients import flatten
from rollgrad.learners.loss import LossFn
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import Collector, Trajectories

MAX_STORED_VALUES = 2**27


def make_collector(
    env: BatchEnv,
    policy: PolicyLike,
    spec: EnvSpec | None,
    max_steps: int | None,
    use_action_masks: bool,
) -> Collector:
    """It does not teach the batch's wrappers, so that all its batches are alike."""
    collector = Collector(
        env, policy, spec, max_steps=max_steps, use_action_masks=use_action_masks, learn=False
    )
    check_samples(policy)
    return collector


def batch_size(name: str, n_episodes: int, env: BatchEnv) -> int:
    """Returns it checked, and in whole worlds, so that the gradient is that of every agent."""
    return worlds.whole(checks.check_count(name, n_episodes), env.batch_layout.world_size)


def gradients(
    collector: Collector,
    loss_fn: LossFn,
    n_trajectories: int,
    n_batches: int,
    seed: tuple[int, ...],
) -> np.ndarray:
    """Returns `[n_batches, P]`."""
    found = []
    for index in range(n_batches):
        with tf.GradientTape() as tape:
            loss = scalar_loss(loss_fn, collector.episodes(n_trajectories, seed=(*seed, index)))
        found.append(gradient_vector(tape, loss, collector.policy))
        check_storable(n_batches, len(found[0]))
    return np.array(found)


def check_samples(policy: PolicyLike) -> None:
    if protocols.is_deterministic(policy):
        raise ValueError(
            "The policy is deterministic, so it has no score-function gradient. "
            "Leave evaluation_mode(), or call policy.set_deterministic(False)."
        )


def scalar_loss(loss_fn: LossFn, result: Trajectories) -> tf.Tensor:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of the collector's result, got {loss_fn!r}.")
    return check_scalar(loss_fn(result))


def check_scalar(loss: Any) -> tf.Tensor:
    if not tf.is_tensor(loss):
        raise ValueError(
            f"The loss must be a scalar tensor, got {type(loss).__name__}. Compute it from "
            "log_probs with TensorFlow operations, since NumPy ones have no gradient."
        )
    if loss.shape.rank != 0:
        raise ValueError(
            f"The loss must be a scalar, got shape {loss.shape}; a tape would silently sum it. "
            "Sum over time and take the mean over episodes."
        )
    return loss


def gradient_vector(tape: tf.GradientTape, loss: tf.Tensor, policy: Any) -> np.ndarray:
    return as_vector(tape.gradient(loss, variable_utils.trainable(policy)), policy)


def as_vector(gradients: Any, policy: Any) -> np.ndarray:
    """Reads a list of gradients, or one flat vector, as finite float64 numbers."""
    variables = variable_utils.trainable(policy)
    if isinstance(gradients, list | tuple):
        gradients = flatten.flatten_gradients(gradients, policy)
    vector = np.asarray(gradients, np.float64)
    size = sum(int(np.prod(variable.shape)) for variable in variables)
    if vector.shape != (size,):
        raise ValueError(
            f"Expected a list with a gradient for each trainable variable, or a vector of {size} "
            f"numbers; got {type(gradients).__name__} of shape {vector.shape}."
        )
    if not np.isfinite(vector).all():
        spans = variable_utils.spans(policy)
        bad = [name for name, span in spans.items() if not np.isfinite(vector[span]).all()]
        raise NonFiniteError(
            f"The gradient of {', '.join(bad)} is NaN or infinite. Look for a division by zero or "
            "a logarithm of zero, in the padding too."
        )
    return vector


def check_storable(n_rows: int, n_parameters: int) -> None:
    if n_rows * n_parameters > MAX_STORED_VALUES:
        raise ValueError(
            f"{n_rows:,} gradients of {n_parameters:,} parameters are more than the limit of "
            f"{MAX_STORED_VALUES:,} numbers. Ask for fewer, or freeze some layers."
        )
