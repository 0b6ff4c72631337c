"""The range of each setting of the trainer and the learners, by its name."""

import math
from typing import Any

from rollgrad._core import checks

BASELINES = ("leave_one_out", "mean", "none", "value")
OPTIMIZERS = ("adam", "sgd", "rmsprop")
SCORINGS = ("parent", "workers")
SCHEDULED = ("clip", "entropy_weight")

_FRACTIONS = ("discount", "gae_lambda")
_POSITIVE = ("learning_rate", "value_learning_rate", "clip", "value_weight", "target_kl", "max_kl")
_FINITE = ("entropy_weight", "final_entropy_weight", "stop_at_return")
_FLAGS = ("anneal", "eval_deterministic", "tensorboard", "whiten")
_COUNTS = (
    *("iterations", "total_steps", "n_trajectories", "steps_per_iteration", "segment_steps"),
    *("max_steps", "epochs", "minibatch_size", "eval_episodes", "checkpoint_every"),
    "cg_iterations",
)


def check(name: str, value: Any) -> Any:
    """Returns the value as a plain Python one, if it is in range. An unknown name has no range."""
    if name in SCHEDULED and callable(value):
        return value
    if name in _FRACTIONS:
        return checks.check_fraction(name, value)
    if name in _POSITIVE or (name == "max_gradient_norm" and value != math.inf):
        return checks.check_positive(name, value)
    if name in _COUNTS or name in ("eval_every", "snapshot_every", "line_search_steps"):
        return checks.check_count(name, value, minimum=int(name in _COUNTS))
    if name in _FLAGS:
        checks.check_choice(name, value, (True, False))
        return bool(value)
    if name in _FINITE or name in ("damping", "final_clip"):
        if not math.isfinite(value) or (name not in _FINITE and value < 0):
            least = "" if name in _FINITE else " of at least 0"
            raise ValueError(f"{name} must be a finite number{least}, got {value}.")
        return float(value)
    if name == "baseline":
        checks.check_choice(name, value, BASELINES)
    elif name == "scoring":
        checks.check_choice(name, value, SCORINGS)
    elif name == "optimizer" and not hasattr(value, "apply_gradients"):
        checks.check_choice("optimizer, if it is no Keras optimiser,", value, OPTIMIZERS)
    elif name in ("loss_fn", "extra_loss") and not callable(value):
        raise TypeError(f"{name} must be a function that returns a scalar, got {value!r}.")
    return value
