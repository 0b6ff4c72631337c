"""A run's policy acts when loaded as it did when trained, whatever was around it."""

import functools
import pathlib
import shutil
import warnings
import zipfile

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, env_spec, evaluation, policies, training, wrappers
from rollgrad._runs import blueprint
from tests import envs, own_policies
from tests.training.trainer_test import train
from tests.wrappers import helpers

DATA = pathlib.Path(__file__).parents[1] / "data"
Normalize, Rescale = wrappers.Normalize, gym.wrappers.RescaleAction


def stack(env):
    return wrappers.FrameStack(env, 2)


def pendulum(**options):
    return batch_env.make_batch_env("Pendulum-v1", 2, max_episode_steps=9, **options)


class Own(policies.Policy):
    """Each test traces it twice, so it is plain."""

    def __init__(self):
        super().__init__()
        self.mean = keras.layers.Dense(1, "tanh")

    def get_dist(self, features):
        return own_policies.tfd.Normal(self.mean(features), 0.5)


def own(env):
    return Own()


def returns(policy, env):
    return evaluation.evaluate_policy(policy, env, 3, seed=0, max_steps=20).returns


@pytest.mark.slow
class RememberingTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.out = pathlib.Path(self.create_tempdir()) / "run"

    def train(self, env, make=policies.make_policy, **options):
        """Returns what the live policy then scores."""
        options = {"iterations": 1, "n_trajectories": 2, "max_steps": 20, **options}
        return returns(train(env, make(env), out=self.out, **options).policy, env)

    def assert_loads_to(self, expected, **options):
        with training.load_run(self.out, **options) as run:
            np.testing.assert_allclose(returns(run.policy, run.env), expected, rtol=1e-5)
        return run

    @parameterized.named_parameters(
        ("own", own, [Normalize]),
        ("own_stack_inside", own, [stack, Normalize]),
        ("own_twice", own, [Normalize, stack, functools.partial(Normalize, clip_observations=0.5)]),
        ("built_in", policies.make_policy, [stack, Normalize, wrappers.EpisodeMonitor]),
        ("built_in_stack_outside", policies.make_policy, [Normalize, stack]),
        ("own_wrapper", policies.make_policy, [Normalize, lambda env: helpers.Scaled(env, 3.0)]),
    )
    def test_any_policy_and_order_of_batch_wrappers(self, make, layers):
        env = functools.reduce(lambda inner, wrap: wrap(inner), layers, pendulum())
        with warnings.catch_warnings(action="error", category=UserWarning):
            run = self.assert_loads_to(self.train(env, make))
        self.assertEqual((run.settings.env, run.settings.max_steps), ("Pendulum-v1", 20))

    def test_the_best_policy_has_the_statistics_of_its_own_time(self):
        env, seen = Normalize(pendulum()), []
        eval_env = pendulum(wrappers=[functools.partial(gym.wrappers.ClipReward, min_reward=0)])
        callbacks = [lambda progress: seen.append(returns(progress.policy, env))]
        self.train(env, own, iterations=2, eval_every=1, eval_env=eval_env, callbacks=callbacks)
        self.assertGreater(np.abs(seen[0] - seen[1]).max(), 0.01)
        self.assert_loads_to(seen[0], best=True)  # Each evaluation scores 0, so the first stays.

    @parameterized.named_parameters(
        ("arguments", lambda: pendulum(env_kwargs={"g": 3.0})),
        ("class", lambda: pendulum(wrappers=[gym.wrappers.TimeAwareObservation])),
        (
            "partial",
            lambda: pendulum(wrappers=[functools.partial(gym.wrappers.ClipReward, min_reward=-1)]),
        ),
        ("function", lambda: pendulum(wrappers=[lambda env: Rescale(env, -9.0, 9.0)])),
        ("list", lambda: batch_env.BatchEnv([Rescale(gym.make("Pendulum-v1", g=3.0), -9.0, 9.0)])),
        (
            "workers",
            lambda: batch_env.make_batch_env(
                lambda: gym.make("Pendulum-v1", g=3.0), backend="process"
            ),
        ),
    )
    def test_the_environments_are_made_as_they_were(self, make_env):
        with make_env() as env:
            self.assert_loads_to(self.train(env))

    def test_gymnasiums_own_normaliser_keeps_its_statistics(self):
        env = batch_env.make_batch_env(envs.remembering)
        train(env, out=self.out, iterations=1)
        with training.load_run(self.out) as run:
            run.env.reset()
            np.testing.assert_array_equal(run.env.obs_rms.mean, env.obs_rms.mean)

    def test_what_has_been_set_is_set_again_unless_the_caller_says_otherwise(self):
        env = pendulum()
        env.set_attr("g", 0.0)
        self.assert_loads_to(self.train(env))
        with training.load_run(self.out, env_kwargs={"g": 2.0}) as run:
            self.assertEqual(run.env.g, 2)
        env.set_attr("clock", object())
        training.save_policy(policies.make_policy(env), self.out / "policy.keras", env)
        with self.assertRaisesRegex(ValueError, "clock was set to a value that no file can hold"):
            training.load_run(self.out)
        training.load_run(self.out, env=env).env.close()

    def test_what_no_file_can_hold_is_named_and_can_be_given(self):
        def doubling(env):
            return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)

        expected = self.train(Normalize(pendulum(wrappers=[doubling])), own)
        with self.assertRaisesRegex(ValueError, r"TransformReward\(\.\.\.\).*env="):
            training.load_run(self.out)
        with self.assertWarnsRegex(UserWarning, "TransformReward.*left out"):
            self.assert_loads_to(expected / 2, env="Pendulum-v1")
        self.assert_loads_to(expected, env=pendulum(wrappers=[doubling]))
        self.assert_loads_to(expected, env=Normalize(pendulum(wrappers=[doubling])))

    def test_a_batch_wrapper_with_such_an_argument_is_given_by_name(self):
        expected = self.train(Normalize(helpers.Scaled(pendulum(), np.array(3.0))), own)
        with self.assertRaisesRegex(ValueError, "Scaled took arguments.*--wrapper"):
            training.load_run(self.out)
        self.assert_loads_to(expected, wrappers=["tests.wrappers.helpers:Scaled(3)"])

    def test_a_normaliser_that_the_caller_gives_takes_the_place_of_the_runs(self):
        expected = self.train(Normalize(pendulum()))
        self.assert_loads_to(expected, env=Normalize(pendulum()))
        self.assert_loads_to(expected, wrappers=["rollgrad.wrappers:Normalize"])

    def test_a_damaged_description_is_refused(self):
        self.train(pendulum())
        with zipfile.ZipFile(self.out / "policy.keras", "a") as archive, self.assertWarns(Warning):
            archive.writestr(blueprint.MEMBER, b"PK")
        with self.assertRaisesRegex(ValueError, "environment.npz in .*damaged"):
            training.load_run(self.out)


