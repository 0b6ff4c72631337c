"""Runs the parity matrix. `ray_cases.py` runs its rows for Ray."""

import functools
import itertools

import pytest
from absl.testing import parameterized

from rollgrad import batch_env
from tests.trajectory_collector import parity


@pytest.mark.any_version
class ParityTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()

        @functools.cache
        def shared(backend, task):
            env = batch_env.make_batch_env(task, parity.N_SLOTS, backend=backend, n_workers=2)
            return cls.enterClassContext(env)

        cls.shared = staticmethod(shared)

    def test_the_cases_cover_each_possible_pair(self):
        every = map(parity.Case._make, itertools.product(*parity.VALUES))
        self.assertEqual(
            parity.pairs_in(parity.CASES), parity.pairs_in(filter(parity.is_possible, every))
        )

    @parameterized.named_parameters(parity.named_cases("serial", "process", "tensorflow"))
    @pytest.mark.slow
    def test_it_equals_the_serial_eager_result(self, *values):
        case = parity.Case(*values)
        parity.check(case, functools.partial(self.shared, case.backend))


@pytest.mark.slow
class IterationsTest(parameterized.TestCase):
    @parameterized.parameters(
        ("ppo", "reals", "recurrent"), ("a2c", "reals", "dense"), ("a2c", "choices", "recurrent")
    )
    def test_compiled_iterations_equal_uncompiled_ones(self, *case):
        parity.check_iterations(*case)

    @pytest.mark.any_version
    def test_so_do_those_of_ppo_without_memory(self):
        parity.check_iterations("ppo", "choices", "dense")
