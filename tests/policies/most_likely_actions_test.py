"""A call, a collection and an export take the same most likely action, and obey masks."""

import warnings

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces

from rollgrad import batch_env, evaluation, training
from rollgrad.trajectory_collector import Collector
from tests.envs import Pay
from tests.policies.closed_forms_test import mixture
from tests.tiny import Contrary, Halved, NotFirst, Own, pay, tfb, tfd

TWO, THREE = spaces.Discrete(2), spaces.Discrete(3)


def chained(w, x):
    return [tfd.Categorical(w + [0, 2] + 0 * x), lambda a: tfd.Categorical(3 * tf.one_hot(a, 2))]


class Lowest(tfd.Beta):
    def _mode(self):
        return 0.1 + 0 * self.concentration1


class WholeNotFirst(NotFirst):
    def _entropy(self):
        return self.real().entropy()

    def _mode(self):
        return self.real().mode()


CASES = {
    "mixed_choices": (
        lambda w, x: mixture(
            [0.45, 0.55] + w + 0 * x,
            tfd.Categorical(probs=[[0.97, 0.01, 0.01, 0.01], [0.01, 0.01, 0.01, 0.97]]),
        ),
        spaces.Discrete(4),
        3,
    ),
    "mixed_coins": (
        lambda w, x: mixture([0.5, 0.5] + w + 0 * x, tfd.Bernoulli(probs=[0.9, 0.7])),
        TWO,
        1,
    ),
    "mixed_normals": (
        lambda w, x: mixture([0.3, 0.7], tfd.Normal([-5, 5] + w + 0 * x, 0.1)),
        None,
        5,
    ),
    "mixed_betas": (
        lambda w, x: mixture([0.3, 0.7], tfd.Beta([11, 91] + w + 0 * x, [91.0, 11.0])),
        None,
        0.9,
    ),
    "mixed_vectors": (
        lambda w, x: mixture(
            [0.3, 0.7] + w + 0 * x, tfd.MultivariateNormalDiag([[-5.0, 1], [5, 2]], [0.1, 0.1])
        ),
        spaces.Box(-9, 9, (2,)),
        [5, 2],
    ),
    "gamma": (lambda w, x: tfd.Gamma(0.7 + w + 0 * x, 1.0), None, 0.7),
    "dirichlet": (
        lambda w, x: tfd.Dirichlet([0.5, 2, 2] + w + 0 * x),
        spaces.Box(0, 1, (3,)),
        [1 / 9, 4 / 9, 4 / 9],
    ),
    "own_mode": (lambda w, x: Contrary([1, 0, -1] + w + 0 * x), THREE, 2),
    "own_mode_inside": (lambda w, x: tfd.Independent(Lowest(2 + w + 0 * x, 2.0), 1), None, 0.1),
    "sequence": (
        lambda w, x: tfd.JointDistributionSequential(chained(w, x)),
        spaces.Tuple([TWO, TWO]),
        [1, 1],
    ),
    "named": (
        lambda w, x: tfd.JointDistributionNamed(dict(zip("ab", chained(w, x), strict=True))),
        spaces.Dict(a=TWO, b=TWO),
        [1, 1],
    ),
}
every_case = parameterized.named_parameters((name, *case) for name, case in CASES.items())


