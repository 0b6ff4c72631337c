import keras
import numpy as np
from absl.testing import absltest

from rollgrad._tensorflow import keras_layers


class Pair(keras.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = keras.layers.Dense(1), keras.layers.Dense(1)
        self.scale = self.add_weight((), "ones")
        self.count = self.add_weight((), "zeros", trainable=False)

    def call(self, inputs):
        return self.scale * self.second(self.first(inputs))


class KerasLayersTest(absltest.TestCase):
    def test_inner_layers_come_in_the_order_that_stored_policies_count_them_in(self):
        outer = keras.Layer()
        outer.pair, outer.last = Pair(), keras.layers.Dense(1)
        expected = [outer.pair, outer.pair.second, outer.pair.first, outer.last]
        self.assertEqual(keras_layers.inside(outer), expected)

    def test_a_frozen_weight_stays_among_its_own_and_its_layers_do_not_come_in(self):
        pair = Pair()
        pair(np.ones((1, 1)))
        pair.scale.trainable = False
        self.assertEqual(list(map(id, keras_layers.own_trainable_weights(pair))), [id(pair.scale)])

    def test_the_named_attributes_are_those_that_keras_has(self):
        inputs = keras.Input((1,))
        model = keras.Model(inputs, Pair()(inputs))
        model(np.ones((1, 1)))
        names = {name for layer in (model, *model.layers) for name in vars(layer)}
        self.assertContainsSubset(keras_layers.VOLATILE, names)
        for start in keras_layers.BOOKKEEPING:
            self.assertTrue(any(name.startswith(start) for name in names), start)
