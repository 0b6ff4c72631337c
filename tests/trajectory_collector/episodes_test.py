"""The rules of collection: what comes back, and what the environments see."""

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from gymnasium import spaces
from hypothesis import given, strategies

from rollgrad import batch_env, env_spec, objectives, policies, rl_utils, trajectory_collector
from tests import custom_policies, envs
from tests.batch_env.backends.contract import assert_same_episodes
from tests.batch_env.batch_test import OldStyle, OneBuffer

BatchEnv = batch_env.BatchEnv
collect = trajectory_collector.collect_trajectories
repeat_collect = trajectory_collector.repeat_collect_trajectories
every_actor = parameterized.parameters("numpy", "graph", "taped")
COIN = policies.CategoricalPolicy(2, {"kernel_initializer": "zeros"})  # For `envs.Counter`.


class Queue(envs.Counter):
    """All copies take their next episode's length from one iterator."""

    def __init__(self, lengths):
        super().__init__()
        self.lengths = lengths

    def reset(self, **options):
        self.length = next(self.lengths)
        return super().reset(**options)


class EpisodesTest(parameterized.TestCase):
    def test_the_first_program_of_the_design(self):
        env = batch_env.BatchEnv([gym.make("Pendulum-v1") for _ in range(4)])
        env.reset()
        spec = env_spec.EnvSpec(env)
        policy = policies.NormalPolicyFixedStd(env.action_space.shape[0], std=0.5)
        with tf.GradientTape() as tape:
            rewards, log_probs, masks, entropies = repeat_collect(
                env, policy, n_trajectories=20, env_spec=spec, max_steps=100
            )
            returns = rl_utils.compute_discounted_return(rewards, 0.99, masks)
            loss = objectives.REINFORCE()(log_probs=log_probs, returns=returns, masks=masks)
            grads = tape.gradient(loss, policy.trainable_variables)
        for t in range(1, masks.shape[0]):
            assert np.all(masks[t, np.where(masks[t - 1] == 0)] == 0)
        self.assertEqual([grad.shape for grad in grads], [(3, 1), (1,)])
        np.testing.assert_allclose(entropies, np.full((100, 20), 0.725791), rtol=1e-5)

    @every_actor
    def test_ended_episode_is_not_stepped_and_stays_zero(self, actor):
        env = BatchEnv([envs.Counter(1, 2), envs.Counter(3, 2)])
        result = collect(env, COIN, actor=actor)
        self.assertEqual([len(each.actions) for each in env], [1, 3])
        self.assertEqual(result.masks.T.tolist(), [[1, 0, 0], [1, 1, 1]])
        self.assertEqual(result.rewards.T.tolist(), [[2, 0, 0], [2, 2, 2]])
        for array in result:
            self.assertEqual(array.numpy().dtype, np.float32)
            np.testing.assert_array_equal(array.numpy() != 0, result.masks)

    @given(
        lengths=strategies.lists(strategies.integers(1, 9), min_size=1, max_size=12),
        n_slots=strategies.integers(1, 5),
        max_steps=strategies.integers(1, 10),
    )
    def test_result_is_the_first_episodes_started(self, lengths, n_slots, max_steps):
        queue = iter(lengths)
        env = BatchEnv([Queue(queue) for _ in range(n_slots)])
        result = repeat_collect(env, COIN, len(lengths), max_steps=max_steps)
        taken = np.minimum(lengths, max_steps)
        masks = np.arange(taken.max())[:, None] < taken
        for array in result:
            np.testing.assert_array_equal(array.numpy() != 0, masks)
        self.assertEqual(sum(len(each.actions) for each in env), taken.sum())
        np.testing.assert_array_equal(result.batch.terminated, taken == lengths)
        np.testing.assert_array_equal(result.batch.truncated, taken != lengths)
        np.testing.assert_array_equal(result.batch.final_observations[:, 0], taken)
        np.testing.assert_array_equal(
            result.batch.observations[..., 0], masks.cumsum(0) * masks - masks
        )

    @every_actor
    def test_reused_buffer_is_stored_by_value(self, actor):
        batch = collect(BatchEnv([OneBuffer()]), COIN, actor=actor, keep_infos=True).batch
        self.assertEqual(batch.observations.ravel().tolist(), [0, 1, 2])
        self.assertEqual([info["seen"][0] for info in batch.infos[0]], [1, 2, 3])

    def test_max_steps_is_truncation(self):
        batch = collect(
            BatchEnv([envs.Counter(None), envs.Counter(2, truncates=True)]), COIN, 5
        ).batch
        self.assertEqual(batch.lengths.tolist(), [5, 2])
        self.assertEqual([list(batch.truncated), list(batch.terminated)], [[1, 1], [0, 0]])

    def test_callable_without_a_spec_sees_each_observation(self):
        seen = []

        def policy(features):
            seen.append(features.numpy().item())
            return tf.zeros(1, tf.int32), tf.zeros(1), tf.zeros(1)

        self.assertEqual(collect(BatchEnv([envs.Counter]), policy, 10**9).actor, "taped")
        self.assertEqual(seen, [0, 1, 2])

    @pytest.mark.slow
    def test_refill_does_not_favour_short_episodes(self):
        wide, narrow = (batch_env.make_batch_env(envs.CoinLength, size) for size in (8, 1))
        batches = [repeat_collect(wide, COIN, 10, seed=seed).batch for seed in range(100)]
        assert_same_episodes(batches[0], repeat_collect(narrow, COIN, 10, seed=0).batch)
        # 1,000 episodes give a standard error of 0.14.
        self.assertAlmostEqual(np.mean([batch.lengths for batch in batches]), 5.5, delta=0.45)

    @pytest.mark.slow
    def test_long_episodes_do_not_depend_on_the_batch_size(self):
        policy = policies.make_policy(envs.Counter(action_space=envs.MIXED_SPACE))
        make = lambda: envs.CoinLength((3, 150), envs.MIXED_SPACE)  # noqa: E731
        wide, narrow = (batch_env.make_batch_env(make, size) for size in (3, 1))
        found, expected = (repeat_collect(env, policy, 6, seed=(1, 2)) for env in (wide, narrow))
        self.assertIn(150, found.batch.lengths)
        assert_same_episodes(found.batch, expected.batch)

    @every_actor
    def test_choices_are_shifted_by_start(self, actor):
        env = BatchEnv([envs.Counter(40, action_space=spaces.Discrete(3, start=-1))])
        policy = policies.CategoricalPolicy(3, {"kernel_initializer": "zeros"})
        batch = collect(env, policy, seed=0, actor=actor).batch
        self.assertEqual(set(env[0].actions), {-1, 0, 1})
        np.testing.assert_array_equal(batch.actions[:, 0] - 1, env[0].actions)

    def test_old_style_environment_is_collected(self):
        batch = collect(BatchEnv([OldStyle()]), COIN).batch
        self.assertEqual(batch.observations.ravel().tolist(), [0.5, 7.25])
        self.assertEqual(batch.rewards.ravel().tolist(), [1, 2])

    @parameterized.parameters(("graph", False), ("graph", True), ("taped", True), ("opaque", True))
    @pytest.mark.slow
    def test_seed_decides_the_episodes_on_every_path(self, actor, is_custom):
        env = BatchEnv([envs.AnySpaces(action_space=envs.SPACES["box"]) for _ in range(3)])
        policy = custom_policies.GaussianMixture() if is_custom else policies.make_policy(env)
        if actor == "opaque":
            policy, actor = policy.__call__, "auto"
        one, two, again = (collect(env, policy, seed=s, actor=actor).batch for s in (1, 2, 1))
        assert_same_episodes(one, again, atol=0)
        self.assertFalse(np.isin(one.packed.actions, two.packed.actions).any())

    @pytest.mark.slow
    def test_unseeded_calls_differ_and_repeat_after_set_random_seed(self):
        env = batch_env.make_batch_env(envs.CoinLength, 2)
        collect(env, COIN)
        runs = []
        for _ in range(2):
            keras.utils.set_random_seed(5)
            runs.append([repeat_collect(env, COIN, 30).batch.lengths.tolist() for _ in range(2)])
        self.assertEqual(runs[0], runs[1])
        self.assertNotEqual(*runs[0])

    def test_nan_reward_only_warns_on_request(self):
        env = BatchEnv([envs.GoesBad("reward")], on_nonfinite="warn")
        with self.assertWarnsRegex(RuntimeWarning, "Environment 0 .*reward.* step 2"):
            self.assertTrue(np.isnan(collect(env, COIN).rewards[1, 0]))

    @every_actor
    def test_masked_actions_are_never_taken(self, actor):
        env = batch_env.make_batch_env("Taxi", 2, max_episode_steps=20)
        policy = policies.CategoricalPolicy(6, {"kernel_initializer": "zeros"})
        result = collect(env, policy, seed=0, actor=actor)
        batch, taxi = result.batch, env[0].unwrapped
        allowed = np.array([taxi.action_mask(state) for state in batch.packed.observations])
        self.assertTrue(allowed[np.arange(40), batch.packed.actions].all())
        np.testing.assert_allclose(batch.pack(result.log_probs), -np.log(allowed.sum(1)), atol=1e-6)
        np.testing.assert_allclose(batch.pack(result.entropies), np.log(allowed.sum(1)), atol=1e-6)
        unmasked = collect(env, policy, actor=actor, use_action_masks=False)
        np.testing.assert_allclose(unmasked.log_probs, -np.log(6), atol=1e-6)

    @pytest.mark.slow
    def test_users_own_categorical_obeys_action_masks(self):
        env = batch_env.make_batch_env("Taxi", 2, max_episode_steps=20)
        batch = collect(env, custom_policies.SoftmaxTable(np.zeros((500, 6)))).batch
        self.assertTrue(batch.packed.action_masks[np.arange(40), batch.packed.actions].all())

    @pytest.mark.slow
    def test_images_stay_bytes(self):
        env = BatchEnv([envs.AnySpaces(envs.IMAGE_SPACE)])
        batch = collect(env, policies.make_policy(env)).batch
        self.assertEqual(
            (batch.packed.observations.dtype, batch.observations.dtype), (np.uint8,) * 2
        )
        self.assertEqual(batch.features().shape, (batch.lengths[0], 1, 8, 8, 3))

    def test_rewards_and_masks_serve_numpy_and_tensorflow_habits(self):
        _, log_probs, masks, _ = collect(BatchEnv([envs.Counter(1), envs.Counter(2)]), COIN)
        self.assertEqual(masks[[0, 1], [1, 0]].tolist(), [1, 0])
        self.assertIsInstance(masks * log_probs, tf.Tensor)
        np.testing.assert_array_equal(log_probs * masks, log_probs)
        self.assertLen(tf.boolean_mask(log_probs, masks), 3)
        self.assertEqual(tf.function(lambda values: tf.reduce_sum(values))(masks), 3)
        self.assertIs(type(masks.sum()), np.float32)

    def test_record_selects_and_joins_episodes(self):
        batch = collect(BatchEnv([envs.Counter(n, n) for n in (1, 3, 2)]), COIN).batch
        self.assertEqual(batch[[2, 0]].rewards.tolist(), [[2, 1], [2, 0]])
        self.assertEqual(batch[batch.lengths > 1].final_observations.tolist(), [[3], [2]])
        assert_same_episodes(type(batch).concatenate([batch[0], batch[1:]]), batch)
        rescored = trajectory_collector.score_trajectories(COIN, batch[1])
        np.testing.assert_allclose(rescored.log_probs[:, 0], batch.log_probs[:, 1], atol=1e-6)

    def test_stepping_after_a_collection_needs_a_reset(self):
        env = BatchEnv([envs.Counter])
        env.reset()
        collect(env, COIN)
        with self.assertRaisesRegex(ValueError, "reset"):
            env.step([0])

    @parameterized.parameters(
        ({"max_steps": 0}, "max_steps"),
        ({"n_trajectories": -1}, "n_trajectories"),
        ({"seed": 0.5}, "seed"),
        ({"actor": "fast"}, "actor"),
        ({"actor": "xla"}, 'backend="tensorflow"'),
        ({"env_spec": env_spec.EnvSpec(envs.AnySpaces())}, "env_spec has"),
        ({"policy": policies.CategoricalPolicy(3)}, "3 choices, where 2"),
        ({"policy": policies.NormalPolicyFixedStd(1, 1.0)}, "where a choice is needed"),
        ({"policy": policies.NormalPolicyFixedStd(2, 1.0)}, "does not fit"),
        (
            {"policy": policies.make_policy(envs.AnySpaces(action_space=spaces.Discrete(2)))},
            "built for",
        ),
    )
    def test_bad_input_is_named_before_any_environment_moves(self, arguments, message):
        env = BatchEnv([envs.Counter])
        with self.assertRaisesRegex(ValueError, message):
            repeat_collect(env, **{"policy": COIN, "n_trajectories": 1, **arguments})
        self.assertEqual(env[0].n_resets, 0)

    def test_collecting_inside_tf_function_is_refused(self):
        with self.assertRaisesRegex(RuntimeError, "tf.function"):
            tf.function(lambda: collect(BatchEnv([envs.Counter]), COIN).log_probs)()

    def test_pad_and_stack_joins_episodes(self):
        pad_and_stack = trajectory_collector.pad_and_stack_tensors
        np.testing.assert_array_equal(pad_and_stack([[1], [2, 3]]), [[1, 2], [0, 3]])
        np.testing.assert_array_equal(pad_and_stack([[[1, 2]], [[3]]], 2), [[1, 2, 3], [0, 0, 0]])
        with self.assertRaisesRegex(ValueError, "at least 2"):
            pad_and_stack([[1, 2]], 1)
