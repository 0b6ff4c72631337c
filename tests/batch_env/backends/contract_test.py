"""The backend contract on every backend but Ray, which `ray_cases.py` covers."""

import gymnasium as gym
import pytest
from absl.testing import absltest

from rollgrad import batch_env
from tests.batch_env.backends import contract

Mode = gym.vector.AutoresetMode


class SerialTest(contract.OwnEnvironmentsContract, absltest.TestCase):
    options = {"backend": "serial"}


@pytest.mark.slow
class TwoWorkersTest(contract.OwnEnvironmentsContract, absltest.TestCase):
    options = {"backend": "process", "n_workers": 2}

    def test_one_and_three_workers_give_the_serial_episodes(self):
        policy = contract.cartpole_policy(hidden_sizes=(8,))
        expected = contract.collect(batch_env.make_batch_env("CartPole-v1"), policy, 10, seed=4)
        for n_workers in (1, 3):
            with batch_env.make_batch_env(
                "CartPole-v1", 4, backend="process", n_workers=n_workers
            ) as env:
                found = contract.collect(env, policy, 10, seed=4)
            contract.assert_same_episodes(found.batch, expected.batch)


@pytest.mark.extras
class EnvPoolTest(contract.BackendContract, absltest.TestCase):
    options = {"backend": "envpool"}
    takes_seeds = False

    def test_seed_decides_the_episodes(self):
        """Here it cannot, and a warning says so."""
        with self.assertWarnsRegex(UserWarning, "seeded once"):
            self.make("CartPole-v1", 2).reset(seed=0)
        with self.assertWarnsRegex(UserWarning, "seeded once"):
            contract.collect(self.make("CartPole-v1", 2), contract.cartpole_policy(), 2, seed=0)

    def test_unknown_id_and_python_wrappers_are_refused(self):
        with self.assertRaisesRegex(ValueError, "EnvPool has no environment"):
            self.make("Nope-v0", 2)
        with self.assertRaisesRegex(ValueError, "cannot honour wrappers"):
            self.make("CartPole-v1", 2, wrappers=[gym.wrappers.FlattenObservation])


@pytest.mark.slow
class TensorFlowTest(contract.BackendContract, absltest.TestCase):
    options = {"backend": "tensorflow"}


class ConcatenatedTest(contract.OwnEnvironmentsContract, absltest.TestCase):
    def make(self, env, n_envs, seed=None, **options):
        parts = [batch_env.make_batch_env(env, size, **options) for size in (1, n_envs - 1)]
        return self.enter_context(batch_env.BatchEnv.concatenate(parts, seed=seed))


class VectorContract(contract.BackendContract):
    def make(self, env, n_envs, seed=None, **options):
        vector_env = gym.make_vec(env, n_envs, **self.options, **options)
        return self.enter_context(batch_env.BatchEnv.from_vector_env(vector_env, seed=seed))


class NextStepVectorTest(VectorContract, absltest.TestCase):
    options = {"vectorization_mode": "sync"}


class SameStepVectorTest(VectorContract, absltest.TestCase):
    options = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": Mode.SAME_STEP}}


class NoAutoResetVectorTest(VectorContract, absltest.TestCase):
    options = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": Mode.DISABLED}}


class NativeVectorTest(VectorContract, absltest.TestCase):
    """Gymnasium's NumPy CartPole takes one seed for all, and cannot reset a part."""

    seeds_like_serial = False


@pytest.mark.slow
class AsyncVectorTest(absltest.TestCase):
    def test_mode_that_would_swallow_a_step_is_refused(self):
        options = {"context": "spawn", "shared_memory": False}
        vector_env = gym.make_vec("CartPole-v1", 1, "async", options)
        self.addCleanup(vector_env.close)
        with self.assertRaisesRegex(ValueError, "shared_memory=True"):
            batch_env.BatchEnv.from_vector_env(vector_env)

    def test_wrapped_async_vector_env_gives_the_serial_episodes(self):
        vector_env = gym.make_vec("CartPole-v1", 2, "async", {"context": "spawn"})
        wrapped = gym.wrappers.vector.RecordEpisodeStatistics(vector_env)
        policy = contract.cartpole_policy()
        with batch_env.BatchEnv.from_vector_env(wrapped) as env:
            found = contract.collect(env, policy, 5, seed=0, keep_infos=True).batch
            with self.assertRaisesRegex(AttributeError, "through the vector environment"):
                env.set_attr("gravity", 1.0)
        serial = batch_env.make_batch_env("CartPole-v1")
        contract.assert_same_episodes(found, contract.collect(serial, policy, 5, seed=0).batch)
        self.assertEqual([infos[-1]["episode"]["l"] for infos in found.infos], list(found.lengths))
