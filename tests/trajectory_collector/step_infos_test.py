"""Entries of each step's info, as columns of the record."""

import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, policies
from rollgrad.trajectory_collector import Collector
from tests import envs


class Costly(envs.Counter):
    """An action costs its number. The vector is one buffer, which each step changes."""

    def __init__(self, later=None):
        super().__init__(length=3)
        self.vector, self.later = np.zeros(2), later

    def reset(self, **arguments):
        self.vector[:] = 0
        return super().reset(**arguments)

    def step(self, action):
        self.vector += 1, 10
        info = {"cost": int(action), "vector": self.vector}
        is_spoilt = self.later is not None and self.vector[0] == 2
        return *super().step(action)[:4], self.later if is_spoilt else info


class StepInfosTest(parameterized.TestCase):
    def collector(self, backend="serial", later=None, **options):
        env = batch_env.make_batch_env(Costly, 2, backend=backend, env_kwargs={"later": later})
        self.addCleanup(env.close)
        policy = policies.make_policy(env)
        return Collector(env, policy, seed=0, step_infos=["cost", "vector"], **options)

    @parameterized.parameters(("serial", "parent"), ("process", "parent"), ("process", "workers"))
    @pytest.mark.slow
    def test_each_step_has_its_own_entries(self, backend, scoring):
        collector = self.collector(backend, scoring=scoring)
        for batch in (collector.episodes(5).batch[1:], collector.segments(5).batch):
            np.testing.assert_array_equal(batch.step_infos["cost"], batch.actions)
            ages = (1 + np.arange(3))[:, None] * batch.masks
            np.testing.assert_array_equal(batch.step_infos["vector"], ages[..., None] * [1, 10])

    @parameterized.parameters(
        ({"other": 1}, r"Environment 0: step_infos names 'cost'.*only \['other'\]"),
        ({"cost": None}, r"info\['cost'\] is None"),
        ({"cost": "1.5"}, r"info\['cost'\] is '1.5'"),
        ({"cost": [1, 2]}, "numbers of one shape"),
    )
    def test_an_entry_that_is_missing_or_unfit_is_an_error(self, later, text):
        with self.assertRaisesRegex(ValueError, text):
            self.collector(later=later).act()
