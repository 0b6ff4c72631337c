"""No operation acts otherwise on another engine, or in an export, than in the eager policy."""

import warnings

import hypothesis
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces
from hypothesis import strategies as st

from rollgrad import batch_env, evaluation, native_envs, training
from rollgrad._onnx import onnx_engine, onnx_models, onnx_operations
from rollgrad._tensorflow import graphs
from rollgrad.trajectory_collector import Collector
from tests.own_policies import tfb, tfd
from tests.policies import operations
from tests.policies.operations import LARGE, NOT_FINITE, ORDINARY, real
from tests.tiny import Own, pay

STEPS = np.arange(10, dtype=np.float32)[:, None]


def started(model):
    return onnx_engine.Model(model.SerializeToString(), (), (), {}, ()).start([])


def on_onnx(cases, x, n):
    graph = graphs.Graph(lambda x, n: [each(x, n) for each in cases], graphs.any_rows((x, n)))
    model = onnx_models.convert(graph, ["x", "n"], [f"y{i}" for i in range(len(cases))])
    return started(model).run(None, {"x": x, "n": n})


class ExportingCase(parameterized.TestCase):
    def exported(self, policy, env):
        path = f"{self.create_tempdir().full_path}/policy.onnx"
        training.export_policy(policy, path, env)
        session = onnxruntime.InferenceSession(path)
        return lambda observations, **state: session.run(
            None, {"observation": observations, **state}
        )


