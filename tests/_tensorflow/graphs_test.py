import pickle

import keras
import tensorflow as tf
from absl.testing import absltest

from rollgrad._tensorflow import graphs, substitution

SCALAR = tf.TensorSpec((), tf.float32)


class GraphsTest(absltest.TestCase):
    def test_a_call_is_on_the_tape(self):
        graph, x = graphs.Graph(lambda x: x**3, (SCALAR,)), tf.constant(2.0)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = graph(x)
        self.assertEqual((float(y), float(tape.gradient(y, x))), (8, 12))

    def test_a_pickled_graph_brings_the_functions_of_its_loop(self):
        def powers(x):
            return tf.while_loop(lambda y: y < 100, lambda y: (y * x,), (x,))[0]

        copy = pickle.loads(pickle.dumps(graphs.Graph(powers, (SCALAR,))))
        self.assertEqual(float(copy.flat([3.0])[0]), 243)

    def test_the_digest_tells_custom_gradients_apart(self):
        def digests(factor):
            scaled = tf.custom_gradient(lambda x: (tf.identity(x), lambda up: factor * up))
            graph = graphs.Graph(scaled, (SCALAR,))
            return graph.forward_digest, graph.digest

        first, same, other = map(digests, (1.0, 1.0, 2.0))
        self.assertEqual(first, same)
        self.assertEqual([x == y for x, y in zip(first, other, strict=True)], [True, False])

    def test_variables_and_captured_tensors_read_as_the_values_given(self):
        sources = keras.Variable(1.0), tf.Variable(1.0), tf.constant(1.0)

        def total(values):
            with substitution.tracing_with(sources, values):
                return tf.add_n([tf.identity(tf.convert_to_tensor(each)) for each in sources])

        self.assertEqual(float(graphs.Graph(total, ([SCALAR] * 3,))([1.0, 20.0, 300.0])), 321)
