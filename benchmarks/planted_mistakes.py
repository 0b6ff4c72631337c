"""Counts how often `check_estimator` catches each planted mistake, and flags its correction.

python -m benchmarks.planted_mistakes --n_seeds=20
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf
from absl import app, flags

from rollgrad import batch_env, gradient_checks, objectives, rl_utils, trajectory_collector


def reinforce(log_probs, rewards, masks):
    returns = rl_utils.compute_discounted_return(rewards, 1.0, masks)
    return objectives.REINFORCE()(log_probs, returns, masks)


def differentiated(own_loss):
    """Makes a `gradient_fn` of a loss that collects for itself."""

    def gradient_fn(env, policy, seed, *, planted):
        with tf.GradientTape() as tape:
            loss = own_loss(env, policy, seed, planted=planted)
        return tape.gradient(loss, policy.trainable_variables)

    return gradient_fn


@differentiated
def score_clipped_action(env, policy, seed, *, planted):
    batch = trajectory_collector.collect_trajectories(env, policy, seed=seed).batch
    space = env.action_space
    actions = np.clip(batch.actions, space.low, space.high) if planted else batch.actions
    return reinforce(policy.log_prob(batch.features(), actions), batch.rewards, batch.masks)


@differentiated
def differentiate_sample(env, policy, seed, *, planted):
    batch = trajectory_collector.collect_trajectories(env, policy, seed=seed).batch
    dist = policy.get_dist(batch.features())
    noise = tf.stop_gradient((batch.actions - dist.mean()) / dist.stddev())
    actions = dist.mean() + dist.stddev() * noise
    log_probs = dist.log_prob(actions if planted else tf.stop_gradient(actions))
    return reinforce(log_probs, batch.rewards, batch.masks)


def shift_masks(result, *, planted):
    rewards, log_probs, masks, _ = result
    # As with masks = 1 - dones, each episode loses its last step.
    shifted = np.vstack([masks[1:], np.zeros_like(masks[:1])])
    return reinforce(log_probs, rewards, shifted if planted else masks)


class SteppedOn(gym.Wrapper):
    """Hides termination, as a batch does that steps every slot until the last has ended."""

    def step(self, action):
        observation, reward, _, _, info = self.env.step(action)
        return observation, reward, False, False, info


@differentiated
def count_rewards_after_termination(env, policy, seed, *, planted):
    task = env[0]
    endless = batch_env.BatchEnv([SteppedOn(each) for each in env])
    result = trajectory_collector.collect_trajectories(endless, policy, task.horizon, seed=seed)
    masks = ~task.is_terminal[result.batch.observations]
    returns = rl_utils.compute_discounted_return(result.rewards, 1.0, None if planted else masks)
    return objectives.REINFORCE()(result.log_probs, returns, masks)


def average_over_own_length(result, *, planted):
    losses = gradient_checks.reinforce_loss(reduction="none")(result)
    return tf.reduce_mean(losses / result.masks.sum(axis=0) if planted else losses)


def include_own_return_in_baseline(result, *, planted):
    return gradient_checks.reinforce_loss(baseline="mean" if planted else "leave_one_out")(result)


@differentiated
def take_first_to_finish(env, policy, seed, *, planted):
    # Each slot runs one episode after another. Hardly any finishes more than four of them
    # by the time that there are enough.
    n_slots, n_rounds = len(env), 4 if planted else 1
    result = trajectory_collector.repeat_collect_trajectories(
        env, policy, n_rounds * n_slots, seed=seed
    )
    finishing_times = result.batch.lengths.reshape(n_rounds, n_slots).cumsum(axis=0).ravel()
    chosen = np.argsort(finishing_times, kind="stable")[:n_slots]
    rewards, log_probs, masks, _ = trajectory_collector.score_trajectories(
        policy, result.batch[chosen]
    )
    return reinforce(log_probs, rewards, masks)


@dataclasses.dataclass(frozen=True)
class Mistake:
    """An estimator that is right, or has the mistake if it is called with `planted=True`."""

    argument: str
    estimator: Callable[..., Any]
    make_task: Callable[[], gradient_checks.Task] = gradient_checks.delayed_reward_mdp
    n_trajectories: int = 256

    def check(self, *, planted, seed):
        return gradient_checks.check_estimator(
            **{self.argument: functools.partial(self.estimator, planted=planted)},
            task=self.make_task(),
            n_trajectories=self.n_trajectories,
            seed=seed,
        )


MISTAKES = {
    "scoring the clipped action": Mistake(
        "gradient_fn", score_clipped_action, gradient_checks.ClippedBandit
    ),
    "a gradient through the sample": Mistake(
        "gradient_fn", differentiate_sample, gradient_checks.LinearQuadratic
    ),
    "masks shifted by a step": Mistake("loss_fn", shift_masks),
    "rewards after termination counted": Mistake("gradient_fn", count_rewards_after_termination),
    "a mean over each episode's own length": Mistake("loss_fn", average_over_own_length),
    "a baseline with the episode's own return": Mistake(
        "loss_fn", include_own_return_in_baseline, n_trajectories=2
    ),
    "the first N episodes to finish": Mistake("gradient_fn", take_first_to_finish),
}


def study(n_seeds, mistakes=MISTAKES):
    """Yields the lines of a Markdown table."""
    yield "| mistake | caught | median bias | corrected: flagged | corrected: consistent |"
    yield "|---|---|---|---|---|"
    for number, (name, mistake) in enumerate(mistakes.items()):
        wrong, right = (
            [mistake.check(planted=planted, seed=(number, seed)) for seed in range(n_seeds)]
            for planted in (True, False)
        )
        caught = sum(report.verdict == "biased" for report in wrong)
        bias = np.median([report.relative_bias for report in wrong])
        verdicts = collections.Counter(report.verdict for report in right)
        yield (
            f"| {name} | {caught}/{n_seeds} | {bias:.0%} | {verdicts['biased']}/{n_seeds} "
            f"| {verdicts['consistent']}/{n_seeds} |"
        )


def main(_):
    for line in study(flags.FLAGS.n_seeds):
        print(line, flush=True)


if __name__ == "__main__":
    flags.DEFINE_integer("n_seeds", 20, "Checks of each estimator.", lower_bound=1)
    app.run(main)
