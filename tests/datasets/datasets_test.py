import dataclasses
import io
import json
import os
import pathlib
import subprocess
import sys
import zipfile
from unittest import mock

import gymnasium as gym
import minari
import numpy as np
import pytest
from absl.testing import parameterized
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from examples import behaviour_cloning
from rollgrad import batch_env, datasets, policies, rl_utils, trajectory_collector, wrappers
from rollgrad._files import array_files
from tests import envs

VERSION_1 = pathlib.Path(__file__).parents[1] / "data" / "dataset_v1.npz"
UNSORTED = spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Box(0.0, 1.0, (1,)))])
SPACES = {**envs.SPACES, "image": spaces.Box(0, 255, (32, 32, 3), np.uint8), "unsorted": UNSORTED}


def by_hand():
    """Observes 0, 1, 2 and terminates; then 10, 11 and is truncated."""
    return datasets.Dataset(
        spaces.Dict(position=spaces.Box(0.0, np.inf, (1,))),
        spaces.Discrete(3, start=-1),
        observations={"position": np.array([[0], [1], [10]], np.float32)},
        actions=np.array([-1, 0, 1]),
        rewards=np.array([0.5, 1.5, 6.0]),
        lengths=np.array([2, 1]),
        terminated=np.array([True, False]),
        truncated=np.array([False, True]),
        final_observations={"position": np.array([[2], [11]], np.float32)},
        metadata={"note": "déjà vu"},
    )


def collected(space):
    is_action = space is not SPACES["image"]
    env = batch_env.BatchEnv([envs.AnySpaces(space, space if is_action else spaces.Discrete(2))])
    policy = policies.make_policy(env, network=None)
    return datasets.collect(env, policy, n_episodes=3, max_steps=4, seed=0)


def assert_same(found, expected):
    for field in dataclasses.fields(expected):
        ours, theirs = getattr(found, field.name), getattr(expected, field.name)
        if field.name.endswith("space"):
            assert repr(ours) == repr(theirs) and ours == theirs, (ours, theirs)
        elif field.name != "metadata":
            np.testing.assert_equal(ours, theirs)


class DatasetTest(parameterized.TestCase):
    def test_transitions_have_the_true_next_observation(self):
        rows = by_hand().transitions()
        np.testing.assert_array_equal(rows.next_observations["position"], [[1], [2], [11]])
        np.testing.assert_array_equal(rows.terminated, [0, 1, 0])
        np.testing.assert_array_equal(rows.truncated, [0, 0, 1])

    def test_episode_ends_with_its_final_observation(self):
        first, second = by_hand()
        np.testing.assert_equal(
            tuple(first), ({"position": [[0], [1], [2]]}, [-1, 0], [0.5, 1.5], True, False)
        )
        np.testing.assert_equal(tuple(second), tuple(by_hand()[-1]))
        with self.assertRaises(IndexError):
            by_hand()[2]

    def test_statistics_by_hand(self):
        expected = {"n_steps": 3, "n_truncated": 1, "mean_return": 4, "std_return": 2}
        expected.update(min_return=2, max_length=2, mean_length=1.5)
        self.assertDictContainsSubset(expected, by_hand().statistics())

    @given(st.lists(st.integers(0, 1), min_size=1, max_size=6))
    def test_selecting_equals_joining_single_episodes(self, indices):
        whole = by_hand()
        assert_same(whole[indices], datasets.Dataset.concatenate([whole[[i]] for i in indices]))
        np.testing.assert_array_equal(whole[indices].returns, [(2, 6)[i] for i in indices])

    def test_tf_data_by_transition_and_by_episode(self):
        (rows,) = datasets.to_tf_data(by_hand()).batch(3)
        np.testing.assert_array_equal(rows.next_observations["position"], [[1], [2], [11]])
        episodes = datasets.to_tf_data(by_hand(), by="episode")
        self.assertLen(episodes, 2)
        (padded,) = episodes.padded_batch(2)
        np.testing.assert_array_equal(padded.rewards, [[0.5, 1.5], [6, 0]])

    @parameterized.parameters(
        ({"lengths": np.array([2, 2])}, "add up to the 3 rewards"),
        ({"lengths": np.array([3, 0])}, "above 0"),
        ({"actions": np.zeros((3, 1), np.int64)}, r"actions must be .* \(3,\)"),
        ({"observations": {"place": np.zeros((3, 1), np.float32)}}, "position"),
    )
    def test_arrays_that_do_not_fit_are_refused(self, changes, message):
        with self.assertRaisesRegex(ValueError, message):
            dataclasses.replace(by_hand(), **changes)


class CollectTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"n_episodes": 20}, 20),
        ({"n_steps": 30}, 10),
        ({"n_steps": 31}, 11),
        ({"n_steps": 1}, 1),
        ({"n_steps": 31, "n_episodes": 2}, 2),
    )
    def test_collection_stops_at_the_first_limit(self, limits, n_episodes):
        env = batch_env.make_batch_env(envs.Counter, 4)
        dataset = datasets.collect(env, policies.make_policy(env), **limits)
        self.assertEqual(dataset.lengths.tolist(), [3] * n_episodes)

    def test_batch_size_makes_no_difference_and_rounds_do_not_repeat(self):
        one, many = (batch_env.make_batch_env(envs.AnySpaces, n) for n in (1, 5))
        policy = policies.make_policy(one, layer_arguments={"kernel_initializer": "ones"})
        first, second = (datasets.collect(env, policy, n_steps=100, seed=0) for env in (one, many))
        assert_same(first, second)
        self.assertLen(np.unique(first.observations, axis=0), first.n_steps)
        self.assertLess(first.n_steps - first.lengths[-1], 100)

    @parameterized.parameters("box", "discrete")
    def test_actions_are_those_that_the_environment_got_and_rewards_are_raw(self, name):
        counter = envs.Counter(length=20, reward=0.1, action_space=envs.SPACES[name])
        env = wrappers.ScaleReward(batch_env.BatchEnv([counter]), 5.0)
        policy = policies.make_policy(env, init_std=3.0)
        dataset = datasets.from_batch(trajectory_collector.collect_trajectories(env, policy))
        np.testing.assert_array_equal(dataset.actions, counter.actions)
        np.testing.assert_array_equal(dataset.rewards, [0.1] * 20)

    @pytest.mark.slow
    def test_behaviour_cloning_example_balances_the_pole(self):
        self.assertGreater(behaviour_cloning.main(n_steps=1000, n_epochs=25, max_steps=100), 90)


class ScoringTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("clipped", envs.AnySpaces, {"action_space": envs.MIXED_SPACE}, {"init_std": 3.0}),
        (
            "saturated",
            envs.AnySpaces,
            {"action_space": SPACES["box"]},
            {"init_std": 30, "squash": True},
        ),
        ("masked", envs.OneAllowed, {"where": "info"}, {}),
    )
    @pytest.mark.slow
    def test_a_stored_dataset_scores_as_its_episodes_did(self, kind, env_kwargs, options):
        env = batch_env.make_batch_env(kind, 2, env_kwargs=env_kwargs)
        policy, path = policies.make_policy(env, **options), self.create_tempfile("data.npz")
        collected = trajectory_collector.repeat_collect_trajectories(env, policy, 4, seed=0)
        datasets.save(datasets.from_batch(collected), path)
        scored = trajectory_collector.score_trajectories(policy, datasets.load(path)[1:])
        longest = collected.batch.lengths[1:].max()
        for found, expected in zip(scored, collected, strict=True):
            np.testing.assert_allclose(found, expected[:longest, 1:], rtol=1e-5, atol=1e-6)
        np.testing.assert_array_equal(
            scored.batch.log_probs, collected.batch.log_probs[:longest, 1:]
        )

    def test_episodes_from_elsewhere_are_scored_but_give_no_importance_weights(self):
        policy = policies.make_policy(by_hand(), layer_arguments={"kernel_initializer": "zeros"})
        policy.output_layer.bias.assign(np.log([0.5, 0.3, 0.2]))
        result = trajectory_collector.score_trajectories(policy, by_hand())
        np.testing.assert_allclose(np.exp(result.log_probs), [[0.5, 0.2], [0.3, 1]], rtol=1e-6)
        with self.assertRaisesRegex(ValueError, "only if rollgrad sampled"):
            rl_utils.importance_weights(result.log_probs, result.batch.log_probs, result.masks)

    def test_modes_have_no_log_probs_and_fragments_are_refused(self):
        env = batch_env.BatchEnv([envs.Counter()])
        policy = policies.make_policy(env)
        both = [datasets.collect(env, policy, n_episodes=1, deterministic=d) for d in (False, True)]
        joined = datasets.Dataset.concatenate(both)
        self.assertEqual([each.log_probs is None for each in (*both, joined)], [False, True, True])
        with self.assertRaisesRegex(ValueError, "whole episodes"):
            datasets.from_batch(trajectory_collector.Collector(env, policy).segments(4))


class FileTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = pathlib.Path(self.create_tempdir(), "data.npz")

    def rewrite(self, header=None, **changes):
        with np.load(VERSION_1) as stored:
            arrays = {**stored, **changes}
        if header is not None:
            text = json.dumps({**json.loads(arrays["header"].tobytes()), **header})
            arrays["header"] = np.frombuffer(text.encode(), np.uint8)
        np.savez(self.path, **{name: a for name, a in arrays.items() if a is not None})

    def assert_refused(self, cause):
        with self.assertRaisesRegex(ValueError, f"data.npz.*{cause}"):
            datasets.load(self.path)

    @parameterized.parameters(*SPACES)
    def test_round_trip(self, name):
        dataset = collected(SPACES[name])
        datasets.save(dataset, self.path)
        assert_same(datasets.load(self.path), dataset)

    @pytest.mark.slow
    def test_version_1_file_still_loads_without_tensorflow(self):
        assert_same(datasets.load(VERSION_1), by_hand())
        self.assertEqual(datasets.load(VERSION_1).metadata, {"note": "déjà vu"})
        code = (
            "import sys; from rollgrad import datasets; datasets.load(sys.argv[1]);"
            "print('tensorflow' in sys.modules)"
        )
        output = subprocess.check_output([sys.executable, "-c", code, VERSION_1])
        self.assertEqual(output.strip(), b"False")

    def test_version_2_file_still_loads(self):
        acting = {"log_probs": np.float32([-1, -2, -3]), "raw_actions": np.array([0, 1, 2])}
        expected = dataclasses.replace(by_hand(), action_masks=np.eye(3, dtype=bool), **acting)
        assert_same(datasets.load(VERSION_1.with_name("dataset_v2.npz")), expected)

    def test_compressed_and_big_endian_copy_loads(self):
        with np.load(VERSION_1) as stored:
            swapped = {name: a.astype(a.dtype.newbyteorder(">")) for name, a in stored.items()}
        np.savez_compressed(self.path, **swapped)
        assert_same(datasets.load(self.path), by_hand())

    def test_file_cut_short_anywhere_is_named(self):
        whole = VERSION_1.read_bytes()
        for size in range(0, len(whole), 37):
            self.path.write_bytes(whole[:size])
            self.assert_refused("cut short")

    @pytest.mark.slow
    def test_changed_byte_never_gives_other_data_or_a_stray_error(self):
        whole = VERSION_1.read_bytes()
        for place in range(0, len(whole), 7):
            self.path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
            try:
                found = datasets.load(self.path)
            except ValueError as error:
                self.assertIn("data.npz", str(error))
            else:
                assert_same(found, by_hand())

    @parameterized.parameters(
        ({"format": None}, "not a rollgrad dataset"),
        ({"format": "rollgrad checkpoint"}, "not a rollgrad dataset"),
        ({"version": 3}, "version 3.*Upgrade"),
        ({"log_probs": np.zeros(2, np.float32)}, "log_probs must be"),
        ({"raw_actions/0": np.zeros((3, 2))}, "raw_actions must hold 3 actions"),
        ({"rewards": None}, "lacks 'rewards'"),
        ({"rewards": np.array([{}, {}, {}])}, "[Oo]bject arrays|claims the shape"),
        ({"lengths": np.array([5, -2])}, "lengths must be"),
        ({"header": {"action_space": 3}}, "damaged dataset"),
    )
    def test_foreign_newer_or_inconsistent_file_is_named(self, changes, cause):
        self.rewrite(**changes)
        self.assert_refused(cause)

    def test_space_that_claims_a_huge_shape_is_not_built(self):
        box = {"kind": "box", "low": 0, "high": 1, "dtype": "float32", "shape": [10**6, 10**6]}
        self.rewrite(header={"observation_space": box})
        self.assert_refused("not rows of")

    def test_deeply_nested_space_is_refused(self):
        space = {"kind": "multi_binary", "n": 1}
        for _ in range(40):
            space = {"kind": "tuple", "parts": [space]}
        self.rewrite(header={"observation_space": space})
        self.assert_refused("nests more than 32")

    def test_archive_that_claims_too_much_is_refused_before_it_is_read(self):
        with zipfile.ZipFile(self.path, "w") as archive:
            archive.writestr("rewards.npy", b"not even an array")
            archive.infolist()[0].file_size = 2**40
        self.assert_refused("claims to hold 1,099,511,627,776 bytes")

    def test_array_that_claims_too_much_is_refused_before_it_is_allocated(self):
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
        )
        with zipfile.ZipFile(self.path, "w") as archive:
            archive.writestr("rewards.npy", header.getvalue())
        self.assert_refused("claims the shape")

    def test_what_could_not_be_loaded_is_not_saved_and_the_old_file_stays(self):
        datasets.save(by_hand(), self.path)
        with self.assertRaisesRegex(ValueError, "must be JSON values"):
            datasets.save(dataclasses.replace(by_hand(), metadata={"set": {1}}), self.path)
        with (
            mock.patch.object(array_files, "MAX_BYTES", 100),
            self.assertRaisesRegex(ValueError, "Save it in parts"),
        ):
            datasets.save(by_hand()[:1], self.path)
        assert_same(datasets.load(self.path), by_hand())


class MinariTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.store = pathlib.Path(self.create_tempdir())
        self.enter_context(mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(self.store)))

    @parameterized.parameters("box", "nested", "image", "unsorted")
    def test_round_trip(self, name):
        dataset = collected(SPACES[name])
        datasets.to_minari(dataset, "tests/any-v0")
        assert_same(datasets.from_minari("tests/any-v0"), dataset)

    def test_minari_reads_the_export(self):
        datasets.to_minari(by_hand(), "hand-v0", description="Two episodes.")
        stored = minari.load_dataset("hand-v0")
        self.assertEqual((stored.total_episodes, stored.total_steps), (2, 3))
        np.testing.assert_array_equal(stored[0].observations["position"], [[0], [1], [2]])
        np.testing.assert_array_equal(stored[0].terminations, [False, True])
        np.testing.assert_array_equal(stored[1].truncations, [True])
        self.assertEqual(
            datasets.from_minari(stored).metadata, {"note": "déjà vu", "minari_id": "hand-v0"}
        )

    def test_import_of_what_minari_itself_recorded(self):
        env = minari.DataCollector(gym.make("CartPole-v1"))
        self.addCleanup(env.close)
        seen = [env.reset(seed=0)[0], *(env.step(action)[0] for action in (0, 1, 1))]
        with self.assertWarns(UserWarning):
            env.create_dataset("cartpole-v0")
        (episode,) = datasets.from_minari("cartpole-v0")
        np.testing.assert_equal(tuple(episode), (np.array(seen), [0, 1, 1], [1, 1, 1], False, True))

    def test_mistakes_are_named_and_nothing_is_overwritten(self):
        datasets.to_minari(by_hand(), "hand-v0")
        with self.assertRaisesRegex(FileExistsError, "already has hand-v0"):
            datasets.to_minari(by_hand()[:1], "hand-v0")
        with self.assertRaisesRegex(ValueError, "not a Minari id"):
            datasets.to_minari(by_hand(), "../outside-v0")
        with self.assertRaises(TypeError):
            datasets.to_minari(by_hand(), "other-v0", env=3)
        with self.assertRaisesRegex(FileNotFoundError, "no other-v0"):
            datasets.from_minari("other-v0")
        self.assertLen(datasets.from_minari("hand-v0"), 2)

    @parameterized.parameters(
        (lambda stored: stored.update(total_steps=10**12), "claims to hold"),
        (lambda stored: stored.pop("action_space"), "would run the environment code"),
    )
    def test_metadata_that_asks_too_much_is_refused(self, change, message):
        datasets.to_minari(by_hand(), "hand-v0")
        path = self.store / "hand-v0" / "data" / "metadata.json"
        stored = json.loads(path.read_text())
        change(stored)
        path.write_text(json.dumps(stored))
        with self.assertRaisesRegex(ValueError, message):
            datasets.from_minari("hand-v0")
