"""Several critics in one update take the steps of a plain loop."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import learners, param_utils
from rollgrad.learners import _minibatch_update
from tests.learners.passes_test import new_policy, policy_loss, segments

MOST_NORM = 0.1


def values_loss(values, rewards):
    return tf.reduce_mean((values["near"] - rewards) ** 2 + (values["far"] - 50 * rewards) ** 2)


def critics_loss(sample):
    return values_loss(sample.values, sample.rewards), {}


def by_hand(policy, critics, parts):
    optimizer = keras.optimizers.SGD(0.1)
    groups = [each.trainable_variables for each in (policy, *critics.values())]
    for part in parts:
        rewards = part.batch.packed.rewards[part.rows]
        with tf.GradientTape() as tape:
            loss = values_loss({name: x.values(part) for name, x in critics.items()}, rewards)
            loss -= tf.reduce_mean(part.score(policy)[0] * rewards)
        clipped = [tf.clip_by_global_norm(x, MOST_NORM)[0] for x in tape.gradient(loss, groups)]
        optimizer.apply(tf.nest.flatten(clipped), tf.nest.flatten(groups))


@pytest.mark.slow
class CriticsTest(parameterized.TestCase):
    def trained(self, recurrent, update):
        policy = new_policy()
        batches = segments(policy)
        likes = {"near": policy, "far": new_policy(recurrent=recurrent)}
        critics = {
            name: learners.Critic(like, batches[0].spec, seed=len(name))
            for name, like in likes.items()
        }
        for batch in batches:
            critics["far"].estimate(batch.with_rewards(50 * batch.rewards), 0.9, 0.9)
        generator = np.random.default_rng(0)
        parts = learners.minibatches(batch, policy, critics, size=8, epochs=2, generator=generator)
        update(policy, critics, parts)
        networks = policy, *(each.network for each in critics.values())
        return np.concatenate([param_utils.get_flat_params(each) for each in networks])

    @parameterized.product(recurrent=(None, "gru"), way=("apart", "together", "step by step"))
    def test_each_is_clipped_by_itself_and_read_by_its_name(self, recurrent, way):
        def update(policy, critics, parts):
            options = {"optimizer": "sgd", "learning_rate": 0.1, "max_gradient_norm": MOST_NORM}
            losses = [policy_loss, critics_loss]
            if way == "together":
                losses = [lambda x: (policy_loss(x)[0] + critics_loss(x)[0], {})]
            passes = learners.MinibatchUpdate(learners.Descent(policy, critics, **options), *losses)
            most = 0 if way == "step by step" else 2**26
            with mock.patch.object(_minibatch_update, "_MOST_BYTES_COPIED", most):
                passes(parts, rewards=parts[0].batch.packed.rewards)

        found, expected = (self.trained(recurrent, each) for each in (update, by_hand))
        np.testing.assert_allclose(found, expected, atol=1e-5)

    def test_a_layer_that_two_share_is_trained_once(self):
        policy, body = new_policy(), keras.layers.Dense(2)
        spec = segments(policy)[0].spec
        critics = {
            name: learners.Critic(policy, spec, keras.Sequential([body, keras.layers.Dense(1)]))
            for name in "ab"
        }
        self.assertLen(learners.Descent(None, critics).trained, 6)

    def test_a_dict_of_anything_else_is_refused(self):
        with self.assertRaisesRegex(TypeError, "a Critic, or a dict of some"):
            learners.Descent(new_policy(), {"cost": keras.layers.Dense(1)})
