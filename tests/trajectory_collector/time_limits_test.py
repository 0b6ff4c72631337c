"""A default `max_steps` cuts only an environment that has no time limit of its own."""

import pathlib
import shutil

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import (
    batch_env,
    datasets,
    evaluation,
    gradient_checks,
    landscapes,
    policies,
    training,
    trajectory_collector,
)
from rollgrad._runs.checkpoints import Checkpoint
from tests import envs
from tests.cli.run_commands_test import command
from tests.training.seeds_and_stops_test import train

DATA = pathlib.Path(__file__).parents[1] / "data"
make = batch_env.make_batch_env


def endless():
    return envs.Counter(length=-1)


def limited(limit=1600):
    return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(endless(), limit))


class OwnLimit(envs.Counter):
    def __init__(self):
        super().__init__(length=1600, truncates=True)
        self.max_steps = 1600


gym.register("Long-v0", endless, max_episode_steps=10_100)


def small(env):
    return policies.make_policy(env, hidden_sizes=())


def lengths(env, **options):
    result = trajectory_collector.collect_trajectories(env, small(env), **options)
    return result.batch.lengths.tolist()


def vector(kind):
    return batch_env.BatchEnv.from_vector_env(kind([limited]))


def pendulum(backend, limit=1600):
    return make("Pendulum-v1", 1, backend=backend, max_episode_steps=limit)


class CollectionTest(parameterized.TestCase):
    def assert_lasts(self, make_env, expected):
        with make_env() as env:
            self.assertEqual(lengths(env), expected)

    @parameterized.parameters(
        (lambda: make(endless, 1), [1500]),
        (lambda: make(limited, 1), [1600]),
        (lambda: make(OwnLimit, 1), [1600]),
        (lambda: make(limited, 1, max_episode_steps=1700), [1700]),
        (lambda: batch_env.BatchEnv([limited(5), limited()]), [5, 1600]),
        (lambda: vector(gym.vector.SyncVectorEnv), [1600]),
    )
    def test_an_episode_lasts_to_its_time_limit(self, make_env, expected):
        self.assert_lasts(make_env, expected)

    @parameterized.parameters(
        lambda: pendulum("process"),
        lambda: pendulum("envpool"),
        lambda: pendulum("tensorflow"),
        lambda: vector(gym.vector.AsyncVectorEnv),
    )
    @pytest.mark.slow
    def test_on_every_backend(self, make_env):
        self.assert_lasts(make_env, [1600])

    def test_a_number_that_is_given_still_cuts(self):
        self.assertEqual(lengths(make(limited, 1), max_steps=1500), [1500])

    def test_a_limit_that_is_raised_later_counts(self):
        env = make(limited, 1)
        lengths(env)
        env.set_attr("_max_episode_steps", 1700)
        self.assertEqual(lengths(env), [1700])

    @parameterized.parameters((10, 1500), (1600, 1600))
    @pytest.mark.slow
    def test_inside_a_function_the_arrays_only_ever_grow(self, limit, n_rows):
        env = pendulum("tensorflow", limit)
        collector = trajectory_collector.Collector(env, small(env))
        masks = tf.function(lambda seed: collector.episodes(seed=seed).batch.masks)
        found = masks(tf.constant([0, 0])).numpy()
        self.assertEqual((found.shape, found.sum()), ((n_rows, 1), limit))

    def test_datasets_landscapes_and_the_noise_measure_follow_it(self):
        env = make(limited, 16)
        policy = small(env)
        self.assertEqual(datasets.collect(env, policy, n_episodes=1).n_steps, 1600)
        found = landscapes.line(env, policy, small(env), n_points=2, n_episodes=2, progress=False)
        np.testing.assert_equal(found.means, 1600)
        seen = set()

        def loss_fn(result):
            seen.update(result.batch.lengths.tolist())
            return tf.reduce_mean(result.log_probs)

        gradient_checks.measure_signal_to_noise(
            env, policy, loss_fn, batch_sizes=[2], n_trajectories=16
        )
        self.assertEqual(seen, {1600})


@pytest.mark.slow
class RunTest(parameterized.TestCase):
    @parameterized.parameters(("Long-v0", 10_100), (endless, 10_000))
    def test_training_and_evaluation_follow_it(self, source, expected):
        env = make(source, 1)
        self.assertEqual(evaluation.evaluate_policy(small(env), env, 1).mean, expected)
        (row,) = train(env, iterations=1, segment_steps=10_100, eval_every=1, eval_episodes=1)
        self.assertEqual((row["mean_length"], row["eval_return"]), (expected, expected))

    def test_so_do_the_commands(self):
        out = pathlib.Path(self.create_tempdir())
        flags = "--env=Long-v0 --iterations=1 --n_envs=2 --n_trajectories=2 --hidden_sizes="
        self.assertEqual(command("train", *flags.split(), f"--out={out}")[0], 0)
        self.assertEqual(Checkpoint.read(out / "checkpoint.npz").metrics[0]["mean_length"], 10_100)
        self.assertRegex(command("evaluate", out, "--n_episodes=2")[1], "10,?100")

    def test_a_run_that_stored_the_earlier_default_keeps_it(self):
        options = {"out": self.create_tempdir().full_path, "resume": True, "n_trajectories": 2}
        train(make("Long-v0", 2), iterations=1, max_steps=10_000, **options)
        self.assertEqual(train(make("Long-v0", 2), iterations=2, **options)[1]["mean_length"], 1e4)
        out = shutil.copytree(DATA / "run-v2", pathlib.Path(self.create_tempdir()) / "run")
        self.assertEqual(command("train", f"--out={out}", "--resume", "--iterations=3")[0], 0)
        with training.load_run(out) as saved:
            self.assertEqual(saved.settings.max_steps, 10_000)
