"""`scoring="workers"` on worker processes. `ray_cases.py` has it on Ray."""

import gc
import os
import pickle
import signal
from unittest import mock

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import strategies as st

from rollgrad import batch_env, learners, param_utils, policies, training, wrappers
from rollgrad._scoring import spread
from rollgrad._scoring.placement import Placement
from rollgrad._support import global_random
from rollgrad._workers.process_transport import ProcessChannel, ProcessTransport
from rollgrad._workers.transport import WorkerLost
from rollgrad.trajectory_collector import Collector, DriftError, score_trajectories
from tests import envs, own_policies
from tests.own_policies import tfd
from tests.trajectory_collector import fragments
from tests.trajectory_collector.spread import (
    Dense,
    assert_same_gradient,
    in_parent,
    loss_of,
    policy_of,
    taped,
)


def make(n_workers, env=envs.Pictures, n_envs=4, **options):
    return batch_env.make_batch_env(env, n_envs, backend="process", n_workers=n_workers, **options)


def kill_worker_of(env, slot):
    os.kill(env.env_method("evaluate", os.getpid, indices=slot)[0], signal.SIGKILL)


@pytest.mark.slow
class SpreadTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        # Shared, since each worker takes seconds to load TensorFlow.
        cls.env = cls.enterClassContext(make(2, max_restarts=9))
        cls.policy = policy_of("dense")

    def with_attribute(self, name, value):
        self.env.set_attr(name, value)
        self.addCleanup(self.env.set_attr, name, getattr(envs.Pictures, name))

    @parameterized.parameters("dense", "cnn", "recurrent")
    def test_the_gradient_equals_the_parents(self, kind):
        found, gradient = taped(self.env, policy_of(kind), "workers")
        expected, reference = in_parent(policy_of(kind))
        np.testing.assert_allclose(found, expected, atol=1e-5)
        assert_same_gradient(gradient(), reference())

    def test_so_it_does_with_masks_long_episodes_and_idle_workers(self):
        self.with_attribute("gives_masks", True)
        self.with_attribute("most_steps", 150)
        gradients = [
            taped(self.env, policy_of("recurrent"), scoring, 2, seed=1)[1]()
            for scoring in ("workers", "parent")
        ]
        assert_same_gradient(*gradients)

    def test_so_it_does_when_a_world_is_cut_short(self):
        with make(1, envs.LeavingAgents, 2) as env:
            policy = policies.make_policy(env)
            assert_same_gradient(
                *(taped(env, policy, each, 8)[1]() for each in ("workers", "parent"))
            )

    def test_one_persistent_tape_spans_collections_at_the_weights_that_scored(self):
        own = self.policy.trainable_variables

        def gradients(scoring):
            collector = Collector(self.env, self.policy, seed=0, scoring=scoring)
            with tf.GradientTape(persistent=True) as tape:
                first = collector.episodes(5)
                second = collector.episodes(6, weights=[-2 * each for each in own])
                losses = loss_of(first) + loss_of(second), loss_of(first, entropy_weight=0.0)
            self.policy.logits.bias.assign_add([1, 0, 0])
            found = [tape.gradient(loss, own) for loss in losses]
            self.policy.logits.bias.assign_sub([1, 0, 0])
            return found

        for found, expected in zip(gradients("workers"), gradients("parent"), strict=True):
            assert_same_gradient(found, expected)

    def test_a_worker_scores_without_keras_and_its_environments_may_still_import_it(self):
        taped(self.env, self.policy, "workers")[1]()
        modules, _ = self.env.batch_core.apply(0, envs.process_facts)[0]
        self.assertEqual({"tensorflow", "keras"} & set(modules), {"tensorflow"})

        def uses_keras():
            from tensorflow.keras.optimizers import SGD

            return type(SGD()).__name__

        self.assertEqual(self.env.env_method("evaluate", uses_keras, indices=0), ["SGD"])

    def test_a_second_derivative_is_refused_by_name(self):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = loss_of(Collector(self.env, self.policy, scoring="workers").episodes())
            length = tf.norm(inner.gradient(loss, self.policy.logits.kernel))
        with self.assertRaisesRegex(NotImplementedError, 'scoring="workers" .* second derivative'):
            outer.gradient(length, self.policy.logits.kernel)

    def test_observations_come_only_on_demand(self):
        self.with_attribute("most_steps", 400)
        collector, sizes = Collector(self.env, self.policy, scoring="workers"), []
        collector.episodes(8, seed=0)

        def receive(channel, original=ProcessChannel.receive):
            answer = original(channel)
            sizes.append(len(answer))
            return answer

        with mock.patch.object(ProcessChannel, "receive", receive):
            batch = collector.episodes(8, seed=0).batch
        # However many steps they took, the workers send 256 rows of features for the trace's check.
        sampled = 256 * np.zeros(envs.IMAGE_SPACE.shape, np.float32).nbytes
        self.assertBetween((sum(sizes) - sampled) / batch.n_steps, 20, 32)
        expected = collector.act(8, seed=0)
        for found in (batch, pickle.loads(pickle.dumps(batch)), batch[:]):
            fields = [(x.packed.columns(), x.final_observations) for x in (found, expected)]
            fragments.assert_close(*fields, atol=0)
        np.testing.assert_allclose(
            score_trajectories(self.policy, batch).log_probs, expected.log_probs, atol=1e-5
        )

    def test_workers_keep_what_is_held_up_to_a_limit(self):
        def n_kept():
            return self.env.batch_core.backend.run(lambda group: len(group.kept["records"]))

        gc.collect()  # What other tests' exceptions hold.
        collector = Collector(self.env, self.policy, scoring="workers")
        result, gradient = taped(self.env, self.policy, "workers")
        for _ in range(5):
            collector.episodes()
        self.assertEqual(n_kept(), [2, 2])
        with mock.patch.object(spread, "MOST_KEPT", 3):
            held = [collector.episodes() for _ in range(4)]
            for read in (gradient, lambda: result.batch.observations, held[0].batch.features):
                with self.assertRaisesRegex(ValueError, "dropped .* the latest 3 collections"):
                    read()
        self.assertEqual(n_kept(), [3, 3])
        self.assertLen(held[1].batch.final_observations, 4)

    def test_a_lost_worker_repeats_its_episodes_and_its_fragments(self):
        policy, own = policy_of("recurrent"), policy_of("recurrent").trainable_variables

        def gradients(env, scoring, disturb):
            whole = taped(env, policy, scoring)[1]
            collector = Collector(env, policy, seed=1, scoring=scoring)
            collector.segments(3)
            with tf.GradientTape() as tape:
                loss = loss_of(collector.segments(3)) + loss_of(collector.segments(2))
            disturb()
            return tape.gradient(loss, own), whole(), collector.segments(4).batch

        with self.assertWarnsRegex(RuntimeWarning, "worker 1 .* killed"):
            *found, last = gradients(self.env, "workers", lambda: kill_worker_of(self.env, 3))
        *expected, same = gradients(batch_env.make_batch_env(envs.Pictures, 4), "parent", list)
        for pair in zip(found, expected, strict=True):
            assert_same_gradient(*pair)
        np.testing.assert_array_equal(last.observations, same.observations)
        np.testing.assert_array_equal(last.first_steps, same.first_steps)

    def test_a_worker_that_cannot_repeat_or_be_replaced_is_named(self):
        with make(1, max_restarts=1) as env:
            env.set_attr("ignores_seeds", True)
            result, gradient = taped(env, self.policy, "workers")
            kill_worker_of(env, 0)
            with (
                self.assertWarns(RuntimeWarning),
                self.assertRaisesRegex(batch_env.WorkerDiedError, "worker 0 .* did not repeat"),
            ):
                gradient()
            kill_worker_of(env, 0)
            with self.assertRaisesRegex(batch_env.WorkerDiedError, "worker 0 .* max_restarts"):
                gradient()
        with self.assertRaisesRegex(ValueError, "dropped .* the batch is closed"):
            result.batch.features()

    def test_workers_that_cannot_reach_each_other_give_the_gradient_and_a_warning(self):
        gradient = taped(self.env, self.policy, "workers")[1]
        with (
            mock.patch.object(ProcessTransport, "add_up", side_effect=WorkerLost("no route")),
            self.assertWarnsRegex(RuntimeWarning, "reach each other. no route"),
        ):
            assert_same_gradient(gradient(), in_parent(self.policy)[1]())

    def test_drift_is_found_in_the_workers(self):
        policy = own_policies.FromOutputs(
            lambda x: tfd.Categorical((x[:, 0, 0] - tf.reduce_mean(x[:, 0, 0], axis=0)) / 50), 3
        )
        with self.assertRaisesRegex(DriftError, r"At step \d of episode \d"):
            taped(self.env, policy, "workers")

    def test_the_trainer_learns_the_same_weights(self):
        def train(scoring):
            global_random.seed(0)
            policy, options = Dense(), {"iterations": 3, "entropy_weight": 0.1}
            result = training.train(
                self.env, policy, scoring=scoring, show_progress=False, **options
            )
            returns = [row["mean_return"] for row in result.metrics]
            return np.append(param_utils.get_flat_params(policy.trainable_variables), returns)

        with mock.patch.object(spread.Spread, "fetch", side_effect=AssertionError):
            found = train("workers")
        np.testing.assert_allclose(found, train("parent"), rtol=1e-4, atol=1e-6)

    def test_what_needs_the_parent_says_so_before_any_step(self):
        class Home(wrappers.ScaleReward):
            runs_in_workers = False

        class Mine:
            variables = ()
            update = print

        with self.assertRaisesRegex(ValueError, 'needs a batch .* backend="process" or "ray"'):
            Collector(batch_env.make_batch_env(envs.Pictures, 1), self.policy, scoring="workers")
        for env, actor, cause in (
            (self.env, "taped", "is taped"),
            (Home(self.env, 2), "auto", "Home"),
        ):
            with self.assertRaisesRegex(ValueError, f"to act in the workers, but .*{cause}"):
                Collector(env, self.policy, actor=actor, scoring="workers").episodes()
        penalised = Dense()
        penalised.logits.activity_regularizer = keras.regularizers.L2()
        for policy, options, cause in (
            (self.policy, {"algorithm": "ppo"}, "PPO needs them"),
            (self.policy, {"learner": learners.Reinforce(self.policy, baseline="value")}, "Reinf"),
            (self.policy, {"learner": Mine()}, "Mine needs them"),
            (penalised, {}, "layers add losses"),
        ):
            out = self.create_tempdir().full_path
            with self.assertRaisesRegex(ValueError, f"observations in the workers, but .*{cause}"):
                training.train(self.env, policy, scoring="workers", out=out, **options)
            self.assertEmpty(os.listdir(out))


class PlacementTest(parameterized.TestCase):
    @hypothesis.given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4)), min_size=1))
    def test_each_worker_gets_its_own_rows_in_order_and_they_join_again(self, columns):
        workers, lengths = np.array(columns).T
        placement, owners = Placement(workers, lengths), np.repeat(workers, lengths)
        parts = placement.split(np.arange(len(owners)))
        self.assertCountEqual(parts, set(owners))
        for worker, rows in parts.items():
            np.testing.assert_array_equal(rows, np.flatnonzero(owners == worker))
        with_more = {worker: np.append(rows, -1) for worker, rows in parts.items()}
        np.testing.assert_array_equal(placement.join(with_more), np.arange(len(owners)))
