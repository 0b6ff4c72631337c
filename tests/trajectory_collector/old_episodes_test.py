"""Open episodes that are past a collector's `max_steps` already."""

import numpy as np
from absl.testing import parameterized

from rollgrad import batch_env, policies, trajectory_collector
from tests import envs


class OldEpisodesTest(parameterized.TestCase):
    @parameterized.parameters(5, 7, 10)
    def test_they_are_truncated_at_their_next_step(self, max_steps):
        # After 10 steps, one slot's episode is 10 steps old, and the other's 2.
        env = batch_env.BatchEnv([envs.Counter(99), envs.Counter(8)])
        policy = policies.make_policy(env)
        first = trajectory_collector.Collector(env, policy, seed=0)
        first.segments(10)
        second = trajectory_collector.Collector(env, policy, seed=0, max_steps=max_steps)
        second.set_state(first.get_state())
        batch = second.segments(2).batch
        np.testing.assert_array_equal(batch.lengths, [1, 1, 2])
        np.testing.assert_array_equal(batch.truncated, [True, False, False])
