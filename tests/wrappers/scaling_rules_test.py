"""`Normalize` loses nothing that is to be learned, and stored statistics keep their rules."""

import pathlib
import shutil

import gymnasium as gym
import hypothesis
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import strategies as st

from rollgrad import batch_env, evaluation, learners, policies, training, wrappers
from rollgrad.trajectory_collector import Collector
from tests import envs
from tests.cli.run_commands_test import command
from tests.training import runs
from tests.training.nothing_lost_test import Still
from tests.training.trainer_test import PaysForOne, train
from tests.wrappers.helpers import Codes, collect

DATA = pathlib.Path(__file__).parents[1] / "data"
make, Normalize = batch_env.make_batch_env, wrappers.Normalize


class Offset(PaysForOne):
    def __init__(self, offset):
        super().__init__(length=1)
        self.offset = offset

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.offset, *rest


def paying(*rewards, **options):
    return Normalize(batch_env.BatchEnv([envs.Counter(1, each) for each in rewards]), **options)


class RewardsTest(parameterized.TestCase):
    @hypothesis.given(st.integers(-10_000, 10_000))
    def test_a_constant_changes_no_difference_of_rewards(self, offset):
        env = paying(offset, offset + 1)
        # The spread is 1 before there are any statistics, and then 0.5.
        found = [np.diff(collect(env, 2).packed.rewards)[0] for _ in range(2)]
        np.testing.assert_allclose(found, [1, 2], atol=0.01)

    @parameterized.parameters((0.0, 3.0), (-50.0, 0.06))
    def test_rewards_that_have_never_varied_are_divided_by_their_size(self, usual, expected):
        env = paying(usual)
        collect(env, 2)
        env.set_attr("reward", 3.0)
        np.testing.assert_allclose(collect(env, 1).packed.rewards, [expected], rtol=1e-6)

    @parameterized.parameters(("ppo", 100), ("a2c", -10_000), ("trpo", 1000))
    @pytest.mark.slow
    def test_the_better_action_is_learned_whatever_is_added(self, algorithm, offset):
        env = Normalize(make(Offset, 8, env_kwargs={"offset": offset}))
        rate = {} if algorithm == "trpo" else {"learning_rate": 0.3, "anneal": False}
        result = train(env, algorithm=algorithm, n_trajectories=32, iterations=12, **rate)
        self.assertGreater(evaluation.action_probability(result.policy, [0.0], 1), 0.9)


class Discounting(Still):
    def __init__(self, discount):
        self.discount = discount


class DiscountTest(parameterized.TestCase):
    @parameterized.parameters(None, 0.5)
    @pytest.mark.slow
    def test_the_sums_have_the_discount_of_the_algorithm(self, given):
        env = Normalize(make(lambda: envs.Counter(100), 4), discount=given)
        collect(env, 1)  # Without a discount of its own, these sums are of another one.
        train(env, algorithm="a2c", discount=0.5, iterations=1, n_trajectories=4)
        # The sums are 2 * (1 - 0.5**t).
        self.assertAlmostEqual(float(env.reward_statistics.variance), 0.012933, places=6)
        self.assertAlmostEqual(collect(env, 1).packed.rewards[0], 8.793, places=3)

    def test_two_different_ones_are_named(self):
        env = paying(1.0, discount=0.9)
        policy = policies.make_policy(env)
        for options in (
            {"discount": 0.99},
            {"learner": learners.A2C(policy, discount=0.5)},
            {"learner": Discounting(0.5)},
        ):
            with self.assertRaisesRegex(ValueError, r"discount=0.9,.*discount=0.(5|99)"):
                train(env, policy, **options)

    @pytest.mark.slow
    def test_a_compiled_loop_follows_a_new_discount(self):
        env = Normalize(make("CartPole-v1", 2, max_episode_steps=2, backend="tensorflow"))
        policy = policies.make_policy(env)
        for discount in (1.0, 0.5):
            train(env, policy, learner=Discounting(discount), iterations=1, n_trajectories=2)
            self.assertEqual(env.reward_statistics.mean, 1 + discount / 2)


def in_dict():
    return envs.InDict(Codes(), beside=True)


