"""A policy of the user's own acts on ONNX Runtime, anywhere, and its gradient is right."""

import warnings
from unittest import mock

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces
from scipy import stats

from rollgrad import batch_env, env_spec, gradient_checks, param_utils, trajectory_collector
from rollgrad._scoring import row_passes
from rollgrad._support import global_random
from tests import custom_policies, envs, own_policies
from tests.own_policies import FromOutputs, tfb, tfd

collect = trajectory_collector.repeat_collect_trajectories
score = trajectory_collector.score_trajectories
every_kind = parameterized.named_parameters((name, name) for name in own_policies.KINDS)


def step_by_step(policy, batch):
    """Scores each tick eagerly, with the policy's own methods alone."""
    features, state, rows = batch.features(), policy.initial_state(len(batch)), []
    for seen, actions, live in zip(features, batch.actions, batch.masks, strict=True):
        dist, state = policy.get_dist_and_state(seen, state)
        rows.append(tf.where(live > 0, dist.log_prob(actions.astype(dist.dtype.name)), 0.0))
    return tf.stack(rows)


def gradient(policy, log_probs, weights):
    """Returns the flat gradient of a weighted sum."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(log_probs() * weights)
    return gradient_checks.flatten_gradients(tape.gradient(loss, policy.weights), policy)


def derivatives(policy, log_probs, weights):
    """Returns that, and the gradient of its square."""
    with tf.GradientTape() as outer:
        first = gradient(policy, log_probs, weights)
        square = tf.reduce_sum(first**2)
    return first, gradient_checks.flatten_gradients(outer.gradient(square, policy.weights), policy)


class Tree(gradient_checks.Task):
    """Two choices. The second observation shows the first, and a table pays for the pair."""

    horizon, action_space = 2, own_policies.CHOICE
    PAY = np.array([[4.0, 0, -1], [0, 1, -3], [-2, 0, 2]])

    def __init__(self, observation_space):
        self.observation_space = observation_space
        observation_space.seed(0)
        self.shown = [observation_space.sample() for _ in range(4)]

    def reset(self, *, seed=None, options=None):
        self.first = None
        return self.shown[3], {}

    def step(self, action):
        if self.first is None:
            self.first = action
            return self.shown[action], 0.0, False, False, {}
        return self.shown[3], self.PAY[self.first, action], True, False, {}

    def differentiable_return(self, policy, discount):
        features = env_spec.EnvSpec(self).convert_obs_gym_to_tf(self.shown)
        start = tf.repeat(features[3:], 3, axis=0)
        first, state = policy.get_dist_and_state(start, policy.initial_state(3))
        second, _ = policy.get_dist_and_state(features[:3], state)
        chances = first.probs_parameter()[0][:, None] * second.probs_parameter()
        return tf.reduce_sum(chances * self.PAY)


class Target(gradient_checks.Task):
    """One step, which pays minus the squared distance from 0.5. Its mean needs only two moments."""

    horizon, observation_space = 1, own_policies.VECTOR
    SHOWN = np.linspace(-1, 1, 6, dtype=np.float32)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return self.SHOWN, {}

    def step(self, action):
        return self.SHOWN, -float(np.sum((action - 0.5) ** 2)), True, False, {}

    def differentiable_return(self, policy, discount):
        dist = policy.get_dist(tf.constant(self.SHOWN[None]))
        if isinstance(policy, own_policies.BetaHead):  # On -1..1.
            mean, variance = 2 * dist.distribution.mean() - 1, 4 * dist.distribution.variance()
        else:
            mean, variance = dist.mean(), dist.variance()
        return -tf.reduce_sum(variance + (mean - 0.5) ** 2)


class CountsSteps(custom_policies.RunningSum):
    def initial_state(self, batch_size):
        return super().initial_state(batch_size), tf.zeros(batch_size, tf.int32)

    def get_dist_and_state(self, features, state):
        odd = tf.cast(state[1] % 2, tf.float32)[:, None]
        dist, total = super().get_dist_and_state(features * odd, state[0])
        return dist, (total, state[1] + 1)


class NoXla(custom_policies.RunningSum):
    def get_dist_and_state(self, features, state):
        same = tf.strings.to_number(tf.strings.as_string(features))
        return super().get_dist_and_state(same, state)


@pytest.mark.slow
class OwnPoliciesTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        # Shared, so that each is traced once.
        cls.made = {name: own_policies.make(name) for name in own_policies.KINDS}

    def setUp(self):
        super().setUp()
        self.enter_context(warnings.catch_warnings(action="error", category=RuntimeWarning))

    def assert_close(self, found, expected, tolerance):
        self.assertGreater(np.linalg.norm(expected), 1e-2)
        self.assertLess(np.linalg.norm(found - expected), tolerance * np.linalg.norm(expected))

    def ours_and_eager(self, name, differentiate):
        policy, its_spaces = self.made[name]
        env = batch_env.make_batch_env(envs.AnySpaces, 3, env_kwargs=its_spaces)
        result = collect(env, policy, 7, seed=0)
        self.assertEqual((result.actor, result.engine), ("graph", "onnxruntime"))
        batch, weights = result.batch, np.cos(result.rewards)
        found = differentiate(policy, lambda: collect(env, policy, 7, seed=0).log_probs, weights)
        return found, differentiate(policy, lambda: step_by_step(policy, batch), weights)

    @every_kind
    def test_the_gradient_equals_that_of_eager_scoring(self, name):
        self.assert_close(*self.ours_and_eager(name, gradient), 1e-4)

    @parameterized.parameters("layer_norm", "mixture", "cnn", "two_layer_lstm")
    def test_so_does_the_second_derivative(self, name):
        found, expected = self.ours_and_eager(name, derivatives)
        self.assert_close(found[1], expected[1], 1e-3)

    @every_kind
    def test_a_seed_gives_the_same_episodes_anywhere(self, name):
        policy, its_spaces = self.made[name]
        batches = []
        # One kind for each family of sampler goes to the workers.
        in_workers = [(3, "process")] if name in ("beta", "mixture", "cnn") else []
        for n_envs, backend in ((1, "serial"), (5, "serial"), *in_workers):
            options = {"env_kwargs": its_spaces, "backend": backend, "n_workers": 2}
            with batch_env.make_batch_env(envs.AnySpaces, n_envs, **options) as env:
                batches.append(collect(env, policy, 9, seed=5).batch)
        for batch in batches[1:]:
            own_policies.assert_same_episodes(batch, batches[0])

    @every_kind
    def test_it_takes_the_most_likely_action_or_else_the_mean(self, name):
        policy, its_spaces = self.made[name]
        env = batch_env.make_batch_env(envs.AnySpaces, 3, env_kwargs=its_spaces)
        batch = trajectory_collector.Collector(env, policy, deterministic=True).act(4, seed=0)
        with policy.evaluation_mode():
            expected = policy.step(batch.features()[0], policy.initial_state(4))[0]
        np.testing.assert_allclose(batch.actions[0], expected, atol=1e-4)

    @parameterized.parameters(("beta", 256), ("mixture", 512), ("two_layer_lstm", 1024))
    def test_reinforce_is_consistent(self, name, n_episodes):
        policy, its_spaces = self.made[name]
        observations, actions = its_spaces.values()
        task = Tree(observations) if actions is own_policies.CHOICE else Target(actions)
        loss_fn = gradient_checks.reinforce_loss(baseline="leave_one_out")
        report = gradient_checks.check_estimator(
            loss_fn, task=task, policy=policy, n_trajectories=n_episodes, seed=0
        )
        self.assertEqual(report.verdict, "consistent")

    @parameterized.parameters("layer_norm", "two_layer_lstm")
    def test_chunks_change_no_derivative(self, name):
        policy, its_spaces = self.made[name]
        env = batch_env.make_batch_env(envs.AnySpaces, 3, env_kwargs=its_spaces)
        batch = collect(env, policy, 4, seed=0).batch

        def found():
            return derivatives(policy, lambda: score(policy, batch).log_probs, batch.rewards)

        expected = found()
        self.enter_context(mock.patch.object(row_passes, "_CHUNK_BYTES", 1500))
        for ours, whole in zip(found(), expected, strict=True):
            self.assert_close(ours, whole, 1e-5)

    @parameterized.parameters(CountsSteps, NoXla)
    def test_long_episodes_of_any_lengths_have_the_same_derivatives(self, kind):
        global_random.seed(0)
        lengths, policy = (3, 104, 1, 45), kind()
        env = batch_env.BatchEnv([envs.Counter(n, 1.0, own_policies.CHOICE) for n in lengths])
        policy.embed.kernel_initializer = keras.initializers.RandomNormal(stddev=0.02)
        with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as seen:
            batch = trajectory_collector.Collector(env, policy).act(seed=0)
            found = derivatives(policy, lambda: score(policy, batch).log_probs, batch.masks)
        self.assertLen([each for each in seen if "XLA cannot" in str(each.message)], kind is NoXla)
        expected = derivatives(policy, lambda: step_by_step(policy, batch), batch.masks)
        self.assert_close(found[0], expected[0], 1e-4)
        self.assert_close(found[1], expected[1], 1e-3)

    def test_a_worker_acts_by_itself_without_tensorflow(self):
        policy = own_policies.LayerNormMLP(1)
        kwargs = {"action_space": spaces.Box(-1.0, 1.0, (1,))}
        with batch_env.make_batch_env(envs.Counter, backend="process", env_kwargs=kwargs) as env:
            collect(env, policy, 2)
            ((modules, pid),) = env.batch_core.apply(0, envs.process_facts)
            self.assertIn("onnxruntime", modules)
            self.assertNoCommonElements(("tensorflow", "keras"), modules)
            self.assertNotEqual(pid, psutil.Process().pid)


def halves(outputs):
    first, second = tf.split(outputs, 2, axis=1)
    return first, tf.nn.softplus(second) + 0.2


def bent(*links):
    return lambda x: tfd.TransformedDistribution(tfd.Normal(*halves(x)), tfb.Chain(links))


def mixed(kind):
    def make(outputs):
        first, second = halves(outputs[:, 2:])
        return tfd.MixtureSameFamily(tfd.Categorical(outputs[:, :2]), kind(tf.exp(first), second))

    return make


class FamiliesTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("small_beta", lambda x: tfd.Beta(0 * x[:, :1] + 0.4, halves(x)[1]), 2),
        ("large_beta", lambda x: tfd.Beta(0 * x[:, :1] + 300, 90 * halves(x)[1]), 2),
        ("tanh", bent(tfb.Shift(1.0), tfb.Scale(3.0), tfb.Tanh()), 2),
        ("sigmoid", bent(tfb.Sigmoid(-1.0, 4.0), tfb.Scale(2.0)), 2),
        ("normal_mixture", mixed(tfd.Normal), 6),
        ("beta_mixture", mixed(tfd.Beta), 6),
    )
    @pytest.mark.slow
    def test_samples_follow_the_distribution(self, make, size):
        policy = FromOutputs(make, size)
        env = batch_env.BatchEnv(
            [envs.Counter(1, 1.0, spaces.Box(-99, 99, (1,))) for _ in range(100)]
        )
        policy.build_for((1,))
        policy.layer.bias.assign(np.sin(np.arange(size) + 1))
        result = collect(env, policy, 2000, seed=0)
        self.assertEqual(result.engine, "onnxruntime")
        dist = policy.get_dist(tf.zeros((2000, 1)))
        shares = dist.cdf(result.batch.packed.actions.reshape(dist.batch_shape))
        self.assertGreater(stats.kstest(np.ravel(shares), "uniform").pvalue, 1e-3)


class Tempered(tfd.Normal):
    """Only its log-probability reads the temperature, and its `parameters` omit that."""

    def __init__(self, loc, temperature):
        super().__init__(loc, 1.0)
        self.temperature = temperature

    def _log_prob(self, x):
        return super()._log_prob(x) * self.temperature


@pytest.mark.slow
class HiddenInputsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.env = batch_env.BatchEnv([envs.Counter(2, 1.0, spaces.Box(-99, 99, (1,)))])

    def test_policies_that_differ_in_a_whole_numbered_tensor_each_act_by_their_own(self):
        for index in (tf.constant([0]), tf.constant([1])):
            policy = FromOutputs(lambda x, i=index: tfd.Normal(tf.gather(x, i, axis=1), 1e-3), 2)
            policy.build_for((1,))
            policy.layer.bias.assign([5, -5])
            result = collect(self.env, policy, 1, seed=0)
            self.assertEqual(result.engine, "onnxruntime")
            self.assertAlmostEqual(result.batch.actions[0, 0, 0], [5, -5][int(index[0])], 1)

    def test_a_gradient_reaches_a_tensor_through_a_bijector_that_was_made_beforehand(self):
        shift = tf.constant(3.0)
        with tf.GradientTape() as tape:
            tape.watch(shift)
            link = tfb.Shift([shift])
            policy = FromOutputs(lambda x: tfd.Independent(link(tfd.Normal(0 * x, 1.0)), 1), 1)
            result = collect(self.env, policy, 3, seed=0)
        expected = np.sum(result.batch.actions - 3)
        self.assertAlmostEqual(float(tape.gradient(result.log_probs, shift)), expected, 4)

    def test_a_gradient_reaches_a_variable_that_only_an_own_log_prob_reads(self):
        temperature = tf.Variable(2.0)
        policy = FromOutputs(lambda x: tfd.Independent(Tempered(0 * x, temperature), 1), 1)
        with warnings.catch_warnings(action="ignore"), tf.GradientTape() as tape:
            result = collect(self.env, policy, 3, seed=0)
        expected = stats.norm.logpdf(result.batch.actions).sum()
        self.assertAlmostEqual(float(tape.gradient(result.log_probs, temperature)), expected, 4)


class OutsideTheFastPathTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("operation", lambda x: tfd.Normal(tf.math.lgamma(halves(x)[1]), 1.0), "Lgamma"),
        ("distribution", lambda x: tfd.StudentT(5.0, *halves(x)), "StudentT"),
        ("bijector", bent(tfb.Softplus()), "softplus"),
        ("numpy", lambda x: tfd.Normal(x[:, :1], np.ones_like(x.numpy()[:, :1])), "traced"),
    )
    @pytest.mark.slow
    def test_the_gradient_is_right_and_one_warning_names_the_cause(self, make, cause):
        global_random.seed(0)
        policy = FromOutputs(lambda x: tfd.Independent(make(x), 1), 2)
        env = batch_env.BatchEnv([envs.Counter(3, 1.0, spaces.Box(-9, 9, (1,))) for _ in "ab"])
        with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as seen:
            for seed in range(2):
                with tf.GradientTape() as tape:
                    result = collect(env, policy, 3, seed=seed)
        (warning,) = [each for each in seen if each.category is RuntimeWarning]
        self.assertIn(cause, str(warning.message))
        self.assertEqual(result.engine, "tensorflow")
        found = param_utils.get_flat_params(tape.gradient(result.log_probs, policy.weights))
        expected = gradient(policy, lambda: step_by_step(policy, result.batch), 1.0)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
