"""However an update's steps are laid out and compiled, they are the steps of a plain loop."""

import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, learners, param_utils, policies
from rollgrad._support import global_random
from rollgrad.learners import _minibatch_update, _update_graph
from rollgrad.trajectory_collector import Collector
from tests.native_envs.native_envs_test import make
from tests.tiny import tfd
from tests.trajectory_collector.compiled_test import Drift, LearnedStart


def policy_loss(sample):
    return -tf.reduce_mean(sample.log_probs * sample.rewards), {"entropy": sample.entropies[0]}


def critic_loss(sample):
    return tf.reduce_mean(tf.square(sample.values - sample.rewards)), {"value": sample.values[0]}


def with_values(sample):
    return policy_loss(sample)[0] + tf.reduce_mean(sample.values * sample.log_probs), {}


def stopping(sample):
    return policy_loss(sample)[0], {"stop": sample.entropies[0] > 99}


def segments(policy, n_slots=2, n_steps=8):
    collector = Collector(make(Drift, n_slots), policy, seed=0, actor="taped")
    return [collector.segments(n_steps).batch for _ in range(2)]


def new_policy(**options):
    global_random.seed(0)
    return policies.make_policy(make(Drift), hidden_sizes=(3,), **options)


def by_hand(policy, critic, parts):
    """Takes the same steps with nothing but tapes and Keras's Adam. Returns the mean loss."""
    optimizer, own = keras.optimizers.Adam(0.01), [*policy.trainable_variables]
    own += critic.trainable_variables
    for of_one_update in parts:
        losses = []
        for part in of_one_update:
            rewards = part.batch.packed.rewards[part.rows]
            with tf.GradientTape() as tape:
                loss = -tf.reduce_mean(part.score(policy)[0] * rewards)
                loss += tf.reduce_mean(tf.square(critic.values(part) - rewards))
            optimizer.apply(tape.gradient(loss, own), own)
            losses.append(loss)
    return np.mean(losses)


def weights_of(*networks):
    return np.concatenate([param_utils.get_flat_params(each) for each in networks])


