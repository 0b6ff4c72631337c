"""Weights that have gone wrong are never kept, and the error says what went wrong."""

import pathlib

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, policies, training, trajectory_collector, wrappers
from tests import envs
from tests.cli.run_commands_test import command
from tests.training import runs
from tests.training.trainer_test import PaysForOne, train
from tests.trajectory_collector.compiled_test import Drift

PENDULUM = ("train", "--env=Pendulum-v1", "--max_steps=20", "--noprogress")
WIDE = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)


@pytest.mark.slow
class DivergenceTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.out = pathlib.Path(self.create_tempdir(), "run")

    @parameterized.parameters(
        "--learning_rate=100 --iterations=1",
        "--learning_rate=100 --iterations=1 --algorithm=ppo --n_trajectories=2 --epochs=1",
        "--learning_rate=10 --iterations=9 --checkpoint_every=1",
    )
    def test_a_diverged_run_says_so_in_one_line_and_goes_on_at_a_lower_rate(self, flags):
        status, printed = command(*PENDULUM, *flags.split(), f"--out={self.out}")
        self.assertEqual(status, 2)
        self.assertRegex(
            printed, r"\Arollgrad train: Iteration \d diverged.*standard deviation.*\n\Z"
        )
        self.assertNotIn("dropout", printed)
        self.assertBetween(
            float(training.load_policy(self.out / "policy.keras").std[0]), 1e-6, 1e30
        )
        lower = "--resume", "--learning_rate=1e-6", "--noprogress"
        self.assertEqual(command("train", f"--out={self.out}", *lower)[0], 0)

    @parameterized.parameters("reinforce", "a2c")
    def test_weights_that_turn_nan_under_a_finite_loss_are_undone(self, algorithm):
        env = batch_env.make_batch_env(PaysForOne, 2)  # Its input is always 0.
        optimizer = keras.optimizers.Adam(epsilon=0)
        with self.assertRaisesRegex(batch_env.NonFiniteError, "Iteration 1 diverged"):
            train(env, out=self.out, algorithm=algorithm, optimizer=optimizer, iterations=1)
        saved = training.load_policy(self.out / "policy.keras")
        self.assertTrue(np.isfinite(saved.output_layer.kernel).all())

    @parameterized.named_parameters(
        ("in_the_task", "pay", ValueError, r"Environment \d gave a non-finite reward \(nan\)"),
        ("in_the_passes", "pull", batch_env.NonFiniteError, "3 diverged.*extra_loss is nan"),
    )
    def test_a_nan_inside_a_compiled_iteration_undoes_it_and_is_named(self, place, kind, cause):
        numbers = {"pay": tf.Variable(1.0), "pull": tf.Variable(0.1, trainable=False)}

        def run(out, **options):
            env = wrappers.Normalize(batch_env.make_batch_env(Drift, 2, backend="tensorflow"))
            env.set_attr("pay", numbers["pay"])
            options |= {"algorithm": "ppo", "segment_steps": 16, "minibatch_size": 16, "seed": 0}
            pull = lambda sample: numbers["pull"] * tf.reduce_mean(sample.entropies)  # noqa: E731
            train(env, out=out, epochs=8, anneal=False, extra_loss=pull, **options)

        def spoil(progress):
            if progress.iteration == 2:
                numbers[place].assign(np.nan)

        run(expected := self.out.with_name("whole"), iterations=2)
        with self.assertRaisesRegex(kind, cause):
            run(self.out, iterations=4, callbacks=[spoil])
        np.testing.assert_equal(*map(runs.metrics_of, (self.out, expected)))
        stored = (runs.arrays_of(each / "checkpoint.npz") for each in (self.out, expected))
        parts = ("policy/", "learner/", "env/wrappers", "open_episodes/")
        np.testing.assert_equal(
            *({name: x for name, x in each.items() if name.startswith(parts)} for each in stored)
        )

    def test_a_callback_cannot_leave_nan_in_a_checkpoint(self):
        def spoil(progress):
            progress.policy.output_layer.bias.assign([0, np.nan])

        with self.assertRaisesRegex(batch_env.NonFiniteError, r"policy/\d \(bias\) became NaN"):
            train(batch_env.make_batch_env(PaysForOne), callbacks=[spoil], iterations=1)

    def test_weights_that_fail_only_in_the_next_episodes_are_undone_too(self):
        def spoil(progress):
            if progress.iteration == 2:
                progress.policy.log_std.assign(200.0)

        env = batch_env.make_batch_env("Pendulum-v1", 2, max_episode_steps=3)
        with self.assertRaisesRegex(batch_env.NonFiniteError, "Iteration 2 diverged"):
            train(env, out=self.out, callbacks=[spoil], checkpoint_every=1, eval_every=2)
        self.assertLen(runs.metrics_of(self.out), 1)
        self.assertFalse((self.out / "best_policy.keras").exists())
        self.assertBetween(float(training.load_policy(self.out / "policy.keras").std), 0.9, 1.1)

    def test_an_own_optimisers_lower_rate_is_taken_on_resuming(self):
        env = batch_env.make_batch_env(PaysForOne, 2)
        options = {"out": self.out, "resume": True}
        before = train(env, optimizer=keras.optimizers.SGD(1.0), iterations=1, **options).policy
        after = train(env, optimizer=keras.optimizers.SGD(0.0), iterations=2, **options).policy
        np.testing.assert_equal(after.get_weights(), before.get_weights())

    def test_a_logit_of_minus_infinity_is_no_divergence(self):
        env = batch_env.make_batch_env(PaysForOne, 2)
        bias = {"bias_initializer": keras.initializers.Constant([0, -np.inf])}
        policy = policies.make_policy(env, layer_arguments=bias)
        self.assertLen(train(env, policy, iterations=2).metrics, 2)


class TrueCauseTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"observation_space": WIDE, "base": 1e39}, r"observation holds 1e\+39"),
        ({"base": 1e30}, r"observation holds 1e\+30"),
        ({"pay": 1e39}, r"reward holds 1e\+39"),
        ({"pay": 1e30}, r"reward holds 1e\+30"),
    )
    def test_huge_values_are_named_and_the_weights_are_not_blamed(self, arguments, cause):
        env = batch_env.make_batch_env(envs.Cue, 2, env_kwargs=arguments)
        policy = policies.make_policy(env, layer_arguments={"kernel_initializer": "zeros"})
        with self.assertRaisesRegex(batch_env.NonFiniteError, cause) as caught:
            train(env, policy, iterations=2)
        self.assertNotIn("learning rate", str(caught.exception))

    def test_a_value_too_large_for_its_own_space_is_named(self):
        class Overflowing(envs.Counter):
            def observe(self):
                return np.array([1e39])

        with self.assertRaisesRegex(ValueError, r"observation holds 1e\+39.*float32"):
            batch_env.BatchEnv([Overflowing()]).reset()

    def test_a_nan_observation_that_was_let_through_is_named(self):
        env = batch_env.BatchEnv([envs.GoesBad("observation")], on_nonfinite="ignore")
        with self.assertRaisesRegex(batch_env.NonFiniteError, "observation holds NaN"):
            trajectory_collector.collect_trajectories(env, policies.make_policy(env))

    def test_normalize_is_a_cure_for_huge_observations(self):
        arguments = {"observation_space": WIDE, "base": 1e39, "size": 1e38}
        env = wrappers.Normalize(batch_env.make_batch_env(envs.Cue, 2, env_kwargs=arguments))
        self.assertLen(train(env, iterations=2).metrics, 2)
