"""The check that each trainable variable gets a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._tracing import variables
from rollgrad.gradient_checks._checks.findings import CheckReport, Finding
from rollgrad.gradient_checks._gradients import flatten, sampling
from rollgrad.policies import PolicyLike

_UNUSED = "A variable without a gradient is unused, or is behind a stop_gradient or NumPy code."
_ZERO = (
    "A gradient of zeros means that the loss's weights are all 0, that a later layer is all zeros, "
    "or that a gradient through the sample cancels the score."
)
_NOT_FINITE = "Look for a division by zero or a logarithm of zero, in the padding too."


def check_gradient_flow(policy: PolicyLike, loss: Callable[[], Any] | Sequence[Any]) -> CheckReport:
    """Checks that each trainable variable gets a gradient that is finite and not all zeros.

    Args:
        policy: The policy, or a list of variables.
        loss: A function without arguments that gives the scalar loss, and runs here under a tape.
            Or the list that your own `tape.gradient` returned.
    """
    if callable(loss):
        with tf.GradientTape() as tape:
            value = sampling.check_scalar(loss())
        gradients = tape.gradient(value, variables.trainable(policy))
    elif isinstance(loss, Sequence):
        gradients = loss
    else:
        raise TypeError(
            f"loss must be a function that computes the loss, or a list of gradients; got {loss!r}."
        )
    own = variables.trainable(policy)
    dense = flatten.fill_in(gradients, policy)
    missing = flatten.OFF_TAPE if all(each is None for each in gradients) else _UNUSED
    findings = []
    for name, gradient, values in zip(variables.names(own, policy), gradients, dense, strict=True):
        length = float(np.linalg.norm(np.asarray(values, np.float64)))
        error = 0.0 if 0 < length < np.inf else np.inf
        detail = "no gradient" if gradient is None else f"length {length:.4g}"
        advice = missing if gradient is None else _ZERO if length == 0 else _NOT_FINITE
        findings.append(Finding("gradient flow", name, error, detail, advice))
    return CheckReport(tuple(findings))