@pytest.mark.slow
class StoredRunsTest(parameterized.TestCase):
    # Each file holds what the policy scored, live, in the release that stored the run.
    @parameterized.parameters(("run-v1-own", {"env": "Pendulum-v1"}), ("run-v2-own", {}))
    def test_a_policy_of_ones_own_gets_its_normaliser(self, name, options):
        with training.load_run(DATA / name, **options) as run:
            expected = np.loadtxt(DATA / name / "returns.txt")
            np.testing.assert_allclose(returns(run.policy, run.env), expected, rtol=1e-4)

    def test_a_policys_file_brings_the_settings_and_the_statistics_of_its_batch(self):
        with training.load_run(DATA / "run-environment-v3", n_envs=2) as run:
            self.assertEqual((run.env.g, run.env.get_attr("max_speed")), (3, [8, 4]))
            self.assertEqual(run.env.n_frames, 2)
            self.assertAlmostEqual(run.env.obs_rms.count, 2.0001)  # A reset and a step.

    def test_a_run_with_an_image_in_a_dict_resumes_without_a_cnn(self):
        out = shutil.copytree(DATA / "run-v1-dict", pathlib.Path(self.create_tempdir()) / "run")
        stored = training.load_policy(out / "policy.keras").get_weights()
        space = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (4, 4, 1), np.uint8))
        env = batch_env.BatchEnv([envs.AnySpaces(space) for _ in "ab"])
        options = {"algorithm": "a2c", "n_trajectories": 2, "out": out, "resume": True}
        np.testing.assert_equal(train(env, iterations=1, **options).policy.get_weights(), stored)
        self.assertLen(train(env, iterations=2, **options).metrics, 2)
        self.assertIsNone(training.load_policy(out / "policy.keras").network)


