import json
import pathlib
import zipfile

import gymnasium as gym
import keras
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, policies, training, trajectory_collector, wrappers
from tests import envs
from tests.custom_policies import tfd

DATA = pathlib.Path(__file__).parents[1] / "data"


class PolicyFilesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = pathlib.Path(self.create_tempdir(), "policy.keras")

    @parameterized.named_parameters(
        ("dense", envs.SPACES["matrix"], {}, "numpy"),
        ("nested", envs.MIXED_SPACE, {}, "numpy"),
        ("recurrent", envs.SPACES["box"], {"recurrent": "gru", "recurrent_size": 3}, "graph"),
    )
    @pytest.mark.slow
    def test_the_saved_policy_acts_on_raw_observations_as_it_did_on_normalised_ones(
        self, space, options, actor
    ):
        raw = batch_env.BatchEnv([envs.AnySpaces(space, envs.SPACES["box"])])
        env = wrappers.Normalize(raw, clip_observations=1.2)
        policy = policies.make_policy(env, hidden_sizes=(4,), **options)
        trajectory_collector.repeat_collect_trajectories(env, policy, 5, seed=0)
        training.save_policy(policy, self.path, env)
        found, expected = (
            trajectory_collector.repeat_collect_trajectories(*pair, 5, seed=1)
            for pair in ((raw, training.load_policy(self.path)), (env, policy))
        )
        self.assertEqual(found.actor, actor)
        np.testing.assert_allclose(found.batch.actions, expected.batch.actions, atol=1e-5)
        np.testing.assert_allclose(found.log_probs, expected.log_probs, atol=1e-5)

    def test_a_version_1_policy_still_acts(self):
        # Its mean is 0.25 * (x - 1) / sqrt(2 / 3) + 0.1, and actions end at 1.
        policy = keras.saving.load_model(DATA / "policy-v1.keras")
        with policy.evaluation_mode():
            actions = policy.act([[1.0], [2.0], [9.0]])
        np.testing.assert_allclose(actions[:, 0], [0.1, 0.1 + 0.25 * 1.5**0.5, 1], rtol=1e-6)

    def test_a_version_3_policy_acts_through_its_wrappers(self):
        # RescaleObservation takes 0..8 to 0..1, and two frames are stacked, the first repeated.
        # Normalize has mean 0.5 and variance 0.25. The mean action is 0.5 + (newer - older) / 4,
        # and RescaleAction takes 0..1 to -2..2.
        policy = training.load_policy(DATA / "policy-v3.keras")
        policy.set_deterministic(True)
        first, state = policy.act([[2.0]], state=policy.initial_state(1))
        second, _ = policy.act([[6.0]], state=state)
        np.testing.assert_allclose([first, second], [[[0]], [[1]]], atol=1e-6)

    def test_truncated_foreign_and_newer_files_are_named(self):
        self.path.write_bytes((DATA / "policy-v1.keras").read_bytes()[:-100])
        with self.assertRaisesRegex(ValueError, "policy.keras.*cut short"):
            training.load_policy(self.path)
        keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]).save(self.path)
        with self.assertRaisesRegex(ValueError, "policy.keras.*Sequential.*not a policy"):
            training.load_policy(self.path)
        with zipfile.ZipFile(self.path, "w") as archive:
            archive.writestr("config.json", json.dumps({"config": {"format_version": 4}}))
        with self.assertRaisesRegex(ValueError, "policy.keras has format version 4"):
            training.load_policy(self.path)

    def test_a_version_1_policy_of_ones_own_gets_the_image_network_that_it_had(self):
        @keras.saving.register_keras_serializable("tests")
        class OwnCNN(policies.Policy):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
                self.body = policies.SmallCNN(2)

            def get_dist(self, features):
                return tfd.Categorical(self.body(255 * features))

        policy = training.load_policy(DATA / "policy-v1-own-cnn.keras")
        found = policy.log_prob(np.arange(48.0).reshape(1, 2, 2, 3, 4) / 9, [0])
        np.testing.assert_allclose(found, -0.34615454, rtol=1e-5)  # As commit 273a593 gave.

    @parameterized.parameters(
        ('"hidden_sizes": [5, 5]', '"hidden_sizes": [12000, 12000]', "claim 144,"),
        ('"units": 7', '"units": 900000', r"claim [\d,]+ weights"),
        ('"feature_shape": [1]', '"feature_shape": [100000, 100000]', "the limit is"),
        ("/variance", "/spread", "statistics are for another normaliser"),
    )
    def test_a_config_that_claims_the_impossible_is_refused_by_name(self, old, new, cause):
        env = wrappers.Normalize(batch_env.BatchEnv([envs.Counter()]))
        network = keras.Sequential([keras.layers.Dense(7)])
        policy = policies.make_policy(env, hidden_sizes=(5, 5), network=network)
        training.save_policy(policy, self.path, env)
        with zipfile.ZipFile(self.path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        self.assertIn(old.encode(), members["config.json"])
        with zipfile.ZipFile(self.path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content.replace(old.encode(), new.encode()))
        with self.assertRaisesRegex(ValueError, f"policy.keras.*{cause}"):
            training.load_policy(self.path)

    @parameterized.parameters(
        ('"gymnasium"', '"gymnastics"', "kind must be"),
        ('"Affine"', '"Newer"', "formula must be"),
        ('"masks": null', '"masks": "some"', "masks must be"),
        ('"<f8", [1]', '"<f8", [1, 1]', "its rescaling needs"),
        ("FrameStack(2)", "FrameStack(2000000000)", "frames do not fit"),
        ('"shape": [1]', '"shape": [33554432]', "claim over 268,435,456 bytes"),
    )
    def test_so_is_a_damaged_agent(self, old, new, cause):
        rescaled = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), *np.float32([0, 1]))
        env = wrappers.FrameStack(batch_env.BatchEnv([rescaled]), 2)
        training.save_policy(policies.make_policy(env), self.path, env)
        with zipfile.ZipFile(self.path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        config = json.loads(members["config.json"])
        config["build_config"]["agent"] = config["build_config"]["agent"].replace(old, new)
        with zipfile.ZipFile(self.path, "w") as archive:
            for name, content in (members | {"config.json": json.dumps(config)}).items():
                archive.writestr(name, content)
        with self.assertRaisesRegex(ValueError, f"policy.keras.*{cause}"):
            training.load_policy(self.path)

    def test_an_older_file_says_that_it_lacks_gymnasiums_normaliser(self):
        with self.assertWarnsRegex(UserWarning, "takes normalised observations"):
            training.load_policy(DATA / "run-v3-gym/policy.keras")

    def test_a_file_does_not_ask_for_an_activation_that_no_layer_uses(self):
        def doubled(values):
            return 2 * values

        policies.make_policy(envs.Counter(), hidden_sizes=(), activation=doubled).save(self.path)
        self.assertEmpty(training.load_policy(self.path).hidden_layers)

    def test_weights_that_are_nan_are_refused_by_name(self):
        policy = policies.make_policy(envs.Counter())
        policy.output_layer.bias.assign([0, np.nan])
        policy.save(self.path)
        with self.assertRaisesRegex(ValueError, "policy.keras holds NaN in .*bias"):
            training.load_policy(self.path)


class FixedStdTest(parameterized.TestCase):
    @parameterized.parameters(("box", False), ("box", True), ("nested", False))
    def test_a_fixed_std_is_not_trained_in_a_copy_or_after_loading_either(self, name, squash):
        env = envs.AnySpaces(action_space=envs.SPACES[name])
        policy = policies.make_policy(env, fixed_std=True, squash=squash)
        path = self.create_tempdir().full_path + "/policy.keras"
        policy.save(path)
        for each in (policy, policy.copy(), keras.saving.load_model(path)):
            self.assertEqual([v.name for v in each.trainable_variables], ["kernel", "bias"])
        with self.assertRaisesRegex(ValueError, "needs continuous actions"):
            policies.make_policy(envs.AnySpaces(), fixed_std=True)
