import os

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces

from rollgrad import batch_env, env_spec, param_utils, policies, trajectory_collector
from rollgrad._spaces import spaces as space_tools
from rollgrad._support import global_random, trees
from rollgrad._tracing import dense
from tests import custom_policies, envs

FEATURES = np.array([[0.5, -1.0], [2.0, 0.0], [0.0, 1.0]], np.float32)
collect = trajectory_collector.repeat_collect_trajectories


class PoliciesTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda: policies.CategoricalPolicy(4), 2, (3,), False),
        (lambda: policies.NormalPolicyFixedStd(4, 0.5), 2, (3, 4), True),
        (lambda: policies.NormalPolicyLearnedStd(4, 0.5), 3, (3, 4), True),
        (lambda: policies.SquashedNormalPolicy(4, hidden_sizes=(5, 5)), 7, (3, 4), True),
    )
    def test_call_builds_the_policy_and_scores_its_action(self, make, n_variables, shape, is_real):
        global_random.seed(0)
        policy = make()
        action, log_prob, entropy = policy(FEATURES)
        self.assertEqual((action.shape, log_prob.shape, entropy.shape), (shape, (3,), (3,)))
        self.assertLen(policy.trainable_variables, n_variables)
        self.assertEqual((policy.CONTINUOUS, policy.DISCRETE), (is_real, not is_real))
        np.testing.assert_allclose(policy.log_prob(FEATURES, action), log_prob, atol=1e-3)
        with self.assertRaisesRegex(ValueError, "one valid action for each row"):
            policy.log_prob(FEATURES, action[:1])

    def test_call_gives_no_gradient_through_the_sample(self):
        policy = policies.NormalPolicyFixedStd(1, 1.0, {"kernel_initializer": "zeros"})
        with tf.GradientTape() as tape:
            action, log_prob, _ = policy(FEATURES[:1])
        np.testing.assert_allclose(
            tape.gradient(log_prob, policy.output_layer.bias), action[0], 1e-5
        )

    def test_call_refuses_nan(self):
        with self.assertRaisesRegex(ValueError, "NaN"):
            policies.CategoricalPolicy(2)(FEATURES * np.nan)

    def test_squashed_density_is_the_change_of_variables(self):
        zeros = {"kernel_initializer": "zeros"}
        policy = policies.SquashedNormalPolicy(1, 1.0, zeros, low=0.0, high=4.0)
        # 3 = 2 + 2 tanh(x) at tanh(x) = 0.5, where the slope is 2 (1 - 0.25).
        expected = scipy.stats.norm.logpdf(np.arctanh(0.5)) - np.log(1.5)
        np.testing.assert_allclose(policy.log_prob(FEATURES[:1], [[3.0]]), [expected], rtol=1e-5)

    @pytest.mark.slow
    def test_numpy_heads_sample_the_distributions_that_they_score(self):
        env = batch_env.BatchEnv([envs.Counter(100, action_space=envs.MIXED_SPACE)])
        logits = np.linspace(-1, 1, 14)
        initializers = {
            "kernel_initializer": "zeros",
            "bias_initializer": keras.initializers.Constant(logits),
        }
        policy = policies.make_policy(env, init_std=0.5, layer_arguments=initializers)
        actions = collect(env, policy, 40, seed=0).batch.packed.actions
        tests = [
            scipy.stats.kstest(actions["arm"][:, 1], "norm", (logits[1], 0.5)),
            scipy.stats.binomtest(
                actions["switches"][:, 0].sum(), 4000, scipy.special.expit(logits[11])
            ),
        ]
        for choices, own in [
            (actions["tools"][0], logits[2:5]),
            (actions["tools"][1][:, 1], logits[7:11]),
        ]:
            tests.append(
                scipy.stats.chisquare(np.bincount(choices), 4000 * scipy.special.softmax(own))
            )
        self.assertGreater(min(test.pvalue for test in tests), 0.002)

    @parameterized.parameters(*dense.ACTIVATIONS)
    def test_numpy_activation_equals_keras(self, name):
        for size in (61, 10_001):  # A large batch takes another way to the tanh.
            values = np.linspace(-60, 60, size, dtype=np.float32)
            expected = keras.activations.get(name)(values)
            np.testing.assert_allclose(dense.ACTIVATIONS[name](values), expected, atol=1e-5)

    def test_std_is_one_number_or_one_for_each_dimension(self):
        policy = policies.NormalPolicyLearnedStd(2, 0.5)
        self.assertEqual((policy.log_std.shape, float(policy.std)), ((), 0.5))
        policy = policies.NormalPolicyLearnedStd(2, 0.5, per_dimension_std=True)
        policy.set_std([1.0, 2.0])
        np.testing.assert_allclose(policy.get_dist(FEATURES).stddev()[0], [1, 2], rtol=1e-6)
        for bad in (0.0, np.nan, [1.0, 2.0, 3.0]):
            with self.assertRaisesRegex(ValueError, "std"):
                policy.set_std(bad)

    @parameterized.parameters(
        lambda: policies.NormalPolicyLearnedStd(2, 1.0), custom_policies.GaussianMixture
    )
    def test_deterministic_copy_is_independent(self, make):
        policy = make()
        with policy.evaluation_mode():
            mode = policy(FEATURES)[0]
        copy = policy.get_deterministic_copy()
        self.assertFalse(policy.deterministic)
        param_utils.set_flat_params(policy, 0 * param_utils.get_flat_params(policy))
        np.testing.assert_allclose(copy(FEATURES)[0], mode, rtol=1e-6)

    def test_subclass_keeps_its_arguments_in_a_copy_and_in_a_file(self):
        class Shifted(policies.Policy):
            def __init__(self, shift=0.0, body=None):
                super().__init__()
                self.shift, self.body = shift, body or keras.layers.Dense(1)

            def call(self, features):
                return self.body(features) + self.shift

            def get_dist(self, features):
                return custom_policies.tfd.Normal(self(features), 1.0)

        policy = Shifted(5.0, keras.layers.Dense(1))
        expected = policy(FEATURES)
        copy = policy.get_deterministic_copy()
        self.assertIsNot(copy.body, policy.body)
        np.testing.assert_array_equal(copy(FEATURES), expected)

        policy, path = Shifted(5.0), os.path.join(self.create_tempdir(), "policy.keras")
        expected = policy(FEATURES)
        policy.save(path)
        loaded = keras.saving.load_model(path, custom_objects={"Shifted": Shifted})
        np.testing.assert_array_equal(loaded(FEATURES), expected)

    def test_evaluation_mode_ends_after_an_error_too(self):
        policy = policies.CategoricalPolicy(2)
        with self.assertRaises(KeyError), policy.evaluation_mode():
            raise KeyError
        self.assertFalse(policy.deterministic)

    @parameterized.named_parameters(
        ("choices", "discrete", "discrete", {"softmax_temperature": 2.0, "activation": "relu"}),
        ("squashed", "matrix", "box", {"squash": True, "hidden_sizes": (3,)}),
        ("nested", "nested", "nested", {"recurrent": "lstm", "recurrent_size": 2}),
        ("image", "image", "box", {"per_dimension_std": True, "init_std": 0.3}),
    )
    @pytest.mark.slow
    def test_keras_file_keeps_the_policy(self, observations, actions, options):
        observation_space = envs.SPACES.get(observations, envs.IMAGE_SPACE)
        env = batch_env.BatchEnv([envs.AnySpaces(observation_space, envs.SPACES[actions])])
        policy = policies.make_policy(env, **options)
        path = os.path.join(self.create_tempdir(), "policy.keras")
        policy.save(path)
        loaded = keras.saving.load_model(path)
        before, after = (collect(env, each, 3, seed=0).batch for each in (policy, loaded))
        np.testing.assert_array_equal(before.log_probs, after.log_probs)
        if not loaded.is_recurrent:
            self.assertIn(loaded.act(env.reset())[0], env.action_space)

    @parameterized.parameters((84, 84), (4, 84, 84), (12, 12, 1), (2, 40, 40, 3))
    def test_cnn_takes_common_image_layouts(self, *shape):
        policy = policies.make_policy(envs.AnySpaces(spaces.Box(0, 255, shape, np.uint8)))
        self.assertEqual(policy(np.zeros((2, *shape), np.uint8))[0].shape, (2,))

    def test_bare_variable_is_refused(self):
        with self.assertRaisesRegex(TypeError, "add_weight"):
            custom_policies.GaussianMixture().log_std = tf.Variable(0.0)

    def test_recurrent_policy_cannot_be_called_without_its_state(self):
        with self.assertRaisesRegex(ValueError, "initial_state"):
            policies.CategoricalPolicy(2, recurrent="gru")(FEATURES)

    @pytest.mark.slow
    def test_reference_policies(self):
        env = batch_env.BatchEnv([envs.AnySpaces(action_space=envs.MIXED_SPACE)])
        zero = collect(env, policies.ZeroPolicy(env), 3)
        self.assertFalse(any(leaf.any() for leaf in trees.leaves(zero.batch.actions)))
        np.testing.assert_array_equal(zero.log_probs, 0)
        random = collect(env, policies.RandomPolicy(env), 3)
        # A 2 x 2 square, 3 choices, 2 x 4 choices and 3 bits.
        np.testing.assert_allclose(random.entropies, np.log(4 * 3 * 8 * 8) * random.masks, 1e-6)


