"""The check of autodiff against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad import trajectory_collector
from rollgrad._records.records import EpisodeBatch
from rollgrad._support import checks
from rollgrad._tracing import variables
from rollgrad.gradient_checks._checks.findings import CheckReport, Finding, ratio
from rollgrad.gradient_checks._gradients import sampling
from rollgrad.learners import reinforce_loss
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import Trajectories

# Long steps suffer from curvature and short ones from float32 rounding; the best one counts.
_STEPS = (1e-2, 1e-1, 1e-3, 1e-4)
_N_RANDOM_DIRECTIONS = 2
# A variable whose slopes are a smaller share of the whole gradient is lost in rounding.
_SMALLEST_SHARE = 1e-2
_ADVICE = (
    "Autodiff disagrees with the loss's own values. Look for a stop_gradient, NumPy code or a "
    "custom gradient in the policy or the loss."
)


def check_finite_differences(
    policy: PolicyLike,
    batch: EpisodeBatch | Trajectories,
    loss_fn: sampling.LossFn | None = None,
    *,
    tolerance: float = 0.02,
) -> CheckReport:
    """Compares autodiff with central differences of the loss, on fixed episodes.

    Each variable is moved along its gradient and two random directions, and then put back. A loss
    that stops a gradient of the policy on purpose fails, as an estimated entropy does.

    Args:
        policy: One with `get_dist`, or a recurrent one.
        batch: The episodes.
        loss_fn: Takes what the collector returns and gives a scalar; plain REINFORCE by default.
        tolerance: The relative difference allowed between the two sets of slopes.
    """
    tolerance = checks.check_positive("tolerance", tolerance)
    chosen = reinforce_loss() if loss_fn is None else loss_fn

    def loss() -> tf.Tensor:
        return sampling.scalar_loss(chosen, trajectory_collector.score_trajectories(policy, batch))

    with tf.GradientTape() as tape:
        value = loss()
    own = variables.trainable(policy)
    gradient = sampling.gradient_vector(tape, value, policy)
    floor = _SMALLEST_SHARE * float(np.linalg.norm(gradient))
    generator = np.random.default_rng(0)
    findings = []
    for variable, (name, span) in zip(own, variables.spans(policy).items(), strict=True):
        directions = generator.normal(size=(_N_RANDOM_DIRECTIONS, len(gradient[span])))
        if gradient[span].any():
            directions = np.vstack([directions, gradient[span]])
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        expected, error = directions @ gradient[span], np.inf
        for step in _STEPS:
            slopes = np.array([_slope(loss, variable, step * each) / step for each in directions])
            size = max(float(np.linalg.norm(slopes)), float(np.linalg.norm(expected)), floor)
            error = min(error, ratio(float(np.linalg.norm(slopes - expected)), size))
            if error <= tolerance:
                break
        detail = f"relative difference {error:.2g}"
        findings.append(Finding("finite differences", name, error / tolerance, detail, _ADVICE))
    return CheckReport(tuple(findings))


def _slope(loss: Callable[[], tf.Tensor], variable: Any, shift: np.ndarray) -> float:
    with variables.restoring([variable]) as (start,):
        ends = []
        for sign in (1, -1):
            variable.assign((start + sign * shift.reshape(start.shape)).astype(start.dtype))
            ends.append(float(loss()))
    return (ends[0] - ends[1]) / 2
