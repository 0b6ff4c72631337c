"""What rollgrad assumes of the inside of Keras's optimisers and variables."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import optimizers as keras_optimizers

from rollgrad._tensorflow import optimizers


def weights(*names):
    return [keras.Variable([1.0], name=name) for name in names]


def step(optimizer, variables):
    optimizer.apply([optimizer.scale_loss(tf.constant([0.5])) for _ in variables], variables)


class OptimizersTest(parameterized.TestCase):
    @parameterized.parameters(
        [lambda: keras_optimizers.SGD(0.1, momentum=0.9)],
        [lambda: keras_optimizers.Nadam(0.1)],
        [lambda: keras_optimizers.LossScaleOptimizer(keras_optimizers.RMSprop(0.1), 4.0, 1)],
    )
    def test_a_variable_that_stays_steps_as_if_nothing_had_been_rebuilt(self, make):
        rebuilt, untouched = make(), make()
        dropped, kept, added, twin = weights("dropped", "kept", "added", "twin")
        step(rebuilt, [dropped, kept])
        step(untouched, [twin])
        before = rebuilt.variables
        optimizers.build_again(rebuilt, [kept, added])
        step(rebuilt, [kept, added])
        step(untouched, [twin])
        np.testing.assert_array_equal(kept, twin)
        self.assertEqual(list(map(id, optimizers.built_for(rebuilt))), [id(kept), id(added)])
        self.assertLen(rebuilt.variables, len(before))
        gone = set(map(id, before)) - set(map(id, rebuilt.variables))
        self.assertContainsSubset(gone, map(id, optimizers.retired()))

    def test_the_average_of_a_variable_that_joins_starts_at_its_value(self):
        optimizer, (first, late) = keras_optimizers.SGD(0.0, use_ema=True), weights("a", "b")
        step(optimizer, [first])
        optimizers.build_again(optimizer, [first, late])
        step(optimizer, [first, late])
        optimizer.finalize_variable_values([first, late])
        np.testing.assert_allclose(late, [1.0], rtol=1e-6)

    def test_a_weight_that_was_made_frozen_can_get_a_gradient(self):
        weight = keras.Variable(3.0, trainable=False)
        weight.trainable = True
        optimizers.let_tapes_watch(weight)
        with tf.GradientTape() as tape:
            square = weight * weight
        self.assertEqual(tape.gradient(square, weight), 6)

    def test_a_traced_step_asks_a_python_rate_each_time(self):
        rate, (weight,) = [0.5], weights("a")
        optimizer = keras_optimizers.SGD(lambda: rate[0])
        optimizer.build([weight])

        @tf.function
        def traced():
            with optimizers.asking_python(optimizer):
                step(optimizer, [weight])

        traced()
        rate[0] = 1.0
        traced()
        self.assertTrue(optimizers.has_python_rate(optimizer))
        np.testing.assert_array_equal(weight, [0.25])
