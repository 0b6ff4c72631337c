"""A normaliser's statistics are neither lost nor applied twice."""

import copy
import pickle

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, evaluation, learners, policies, training, wrappers
from rollgrad.trajectory_collector import Collector, score_trajectories
from tests._agents import cue
from tests._agents.cue import NORMALIZED, raw, score, train

IDLE = {"iterations": 3, "learning_rate": 1e-9}


def mean_of(env):
    is_batch = isinstance(env, wrappers.Normalize)
    return (env.observation_statistics if is_batch else env.get_attr("obs_rms")[0]).mean.copy()


class LoadedTest(cue.WithFolder):
    @parameterized.product(kind=list(NORMALIZED), make=(None, cue.Own))
    def test_it_scores_the_same_on_the_raw_batch_its_own_and_a_new_one(self, kind, make):
        env, new = NORMALIZED[kind](), NORMALIZED[kind]()
        train(env, make and make(), out=self.out)
        loaded = training.load_policy(self.path)
        self.assertEqual([score(loaded, each) for each in (raw(), env, new)], [8, 8, 8])
        self.assertEqual(mean_of(new), 0)

    @parameterized.parameters(None, cue.Own)
    def test_its_own_methods_take_raw_features(self, make):
        live = train(NORMALIZED["batch"](), make and make(), out=self.out).policy
        loaded = keras.saving.load_model(self.path, {"Own": cue.Own})
        self.assertIsInstance(loaded, type(live))
        shown = np.float32([[100], [101]])
        loaded.save(self.folder / "again.keras")
        for each in (loaded, loaded.copy(), training.load_policy(self.folder / "again.keras")):
            with each.evaluation_mode():
                found = each.act(shown), each(shown)[0], each.get_dist(shown).mode()
            np.testing.assert_array_equal(found, [[0, 1]] * 3)
            self.assertGreater(evaluation.action_probability(each, shown, [0, 1]).min(), 0.9)

    def test_a_keras_model_that_is_no_policy_is_whole_too(self):
        class Plain(keras.Model):
            def __init__(self, **options):
                super().__init__(**options)
                self.head = keras.layers.Dense(2)
                self.head.build((None, 1))
                self.built = True

            get_dist = cue.Own.get_dist

        train(NORMALIZED["batch"](), Plain(), out=self.out)
        self.assertEqual(score(training.load_policy(self.path), raw()), 8)

    @parameterized.parameters(*NORMALIZED)
    def test_training_loads_its_statistics_into_a_new_batch(self, kind):
        train(NORMALIZED[kind](), out=self.out)
        loaded, env = training.load_policy(self.path), NORMALIZED[kind]()
        first = train(env, loaded, eval_every=1, out=self.folder / "more", **IDLE).metrics[0]
        self.assertGreater(first["mean_return"], 7.5)
        self.assertEqual(
            (first["eval_return"], score(loaded, env), score(loaded, raw())), (8, 8, 8)
        )
        self.assertEqual(score(training.load_policy(self.folder / "more/policy.keras"), raw()), 8)

    @parameterized.parameters(*NORMALIZED)
    def test_its_run_can_be_resumed_with_it(self, kind):
        train(NORMALIZED[kind](), out=self.out)
        train(NORMALIZED[kind](), training.load_policy(self.path), out=self.out, resume=True)
        self.assertEqual(score(training.load_policy(self.path), raw()), 8)

    def test_after_training_it_has_the_statistics_that_the_batch_came_to(self):
        train(NORMALIZED["batch"](), out=self.out, iterations=1)
        loaded, env = training.load_policy(self.path), NORMALIZED["batch"]()
        env.set_attr("base", 150.0)
        live = train(env, loaded, **IDLE).policy
        weights, bias = (each.numpy() for each in live.output_layer.weights)
        logits = env.normalize_observations([[140.0]]) @ weights + bias
        np.testing.assert_allclose(loaded.get_dist([[140.0]]).logits, logits, rtol=1e-5)

    def test_a_normaliser_of_another_kind_is_refused(self):
        train(NORMALIZED["batch"](), out=self.out, iterations=1)
        loaded = training.load_policy(self.path)
        for use in (score, lambda policy, env: train(env, policy)):
            with self.assertRaisesRegex(ValueError, "NormalizeObservation would normalise"):
                use(loaded, NORMALIZED["gymnasium"]())

    def test_a_batch_goes_on_learning_while_the_policys_statistics_count(self):
        train(NORMALIZED["batch"](), out=self.out)
        loaded, env = training.load_policy(self.path), NORMALIZED["batch"]()
        env.set_attr("base", 100.25)
        collector = Collector(env, loaded, seed=0)
        for _ in range(2):
            result = collector.episodes()
        self.assertBetween(mean_of(env)[0], 100.6, 100.9)
        # The mean was 100.5 and the spread 0.5, so 100.25 and 101.25 become -0.5 and 1.5.
        np.testing.assert_allclose(np.unique(result.batch.observations), [-0.5, 1.5], atol=0.05)
        np.testing.assert_allclose(
            score_trajectories(loaded, result.batch).log_probs, result.log_probs
        )

    @pytest.mark.slow
    def test_it_acts_in_workers_that_load_no_tensorflow(self):
        train(NORMALIZED["gymnasium"](), out=self.out)
        loaded = training.load_policy(self.path)
        for own in ([], [gym.wrappers.NormalizeObservation]):
            with raw(backend="process", n_workers=2, wrappers=own) as env:
                self.assertEqual(score(loaded, env, actor="numpy"), 8)
                self.assertFalse(
                    env.batch_core.apply(0, lambda _: "tensorflow" in __import__("sys").modules)[0]
                )

    @pytest.mark.slow
    def test_compiled_collections_use_them_or_refuse(self):
        def native():
            return batch_env.make_batch_env(
                "Pendulum-v1", 2, backend="tensorflow", max_episode_steps=5
            )

        env = wrappers.Normalize(native())
        live = train(env, out=self.out, iterations=1, actor="numpy").policy
        loaded = training.load_policy(self.path)
        expected = Collector(env, live, actor="numpy", learn=False).act(seed=0).actions
        new = wrappers.Normalize(native())
        for batch in (native(), new):
            result = Collector(batch, loaded).episodes(seed=0)
            self.assertEqual(result.actor, "xla")
            np.testing.assert_allclose(result.batch.actions, expected, atol=1e-4)
        with self.assertRaisesRegex(ValueError, "Normalize cannot use the statistics"):
            tf.function(lambda: Collector(new, loaded).episodes(seed=tf.constant([0, 0])))()

    @pytest.mark.slow
    def test_one_that_stacks_frames_is_trained_on_the_raw_batch_as_a_recurrent_one(self):
        env = wrappers.FrameStack(NORMALIZED["batch"](), 2)
        env.reset(seed=0)  # Or the first step, on raw observations, would saturate the policy.
        train(env, out=self.out)
        loaded = training.load_policy(self.path)
        learner = learners.PPO(loaded, epochs=1, learning_rate=1e-9)
        options = {"learner": learner, "n_trajectories": 8, "learning_rate": None}
        (row,) = train(raw(), loaded, iterations=1, **options).metrics
        self.assertGreater(row["mean_return"], 7.5)
        self.assertLess(row["approximate_kl"], 1e-6)


