"""Evaluation leaves training alone; and a run says, once, what would spoil it."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, policies, wrappers
from rollgrad._support import global_random
from tests import envs
from tests.cli.run_commands_test import command
from tests.envs import remembering
from tests.training.trainer_test import train

SHORT = {"iterations": 3, "n_trajectories": 4, "eval_episodes": 4}


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function()
    kinds = (UserWarning, RuntimeWarning)
    return result, [str(each.message) for each in caught if each.category in kinds]


class EvaluationEnvTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("made_by_us", lambda: batch_env.make_batch_env(remembering, 2), None),
        ("of_factories", lambda: wrappers.Normalize(batch_env.BatchEnv([remembering] * 2)), None),
        ("on_workers", lambda: batch_env.make_batch_env(remembering, backend="process"), None),
        ("global_noise", lambda: batch_env.make_batch_env(envs.GlobalNoise, 2), None),
        ("given", lambda: batch_env.BatchEnv([remembering()]), remembering),
    )
    @pytest.mark.slow
    def test_evaluating_does_not_change_the_course_of_training(self, make, make_eval_env):
        weights = []
        eval_env = make_eval_env and batch_env.BatchEnv([make_eval_env()])
        for options in ({}, {"eval_every": 1, "eval_env": eval_env}):
            global_random.seed(0)
            with make() as env:
                result, said = warnings_of(lambda: train(env, **SHORT, **options))  # noqa: B023
            weights.append(result.policy.get_weights())
            self.assertEmpty(said)
        np.testing.assert_equal(*weights)

    @pytest.mark.slow
    def test_what_set_attr_has_set_holds_in_evaluations(self):
        env = batch_env.make_batch_env(envs.Counter, 2)
        env.set_attr("reward", 2.0)
        lengthen = lambda progress: env.set_attr("length", 3 + progress.iteration)  # noqa: E731
        metrics = train(env, **SHORT, eval_every=1, callbacks=[lengthen]).metrics
        self.assertEqual([row["eval_return"] for row in metrics], [6, 8, 10])

    @parameterized.parameters("serial", "process")
    @pytest.mark.slow
    def test_what_a_method_has_changed_holds_in_evaluations(self, backend):
        with batch_env.make_batch_env(envs.Counter, backend=backend) as env:
            env.env_method("set_wrapper_attr", "reward", 5.0)
            (row,) = train(env, iterations=1, n_trajectories=2, eval_every=1).metrics
        self.assertEqual((row["mean_return"], row["eval_return"]), (15, 15))

    @pytest.mark.slow
    def test_evaluations_follow_each_environments_own_variable(self):
        env = batch_env.make_batch_env(lambda: envs.Counter(reward=tf.Variable(1.0)), 2)

        def raise_pay(_):
            for pay in env.get_attr("reward"):
                pay.assign_add(1)

        metrics = train(env, **SHORT, eval_every=1, callbacks=[raise_pay]).metrics
        self.assertEqual([row["eval_return"] for row in metrics], [3, 6, 9])

    @pytest.mark.slow
    def test_gymnasiums_normaliser_evaluates_with_the_statistics_of_training(self):
        env, other = (batch_env.make_batch_env(remembering) for _ in range(2))
        result = train(env, iterations=1, eval_every=1, eval_episodes=1, eval_env=other)
        more = other.get_attr("obs_rms")[0].count - env.get_attr("obs_rms")[0].count
        self.assertAlmostEqual(more, result.metrics[0]["eval_return"] + 1)

    @parameterized.parameters(
        (lambda one: [one],), (lambda one: [lambda: one],), (lambda one: [iter([one]).__next__],)
    )
    @pytest.mark.slow
    def test_a_batch_that_cannot_be_made_again_warns_once_and_stays_open(self, listed):
        one = envs.Counter()
        _, said = warnings_of(lambda: train(batch_env.BatchEnv(listed(one)), **SHORT, eval_every=1))
        self.assertRegex(*said, "cannot be made again.*eval_env=")
        self.assertEqual(one.n_closes, 0)

    def test_a_monitor_logs_the_training_and_not_the_evaluations(self):
        env = wrappers.EpisodeMonitor(batch_env.make_batch_env(envs.Counter))
        (row,) = train(env, iterations=1, n_trajectories=2, eval_every=1).metrics
        self.assertEqual((env.episode_returns, row["eval_return"]), ([3, 3], 3))

    def test_an_eval_env_that_does_not_fit_is_refused(self):
        env, other = (batch_env.make_batch_env(envs.Counter) for _ in range(2))
        for options, cause in [
            ({"eval_env": other}, "also pass eval_every"),
            ({"eval_env": wrappers.Normalize(other), "eval_every": 1}, "Normalize that env lacks"),
            ({"eval_env": batch_env.make_batch_env("CartPole-v1"), "eval_every": 1}, "space"),
        ]:
            with self.assertRaisesRegex(ValueError, cause):
                train(env, **options)


@pytest.mark.slow
class WarningsTest(parameterized.TestCase):
    def test_a_never_ending_task_takes_two_episodes_at_a_time_and_warns_once(self):
        env = batch_env.make_batch_env(lambda: envs.Counter(length=-1), 8)
        options = {"steps_per_iteration": 20, "total_steps": 400, "max_steps": 100}
        result, said = warnings_of(lambda: train(env, **options))
        self.assertEqual([row["env_steps"] for row in result.metrics], [200, 400])
        self.assertRegex(*said, "never split.*Lower max_steps")

    def test_actions_that_are_stuck_at_a_bound_warn_once(self):
        space = gym.spaces.Box(np.float32([-1, 30]), np.float32([1, 1000]))
        env = batch_env.BatchEnv([envs.Counter(9, action_space=space)])
        _, said = warnings_of(lambda: train(env, policies.NormalPolicyFixedStd(2, 1), iterations=2))
        self.assertRegex(*said, "dimension 1 is clipped to the bound 30.*squash")
        self.assertEmpty(warnings_of(lambda: train(env, iterations=2))[1])

    @parameterized.parameters(("CartPole-v1", ""), ("Pendulum-v1", "ppo"), ("Hopper-v5", ""))
    @pytest.mark.extras
    def test_an_ordinary_run_says_nothing(self, env, more):
        flags = [f"--algorithm={more}", "--eval_every=2", "--eval_episodes=2"] if more else []
        flags += [f"--env={env}", "--iterations=3", f"--out={self.create_tempdir().full_path}"]
        (status, _), said = warnings_of(lambda: command("train", *flags))
        self.assertEqual((status, said), (0, []))


@pytest.mark.slow
class DarkImageTest(parameterized.TestCase):
    @parameterized.parameters((5, False, 1), (5, True, 0), (200, False, 0))
    def test_an_image_of_small_codes_is_pointed_out_unless_it_is_normalised(
        self, size, pixels, count
    ):
        env_kwargs = {"observation_space": envs.IMAGE_SPACE, "size": size}
        raw = batch_env.make_batch_env(envs.Cue, 2, env_kwargs=env_kwargs)
        env = wrappers.Normalize(raw, pixels=pixels)
        _, said = warnings_of(lambda: train(env, n_trajectories=8, iterations=1))
        self.assertEqual(["at most 5 so far" in each for each in said], [True] * count)
        self.assertAlmostEqual(
            np.abs(env.normalize_observations(np.full((8, 8, 3), size))).max(),
            1 if pixels else size,
            delta=0.3,
        )
