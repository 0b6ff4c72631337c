import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from absl.testing import parameterized
from scipy import special

from rollgrad import batch_env, gradient_checks, policies, trajectory_collector
from rollgrad._support import global_random
from tests import custom_policies, envs

BOX, DISCRETE = envs.SPACES["box"], envs.SPACES["discrete"]


def collect(make_policy, actions=DISCRETE, n_episodes=4):
    global_random.seed(0)
    env = batch_env.BatchEnv([envs.AnySpaces(BOX, actions) for _ in range(4)])
    policy = make_policy(env)
    result = trajectory_collector.repeat_collect_trajectories(env, policy, n_episodes, seed=0)
    return policy, result.batch


def built_in(**options):
    return lambda env: policies.make_policy(env, **options)


class Constant(tf.Module):
    """A Normal that holds its variables themselves."""

    def __init__(self, mean, std, rows_seen=None):
        self.mean, self.std = tf.Variable([mean, mean]), tf.Variable(std)
        self.rows_seen = rows_seen

    def get_dist(self, features):
        if self.rows_seen is not None:
            features = tf.reshape(tf.numpy_function(self.rows_seen, [features], "float32"), (-1, 2))
        return tfp.distributions.Normal(self.mean + 0 * features, self.std)


class FlattenTest(parameterized.TestCase):
    def test_sparse_and_missing_gradients_become_dense(self):
        variables = [tf.Variable([1.0, 2.0, 3.0]), tf.Variable([[1.0], [1.0]]), tf.Variable(5.0)]
        with tf.GradientTape() as tape:
            loss = 4 * tf.gather(variables[0], 1) + variables[2] ** 2
        gradients = tape.gradient(loss, variables)
        flat = gradient_checks.flatten_gradients(gradients, variables)
        np.testing.assert_array_equal(flat, [0, 4, 0, 0, 0, 10])
        with self.assertRaisesRegex(ValueError, "Pass the variables"):
            gradient_checks.flatten_gradients(gradients)

    def test_no_gradient_at_all_names_score_trajectories(self):
        with self.assertRaisesRegex(ValueError, "score_trajectories"):
            gradient_checks.flatten_gradients([None, None])


@pytest.mark.slow
class PerEpisodeTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("dense", built_in(hidden_sizes=(4,)), DISCRETE),
        ("squashed", built_in(squash=True), BOX),
        ("lstm", built_in(recurrent="lstm", recurrent_size=3), DISCRETE),
        ("own_recurrent", lambda _: custom_policies.RunningSum(), DISCRETE),
    )
    def test_rows_equal_one_full_backward_pass_each(self, make_policy, actions):
        policy, batch = collect(make_policy, actions)
        options = {"baseline": "leave_one_out", "entropy_weight": 0.5}
        loss_fn = gradient_checks.reinforce_loss(0.9, reduction="none", **options)
        with tf.GradientTape(persistent=True) as tape:
            losses = tf.unstack(loss_fn(trajectory_collector.score_trajectories(policy, batch)))
        expected = [
            np.concatenate([np.ravel(g) for g in tape.gradient(loss, policy.trainable_variables)])
            for loss in losses
        ]
        found = gradient_checks.per_episode_gradients(policy, batch, loss_fn)
        np.testing.assert_allclose(found, expected, atol=1e-4)
        shares = gradient_checks.per_episode_gradients(
            policy, batch, gradient_checks.reinforce_loss(0.9, **options)
        )
        np.testing.assert_allclose(shares.sum(axis=0), np.mean(expected, axis=0), atol=1e-4)

    def test_default_is_the_score_and_the_cost_is_linear_in_the_steps(self):
        sizes = []
        policy = Constant(0.0, 1.0, lambda rows: sizes.append(len(rows)) or rows)
        policy.capabilities = policies.Capabilities(is_pure=True)
        with self.assertWarnsRegex(RuntimeWarning, "PyFunc"):
            _, batch = collect(lambda _: policy, BOX, n_episodes=12)
        sizes.clear()
        scores = gradient_checks.per_episode_gradients(policy, batch)
        # For N(0, 1): the action for the mean, and its square less 1 for the spread.
        np.testing.assert_allclose(scores[:, :2], batch.actions.sum(axis=0), atol=1e-5)
        by_spread = (batch.actions**2).sum(axis=(0, 2)) - 2 * batch.lengths
        np.testing.assert_allclose(scores[:, 2], by_spread, atol=1e-4)
        # A backward pass runs its forward pass again, and a chunk's padding is under an eighth.
        self.assertBetween(sum(sizes), 3 * batch.n_steps, 3 * batch.n_steps * 9 / 8)

    def test_frozen_layer_loses_its_columns(self):
        policy, batch = collect(built_in(hidden_sizes=(4,)))
        whole = gradient_checks.per_episode_gradients(policy, batch)
        policy.hidden_layers[0].trainable = False
        frozen = gradient_checks.per_episode_gradients(policy, batch)
        np.testing.assert_allclose(frozen, whole[:, 12:], atol=1e-6)

    def test_term_that_belongs_to_no_episode_is_refused(self):
        policy, batch = collect(lambda _: Constant(0.0, 1.0), BOX)
        with self.assertRaisesRegex(ValueError, "belongs to no episode"):
            gradient_checks.per_episode_gradients(
                policy, batch, lambda result: tf.reduce_sum(result.log_probs) + policy.std**2
            )


