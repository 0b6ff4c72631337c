"""Measures the bias and the variance of each option of `REINFORCE`, against the exact gradient.

python -m benchmarks.estimator_table
"""

import numpy as np
import tensorflow as tf
from absl import app, flags

from rollgrad import gradient_checks, objectives

DISCOUNT = 0.9


def whole_return(result):
    """Weighs every step with the episode's whole discounted return."""
    rewards, log_probs, masks, _ = result
    total = DISCOUNT ** np.arange(len(rewards)) @ rewards
    return objectives.REINFORCE()(log_probs, masks * total, masks)


def row(discount=DISCOUNT, **options):
    options = {"time_discount": discount, **options}
    return discount, gradient_checks.reinforce_loss(discount, **options)


LEAVE_ONE_OUT = {"baseline": "leave_one_out"}
ROWS = {
    "the whole return at every step": (DISCOUNT, whole_return),
    "reward-to-go, no baseline": row(),
    "`baseline=` a callable, the constant 3": row(baseline=lambda *_: tf.constant(3.0)),
    '`baseline="mean"`': row(baseline="mean"),
    '`baseline="leave_one_out"`': row(**LEAVE_ONE_OUT),
    "and `whiten=True`": row(**LEAVE_ONE_OUT, whiten=True),
    "and `entropy_weight=3`": row(**LEAVE_ONE_OUT, entropy_weight=3),
    'and `reduction="step_mean"`': row(**LEAVE_ONE_OUT, reduction="step_mean"),
    'and `reduction="sum"`': row(**LEAVE_ONE_OUT, reduction="sum"),
    "and no `time_discount`": row(**LEAVE_ONE_OUT, time_discount=None),
    "and no `time_discount`, at discount 0.99": row(0.99, **LEAVE_ONE_OUT, time_discount=None),
}


def mean_cosine(estimates, gradient):
    lengths = np.linalg.norm(estimates, axis=1) * np.linalg.norm(gradient)
    return np.mean(estimates @ gradient / np.maximum(lengths, 1e-30))


def table(n_trajectories, n_batches, rows=ROWS):
    """Yields the lines of a Markdown table. All rows see the same episodes."""
    task = gradient_checks.delayed_reward_mdp()
    undiscounted = task.exact_gradient(task.make_policy())
    yield (
        "| estimator | bias (99% bounds) | scale | cosine | variance | noise "
        "| batch cosine | batch cosine, undiscounted |"
    )
    yield "|---|---|---|---|---|---|---|---|"
    for name, (discount, loss_fn) in rows.items():
        report = gradient_checks.check_estimator(
            loss_fn, discount=discount, n_trajectories=n_trajectories, n_batches=n_batches, seed=0
        )
        low, high = report.relative_bias_interval
        noise = report.variance / np.sum(report.estimates.mean(axis=0) ** 2)
        cosines = (mean_cosine(report.estimates, g) for g in (report.exact_gradient, undiscounted))
        yield (
            f"| {name} | {report.relative_bias:.0%} ({low:.0%} to {high:.0%}) | {report.scale:.2f} "
            f"| {report.cosine:.3f} | {report.relative_variance:.3g} | {noise:.2f} "
            f"| {' | '.join(f'{cosine:.2f}' for cosine in cosines)} |"
        )


def main(_):
    for line in table(flags.FLAGS.n_trajectories, flags.FLAGS.n_batches):
        print(line, flush=True)


if __name__ == "__main__":
    flags.DEFINE_integer("n_trajectories", 16, "Episodes in a batch.", lower_bound=1)
    flags.DEFINE_integer("n_batches", 1000, "Batches for each row.", lower_bound=2)
    app.run(main)
