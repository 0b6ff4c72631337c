"""A policy sees only the keys in its `inputs`, and a critic sees them all."""

import pathlib

import gymnasium as gym
import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import strategies

from rollgrad import (
    batch_env,
    env_spec,
    evaluation,
    gradient_checks,
    learners,
    param_utils,
    policies,
    training,
    wrappers,
)
from rollgrad.trajectory_collector import Collector, score_trajectories
from tests._exports import runtimes
from tests.cli.run_commands_test import command
from tests.tiny import tfd

PARTS = {
    "a_secret": gym.spaces.Discrete(2, start=1),
    "joints": gym.spaces.Box(-9, 9, (2,)),
    "z_secret": gym.spaces.Box(-9, 9, (1,)),
}
ID = "tests.policies.inputs_test:Hidden-v0"


class Hidden(gradient_checks.Task):
    """Each of two steps pays 10 if the secret is 2, and 1 for choice 1. The joints count steps."""

    horizon, action_space = 2, gym.spaces.Discrete(2)

    def __init__(self, keys=tuple(PARTS), secret=None):
        self.observation_space, self.secret = gym.spaces.Dict({x: PARTS[x] for x in keys}), secret

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.drawn = 0, self.secret or int(self.np_random.integers(1, 3))
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        return self.observe(), 10.0 * (self.drawn - 1) + action, self.age == 2, False, {}

    def observe(self):
        joints, hidden = np.float32([3 + self.age, -1]), np.float32([self.drawn])
        values = {"a_secret": self.drawn, "joints": joints, "z_secret": hidden}
        return {key: values[key] for key in self.observation_space}

    def make_policy(self):
        policy = policies.make_policy(self, inputs=["joints"])
        param_utils.set_flat_params(policy, [0.1, -0.1, 0.2, 0.3, 0, 0])
        return policy

    def differentiable_return(self, policy, discount):
        return 10 + tf.reduce_sum(policy.get_dist(np.float32([[3, -1], [4, -1]])).prob(1))


gym.register("Hidden-v0", Hidden)


class Own(policies.Policy):
    def __init__(self, n_features=2):
        super().__init__()
        self.w = self.add_weight(shape=(n_features, 2))

    def get_dist(self, features):
        return tfd.Categorical(features @ self.w)


class Declaring(Own):
    inputs = ("joints",)


def make(backend="serial", **arguments):
    return batch_env.make_batch_env(Hidden, 2, backend=backend, env_kwargs=arguments)


def train(env, policy, **options):
    options = {"iterations": 2, "seed": 0, "show_progress": False} | options
    return training.train(env, policy, **options)


class InputsTest(parameterized.TestCase):
    @hypothesis.given(strategies.lists(strategies.sampled_from(list(PARTS)), min_size=1))
    @hypothesis.settings(max_examples=20, deadline=None, derandomize=True)
    def test_the_features_are_those_of_the_keys_in_the_spaces_order(self, keys):
        columns = {"a_secret": [0, 1], "joints": [3, 4], "z_secret": [5]}
        spec = env_spec.EnvSpec(Hidden()).seeing(keys)
        found = spec.convert_obs_gym_to_tf([{"a_secret": 2, "joints": [3, 4], "z_secret": [5]}])
        expected = [x for key in PARTS if key in keys for x in columns[key]]
        np.testing.assert_array_equal(found, [expected])
        self.assertEqual((spec.total_obs_dim, spec.seeing(None).total_obs_dim), (len(expected), 5))

    def test_the_record_has_the_features_of_both(self):
        batch = Collector(make(secret=2), Hidden().make_policy()).act(1)
        np.testing.assert_array_equal(batch.features(packed=True), [[3, -1], [4, -1]])
        np.testing.assert_array_equal(batch.next_features()[:, 0], [[4, -1], [5, -1]])
        np.testing.assert_array_equal(batch.critic_features()[1], [[0, 1, 4, -1, 2]])
        np.testing.assert_array_equal(batch.final_critic_features(), [[0, 1, 5, -1, 2]])

    @parameterized.parameters(
        (Hidden, ["joint"], r"name 'joint', but .* only the keys \['a_secret', 'joints'"),
        (Hidden, [], "at least one key"),
        (lambda: gym.make("CartPole-v1"), ["joints"], "not in a Dict"),
        (lambda: env_spec.RBFEnvSpec(Hidden()), ["joints"], "features of a RBFEnvSpec"),
    )
    def test_keys_that_do_not_fit_are_refused(self, source, inputs, text):
        with self.assertRaisesRegex(ValueError, text):
            policies.make_policy(source(), inputs=inputs)

    def test_the_inputs_of_a_functional_model_are_no_keys(self):
        features = keras.Input((5,))
        policy = keras.Model(features, keras.layers.Dense(2)(features))
        policy.get_dist = lambda features: tfd.Categorical(policy(features))
        self.assertEqual(Collector(make(), policy).spec.total_obs_dim, 5)