class FisherTest(parameterized.TestCase):
    def test_kl_of_normals_by_hand_and_only_the_new_policy_gets_a_gradient(self):
        old, batch = collect(lambda _: Constant(0.0, 1.0), BOX)
        new = Constant(1.0, 2.0)
        with tf.GradientTape() as tape:
            divergence = gradient_checks.mean_kl(old, new, batch)
        self.assertAlmostEqual(float(divergence), 2 * (np.log(2) + 2 / 8 - 0.5), places=5)
        of_old, of_new = tape.gradient(divergence, (old.trainable_variables, new.mean))
        self.assertEqual(of_old, (None, None))
        np.testing.assert_allclose(of_new, [0.25, 0.25], rtol=1e-5)

    def test_fisher_of_a_normal_by_hand(self):
        # 1 / std**2 for each mean, and 2 / std**2 for each dimension's spread.
        policy, batch = collect(lambda _: Constant(0.3, 0.5), BOX)
        product = gradient_checks.fisher_vector_product(policy, batch, [1, 2, 3], damping=0.5)
        np.testing.assert_allclose(product, [4.5, 9, 49.5], rtol=1e-5)

    def test_fisher_of_a_softmax_is_the_covariance_of_its_choices(self):
        policy, batch = collect(built_in())
        inputs = np.column_stack([batch.packed.observations, np.ones(batch.n_steps)])
        chances = special.softmax(inputs @ np.vstack(policy.output_layer.get_weights()), axis=1)
        fisher = np.mean(
            [
                np.kron(np.outer(x, x), np.diag(p) - np.outer(p, p))
                for x, p in zip(inputs, chances, strict=True)
            ],
            axis=0,
        )
        vector = np.random.default_rng(0).normal(size=9)
        product = gradient_checks.fisher_vector_product(policy, batch, vector)
        np.testing.assert_allclose(product, fisher @ vector, atol=1e-5)

    @pytest.mark.slow
    def test_fisher_without_a_kl_formula_is_the_mean_square_of_the_score(self):
        global_random.seed(0)
        policy, env = (
            custom_policies.GaussianMixture(),
            batch_env.BatchEnv([envs.AnySpaces(BOX, BOX)]),
        )
        result = trajectory_collector.repeat_collect_trajectories(env, policy, 5, max_steps=1)
        scores = gradient_checks.per_episode_gradients(policy, result)
        vector = np.random.default_rng(0).normal(size=scores.shape[1])
        product = gradient_checks.fisher_vector_product(policy, result, vector)
        np.testing.assert_allclose(product, scores.T @ scores @ vector / 5, atol=1e-3)

    @parameterized.named_parameters(
        ("nested", built_in(), envs.MIXED_SPACE),
        ("squashed", built_in(squash=True), BOX),
        ("gru", built_in(recurrent="gru", recurrent_size=3), DISCRETE),
    )
    @pytest.mark.slow
    def test_small_step_has_the_kl_that_the_fisher_matrix_predicts(self, make_policy, actions):
        policy, batch = collect(make_policy, actions)
        moved, generator, parts = policy.get_deterministic_copy(), np.random.default_rng(0), []
        for variable in moved.trainable_variables:
            parts.append(generator.normal(0, 0.02, variable.shape))
            variable.assign_add(parts[-1])
        step = np.concatenate([np.ravel(part) for part in parts])
        predicted = step @ gradient_checks.fisher_vector_product(policy, batch, step).numpy() / 2
        found = float(gradient_checks.mean_kl(policy, moved, batch))
        self.assertGreater(found, 1e-5)
        self.assertAlmostEqual(found / predicted, 1, delta=0.05)

    def test_vector_of_the_wrong_size_is_refused(self):
        policy, batch = collect(built_in())
        with self.assertRaisesRegex(ValueError, r"shape \(1,\), but the policy has 9"):
            gradient_checks.fisher_vector_product(policy, batch, [1.0])
