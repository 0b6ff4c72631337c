"""What evaluations and metrics report is a property of the task."""

import functools

import cloudpickle
import gymnasium as gym
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, evaluation, policies, wrappers
from tests import envs
from tests.training.nothing_lost_test import idle
from tests.wrappers.helpers import collect

make = batch_env.make_batch_env
CLIP = functools.partial(gym.wrappers.ClipReward, max_reward=2.0)


def plain():
    return envs.Counter(8, 1.25)


def scaled():
    return gym.wrappers.NormalizeReward(plain())


def of_vector(kind, make_env, wrap=lambda env: env):
    return batch_env.BatchEnv.from_vector_env(wrap(kind([make_env] * 2)))


class NormalizeRewardTest(parameterized.TestCase):
    def assert_unscaled(self, env):
        with env:
            policy = policies.make_policy(env)
            for _ in range(2):
                self.assertEqual(
                    evaluation.evaluate_policy(policy, env, 4).returns.tolist(), [10] * 4
                )
            result = idle(env, policy, iterations=2, stop_at_return=10.5)
            self.assertEqual([row["mean_return"] for row in result.metrics], [10, 10])
            self.assertLess(collect(env, 2).packed.rewards.max(), 1)
            monitor = wrappers.EpisodeMonitor(env)
            monitor.reset()
            for _ in range(8):
                monitor.step([0, 0])
            self.assertEqual(monitor.episode_returns, [10, 10])

    @parameterized.parameters(
        (lambda: make(scaled, 2),),
        (lambda: make(scaled, 2, wrappers=[CLIP, gym.wrappers.NormalizeReward]),),
        (lambda: cloudpickle.loads(cloudpickle.dumps(make(scaled, 2))),),
        (lambda: batch_env.BatchEnv.concatenate([make(scaled), make(scaled)]),),
        (lambda: of_vector(gym.vector.SyncVectorEnv, scaled),),
        (lambda: of_vector(gym.vector.SyncVectorEnv, plain, gym.wrappers.vector.NormalizeReward),),
    )
    def test_its_rewards_are_only_for_learning(self, make_env):
        self.assert_unscaled(make_env())

    @pytest.mark.slow
    def test_in_workers_too(self):
        self.assert_unscaled(make(scaled, 2, backend="process", n_workers=1))

    @pytest.mark.slow
    def test_where_the_unscaled_ones_cannot_be_had_it_is_named(self):
        kind = functools.partial(gym.vector.AsyncVectorEnv, context="spawn")
        cartpole = lambda: gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))  # noqa: E731
        with of_vector(kind, cartpole) as env:
            evaluate = functools.partial(evaluation.evaluate_policy, policies.make_policy(env))
            for call in (evaluate, idle, wrappers.EpisodeMonitor):
                with self.assertRaisesRegex(ValueError, "NormalizeReward.*wrappers.Normalize"):
                    call(env)
