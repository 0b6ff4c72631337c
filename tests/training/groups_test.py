"""The trainer collects in groups, and with the step infos that its learner names."""

import gymnasium as gym
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, learners, param_utils, policies
from tests import envs
from tests.training.trainer_test import train
from tests.trajectory_collector.step_infos_test import Costly


class PaysForItsStart(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.np_random.random(1, np.float32)
        return self.start, {}

    def step(self, action):
        return self.start, float(self.start[0]), True, False, {}


class OnCosts(learners.Reinforce):
    step_infos = ("cost",)

    def update(self, batch, context):
        return super().update(batch.with_rewards(-batch.step_infos["cost"]), context)


def first_batch(env, policy=None, **options):
    seen = []
    options |= {"iterations": 1, "callbacks": [lambda x: seen.append(x.trajectories.batch)]}
    return train(env, policy, **options).metrics[0], seen[0]


@pytest.mark.slow
class GroupsTest(parameterized.TestCase):
    def test_reinforce_takes_out_the_start_and_counts_groups(self):
        env = batch_env.make_batch_env(PaysForItsStart, 3)
        policy = policies.make_policy(env)
        before = param_utils.get_flat_params(policy)
        row, batch = first_batch(env, policy, group_size=4)
        np.testing.assert_array_equal(param_utils.get_flat_params(policy), before)
        starts = batch.observations[0, ::4, 0]
        self.assertAlmostEqual(row["stderr_return"], starts.std(ddof=1) / 2, 6)

    @parameterized.parameters(
        ({"group_size": 5}, 20),
        ({"group_size": 32}, 64),
        ({"group_size": 3, "algorithm": "ppo"}, 6),
    )
    def test_a_default_size_is_of_whole_groups(self, options, expected):
        batch = first_batch(batch_env.make_batch_env(envs.Counter, 2), **options)[1]
        np.testing.assert_array_equal(batch.groups, np.arange(expected) // options["group_size"])

    @parameterized.parameters(
        ({"n_trajectories": 6}, "no multiple of group_size=4"),
        ({"segment_steps": 6, "algorithm": "ppo"}, "group_size or segment_steps"),
    )
    def test_a_size_that_does_not_fit_is_refused(self, options, text):
        with self.assertRaisesRegex(ValueError, text):
            train(batch_env.make_batch_env(envs.Counter, 2), group_size=4, **options)

    def test_a_learner_learns_from_the_step_infos_that_it_names(self):
        env, seen = batch_env.make_batch_env(Costly, 4), []
        note = lambda progress: seen.append(progress.trajectories.batch)  # noqa: E731
        train(env, learner=OnCosts, learning_rate=0.3, iterations=30, callbacks=[note])
        self.assertLess(seen[-1].actions.mean(), seen[0].actions.mean() / 4)
