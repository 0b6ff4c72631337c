"""The agents of a world are all counted, and never taken for independent."""

import copy
import itertools
import pathlib
import pickle

import gymnasium as gym
import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized
from hypothesis import strategies as st

from rollgrad import (
    batch_env,
    evaluation,
    gradient_checks,
    landscapes,
    objectives,
    policies,
    rl_utils,
    trajectory_batch_stats,
)
from rollgrad._records import worlds
from rollgrad.studies import run_logs
from tests.training import runs
from tests.training.nothing_lost_test import Still
from tests.training.trainer_test import train
from tests.wrappers.helpers import collect


class World:
    """Lasts one step. Each agent sees its own number, and gets its entry of `pay(actions)`."""

    def __init__(self, n_agents, pay):
        self.possible_agents, self.pay = list(range(n_agents)), pay
        space = gym.spaces.Box(0, 1, (n_agents,))
        self.observation_space = lambda _: space
        self.action_space = lambda _: gym.spaces.Discrete(2)
        self.seen = dict(enumerate(np.eye(n_agents, dtype=np.float32)))

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents
        return self.seen, {}

    def step(self, actions):
        self.agents = []
        ended = dict.fromkeys(actions, np.array([True]))
        return self.seen, dict(enumerate(self.pay(list(actions.values())))), ended, {}, {}


def paying(*rewards, n_worlds=2):
    return batch_env.make_batch_env(lambda: World(len(rewards), lambda _: rewards), n_worlds)


class WholeWorldsTest(parameterized.TestCase):
    @parameterized.parameters(
        (20, {}, [40, 40]),
        (3, {}, [18, 18]),
        (3, {"n_trajectories": 3}, [3, 3]),
        (20, {"steps_per_iteration": 75}, [40, 80]),
    )
    def test_training_takes_every_agent_equally_often(self, n_agents, options, sizes):
        env = paying(n_agents, *[0] * (n_agents - 1))
        rows = train(env, learner=Still(), iterations=2, eval_every=1, **options).metrics
        self.assertEqual([row["n_episodes"] for row in rows], sizes)
        self.assertEqual({row[x] for row in rows for x in ("mean_return", "eval_return")}, {1})

    def test_an_evaluation_does(self):
        env = paying(-20, 10, 10)
        found = evaluation.evaluate_policy(policies.make_policy(env), env)
        self.assertEqual((len(found.returns), found.mean, found.interval), (12, 0, (0, 0)))

    @pytest.mark.slow
    def test_landscapes_and_checks_do(self):
        env = paying(-20, 10, 10)
        policy = policies.make_policy(env)
        line = landscapes.line(env, policy, policy, n_points=2, progress=False)
        np.testing.assert_array_equal(line.returns.mean(axis=1), [0, 0])
        noise = gradient_checks.measure_signal_to_noise(
            env, policy, batch_sizes=[4], n_trajectories=1
        )
        self.assertEqual(noise.batch_sizes.tolist(), [6])

    @pytest.mark.slow
    def test_a_run_whose_evaluations_split_a_world_goes_on_with_whole_ones(self):
        out = pathlib.Path(self.create_tempdir())
        options = {"out": out, "resume": True, "eval_every": 1, "eval_episodes": 2}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(worlds, "whole", lambda count, *_, **__: count)  # As it once was.
            train(paying(-20, 10, 10), learner=Still(), iterations=1, **options)
        train(paying(-20, 10, 10), learner=Still(), iterations=2, **options)
        results = runs.arrays_of(out / "evaluations.npz")["results"]
        np.testing.assert_array_equal(results, [[-20, 10, np.nan], [-20, 10, 10]])
        curve = run_logs.read(out / "evaluations.npz", "env_steps", "eval_return")
        np.testing.assert_array_equal(curve[1], [-5, 0])


class CarriedWorldsTest(parameterized.TestCase):
    @parameterized.product(
        n_worlds=(1, 2), baseline=("leave_one_out", rl_utils.leave_one_out_baseline)
    )
    def test_a_team_mates_return_is_no_part_of_the_baseline(self, n_worlds, baseline):
        """Both agents get the sum of their actions, 2p, whose slope of 0.5 two agents share."""
        masks, slopes = collect(paying(0, 0), 2 * n_worlds).masks, []
        for actions in itertools.product((0.0, 1.0), repeat=2 * n_worlds):
            returns = np.reshape(actions, (-1, 2)).sum(axis=1).repeat(2)[None]
            with tf.GradientTape() as tape:
                tape.watch(logit := tf.constant(0.0))
                log_probs = tf.math.log_sigmoid(logit * (2 * tf.constant([actions]) - 1))
                loss = objectives.REINFORCE(baseline=baseline)(log_probs, returns, masks)
            slopes.append(-tape.gradient(loss, logit))
        self.assertAlmostEqual(np.mean(slopes), 0.25, places=6)

    def test_a_standard_error_counts_worlds(self):
        masks, values = collect(paying(0, 0), 4).masks, [[0.0, 0.0, 2.0, 2.0]]
        summaries = trajectory_batch_stats.reward_summaries(values, masks)
        summaries |= trajectory_batch_stats.return_summaries(values, masks)
        self.assertEqual([x for name, x in summaries.items() if "stderr" in name], [1, 1])
        apart = trajectory_batch_stats.reward_summaries(values, masks, worlds=range(4))
        self.assertAlmostEqual(apart["stderr_trajectory_reward"], 3**-0.5)

    @hypothesis.given(st.slices(4) | st.lists(st.integers(-4, 3), min_size=1))
    def test_the_worlds_follow_the_columns(self, columns):
        numbers = np.array([5, 5, 7, 7])
        hypothesis.assume(len(numbers[columns]))
        masks = worlds.masks_with(np.ones((4, 4), np.float32), numbers)[1:, columns]
        kept = (masks > 0, 1 - masks, masks.astype(bool), masks.numpy(), copy.deepcopy(masks))
        for each in (masks, *kept, pickle.loads(pickle.dumps(masks))):
            np.testing.assert_array_equal(each.worlds, numbers[columns])

    def test_what_may_move_the_columns_carries_none(self):
        masks = worlds.masks_with(np.ones((4, 4), np.float32), np.array([5, 5, 7, 7]))
        moved = masks.T, np.roll(masks, 1, 1), masks.take([3, 2, 1, 0], 1), masks @ masks
        for each in (*moved, masks.reshape(2, 8), masks[0], masks.sum(axis=0, keepdims=True)):
            self.assertIsNone(worlds.carried_by(each).worlds)


class AgentsRewardsTest(parameterized.TestCase):
    def test_a_reward_may_be_an_array_of_one_number(self):
        batch = collect(paying(np.array([1.5]), [[2]], n_worlds=1), 2)
        np.testing.assert_array_equal(batch.rewards, [[1.5, 2]])

    @parameterized.parameters((np.ones(2),), (None,))
    def test_any_other_is_named_with_its_agent(self, reward):
        with self.assertRaisesRegex(ValueError, "Environment 0, agent 1: The reward must be one"):
            collect(paying(1.0, reward), 2)
