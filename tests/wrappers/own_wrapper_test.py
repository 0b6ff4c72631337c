"""A batch wrapper as a user writes one."""

import functools
import pathlib

import gymnasium as gym
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, policies, training, wrappers
from tests import envs
from tests.wrappers.helpers import Halving, collect


class Halve(wrappers.BatchWrapper):
    """Its state grows with each step."""

    def __init__(self, env, dtype=np.float32, declared=np.float32):
        super().__init__(env, gym.spaces.Box(-np.inf, np.inf, (1,), declared))
        self.dtype, self.seen = dtype, []

    def stage_factory(self):
        return functools.partial(Halving, dtype=self.dtype)

    def absorb(self, reports, *, learn):
        if learn:
            self.seen += [reward for report in reports for reward in report]

    def get_state(self):
        return {"seen": np.array(self.seen)}

    def set_state(self, state):
        self.seen = state["seen"].tolist()


class OwnWrapperTest(parameterized.TestCase):
    @parameterized.parameters("serial", "process")
    @pytest.mark.slow
    def test_it_changes_observations_and_hears_of_each_live_step(self, backend):
        with batch_env.make_batch_env(envs.Counter, 2, backend=backend) as inner:
            env = Halve(inner, np.float64, np.float64)
            batch = collect(env, 3)
            collect(env, 3, learn=False)
        self.assertEqual(batch.observations[:, 0, 0].tolist(), [0, 0.5, 1])
        self.assertEqual((batch.observations.dtype, env.seen), (np.float64, [1] * 9))

    @parameterized.parameters(wrappers.Normalize, wrappers.CheckFinite)
    def test_a_subclass_has_the_same_stage_by_hand_as_in_a_collection(self, base):
        class Seven(wrappers.Stage):
            def step(self, slots, actions):
                outcome = self.inner.step(slots, actions)
                return outcome._replace(rewards=7 * outcome.rewards)

        class Paid(base):
            def stage_factory(self):
                inherited = super().stage_factory()
                return lambda inner: inherited(Seven(inner))

        options = {"rewards": False} if base is wrappers.Normalize else {}
        env = Paid(batch_env.BatchEnv([envs.Counter(1)]), **options)
        self.assertEqual(collect(env, 1).rewards.tolist(), [[7]])
        env.reset()
        self.assertEqual(env.step([0])[1].tolist(), [7])

    def test_by_hand_it_hears_of_each_step_at_once(self):
        env = Halve(batch_env.BatchEnv([envs.Counter(1), envs.Counter(2)]))
        env.reset()
        for count in (2, 3, 3):
            env.step([0, 0])
            self.assertLen(env.seen, count)

    @pytest.mark.slow
    def test_a_state_that_grows_is_resumed(self):
        out = pathlib.Path(self.create_tempdir())
        for iterations in (1, 2):
            env = Halve(batch_env.BatchEnv([envs.Counter(3)]))
            options = {"iterations": iterations, "n_trajectories": 2, "resume": True}
            training.train(env, policies.make_policy(env), out=out, **options)
            self.assertLen(env.seen, 6 * iterations)

    @parameterized.parameters((lambda env: env.reset(),), (lambda env: collect(env, 1),))
    def test_observations_that_are_not_as_declared_are_refused(self, use):
        with self.assertRaisesRegex(ValueError, r"gives observations of float64 \(1,\), but"):
            use(Halve(batch_env.BatchEnv([envs.Counter()]), np.float64))

    def test_a_missing_part_is_named(self):
        class Forgetful(wrappers.BatchWrapper):
            def __init__(self):
                pass

        with self.assertRaisesRegex(AttributeError, r"must call super\(\).__init__"):
            len(Forgetful())
        with self.assertRaisesRegex(NotImplementedError, "must define stage_factory"):
            wrappers.BatchWrapper(batch_env.BatchEnv([envs.Counter()])).reset()
