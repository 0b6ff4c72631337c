"""Pathwise against score-function gradients: far less variance, but blind to a jump.

python examples/pathwise.py
"""

import gymnasium as gym
import numpy as np
import tensorflow as tf

from rollgrad import gradient_checks, learners, native_envs, policies, trajectory_collector


class Threshold(native_envs.NativeEnv):
    """One step, which pays 1 if the action is positive."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(-9, 9, (1,))

    def reset_from_noise(self, noise):
        return tf.zeros((len(noise), 1))

    def step(self, states, actions, noise):
        return states, actions[:, 0] > 0, tf.ones(tf.shape(states)[0], tf.bool)


class ThresholdTask(gradient_checks.Task):
    """Its exact return: the chance that a Normal action is positive."""

    horizon, as_native_env = 1, Threshold
    observation_space, action_space = Threshold.observation_space, Threshold.action_space

    def make_policy(self):
        return policies.make_policy(self, init_std=0.5, fixed_std=True)

    def differentiable_return(self, policy, discount):
        action = policy.get_dist(np.zeros((1, 1))).distribution
        return action.survival_function(0.0)[0, 0]


def pathwise(env, policy, seed):
    with tf.GradientTape() as tape:
        result = trajectory_collector.Collector(env, policy).episodes(seed=seed, pathwise=True)
        loss = -tf.reduce_mean(tf.reduce_sum(result.rewards, axis=0))
    return tape.gradient(loss, policy.trainable_variables)


def main(n_episodes=256, n_batches=60):
    reports = {}
    for name, task in (("smooth", gradient_checks.LinearQuadratic()), ("jump", ThresholdTask())):
        with task.make_batch_env(n_episodes, backend="tensorflow") as env:
            reports[name] = gradient_checks.compare_estimators(
                {"score function": learners.reinforce_loss(baseline="leave_one_out")},
                gradient_fns={"pathwise": pathwise},
                task=task,
                env=env,
                n_trajectories=n_episodes,
                n_batches=n_batches,
                seed=0,
            )
        print(f"{name}:\n{reports[name]}\n")
    return reports


if __name__ == "__main__":
    main()