class DarkImagesTest(parameterized.TestCase):
    @parameterized.parameters((np.uint8, 1, 255), (np.float32, 1 / 255, 1))
    def test_each_pixels_range_becomes_the_whole_scale(self, dtype, unit, top):
        raw = make(lambda: Codes(dtype, unit), 2)
        env = Normalize(raw)
        collect(env, 2)
        found, shown = (collect(each, 2).packed.observations for each in (env, raw))
        expected = np.zeros_like(shown)
        expected[:, 3, 3, 0] = top * (shown[:, 3, 3, 0] > 5.5 * unit)
        np.testing.assert_allclose(found, expected, strict=True)
        np.testing.assert_allclose(env.unnormalize_observations(found), shown, rtol=1e-6)

    @parameterized.parameters(((0, 1, 200), [200, 255, 200]), ((0, 200, 1), [200, 200, 200]))
    def test_the_first_images_that_are_not_black_decide(self, sizes, expected):
        env = Normalize(make(envs.Cue, env_kwargs={"observation_space": envs.IMAGE_SPACE}))
        found = []
        for size in sizes:
            env.set_attr("size", size)
            collect(env, 2)
            found.append(env.normalize_observations(np.full((8, 8, 3), 200)).max())
        self.assertEqual(found, expected)

    @parameterized.parameters(Codes, in_dict)
    @pytest.mark.slow
    def test_the_defaults_learn_from_codes_and_the_saved_policy_acts_alike(self, task):
        env, out = Normalize(make(task, 8)), pathlib.Path(self.create_tempdir())
        policy = policies.make_policy(env, hidden_sizes=(64, 64))
        options = {"algorithm": "ppo", "iterations": 6, "n_trajectories": 64}
        train(env, policy, out=out, **options)
        self.assertEqual(evaluation.evaluate_policy(policy, env, seed=0).mean, 8)
        saved = training.load_policy(out / "policy.keras")
        # Images from all over the scale lie beyond both ends of the ranges.
        space = env.env.observation_space
        space.seed(0)
        for raw in (space.sample(), env.env.reset([0], seed=0)):
            np.testing.assert_allclose(
                evaluation.action_probability(saved, raw),
                evaluation.action_probability(policy, env.normalize_observations(raw)),
                atol=1e-5,
            )
        self.assertEqual(evaluation.evaluate_policy(saved, Normalize(make(task)), seed=0).mean, 8)

    @pytest.mark.slow
    def test_an_export_stretches_alike(self):
        env, path = Normalize(make(Codes, 2)), self.create_tempdir().full_path + "/policy.onnx"
        collect(env, 2)
        policy = policies.make_policy(env, network=None)
        # Action 1 wins where the centre, feature 72, has been stretched past 100.
        kernel = np.zeros((147, 2), np.float32)
        kernel[72, 1] = 1
        policy.output_layer.set_weights([kernel, np.float32([100, 0])])
        training.export_policy(policy, path, env)
        images = np.arange(4, 8, dtype=np.uint8).repeat(147).reshape(4, 7, 7, 3)
        (actions,) = onnxruntime.InferenceSession(path).run(["action"], {"observation": images})
        self.assertEqual(actions.tolist(), [0, 0, 1, 1])

    @pytest.mark.slow
    def test_segments_in_workers_stretch_from_their_second_call(self):
        with Normalize(make(Codes, 2, backend="process", n_workers=2)) as env:
            collector = Collector(env, policies.make_policy(env, network=None), seed=0)
            found = [collector.segments(8).batch.packed.observations[:, 3, 3, 0] for _ in range(3)]
        self.assertEqual((set(found[0]), set(found[2])), ({5, 6}, {0, 255}))

    def test_the_graph_stage_stretches_alike(self):
        env = Normalize(make(Codes, 2))
        collect(env, 2)
        images = np.random.default_rng(0).integers(0, 9, (4, 7, 7, 3), np.uint8)
        # A pixel that has not varied gets the gain of the brightest, 255 // 6.
        expected = 42 * (images.astype(int) - [1, 0, 0])
        expected[:, 3, 3, 0] = 255 * (images[:, 3, 3, 0].astype(int) - 5)
        stage = env.graph_stage()
        for found in (
            stage.observe(stage.values, (), tf.constant(images))[0],
            env.normalize_observations(images),
        ):
            np.testing.assert_array_equal(found, expected.clip(0, 255))


class StoredRulesTest(parameterized.TestCase):
    def test_new_statistics_bring_their_rules_unless_others_are_given(self):
        first = paying(0.0, 8.0, clip_rewards=1.5)
        collect(first, 2)
        for options, expected in (({}, 1.5), ({"clip_rewards": None}, 2)):
            env = paying(8.0, **options)
            env.set_state(first.get_state())
            np.testing.assert_allclose(collect(env, 1).packed.rewards, [expected], rtol=1e-6)

    @parameterized.parameters("rules/discount", "rules/reward_limit", "rules/covers_images")
    def test_an_impossible_rule_is_refused(self, name):
        env = paying(1.0)
        with self.assertRaisesRegex(ValueError, "damaged"):
            env.set_state(env.get_state() | {name: np.array(-1.0)})

    @pytest.mark.slow
    def test_an_older_run_goes_on_as_it_would_have(self):
        """The expected statistics are what commit 8678c9b gave after its second iteration."""
        out = shutil.copytree(DATA / "run-v3-scaling", pathlib.Path(self.create_tempdir()) / "run")
        arguments = {"observation_space": gym.spaces.Box(0, 255, (2, 2, 1), np.uint8), "pay": 50.0}
        for iterations in (1, 2):  # The second time from a checkpoint of today's version.
            env = Normalize(make(envs.Cue, 2, env_kwargs=arguments))
            policy = policies.make_policy(env, network=None)
            options = {"discount": 0.5, "n_trajectories": 2, "anneal": False}
            train(env, policy, out=out, resume=True, iterations=iterations, **options)
        self.assertAlmostEqual(float(env.reward_statistics.variance), 2883.8378832, places=6)
        env.set_attr("pay", 1e6)
        steps = collect(env, 2).packed
        self.assertEqual((steps.rewards.max(), steps.observations.max()), (10, 1))

    @pytest.mark.slow
    def test_a_version_4_run_opens_and_resumes(self):
        out = shutil.copytree(DATA / "run-v4", pathlib.Path(self.create_tempdir()) / "run")
        self.assertEqual(command("evaluate", out, "--n_episodes=1")[0], 0)
        self.assertEqual(command("train", f"--out={out}", "--resume", "--iterations=2")[0], 0)
        self.assertEqual(runs.metrics_of(out)[:1], runs.metrics_of(DATA / "run-v4"))
        self.assertEqual(runs.arrays_of(out / "statistics.npz")["rules/discount"], 0.9)