class LiveTest(cue.WithFolder):
    @parameterized.parameters(*NORMALIZED)
    def test_a_trained_policy_brings_its_statistics_to_a_new_batch(self, kind):
        policy = train(NORMALIZED[kind]()).policy
        for each in (policy.copy(), policy):
            self.assertEqual((score(each, NORMALIZED[kind]()), score(each, raw())), (8, 8))
            for env in (NORMALIZED[kind](), raw()):
                self.assertGreater(train(env, each, **IDLE).metrics[0]["mean_return"], 7.5)

    @parameterized.parameters(None, cue.Own)
    def test_pickles_and_deep_copies_keep_them(self, make):
        live = train(NORMALIZED["batch"](), make and make(), out=self.out).policy
        for policy in (live, training.load_policy(self.path)):
            for twin in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
                self.assertEqual(score(twin, raw()), 8)
                logits = [each.get_dist(np.float32([[3]])).logits for each in (twin, policy)]
                np.testing.assert_array_equal(*logits)

    def test_so_it_does_in_a_loop_of_ones_own(self):
        policy, env = train(NORMALIZED["batch"]()).policy, NORMALIZED["batch"]()
        self.assertGreater(Collector(env, policy, seed=0).act().episode_returns.mean(), 7.5)

    def test_the_batch_that_it_was_trained_on_keeps_what_it_has_seen_since(self):
        env = NORMALIZED["batch"]()
        policy = train(env, iterations=1).policy
        env.set_attr("base", 0.0)
        Collector(env, policy).act(16)  # As many episodes as the run had.
        train(env, policy, iterations=1, n_trajectories=2, max_steps=1)
        self.assertBetween(mean_of(env)[0], 45, 55)

    def test_one_that_was_trained_raw_is_not_put_behind_a_new_normaliser(self):
        def plain():
            return batch_env.make_batch_env(lambda: cue.Cue(base=0.0), 8)

        policy, env = train(plain()).policy, wrappers.Normalize(plain())
        with self.assertWarnsRegex(UserWarning, "leaves observations as they are"):
            train(env, policy, out=self.out, **IDLE)
        np.testing.assert_array_equal(env.normalize_observations([[7.0]]), [[7]])
        self.assertEqual(score(training.load_policy(self.path), plain()), 8)
        new = wrappers.Normalize(plain())
        train(new, policies.make_policy(new), out=self.out, resume=True, **IDLE)
        np.testing.assert_array_equal(new.normalize_observations([[7.0]]), [[7]])
