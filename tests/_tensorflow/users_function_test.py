import numpy as np
import tensorflow as tf
from absl.testing import absltest

from rollgrad._tensorflow import users_function


class UsersFunctionTest(absltest.TestCase):
    def test_it_knows_whether_xla_will_compile_it(self):
        found = []
        for jit_compile in (False, True):
            note = tf.function(
                lambda: found.append(users_function.is_under_xla()),
                autograph=False,
                jit_compile=jit_compile,
            )
            note.get_concrete_function()
        self.assertEqual(found, [False, True])

    def test_a_value_is_read_before_each_call_also_inside_a_loop_and_another_function(self):
        box, specs = [np.float32(1)], [tf.TensorSpec((), tf.float32)]

        def body(total):
            return (total + users_function.read_at_each_call(lambda: box, specs)[0],)

        def thrice():
            return tf.while_loop(lambda _: True, body, (0.0,), maximum_iterations=3)[0]

        inner = tf.function(thrice, autograph=False)
        outer = tf.function(lambda: 2 * inner(), autograph=False)
        self.assertEqual((float(inner()), float(outer())), (3, 6))
        box[0] = np.float32(5)
        self.assertEqual((float(inner()), float(outer())), (15, 30))
