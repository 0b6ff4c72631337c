"""Odd spaces, units and stacks of wrappers: policies learn in them, and are the same once saved."""

import enum
import pathlib
import warnings

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces
from hypothesis import strategies as st

from rollgrad import (
    batch_env,
    datasets,
    evaluation,
    policies,
    training,
    trajectory_collector,
    wrappers,
)
from rollgrad import trajectory_collector as collectors
from rollgrad._support import global_random, trees
from tests import envs
from tests.custom_policies import tfd

collect = collectors.repeat_collect_trajectories
Side = enum.IntEnum("Side", "LEFT RIGHT")
KEYS = ("a", "0", "name", "a/b", 0, -1, 2.5, None, (1, "x"), b"k", np.int64(7), Side.RIGHT)
# A dtype, an offset and a width.
RANGES = (
    *((np.float32, -1, 2), (np.float32, 30, 970), (np.float16, 0, 1), (np.float64, 1e-9, 1e-9)),
    *((np.uint8, 0, 255), (np.int16, -300, 20)),
)
FAR_RANGES = ((np.float64, 1.7e9, 30), (np.int64, 10**12, 50), (np.uint32, 2**31, 9))
STACKS = {
    "normalize": wrappers.Normalize,
    "clip_hard": lambda env: wrappers.Normalize(env, clip_observations=0.7),
    "stack": lambda env: wrappers.FrameStack(env, 2),
    "scale": lambda env: wrappers.ScaleReward(env, 3),
    "monitor": wrappers.EpisodeMonitor,
    "check": wrappers.CheckFinite,
}


def box(shape, kind):
    dtype, low, width = kind
    return spaces.Box(low, low + width, shape, dtype)


def any_space(ranges, shapes, *, with_choices=True):
    leaves = st.builds(box, st.sampled_from(shapes), st.sampled_from(ranges))
    others = [spaces.MultiBinary(2), spaces.MultiBinary([2, 2])]
    if with_choices:
        others += [spaces.Discrete(3, start=-5), spaces.MultiDiscrete([[2, 3]], start=[[1, 9]])]
    return st.recursive(
        leaves | st.sampled_from(others),
        lambda parts: (
            st.lists(parts, min_size=1, max_size=2).map(spaces.Tuple)
            | st.dictionaries(st.sampled_from(KEYS), parts, min_size=1, max_size=3).map(
                lambda named: spaces.Dict(list(named.items()))
            )
        ),
        max_leaves=3,
    )


@st.composite
def set_ups(draw):
    names = draw(st.lists(st.sampled_from(["normalize", *STACKS]), max_size=3))
    normalizes = bool({"normalize", "clip_hard"} & set(names))
    ranges = FAR_RANGES + RANGES if normalizes else RANGES
    shapes = [(), (2,), (2, 3), (2, 3, 4)]
    observations = draw(any_space(ranges, shapes, with_choices="stack" not in names))
    return observations, draw(any_space(RANGES, shapes[:3])), names


def stacked(env, names):
    for name in names:
        env = STACKS[name](env)
    return env


@pytest.mark.slow
class SavedPolicyTest(parameterized.TestCase):
    @hypothesis.settings(max_examples=2)
    @hypothesis.given(set_ups(), st.sampled_from(["reinforce", "a2c"]))
    @hypothesis.example(
        (box((2, 3, 4), FAR_RANGES[0]), spaces.Discrete(2), ["stack", "stack", "normalize"]), "a2c"
    )
    @hypothesis.example(
        (
            spaces.Dict([(key, box((), FAR_RANGES[1])) for key in KEYS]),
            spaces.Dict([(key, spaces.Discrete(2)) for key in KEYS]),
            ["normalize"],
        ),
        "a2c",
    )
    def test_it_acts_as_the_live_one_does(self, set_up, algorithm):
        observation_space, action_space, names = set_up
        global_random.seed(0)
        out = pathlib.Path(self.create_tempdir())
        raw = batch_env.BatchEnv([envs.AnySpaces(observation_space, action_space)])
        env = stacked(raw, names)
        policy = policies.make_policy(env, hidden_sizes=(3,))
        with warnings.catch_warnings(record=True, action="always") as caught:
            options = {"algorithm": algorithm, "iterations": 1, "n_trajectories": 4}
            training.train(env, policy, out=out, show_progress=False, **options)
        saved = training.load_policy(out / "policy.keras")
        if any("takes normalised observations" in str(each.message) for each in caught):
            self.assertRegex(" ".join(names), "(normalize|clip_hard).*stack")
            its_env = env
        else:
            its_env = stacked(raw, [name for name in names if name == "stack"])
        live, loaded = (
            collectors.Collector(*pair, seed=1, learn=False).episodes(3)
            for pair in ((env, policy), (its_env, saved))
        )
        np.testing.assert_allclose(loaded.log_probs, live.log_probs, rtol=1e-4, atol=1e-3)
        np.testing.assert_allclose(loaded.batch.raw_rewards, live.batch.raw_rewards, rtol=1e-5)
        with policy.evaluation_mode(), saved.evaluation_mode():
            pairs = ((policy, live), (saved, loaded))
            actions = [each.act(result.batch.final_observations) for each, result in pairs]
        np.testing.assert_allclose(*map(flat, actions), rtol=1e-4, atol=1e-5)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in trees.leaves(tree)], dtype=float)