@pytest.mark.slow
class CollectingTest(parameterized.TestCase):
    @parameterized.parameters(
        ("serial", "numpy", "parent"),
        ("serial", "taped", "parent"),
        ("process", "graph", "workers"),
    )
    def test_the_distribution_does_not_depend_on_another_key(self, backend, actor, scoring):
        policy = Hidden().make_policy() if actor == "numpy" else Declaring()
        exact = policy.get_dist(np.float32([[[3, -1]], [[4, -1]]]))
        for secret in (1, 2):
            with make(backend, secret=secret) as env:
                result = Collector(env, policy, actor=actor, scoring=scoring).episodes(6, seed=0)
                expected = exact.log_prob(result.batch.actions)
                np.testing.assert_allclose(result.log_probs, expected, rtol=1e-5)

    def test_each_policy_scores_a_record_by_its_own_inputs(self):
        batch = Collector(make(), Declaring()).act(3)
        other = policies.make_policy(make())
        expected = other.get_dist(batch.critic_features()).log_prob(batch.actions)
        np.testing.assert_allclose(score_trajectories(other, batch).log_probs, expected, rtol=1e-5)

    def test_with_a_critic_that_reads_the_hidden_key_the_gradient_is_consistent(self):
        def estimator(kernel):
            network = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, use_bias=False)])
            network.set_weights([np.float32(kernel)[:, None]])

            def loss_of(result):
                critic = learners.Critic(None, result.batch.spec, network)
                advantages = critic.estimate(result.batch, 1.0, 1.0).advantages
                return -tf.reduce_sum(result.log_probs * result.batch.pad(advantages)) / 256

            return loss_of

        losses = {"privileged": estimator([1, 16, 0, 0, 0]), "blind": estimator([8, 8, 0, 0, 0])}
        found = gradient_checks.compare_estimators(losses, task=Hidden(), n_batches=150, seed=0)
        self.assertEqual(found["privileged"].verdict, "consistent")
        self.assertLess(found["privileged"].variance, found["blind"].variance / 4)

    @parameterized.parameters(
        {"algorithm": "ppo", "segment_steps": 32, "minibatch_size": 16},
        {"algorithm": "ppo", "n_trajectories": 16, "recurrent": "gru"},
        {"algorithm": "trpo", "n_trajectories": 32},
        {"baseline": "value", "value_learning_rate": 0.03},
    )
    def test_the_default_critic_learns_from_the_hidden_key(self, recurrent=None, **options):
        policy = policies.make_policy(make(), inputs=["joints"], recurrent=recurrent)
        values = train(make(), policy, iterations=15, **options).value_network
        low, high = values(np.float32([[1, 0, 3, -1, 1], [0, 1, 3, -1, 2]]))[:, 0]
        self.assertGreater(high - low, 0.5)

    def test_a_sample_has_the_features_of_both(self):
        def extra_loss(sample):
            return (
                0 * sample.log_probs[0]
                + 10 * sample.features.shape[1]
                + sample.critic_features.shape[1]
            )

        options = {"algorithm": "ppo", "n_trajectories": 2, "extra_loss": extra_loss}
        self.assertEqual(train(make(), Declaring(), **options).metrics[0]["extra_loss"], 25)


class Mixing(wrappers.BatchWrapper):
    """Adds a hidden key to the joints."""

    class InGraph(wrappers.GraphStage):
        def observe(self, values, state, observations):
            return observations | {
                "joints": observations["joints"] + observations["z_secret"]
            }, state

    def graph_stage(self):
        return self.InGraph()


