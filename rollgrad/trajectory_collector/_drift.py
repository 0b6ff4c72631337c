"""The errors for a policy that scores its actions otherwise than it did when it took them."""

from typing import NoReturn

import numpy as np

from rollgrad._core import conversions
from rollgrad._core.errors import WeightsError
from rollgrad._scoring import drift
from rollgrad.policies.view import Snapshot

_TOLERANCE = 1e-3
_CURE = "If training led there, lower the learning rate; otherwise raise drift_tolerance."


class DriftError(RuntimeError):
    """A policy gave other log-probabilities when scoring than when acting."""


class RoundingError(DriftError, WeightsError):
    """Drift that comes of weights which float32 cannot follow."""


def tolerance_of(policy: Snapshot, given: float | None) -> float:
    return max(_TOLERANCE, 2.5 * policy.rounding) if given is None else given


def refuse(policy: Snapshot, found: drift.Drift) -> NoReturn:
    cause = None
    if policy.view.capabilities.in_numpy and policy.view.capabilities.is_pure:
        cause = "The policy's outputs are so large that float32 rounds them visibly"
    if np.any(found.stds < drift.NARROW * (1 + found.means)):
        cause = _too_narrow(found.means.max(), found.stds.min())
    if cause is not None:
        features = policy.view.features(policy.spec, found.observation)
        conversions.check_not_to_blame("An observation", features)
        raise RoundingError(f"{cause}, so the gradient would be biased. {_CURE}")
    raise DriftError(
        f"At step {found.time} of episode {found.column} the policy acted with log-probability "
        f"{found.acted:.6g} but scores it {found.scored:.6g}, so the gradient would be biased. "
        "The policy is random or stateful (dropout or batch statistics forced on, a stateful "
        "layer), lets one row of a batch affect another, or changed while it acted. If this is "
        "only rounding, raise drift_tolerance."
    )


def refuse_gradient(found: drift.Narrowness) -> NoReturn:
    raise RoundingError(
        f"{_too_narrow(*found)}, so the gradient would be biased. Give it a floor, such as 1e-4 of "
        "the actions' size, or lower the learning rate if training did it."
    )


def _too_narrow(largest_mean: float, least_std: float) -> str:
    return (
        f"The policy's standard deviation (std), {least_std:.2g}, is too small for float32 to "
        f"score actions of size {largest_mean:.2g}"
    )