@pytest.mark.slow
class CueTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("large_offset", spaces.Box(0, np.inf, (1,), np.float64), 1.7e9, 30, 1),
        ("three_axes", spaces.Box(0, np.inf, (3, 10, 4)), 5000, 50, 1),
        ("tiny_rewards", None, 0, 1, 1e-9),
        ("tiny_observations", None, 0, 1e-9, 1),
        ("board_of_bits", spaces.Box(0, 1, (3, 3), np.uint8), 0, 1, 1),
    )
    def test_it_is_solved_and_stays_solved_once_saved(self, space, base, size, pay):
        global_random.seed(0)
        raw = batch_env.make_batch_env(lambda: envs.Cue(space, base, size, pay), 16)
        env, out = wrappers.Normalize(raw), pathlib.Path(self.create_tempdir())
        policy = policies.make_policy(env, hidden_sizes=(64, 64))
        options = {"algorithm": "ppo", "iterations": 10, "n_trajectories": 64, "seed": 0}
        training.train(env, policy, out=out, show_progress=False, **options)
        saved = training.load_policy(out / "policy.keras")
        for pair in ((policy, env), (saved, raw)):
            self.assertAlmostEqual(evaluation.evaluate_policy(*pair, seed=0).mean / pay, 8)
        cues = np.stack([np.full(raw.observation_space.shape, base + size * bit) for bit in (0, 1)])
        with saved.evaluation_mode():
            self.assertEqual([list(saved.act(cues)), list(saved(cues)[0])], [[0, 1], [0, 1]])

    @parameterized.parameters((False, "reinforce"), (True, "ppo"))
    def test_an_image_in_a_dict_gets_a_cnn(self, beside, algorithm):
        global_random.seed(0)
        image = spaces.Box(0, 255, (32, 32, 3), np.uint8)
        env = batch_env.make_batch_env(lambda: envs.InDict(envs.Cue(image, 0, 255), beside), 16)
        policy = policies.make_policy(env)
        options = {"algorithm": algorithm, "iterations": 6, "n_trajectories": 16, "discount": 0.0}
        result = training.train(env, policy, learning_rate=1e-3, show_progress=False, **options)
        self.assertEqual(evaluation.evaluate_policy(policy, env, 16, seed=0).mean, 8)
        if algorithm == "ppo":
            self.assertIsInstance(result.value_network.layers[0], policies.JoinedCNN)
        features = trajectory_collector.collect_trajectories(env, policy).batch.features()
        self.assertEqual((features.shape[2], np.max(features)), (3072 + 2 * beside, 255))


class DefaultsTest(parameterized.TestCase):
    @parameterized.parameters(
        ((3, 64, 64), (64, 64, 12)),
        ((64, 64, 3), (64, 64, 12)),
        ((1, 8, 9), (8, 9, 4)),
        ((8, 9), (8, 9, 4)),
    )
    def test_stacked_frames_become_channels(self, shape, expected):
        raw = batch_env.BatchEnv([envs.AnySpaces(spaces.Box(0, 255, shape, np.uint8))])
        network = policies.make_policy(wrappers.FrameStack(raw, 4)).network
        self.assertEqual(network.stack.input_shape[1:], expected)

    def test_each_pixel_of_a_channels_first_stack_keeps_its_place(self):
        first, last = policies.SmallCNN(4), policies.SmallCNN(4)
        frames = np.random.default_rng(0).uniform(0, 255, (1, 2, 3, 5, 6))
        expected = last(frames.transpose(0, 1, 3, 4, 2))
        first(frames)
        first.set_weights(last.get_weights())
        np.testing.assert_allclose(first(frames), expected, rtol=1e-5)

    @parameterized.parameters((30, 1000), (-1000, -30), (30, np.inf), (30, 3e38), (0, 50))
    @pytest.mark.slow
    def test_actions_start_inside_their_bounds(self, low, high):
        part = spaces.Box(low, high, (1,))
        for space in (part, spaces.Tuple([spaces.Discrete(2), part])):
            env = batch_env.BatchEnv([envs.Counter(1, action_space=space)])
            actions = trees.leaves(
                collect(env, policies.make_policy(env), 200, seed=0).batch.actions
            )
            self.assertGreater(np.mean((low < actions[-1]) & (actions[-1] < high)), 0.9)
            self.assertBetween(actions[-1].std(), 0.8, 1.2)

    @pytest.mark.slow
    def test_other_policies_and_datasets_take_keys_that_are_not_text(self):
        class Own(tf.Module):
            def get_dist(self, features):
                choice = tfd.Categorical(tf.tile(features, (1, 2)))
                return tfd.JointDistributionNamed({"0": choice, "(1, 2)": choice})

        space = spaces.Dict([(0, spaces.Discrete(2)), ((1, 2), spaces.Discrete(2))])
        env, path = batch_env.BatchEnv([envs.Counter(action_space=space)]), self.create_tempfile()
        for policy in (Own(), policies.RandomPolicy(space)):
            datasets.save(datasets.from_batch(collect(env, policy, 1)), path.full_path)
            self.assertEqual(list(datasets.load(path.full_path).actions), [0, (1, 2)])

    def test_a_key_that_no_file_can_hold_is_named_before_training(self):
        space = spaces.Dict([(enum.Enum("Plain", "A").A, spaces.Discrete(2))])
        env = batch_env.BatchEnv([envs.Counter(action_space=space)])
        with self.assertRaisesRegex(ValueError, "Plain.A.*cannot be stored.*IntEnum"):
            training.train(env, policies.make_policy(env), out=self.create_tempdir().full_path)
        self.assertEmpty(env[0].actions)
