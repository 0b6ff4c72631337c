"""What evaluations and metrics report is a property of the task."""

import functools
import pathlib

import cloudpickle
import gymnasium as gym
import numpy as np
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
        # A worker that was sent `scaled` would import this file, and so TensorFlow.
        source, layers = functools.partial(envs.Counter, 8, 1.25), [gym.wrappers.NormalizeReward]
        self.assert_unscaled(make(source, 2, wrappers=layers, backend="process", n_workers=1))

    @pytest.mark.slow
    def test_where_the_unscaled_ones_cannot_be_had_it_is_named(self):
        kind = functools.partial(gym.vector.AsyncVectorEnv, context="spawn")
        cartpole = lambda: gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))  # noqa: E731
        with of_vector(kind, cartpole) as env:
            evaluate = functools.partial(evaluation.evaluate_policy, policies.make_policy(env))
            for call in (evaluate, idle, wrappers.EpisodeMonitor):
                with self.assertRaisesRegex(ValueError, "NormalizeReward.*wrappers.Normalize"):
                    call(env)


class Sometimes(envs.Counter):
    """Lasts one step, and gives its info in every `period`th episode, from the first."""

    def __init__(self, period=4):
        super().__init__(length=1)
        self.period = period

    def step(self, action):
        info = {"won": np.True_, "coins": 1} if (self.n_resets - 1) % self.period == 0 else {}
        return *super().step(action)[:4], info


class AbsentInfosTest(parameterized.TestCase):
    def test_an_absent_flag_is_false_and_an_absent_number_is_left_out(self):
        env = make(Sometimes)
        names = ["won", "coins", "never"]
        found = evaluation.evaluate_policy(policies.make_policy(env), env, 8, info_keywords=names)
        self.assertEndsWith(str(found), "won 0.25, coins 1, never missing")

    def test_also_in_a_group_that_never_gives_it(self):
        env = batch_env.BatchEnv.concatenate([make(Sometimes), make(envs.Counter)])
        found = evaluation.evaluate_policy(policies.make_policy(env), env, 4, info_keywords=["won"])
        self.assertEqual(found.infos["won"].tolist(), [1, 0, 0, 0])

    def test_a_cut_episode_does_not_count(self):
        env = batch_env.BatchEnv([Sometimes(), envs.Counter(9)])
        options = {"n_trajectories": None, "segment_steps": 4, "info_keywords": ["won"]}
        self.assertEqual(idle(env, **options).metrics[0]["won"], 0.25)

    @pytest.mark.slow
    def test_a_run_remembers_that_it_is_a_flag(self):
        options = {"out": pathlib.Path(self.create_tempdir()), "resume": True, "eval_every": 1}
        options |= {"info_keywords": ["won"], "eval_env": make(envs.Counter)}
        idle(make(Sometimes), **options)
        env = make(Sometimes)
        env.set_attr("n_resets", 2)
        rows = idle(env, iterations=2, **options).metrics
        self.assertEqual([(row["won"], row["eval_won"]) for row in rows], [(0.5, 0), (0, 0)])
