import numpy as np
import pytest
import supersuit
from absl.testing import absltest
from mpe2 import simple_adversary_v3, simple_spread_v4

from rollgrad import batch_env, policies
from tests import envs
from tests.batch_env.backends.contract import assert_same_episodes, collect


class MultiAgentTest(absltest.TestCase):
    def test_mask_ends_for_an_agent_that_leaves_and_the_others_go_on(self):
        env = batch_env.make_batch_env(envs.LeavingAgents, 2)
        result = collect(env, policies.make_policy(env), 8)
        self.assertEqual(result.masks.sum(axis=0).tolist(), [1, 2, 3, 1, 2, 3, 1, 2])
        self.assertEqual(result.batch.worlds.tolist(), [0, 0, 0, 1, 1, 1, 2, 2])
        np.testing.assert_array_equal(result.rewards, (1 + result.batch.actions) * result.masks)
        self.assertTrue(result.batch.terminated.all())

    def test_taped_actor_also_cuts_the_last_world_short(self):
        env = batch_env.make_batch_env(envs.LeavingAgents, 2)
        policy = policies.make_policy(env)
        fast, taped = (collect(env, policy, 2, seed=0, actor=name) for name in ("auto", "taped"))
        np.testing.assert_allclose(fast.log_probs, taped.log_probs, atol=1e-6)

    def test_world_resets_as_a_whole(self):
        env = batch_env.make_batch_env(envs.LeavingAgents, 2)
        self.assertEqual((len(env), env.worlds.tolist()), (6, [0, 0, 0, 1, 1, 1]))
        self.assertLen(env.reset([3, 4, 5]), 3)
        with self.assertRaisesRegex(ValueError, "reset together"):
            env.reset([0])

    @pytest.mark.slow
    def test_simple_spread_is_the_same_on_workers_and_concatenated(self):
        def make(n_worlds, **options):
            return batch_env.make_batch_env(simple_spread_v4.parallel_env, n_worlds, **options)

        serial = self.enter_context(make(1))
        parts = [make(1), make(2, backend="process", n_workers=2)]
        joined = self.enter_context(batch_env.BatchEnv.concatenate(parts))
        policy = policies.make_policy(serial)
        found, expected = (collect(env, policy, 12, seed=0).batch for env in (joined, serial))
        assert_same_episodes(found, expected)
        self.assertLen(np.unique(joined.reset()[::3, 2]), 3)

    def test_different_spaces_name_the_padding_wrappers(self):
        with self.assertRaisesRegex(ValueError, "pad_observations_v0"):
            policies.make_policy(batch_env.make_batch_env(simple_adversary_v3.parallel_env))
        padded = batch_env.make_batch_env(
            simple_adversary_v3.parallel_env, wrappers=[supersuit.pad_observations_v0]
        )
        self.assertEqual(self.enter_context(padded).reset().shape, (3, 10))

    def test_the_turn_based_form_of_a_task_pays_what_its_parallel_form_does(self):
        batches = [
            batch_env.make_batch_env(x)
            for x in (simple_spread_v4.env, simple_spread_v4.parallel_env)
        ]
        policy = policies.make_policy(batches[0])
        in_turn, at_once = (collect(env, policy, 6, seed=0).batch for env in batches)
        np.testing.assert_array_equal(in_turn.actions, at_once.actions)
        np.testing.assert_allclose(in_turn.rewards, at_once.rewards, rtol=1e-6)