def own_activation(values):
    return values


class SavingTest(parameterized.TestCase):
    def test_tensorflows_relu_is_refused_early_or_else_loads(self):
        env, out = batch_env.BatchEnv([envs.Counter()]), pathlib.Path(self.create_tempdir())
        policy = policies.make_policy(env, hidden_sizes=(2,), activation=tf.nn.relu)
        try:
            train(env, policy, out=out, iterations=1)
        except ValueError as error:
            self.assertRegex(str(error), "could not be loaded again.*Keras names")
            self.assertEqual(env[0].n_resets, 0)
        else:  # Older releases of Keras take it for their own function of that name.
            (hidden,) = training.load_policy(out / "policy.keras").hidden_layers
            self.assertIs(hidden.activation, keras.activations.relu)

    @parameterized.parameters((tf.math.sin,), (lambda x: x,))
    def test_what_could_not_be_loaded_is_refused_before_anything_happens(self, activation):
        env, out = batch_env.BatchEnv([envs.Counter()]), pathlib.Path(self.create_tempdir())
        (out / "metrics.csv").write_text("an earlier run")
        policy = policies.make_policy(env, hidden_sizes=(2,), activation=activation)
        with (
            self.assertRaisesRegex(ValueError, "could not be loaded again.*Keras names"),
            warnings.catch_warnings(action="ignore"),
        ):
            train(env, policy, out=out, overwrite=True, iterations=1)
        self.assertEqual((env[0].n_resets, len(list(out.iterdir()))), (0, 1))

    @pytest.mark.slow
    def test_a_function_that_is_not_registered_is_named_early_and_late(self):
        env, out = batch_env.BatchEnv([envs.Counter()]), pathlib.Path(self.create_tempdir())
        policy = policies.make_policy(env, hidden_sizes=(2,), activation=own_activation)
        with self.assertWarnsRegex(UserWarning, "own_activation in custom_objects"):
            train(env, policy, out=out, iterations=1)
        with self.assertRaisesRegex(ValueError, "function own_activation.*--import"):
            training.load_policy(out / "policy.keras")
        training.load_policy(out / "policy.keras", {"own_activation": own_activation})

    @pytest.mark.slow
    def test_spaces_specs_and_numpy_values_may_be_a_constructors_arguments(self):
        class Takes(own_policies.BetaHead):
            def __init__(self, spec, space, size, bounds):
                super().__init__(space)
                self.took = keras.tree.map_structure(str, [spec.action_space, space, size, bounds])

        env = pendulum()
        policy = Takes(env_spec.EnvSpec(env), env.action_space, np.int64(2), np.float32([1, 2]))
        out = pathlib.Path(self.create_tempdir())
        train(env, policy, out=out, iterations=1)
        self.assertEqual(training.load_policy(out / "policy.keras").took, policy.took)


@pytest.mark.slow
class PolicyWithoutItsBatchTest(parameterized.TestCase):
    def test_its_flags_and_statistics_give_its_batch_wrappers(self):
        out = pathlib.Path(self.create_tempdir())
        flags = "--env=Pendulum-v1", "--frame_stack=2", "--reward_scale=3"
        (out / "settings.flags").write_text("\n".join(flags))
        env = Normalize(stack(pendulum()))
        env.reset(seed=0)
        policy = policies.make_policy(env)
        policy.save(out / "policy.keras")
        env.save_statistics(out / "statistics.npz")
        with training.load_run(out) as run:
            self.assertEqual((run.env.n_frames, run.env.reward_scale, run.env.frozen), (2, 3, True))
            self.assertEqual(run.env.observation_statistics.count, 2)
