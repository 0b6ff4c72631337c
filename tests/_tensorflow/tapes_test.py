import tensorflow as tf
from absl.testing import parameterized

from rollgrad._tensorflow import tapes


class TapesTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_an_operation_has_the_gradient_that_it_is_given(self, in_graph):
        def gradient(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                (y,) = tapes.with_gradient([x], lambda v: [v[0] * v[0]], lambda _, up: [7 * up[0]])
            return y, tape.gradient(y, x)

        found = (tf.function(gradient, autograph=False) if in_graph else gradient)(tf.constant(3.0))
        self.assertEqual(list(map(float, found)), [9, 7])

    def test_it_sees_what_an_open_tape_watches(self):
        watched, other = tf.constant(1.0), tf.constant(2.0)
        self.assertFalse(tapes.any_is_open())
        with tf.GradientTape() as tape:
            tape.watch(watched)
            self.assertTrue(tapes.any_is_open())
            self.assertEqual([tapes.any_watches(x) for x in (2 * watched, other)], [True, False])
            with tapes.paused():
                hidden = 2 * watched
        self.assertIsNone(tape.gradient(hidden, watched))

    def test_a_tape_works_eagerly_while_a_graph_is_traced(self):
        weight, found = tf.Variable(3.0), []

        def traced():
            with tapes.eagerly():
                with tf.GradientTape() as tape:
                    square = weight * weight
                found.append(float(tape.gradient(square, weight)))

        tf.function(traced, autograph=False).get_concrete_function()
        self.assertEqual(found, [6])