class Passes(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(warnings.catch_warnings(action="error", category=RuntimeWarning))

    def graph_of(self, update):
        (graph,) = update._graphs.values()
        return graph


@pytest.mark.slow
class SameStepsTest(Passes):
    @parameterized.named_parameters(
        ("plain", new_policy, {"size": 8, "epochs": 2}, False),
        ("xla", new_policy, {"size": 8, "epochs": 6}, True),
        ("two_sizes", new_policy, {"size": 5, "epochs": 4}, True),
        ("plain_scan", LearnedStart, {"size": 12}, False),
        ("xla_scan", LearnedStart, {"size": 8, "epochs": 2}, True),
        (
            "lstm",
            lambda: new_policy(recurrent="lstm", recurrent_size=2),
            {"size": 12, "epochs": 3},
            True,
        ),
    )
    def test_side_by_side_they_are_those_of_one_adam_on_both(self, make_policy, split, is_xla):
        policy = make_policy()
        batches = segments(policy, n_slots=3)
        critic = learners.Critic(policy, batches[0].spec, seed=0)
        for batch in batches:
            critic.estimate(batch, 1.0, 1.0)  # A recurrent one notes its state at the cuts.
        generator = np.random.default_rng(0)
        parts = [
            learners.minibatches(x, policy, critic, generator=generator, **split) for x in batches
        ]
        networks = policy, critic.network
        starts = list(map(param_utils.get_flat_params, networks))
        loss, expected = by_hand(policy, critic, parts), weights_of(*networks)
        for network, start in zip(networks, starts, strict=True):
            param_utils.set_flat_params(network, start)

        descent = learners.Descent(policy, critic, learning_rate=0.01)
        update = learners.MinibatchUpdate(descent, policy_loss, critic_loss, is_pure=True)
        for own in parts:
            metrics = update(own, rewards=own[0].batch.packed.rewards)
        graph = self.graph_of(update)  # One serves both records.
        self.assertEqual([each._jit_compile for each in graph.parts], [is_xla] * 2)
        np.testing.assert_allclose(weights_of(*networks), expected, atol=1e-4)
        self.assertAlmostEqual(metrics["loss"], loss, places=3)
        self.assertEqual(list(metrics), ["loss", "gradient_norm", "value", "entropy", "n_updates"])
        self.assertEqual(int(descent.optimizer.iterations), sum(map(len, parts)))

    def test_a_critic_that_xla_refuses_leaves_the_policy_with_its_steps_taken_once(self):
        def in_python(sample):
            scale = tf.numpy_function(lambda: np.float32(1), [], tf.float32)
            return tf.reshape(scale, ()) * critic_loss(sample)[0], {}

        policy = new_policy()
        batch = segments(policy)[0]
        descent = learners.Descent(policy, learners.Critic(policy, batch.spec))
        update = learners.MinibatchUpdate(descent, policy_loss, in_python, is_pure=True)
        with self.assertWarnsRegex(RuntimeWarning, "XLA cannot compile it"):
            update(learners.minibatches(batch, epochs=16), rewards=batch.packed.rewards)
        self.assertEqual(int(descent.optimizer.iterations), 16)

    def test_an_entropy_that_the_loss_ignores_cannot_spoil_a_recurrent_gradient(self):
        class Steep(tfd.Normal):
            def _entropy(self):
                return tf.sqrt(0 * self.loc)  # Its slope is infinite.

        class Own(LearnedStart):
            def get_dist_and_state(self, features, state):
                dist, state = super().get_dist_and_state(features, state)
                return Steep(dist.mean(), 1.0), state

        policy = Own()
        batch = segments(policy)[1]
        update = learners.MinibatchUpdate(learners.Descent(policy), policy_loss)
        metrics = update(learners.minibatches(batch), rewards=batch.packed.rewards)
        self.assertEqual((metrics["entropy"], len(update._graphs)), (0, 1))
        self.assertTrue(np.isfinite(weights_of(policy)).all())

    def test_what_a_recurrent_policys_layers_add_to_the_loss_counts(self):
        penalty = {"activity_regularizer": keras.regularizers.L2(1.0)}
        bias = {"kernel_initializer": "zeros", "bias_initializer": "ones"}
        policy = new_policy(recurrent="gru", recurrent_size=2, layer_arguments=penalty | bias)
        update = learners.MinibatchUpdate(
            learners.Descent(policy), lambda sample: (0 * sample.log_probs[0], {})
        )
        # Each row has two outputs of 1.
        self.assertAlmostEqual(update(learners.minibatches(segments(policy)[1]))["loss"], 2)
        self.assertLen(update._graphs, 1)


@pytest.mark.slow
class TogetherTest(Passes):
    def steps(self, arrange, is_one_graph):
        policy = new_policy()
        batch = segments(policy)[0]
        options = {"loss": policy_loss, "network": None, "optimizer": "adam", "change": {}}
        options |= arrange(policy, lambda: critic)
        critic = learners.Critic(policy, batch.spec, options["network"], seed=0)
        descent = learners.Descent(policy, critic, optimizer=options["optimizer"])
        vars(descent.optimizer).update(options["change"])
        update = learners.MinibatchUpdate(descent, options["loss"], critic_loss)
        with mock.patch.object(_minibatch_update, "_MOST_BYTES_COPIED", 2**20 * is_one_graph):
            update(learners.minibatches(batch, epochs=3), rewards=batch.packed.rewards)
        return update, weights_of(policy, critic.network)

    @parameterized.named_parameters(
        ("the_loss_reads_values", lambda *_: {"loss": with_values}),
        ("it_can_stop", lambda *_: {"loss": stopping}),
        ("an_optimiser_object", lambda *_: {"optimizer": keras.optimizers.Adam()}),
        ("one_norm_for_both", lambda *_: {"change": {"global_clipnorm": 0.01}}),
        (
            "a_shared_layer",
            lambda policy, _: {
                "network": keras.Sequential([policy.hidden_layers[0], keras.layers.Dense(1)])
            },
        ),
        (
            "the_loss_calls_the_critic",
            lambda _, critic: {
                "loss": lambda s: (
                    tf.reduce_mean(critic().network(s.features)[:, 0] * s.log_probs),
                    {},
                )
            },
        ),
    )
    def test_networks_that_need_each_other_take_their_steps_together(self, arrange):
        (update, found), (_, expected) = (self.steps(arrange, each) for each in (True, False))
        self.assertLen(self.graph_of(update).parts, 1)
        np.testing.assert_allclose(found, expected, atol=1e-6)

    def test_ppos_networks_are_apart_under_an_extra_loss_of_the_policy_alone(self):
        policy = new_policy()
        extra_loss = lambda s: tf.reduce_mean(policy.get_dist(s.features).mean())  # noqa: E731
        learner = learners.PPO(policy, epochs=1, extra_loss=extra_loss)
        learner.update(segments(policy)[0], learners.Context())
        self.assertIsInstance(graph := self.graph_of(learner._update), _update_graph.UpdateGraph)
        self.assertLen(graph.parts, 2)

    def test_a_metric_that_both_losses_give_is_refused(self):
        policy = new_policy()
        batch = segments(policy)[0]
        descent = learners.Descent(policy, learners.Critic(policy, batch.spec))
        update = learners.MinibatchUpdate(descent, policy_loss, policy_loss)
        with self.assertRaisesRegex(ValueError, "different names.*entropy"):
            update(learners.minibatches(batch), rewards=batch.packed.rewards)
        self.assertEqual(int(descent.optimizer.iterations), 0)


class SlotsTest(parameterized.TestCase):
    @parameterized.parameters((4, 16, [16] * 2), (3, 16, [16, 8]), (1, 4, None))
    def test_a_recurrent_minibatch_holds_whole_slots_if_there_are_enough(
        self, n_slots, size, sizes
    ):
        policy = LearnedStart()
        batch = (
            Collector(
                batch_env.make_batch_env(Drift, n_slots, backend="tensorflow"),
                policy,
                seed=0,
                actor="taped",
                max_steps=3,
            )
            .segments(8)
            .batch
        )
        parts = learners.minibatches(batch, policy, size=size, generator=np.random.default_rng(0))
        self.assertCountEqual(np.concatenate([x.rows for x in parts]), range(8 * n_slots))
        self.assertLen(parts, 2)
        if sizes:
            self.assertEqual(list(map(len, parts)), sizes)
            self.assertEmpty(
                set(batch.slots[parts[0].columns]) & set(batch.slots[parts[1].columns])
            )
