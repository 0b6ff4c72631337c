"""Four baselines for REINFORCE: their bias and variance, and then how well each learns.

python examples/baselines_study.py --out=runs/baselines
"""

import argparse
import pathlib

import numpy as np
from matplotlib.figure import Figure

from rollgrad import (
    batch_env,
    gradient_checks,
    learners,
    objectives,
    policies,
    rl_utils,
    studies,
    training,
    trajectory_collector,
)

DISCOUNT, GAE_LAMBDA = 0.9, 0.9
ESTIMATORS = {
    "no baseline": {"baseline": "none"},
    "leave-one-out": {"baseline": "leave_one_out"},
    "learned value": {"baseline": "value"},
    "GAE": {"baseline": "value", "gae_lambda": GAE_LAMBDA},
}


def learn_values(task):
    """Returns each state's mean reward-to-go in a few episodes, which the check does not see."""
    env, policy = task.make_batch_env(64), task.make_policy()
    result = trajectory_collector.collect_trajectories(env, policy, seed=1)
    returns = rl_utils.compute_discounted_return(result.rewards, DISCOUNT, result.masks)
    is_live, size = result.masks > 0, task.observation_space.n
    states = result.batch.observations[is_live]
    counts = np.bincount(states, minlength=size)
    return np.bincount(states, np.asarray(returns)[is_live], size) / np.maximum(counts, 1)


def loss_of(values, baseline, gae_lambda=1.0):
    if baseline != "value":
        return gradient_checks.reinforce_loss(DISCOUNT, baseline=baseline, time_discount=DISCOUNT)

    def loss(result):
        rewards, log_probs, masks, _ = result
        advantages = rl_utils.compute_generalized_advantages(
            rewards, values[result.batch.observations], DISCOUNT, gae_lambda, masks
        )
        return objectives.REINFORCE(time_discount=DISCOUNT)(log_probs, advantages, masks)

    return loss


def measure(n_batches):
    values = learn_values(gradient_checks.delayed_reward_mdp())
    losses = {name: loss_of(values, **options) for name, options in ESTIMATORS.items()}
    return gradient_checks.compare_estimators(
        losses, discount=DISCOUNT, n_trajectories=16, n_batches=n_batches, seed=0
    )


def learn(out, seed, resume, estimator, steps):
    env = batch_env.make_batch_env("CartPole-v1", 4)
    policy = policies.make_policy(env, hidden_sizes=(64, 64))
    learner = learners.Reinforce(policy, **estimator)
    options = {"n_trajectories": 4, "total_steps": steps, "show_progress": False}
    training.train(env, policy, learner=learner, seed=seed, out=out, resume=resume, **options)


def main(out, n_batches, seeds, steps, jobs=None):
    print(exact := measure(n_batches))
    vary = {"estimator": ESTIMATORS}
    study = studies.run(learn, out, seeds=seeds, vary=vary, settings={"steps": steps}, jobs=jobs)
    runs = dict(zip(ESTIMATORS, study.runs.values(), strict=True))
    print(studies.compare(runs))

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    exact.plot(ax=left)
    training.plot_runs(runs, statistic="iqm", smooth=5, title="Learning CartPole-v1", ax=right)
    figure.savefig(out / "baselines.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default="runs/baselines")
    parser.add_argument("--n_batches", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--jobs", type=int, help="Runs at a time; one for each core by default.")
    main(**vars(parser.parse_args()))