class Quiet(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The policy's distribution")


class MostLikelyActionsTest(Quiet):
    def assert_action(self, found, expected):
        flat = np.concatenate([np.ravel(each) for each in tf.nest.flatten(found)])
        np.testing.assert_allclose(flat, expected, rtol=1e-5)

    @every_case
    def test_a_call_takes_it(self, make, _, expected):
        with Own(make).evaluation_mode() as policy:
            self.assert_action(policy(tf.zeros((1, 1)))[0], expected)

    @every_case
    @pytest.mark.slow
    def test_a_collection_an_evaluation_and_an_export_take_it(self, make, space, expected):
        import onnxruntime

        env, policy = pay(1, space), Own(make)
        warnings.filterwarnings("error", ".*ONNX Runtime cannot")
        for actor in ("auto", "taped"):
            result = Collector(env, policy, deterministic=True, actor=actor).episodes()
            self.assert_action(result.batch.actions, expected)
        found = evaluation.evaluate_policy(policy, env, n_episodes=1).mean
        self.assertAlmostEqual(found, np.sum(expected), 4)
        path = f"{self.create_tempdir().full_path}/policy.onnx"
        training.export_policy(policy, path, env)
        inputs = {"observation": np.zeros((1, 1), np.float32)}
        self.assert_action(onnxruntime.InferenceSession(path).run(None, inputs), expected)

    @pytest.mark.slow
    def test_a_run_evaluates_a_density_without_a_peak(self):
        policy = Own(CASES["gamma"][0])
        result = training.train(
            batch_env.make_batch_env(Pay),
            policy,
            iterations=1,
            n_trajectories=2,
            eval_every=1,
            eval_episodes=1,
        )
        self.assertAlmostEqual(result.metrics[0]["eval_return"], 0.7 + float(policy.w[0]), 5)


@pytest.mark.slow
class MaskedSubclassesTest(Quiet):
    @parameterized.parameters(NotFirst, WholeNotFirst)
    def test_a_mask_keeps_what_a_subclass_rules_out(self, kind):
        policy = Own(lambda w, x: kind([1, 0, 0] + w + 0 * x))
        result = Collector(pay(40, THREE, [True] * 3), policy, seed=0).episodes()
        self.assertCountEqual(np.unique(result.batch.actions), [1, 2])
        np.testing.assert_allclose(result.entropies, np.log(2), rtol=1e-6)

    def test_a_masked_subclass_has_its_own_score(self):
        policy = Own(lambda w, x: Halved(w + 0 * x), (0.0, 0.0, 0.0))
        with tf.GradientTape() as tape:
            result = Collector(pay(9, THREE, [True, False, True]), policy, seed=0).episodes()
        surplus = (np.sum(result.batch.actions == 0) - 4.5) / 2
        np.testing.assert_allclose(
            tape.gradient(result.log_probs, policy.w), [surplus, 0, -surplus]
        )

    @parameterized.product(
        [{"mask": [1, 1, 1], "expected": 2}, {"mask": [1, 1, 0], "expected": 0}],
        actor=("auto", "taped"),
    )
    def test_an_own_mode_is_taken_unless_it_is_forbidden(self, mask, expected, actor):
        env, policy = pay(1, THREE, mask), Own(CASES["own_mode"][0])
        batch = Collector(env, policy, deterministic=True, actor=actor).episodes().batch
        self.assertEqual(batch.actions[0, 0], expected)

    def test_an_export_takes_an_own_mode_unless_it_is_forbidden(self):
        import onnxruntime

        path = f"{self.create_tempdir().full_path}/policy.onnx"
        training.export_policy(Own(CASES["own_mode"][0]), path, pay(1, THREE), action_masks=True)
        masks = np.array([[1, 1, 1], [1, 1, 0]], bool)
        inputs = {"observation": np.zeros((2, 1), np.float32), "action_mask": masks}
        np.testing.assert_array_equal(
            onnxruntime.InferenceSession(path).run(None, inputs), [[2, 0]]
        )


class MaskedCallablesTest(parameterized.TestCase):
    def callable_with(self, logits):
        policy = Own(lambda w, x: tfd.Categorical(w + 0 * x), logits)
        return lambda x: policy(x)

    @pytest.mark.slow
    def test_a_forbidden_choice_never_reaches_the_environment(self):
        one, policy, taken = Pay(100, TWO, [True, False]), self.callable_with((0.0, 0.0)), []
        env = batch_env.BatchEnv([one])
        step = one.step
        one.step = lambda action: taken.append(action) or step(action)
        with self.assertRaisesRegex(ValueError, "chose 1.*get_dist.*use_action_masks=False"):
            Collector(env, policy, seed=0).episodes()
        self.assertNotIn(1, taken)
        evaluation.evaluate_policy(policy, env, 1, seed=0, max_steps=20, use_action_masks=False)
        self.assertIn(1, taken)

    def test_each_part_of_a_multi_discrete_choice_is_held_to_its_mask(self):
        def policy(x):
            return tf.constant([[1, 2]]), tf.zeros(1), tf.zeros(1)

        space = spaces.MultiDiscrete([2, 3])
        self.assertEqual(Collector(pay(1, space, [0, 1, 0, 0, 1]), policy).act().rewards, 3)
        with self.assertRaisesRegex(ValueError, r"chose \[1, 2\]"):
            Collector(pay(1, space, [0, 1, 1, 1, 0]), policy).act()

    def test_one_that_obeys_by_itself_works(self):
        collector = Collector(pay(5, TWO, [False, True]), self.callable_with((-99.0, 0.0)))
        self.assertEqual(collector.episodes().rewards.sum(), 5)


class ActingAgreesWithScoringTest(Quiet):
    @parameterized.named_parameters(
        ("bare", lambda x: tfd.Deterministic(tf.tanh(x))),
        ("vector", lambda x: tfd.VectorDeterministic(tf.tanh(x))),
        ("bent", lambda x: tfb.Tanh()(tfd.Independent(tfd.Deterministic(x), 1))),
    )
    @pytest.mark.slow
    def test_a_point_has_probability_1(self, make):
        policy = Own(lambda w, x: make(w + 0.3 * x))
        result = Collector(pay(10), policy, seed=0).episodes()
        self.assertEqual(result.engine, "onnxruntime")
        self.assertAlmostEqual(result.rewards.sum(), np.tanh(0.3 * np.arange(10)).sum(), 5)
        for scores in (result.log_probs, result.batch.log_probs, result.entropies):
            np.testing.assert_array_equal(scores, 0)

    def test_another_value_than_the_point_has_probability_0(self):
        policy = Own(lambda w, x: tfd.Deterministic(w + x))
        np.testing.assert_array_equal(policy.log_prob([[1.0]] * 2, [[1.0], [1.01]]), [0, -np.inf])

    @parameterized.named_parameters(
        (
            "points",
            lambda w, x: mixture([0.25, 0.75], tfd.Deterministic(tf.tanh([0, 1] + w + x / 9))),
        ),
        (
            "uniforms",
            lambda w, x: mixture([0.25, 0.75], tfd.Uniform([-1, 0.75] + 0 * x, [0, 1.75])),
        ),
        (
            "scaled_coin",
            lambda w, x: tfb.Scale(2.0)(tfd.Bernoulli(probs=0.75 + 0 * x, dtype=tf.float32)),
        ),
    )
    @pytest.mark.slow
    def test_a_choice_between_two_places_has_its_own_probability(self, make):
        batch = Collector(pay(8), Own(make), seed=0).episodes(3).batch
        expected = np.where(batch.packed.actions.ravel() > 0.7, 0.75, 0.25)
        np.testing.assert_allclose(np.exp(batch.packed.log_probs), expected, rtol=1e-5)