class EnvSpecTest(parameterized.TestCase):
    @parameterized.parameters(("CartPole-v1", 4, 2, "discrete"), ("Pendulum-v1", 3, 1, "box"))
    def test_sizes_and_kinds(self, env_id, n_features, n_outputs, kind):
        spec = env_spec.EnvSpec(batch_env.make_batch_env(env_id))
        self.assertEqual((spec.total_obs_dim, spec.total_sampled_act_dim), (n_features, n_outputs))
        self.assertEqual((spec.obs_type.name, spec.act_type), ("box", env_spec.SpaceEnum[kind]))

    @parameterized.parameters(*envs.SPACES)
    def test_features_equal_gymnasiums_flatten(self, name):
        space = envs.SPACES[name]
        samples = [space.sample() for _ in range(5)]
        features = env_spec.EnvSpec(envs.AnySpaces(space)).convert_obs_gym_to_tf(samples)
        self.assertEqual(features.dtype, tf.float32)
        np.testing.assert_array_equal(features, [spaces.flatten(space, each) for each in samples])

    def test_order_of_keys_changes_nothing(self):
        spec = env_spec.EnvSpec(envs.AnySpaces(envs.MIXED_SPACE))
        sample = envs.MIXED_SPACE.sample()
        reordered = dict(reversed(sample.items()))
        np.testing.assert_array_equal(*spec.convert_obs_gym_to_tf([sample, reordered]))
        batch = space_tools.zeros(envs.MIXED_SPACE, 2)
        for row, value in enumerate([sample, reordered]):
            space_tools.make_writer(envs.MIXED_SPACE, "")(batch, row, value)
        np.testing.assert_array_equal(*spec.convert_obs_gym_to_tf(batch))

    def test_actions_are_clipped_and_cast(self):
        spec = env_spec.EnvSpec(envs.AnySpaces(action_space=spaces.Box(0, 3, (3,), np.int32)))
        actions = spec.convert_act_tf_to_gym(tf.constant([[-1.0, 1.6, 9.0]]))
        self.assertEqual((actions.tolist(), actions.dtype), ([[0, 2, 3]], np.int32))
        with self.assertRaisesRegex(ValueError, "from 0 to 2"):
            env_spec.EnvSpec(envs.AnySpaces()).convert_act_tf_to_gym([3])

    def test_fourier_features_approximate_the_gaussian_kernel(self):
        env = batch_env.BatchEnv([envs.AnySpaces])
        spec = env_spec.RBFEnvSpec(env, 20_000, bandwidth=2.0)
        first, second = spec.convert_obs_gym_to_tf([[0.0, 0.0], [2.0, 0.0]]).numpy()
        self.assertAlmostEqual(first @ second, np.exp(-0.5), delta=0.03)
        result = collect(env, policies.make_policy(spec), 1, spec)
        self.assertEqual((result.actor, result.batch.features().shape[-1]), ("numpy", 20_000))


class ParamUtilsTest(parameterized.TestCase):
    def test_flat_vector_goes_out_and_back_in_order(self):
        policy = policies.NormalPolicyFixedStd(2, 0.5)
        policy(FEATURES)
        self.assertIs(param_utils.set_flat_params(policy, np.arange(6)), policy)
        self.assertEqual(policy.output_layer.kernel.numpy().tolist(), [[0, 1], [2, 3]])
        with self.assertRaisesRegex(ValueError, r"\(6,\).* 7 param"):
            param_utils.set_flat_params(policy, np.zeros(6), trainable_only=False)
        np.testing.assert_array_equal(
            param_utils.get_flat_params(policy.trainable_variables), range(6)
        )
