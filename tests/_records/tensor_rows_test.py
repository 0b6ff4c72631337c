"""A record's `pad` and `pack` keep a tensor's gradient."""

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env
from rollgrad.trajectory_collector import Collector
from tests.envs import Pay
from tests.tiny import plain

eagerly_and_in_a_graph = parameterized.parameters(lambda function: function, tf.function)


class TensorRowsTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.policy = plain()
        cls.collector = Collector(batch_env.BatchEnv([Pay(1), Pay(2)]), cls.policy, seed=0)
        cls.batch = cls.collector.act()

    def test_packed_log_probs_have_the_scores_gradient(self):
        with tf.GradientTape() as tape:
            result = self.collector.episodes()
            total = tf.reduce_sum(result.batch.pack(result.log_probs))
        expected = result.batch.actions.sum()
        np.testing.assert_allclose(tape.gradient(total, self.policy.w), [expected], rtol=1e-5)

    @eagerly_and_in_a_graph
    @pytest.mark.slow
    def test_each_row_gets_the_derivatives_of_its_place(self, wrap):
        rows, places = tf.Variable([[1.0], [2.0], [3.0]]), np.float32([[[1], [10]], [[7], [100]]])

        def derivatives():
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    padded = self.batch.pad({"x": rows})["x"]
                    total = tf.reduce_sum(self.batch.pack(places * padded**2))
                first = inner.gradient(total, rows)
            return padded, first, outer.gradient(first, rows)

        padded, first, second = wrap(derivatives)()
        np.testing.assert_array_equal(padded[..., 0], [[1, 2], [0, 3]])
        np.testing.assert_array_equal(first, [[2], [40], [600]])
        np.testing.assert_array_equal(second, [[2], [20], [200]])

    def test_a_keras_weight_is_a_tensor_too(self):
        batch = self.batch[0]
        with tf.GradientTape() as tape:
            total = 3 * tf.reduce_sum(batch.pad(self.policy.w))
        self.assertEqual(tape.gradient(total, self.policy.w), 3)

    def test_a_tensor_that_no_tape_follows_gives_an_array(self):
        packed = self.batch.pack(tf.constant([[1.0, 2.0], [9.0, 3.0]]))
        np.testing.assert_array_equal(packed[[2, 0]].numpy(), [3, 1])
