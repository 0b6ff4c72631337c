"""Global generators, threads and forks."""

import concurrent.futures
import os
import random
import signal
import threading

import keras
import numpy as np
import pytest
import threadpoolctl
from absl.testing import parameterized

from rollgrad import batch_env, policies
from rollgrad.trajectory_collector import repeat_collect_trajectories as collect
from tests import custom_policies, envs
from tests.batch_env.backends import contract


class Rewinding(envs.Counter):
    def __init__(self, when):
        super().__init__(length=30)
        self.when = when
        self.rewind("constructor")

    def rewind(self, now):
        if now == self.when:
            random.seed(42)

    def reset(self, **arguments):
        self.rewind("reset")
        return super().reset(**arguments)

    def step(self, action):
        self.rewind("step")
        return super().step(action)


class GlobalGeneratorsTest(parameterized.TestCase):
    policy = policies.CategoricalPolicy(2, {"kernel_initializer": "zeros"})

    @parameterized.product(when=("constructor", "reset", "step"), by_hand=(False, True))
    @pytest.mark.slow
    def test_no_environment_can_rewind_the_collector_but_the_user_can(self, when, by_hand):
        def actions():
            env = batch_env.make_batch_env(Rewinding, env_kwargs={"when": when})
            if by_hand:
                env.reset()
            return collect(env, self.policy, 1).batch.actions.tobytes()

        actions()  # Builds the policy, which draws.
        runs = []
        for _ in range(2):
            keras.utils.set_random_seed(0)
            runs.append([actions() for _ in range(10)])
        self.assertLen(set(runs[0]), 10)
        self.assertEqual(*runs)

    def test_an_environment_stepped_by_hand_keeps_the_stream_that_it_seeded(self):
        batch_env.BatchEnv([Rewinding("reset")]).reset()
        self.assertEqual(random.random(), random.Random(42).random())

    @pytest.mark.slow
    def test_a_configuration_repeats_on_workers_that_draw_from_the_global_generators(self):
        def observations():
            keras.utils.set_random_seed(0)
            with batch_env.make_batch_env(
                envs.GlobalNoise, 2, backend="process", n_workers=2
            ) as env:
                in_workers, in_parent = (
                    collect(env, self.policy, 4, seed=seed, actor=actor).batch.observations
                    for seed, actor in ((0, "numpy"), (1, "graph"))
                )
                return np.concatenate([in_workers, in_parent, env.reset(seed=2)[None]], axis=None)

        first = observations()
        np.testing.assert_array_equal(first, observations())
        self.assertLen(np.unique(first), len(first))


class ThreadsTest(parameterized.TestCase):
    @parameterized.parameters("serial", "process")
    @pytest.mark.slow
    def test_threads_that_share_a_batch_each_get_their_seeds_episodes(self, backend):
        policy = contract.cartpole_policy()
        with (
            batch_env.make_batch_env("CartPole-v1", 4, backend=backend) as env,
            concurrent.futures.ThreadPoolExecutor(2) as pool,
        ):
            run = lambda seed: collect(env, policy, 16, seed=seed).batch  # noqa: E731
            expected = list(map(run, range(12)))
            for pair in zip(pool.map(run, range(12)), expected, strict=True):
                contract.assert_same_episodes(*pair)

    def test_blas_is_as_it_was_after_collections_that_overlap(self):
        second_began, first_ended = threading.Event(), threading.Event()

        class Waiting(envs.Counter):
            def step(self, action):
                self.act()
                return super().step(action)

        first, second, policy = Waiting(1), Waiting(1), policies.make_policy(envs.Counter())
        later = threading.Thread(target=collect, args=(batch_env.BatchEnv([second]), policy, 1))
        first.act = lambda: (later.start(), second_began.wait())
        second.act = lambda: (second_began.set(), first_ended.wait())
        with threadpoolctl.threadpool_limits(2, "blas"):
            before = threadpoolctl.threadpool_info()
            collect(batch_env.BatchEnv([first]), policy, 1)
            first_ended.set()
            later.join()
            self.assertEqual(threadpoolctl.threadpool_info(), before)

    def test_a_collection_inside_a_collection_on_one_batch_is_refused(self):
        env = batch_env.BatchEnv([envs.Counter()])
        inner = policies.make_policy(env)
        with self.assertRaisesRegex(RuntimeError, "in the middle of a collection"):
            collect(env, lambda features: collect(env, inner, 1), 1)


@pytest.mark.slow
class ForksTest(parameterized.TestCase):
    def assert_refused_in_a_fork(self, function, cause):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)  # Ends a hang.
            try:
                function()
            except RuntimeError as error:
                os.write(writing, str(error).encode())
            finally:
                os._exit(0)
        os.close(writing)
        with open(reading) as said:
            self.assertRegex(said.read(), f'fork of one that had started {cause}.*"spawn"')
        os.waitpid(child, 0)

    @parameterized.parameters(
        policies.make_policy, lambda _: custom_policies.SoftmaxTable([[0, 0]])
    )
    def test_a_forked_child_that_collects_is_told_the_cure(self, make_policy):
        env = batch_env.make_batch_env(envs.Counter)
        policy = make_policy(env)
        collect(env, policy, 1)
        self.assert_refused_in_a_fork(lambda: collect(env, policy, 1), "TensorFlow")

    def test_a_forked_child_cannot_garble_the_parents_workers(self):
        with batch_env.make_batch_env(envs.Counter, backend="process") as env:
            self.assert_refused_in_a_fork(env.reset, "this batch's workers")
            self.assertEqual(env.reset(), 0)