@pytest.mark.slow
class SavedTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.out = pathlib.Path(self.create_tempdir(), "run")

    @parameterized.parameters(
        (make, "policy.onnx"),
        (lambda: wrappers.Normalize(make()), "policy.tflite"),
        (
            lambda: wrappers.FrameStack(wrappers.Normalize(make(keys=[*PARTS][1:])), 2),
            "policy.onnx",
        ),
    )
    @pytest.mark.extras
    def test_a_saved_agent_and_its_export_need_only_the_policys_keys(self, make_env, name):
        env = make_env()
        policy = policies.make_policy(env, inputs=["joints"], hidden_sizes=(4,))
        train(env, policy, out=self.out)
        expected = Collector(env, policy, learn=False).episodes(8, seed=0)
        saved = training.load_policy(self.out / "policy.keras")
        for other in (make(), make(keys=["joints"]), env):
            found = Collector(other, saved, learn=False).episodes(8, seed=0)
            np.testing.assert_allclose(found.log_probs, expected.log_probs, atol=1e-5)

        greedy = Collector(env, policy, learn=False, deterministic=True).act(1)
        seen = [{"joints": np.float32([3 + age, -1])} for age in range(2)]
        saved.set_deterministic(True)
        for extra in ({}, {"z_secret": [1.0]}):
            actions, _ = saved.act([seen[0] | extra], state=saved.initial_state(1))
            self.assertEqual(actions, greedy.actions[0])
        inputs, _ = training.export_policy(policy, self.out / name, env)
        self.assertEqual([x for x in inputs if x.startswith("obs")], ["observation.joints"])
        actions = [each["action"] for each in runtimes.replay(self.out / name, seen)]
        np.testing.assert_array_equal(actions, greedy.actions[:, 0])

    def test_by_hand_it_takes_its_features_or_observations_with_or_without_other_keys(self):
        env = wrappers.Normalize(make())
        train(env, Hidden().make_policy(), out=self.out)
        saved, joints = training.load_policy(self.out / "policy.keras"), np.float32([[3, -1]])
        expected = saved.get_dist(joints).probs_parameter()
        for given in ({"joints": joints}, {"joints": joints, "a_secret": [1]}):
            np.testing.assert_allclose(saved.get_dist(given).probs_parameter(), expected)
            np.testing.assert_allclose(evaluation.action_probability(saved, given), expected, 1e-6)
        with self.assertRaisesRegex(ValueError, "takes observations in Dict..joints"):
            saved.act({"z_secret": [[1.0]]})

    def test_a_key_that_a_users_wrapper_may_read_is_still_needed(self):
        policy, path = Hidden().make_policy(), self.out / "policy.keras"
        training.save_policy(policy, path, Mixing(make()))
        batch = Collector(make(secret=2), training.load_policy(path)).act(1)
        expected = policy.get_dist(np.float32([[5, 1], [6, 1]])).log_prob(batch.actions[:, 0])
        np.testing.assert_allclose(batch.log_probs[:, 0], expected, rtol=1e-5)

    @parameterized.parameters([[]], [[f"--policy={__name__}:Own"]])
    def test_the_flag_is_kept_by_the_run_and_by_one_that_starts_from_it(self, flags):
        common = f"--env={ID}", "--algorithm=a2c", "--iterations=1", "--backend=serial"
        second = self.out.with_name("second")
        for arguments in (
            [*common, *flags, "--policy_inputs=joints", f"--out={self.out}"],
            ["--resume", "--iterations=2", f"--out={self.out}", f"--import={__name__}"],
            [*common, f"--init_from={self.out}", f"--out={second}"],
        ):
            status, printed = command("train", *arguments)
            self.assertEqual(status, 0, printed)
        self.assertEqual(training.load_policy(second / "policy.keras").inputs, ("joints",))
        flags = f"--init_from={self.out}", "--policy_inputs=a_secret", f"--out={second}2"
        self.assertIn("names a_secret, but this", command("train", *common, *flags)[1])

    def test_other_keys_of_the_same_size_neither_resume_nor_take_over_a_run(self):
        train(make(), Hidden().make_policy(), out=self.out)
        other = policies.make_policy(make(), inputs=["a_secret"])
        with self.assertRaisesRegex(ValueError, "another policy_inputs: it has joints"):
            train(make(), other, out=self.out, resume=True)
        with self.assertRaisesRegex(ValueError, r"has the inputs \('joints',\)"):
            train(make(), other, init_from=self.out)