@pytest.mark.any_version
class ListTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("any_value", operations.FOR_ANY_VALUE, ORDINARY + LARGE + NOT_FINITE, 1e-30),
        ("numbers", operations.FOR_NUMBERS, ORDINARY + LARGE, 1e-5),
        ("ordinary_numbers", operations.FOR_ORDINARY_NUMBERS, ORDINARY, 1e-5),
    )
    @pytest.mark.slow
    def test_each_listed_operation_gives_what_tensorflow_does(self, cases, values, least):
        x, n = operations.inputs_from(values)
        # In pieces, since tf2onnx's time grows with the square of a graph's size.
        pieces = (list(cases.values())[start : start + 12] for start in range(0, len(cases), 12))
        results = [found for piece in pieces for found in on_onnx(piece, x, n)]
        for (name, case), found in zip(cases.items(), results, strict=True):
            expected = case(tf.constant(x), tf.constant(n)).numpy()
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(found, expected, 1e-4, least, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(found, expected, name, strict=True)

    @pytest.mark.slow
    def test_each_listed_operation_has_a_case(self):
        groups = operations.FOR_ANY_VALUE, operations.FOR_NUMBERS, operations.FOR_ORDINARY_NUMBERS
        graph = graphs.Graph(
            lambda x, n: [case(x, n) for group in groups for case in group.values()],
            graphs.any_rows(operations.inputs_from([0.0])),
        )
        self.assertEmpty(onnx_operations.LISTED - graph.operations)

    @parameterized.parameters(
        (lambda x, n: tf.gather(x, n, axis=1),),
        (lambda x, n: tf.gather_nd(x, n[:, :2]),),
        (lambda x, n: 5 // (n + 1),),
        (lambda x, n: 5 % (n + 1),),
    )
    def test_an_index_or_a_divisor_that_tensorflow_refuses_is_refused(self, case):
        x, n = np.ones((1, 4), np.float32), np.full((1, 4), -1, np.int32)
        with self.assertRaises(tf.errors.InvalidArgumentError):
            case(tf.constant(x), tf.constant(n))
        with self.assertRaisesRegex(Exception, "out of|invalid index"):
            on_onnx([case], x, n)

    def test_an_operation_that_converts_but_is_not_listed_stays_out(self):
        with self.assertRaisesRegex(onnx_models.ConversionError, "UnsortedSegmentMax"):
            on_onnx(
                [lambda x, n: tf.math.unsorted_segment_max(x, n, 3)], *operations.inputs_from([0.0])
            )


def whole(x):
    return tf.cast(x, tf.int32)


class PolicyTest(ExportingCase):
    def setUp(self):
        super().setUp()
        self.enter_context(warnings.catch_warnings(action="error", category=RuntimeWarning))

    def assert_acts(self, policy, expected, action_space=None):
        env = pay(10, action_space)
        found = evaluation.evaluate_policy(policy, env, 1).mean
        self.assertAlmostEqual(found, sum(expected), 4)
        np.testing.assert_allclose(self.exported(policy, env)(STEPS)[0].ravel(), expected, 1e-6)
        self.assertEqual(Collector(env, policy, seed=0).episodes().engine, "onnxruntime")

    @pytest.mark.slow
    def test_a_nan_in_an_unchosen_logit_frees_no_forbidden_action(self):
        def make(w, x):
            logits = tf.concat([1 + tf.math.log(5 - x), 0 * x], 1)
            return tfd.Categorical(w + tf.where(tf.concat([x < 5, x == x], 1), logits, -1e9))

        self.assert_acts(Own(make), [0] * 5 + [1] * 5, spaces.Discrete(2))

    @parameterized.named_parameters(
        (
            "infinity_in_an_unchosen_branch",
            lambda x: tf.where(x == 7, 1.0, 1 / (x - 7)),
            [1 / (t - 7) if t != 7 else 1 for t in range(10)],
        ),
        (
            "one_hot_of_minus_one",
            lambda x: tf.reduce_sum(tf.one_hot(tf.where(x[:, 0] == 7, -1, 0), 3), 1, keepdims=True),
            [t != 7 for t in range(10)],
        ),
        ("remainder", lambda x: real((5 - whole(x)) % 3), [2, 1, 0, 2, 1, 0, 2, 1, 0, 2]),
        ("quotient", lambda x: real((5 - whole(x)) // 3), [1, 1, 1, 0, 0, 0, -1, -1, -1, -2]),
        ("log1p", lambda x: tf.math.log1p(tf.abs(x)), np.log(1 + np.arange(10))),
    )
    @pytest.mark.slow
    def test_a_mean_is_that_of_the_eager_policy(self, mean, expected):
        self.assert_acts(Own(lambda w, x: tfd.Normal(w + mean(x), 1.0)), expected)

    def test_a_state_of_flags_is_exported(self):
        class Seen(tf.Module):
            def initial_state(self, n_rows):
                return tf.zeros((n_rows, 1), tf.bool), tf.ones((n_rows, 1), tf.bool)

            def get_dist_and_state(self, x, state):
                seen, is_first = state
                mean = real(seen) + 10 * real(is_first)
                return tfd.Normal(mean, 1.0), (seen | (x > 0), is_first & False)

        act, state, found = self.exported(Seen(), pay(4)), np.zeros((2, 1, 1), bool), []
        for observation in STEPS[:4]:
            action, *state = act(observation[None], state_0=state[0], state_1=state[1])
            found.append(action.item())
        self.assertEqual(found, [10, 0, 1, 1])

    @pytest.mark.slow
    def test_a_full_covariance_is_exported(self):
        policy = Own(
            lambda w, x: tfd.MultivariateNormalTriL(w[:2] + x, tfb.FillScaleTriL()(w[2:] + x)),
            w=(1.0, 2.0, 0.0, 0.0, 0.0),
        )
        act = self.exported(policy, pay(1, spaces.Box(-9, 9, (2,))))
        np.testing.assert_array_equal(act(STEPS[:2])[0], [[1, 2], [2, 3]])

    @pytest.mark.slow
    def test_an_engine_that_differs_on_a_visited_row_is_left(self):
        # tf2onnx takes this for a thresholded ReLU, which is 0 where the product is NaN.
        def mean(x):
            at_seven = tf.where(x == 7, -np.inf, x)
            return real(tf.math.is_nan(real(at_seven > 1) * at_seven))

        policy = Own(lambda w, x: tfd.Normal(w + mean(x), 1.0))
        with self.assertWarnsRegex(RuntimeWarning, "other outputs than TensorFlow"):
            self.assertEqual(evaluation.evaluate_policy(policy, pay(10), 1).mean, 1)
        self.assertEqual(Collector(pay(10), policy).episodes().engine, "tensorflow")


SHOWN = np.float32([[-7, 7, 7, 0], [0, 0, -1, -1], [2.5, -2.5, 1e6, -1e6], [-3, 5, 0.5, 5]])


class Showing(native_envs.NativeEnv):
    """Shows the rows of `SHOWN` in turn."""

    observation_space, action_space = spaces.Box(-1e9, 1e9, (4,)), spaces.Box(-1e30, 1e30, (24,))
    max_episode_steps = len(SHOWN)

    def reset(self, generator):
        return [0.0]

    def observe(self, states):
        return tf.gather(SHOWN, whole(states[:, 0]) % len(SHOWN))

    def step(self, states, actions, noise):
        return states + 1, 0 * states[:, 0], states[:, 0] < 0


# From `[rows, 4]` reals to others. All are exact, so that no rounding can tip a later comparison.
LINKS = {
    "negate": lambda x: 1 - x,
    "remainder": lambda x: real(whole(x) % -3),
    "quotient": lambda x: real(whole(x) // 2),
    "real_remainder": lambda x: x % 2,
    "round": tf.round,
    "sign": tf.sign,
    "relu": tf.nn.relu,
    "clip": lambda x: tf.clip_by_value(x, -2, 3),
    "one_hot": lambda x: tf.one_hot(whole(x[:, 0]), 4),
    "best": lambda x: tf.one_hot(tf.argmax(x, 1), 4) - tf.one_hot(tf.argmin(x, 1), 4),
    "sort": lambda x: tf.sort(x, 1),
    "order": lambda x: real(tf.argsort(x, 1, stable=True)),
    "largest": lambda x: tf.maximum(x, tf.reduce_max(x[:, 1:], 1, keepdims=True)),
    "roll": lambda x: tf.roll(x, 1, 1),
    "pick": lambda x: tf.gather(x, whole(x) % 4, batch_dims=1),
    "unchosen_nan": lambda x: tf.where(x >= 0, x + 0 * tf.sqrt(x), -2.0),
    "unchosen_infinity": lambda x: tf.where(x == 0, 3.0, x * tf.sign(1 / x) + 0 * (1 / x)),
    "triangle": lambda x: tf.reshape(
        tf.linalg.band_part(tf.add(operations.square(x), [[0, np.inf], [0, 0]]), -1, 0), (-1, 4)
    ),
    "unlisted": lambda x: tf.math.nextafter(x, x),
}
chains = st.lists(
    st.lists(st.sampled_from(list(LINKS)), min_size=1, max_size=4), min_size=6, max_size=6
)


class PropertyTest(ExportingCase):
    @hypothesis.settings(max_examples=3)
    @hypothesis.given(chains)
    @hypothesis.example([[name for name in LINKS if name != "unlisted"][i::6] for i in range(6)])
    @pytest.mark.slow
    def test_each_engine_acts_as_the_eager_policy_or_is_left_with_a_word(self, chains):
        def through(chain, x):
            for name in chain:
                x = LINKS[name](x)
            return x

        policy = Own(
            lambda w, x: tfd.Normal(w + tf.concat([through(c, x) for c in chains], 1), 1.0)
        )
        expected = policy.get_dist(tf.constant(SHOWN)).mean()
        is_listed = not any("unlisted" in chain for chain in chains)
        env = batch_env.make_batch_env(Showing, backend="tensorflow")
        with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as seen:
            for actor in ("graph", "xla"):
                batch = Collector(env, policy, actor=actor, deterministic=True).act()
                np.testing.assert_array_equal(batch.packed.actions, expected)
        self.assertLen([each for each in seen if each.category is RuntimeWarning], not is_listed)
        if is_listed:
            np.testing.assert_array_equal(self.exported(policy, env)(SHOWN)[0], expected)
        else:
            with self.assertRaisesRegex(ValueError, "NextAfter"):
                self.exported(policy, env)
