"""Errors, deaths, hangs and interrupts, with real worker processes."""

import functools
import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, policies
from tests import envs
from tests.batch_env.backends import contract

pytestmark = pytest.mark.timeout(90)  # A hang fails, and does not stall the run.


def has_ended(pid):
    """Waits for a process that is not this one's child, and so is reaped by someone else."""
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.slow
class WorkersTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.policy = policies.make_policy(envs.Faulty())
        cls.shared = cls.enterClassContext(
            batch_env.make_batch_env(envs.Faulty, 3, backend="process", n_workers=2)
        )

    def setUp(self):
        super().setUp()
        gc.collect()
        before = self.held()
        self.addCleanup(lambda: self.assertEqual(self.held(), before))

    def held(self):
        process = psutil.Process()
        return process.children(recursive=True), process.num_fds()

    def make(self, fault=None, once=None, **options):
        """Returns three environments on two workers; the last one has the fault."""
        env = batch_env.make_batch_env(envs.Faulty, 3, backend="process", n_workers=2, **options)
        self.addCleanup(env.close)
        env.set_attr("fault", fault, 2)
        env.set_attr("once", once, 2)
        return env

    def reuse(self, fault):
        """Is `make` on workers that are running already, for a fault that they survive."""
        self.shared.set_attr("fault", fault, 2)
        return self.shared

    def collect(self, env, **options):
        return contract.collect(env, self.policy, 5, seed=0, **options).batch

    def undisturbed(self):
        return self.collect(batch_env.BatchEnv([envs.Faulty]))

    def start_script(self, source, **options):
        path = self.create_tempfile(content=textwrap.dedent(source)).full_path
        environment = {**os.environ, "PYTHONPATH": os.getcwd()}
        return self.enter_context(
            subprocess.Popen(
                [sys.executable, path],
                stdout=subprocess.PIPE,
                text=True,
                env=environment,
                **options,
            )
        )

    def test_error_in_a_constructor_reaches_the_caller(self):
        with self.assertRaisesRegex(
            batch_env.WorkerError, r"(?s)no such level.*environment \d in its constr.*Traceback"
        ):
            self.make(env_kwargs={"fault": "constructor"})

    @parameterized.parameters(("reset", "numpy"), ("step", "numpy"), ("step", "graph"))
    def test_error_names_the_environment_and_the_batch_goes_on(self, fault, actor):
        env = self.reuse(fault)
        with self.assertRaisesRegex(
            batch_env.WorkerError, rf"(?s)no such level.*environment 2 in {fault}.*envs.py"
        ) as caught:
            self.collect(env, actor=actor)
        self.assertIsInstance(caught.exception, KeyError)
        env.set_attr("fault", None)
        contract.assert_same_episodes(self.collect(env), self.undisturbed())

    @parameterized.parameters(("exit", "exited with status 3"), ("kill", "SIGKILL"))
    def test_death_gives_the_exit_status(self, fault, status):
        env = self.make(fault)
        for _ in range(2):
            with self.assertRaisesRegex(batch_env.WorkerDiedError, f"environments 2 .*{status}"):
                self.collect(env)

    @parameterized.parameters("numpy", "graph")
    def test_restart_gives_the_undisturbed_episodes(self, actor):
        env = self.make("kill", os.path.join(self.create_tempdir(), "died"), max_restarts=1)
        with self.assertWarnsRegex(RuntimeWarning, "SIGKILL"):
            contract.assert_same_episodes(self.collect(env, actor=actor), self.undisturbed())
        self.assertEqual(env.get_attr("fault"), [None, None, "kill"])

    def test_restarts_run_out(self):
        env = self.make("exit", max_restarts=1)
        with self.assertWarns(RuntimeWarning), self.assertRaises(batch_env.WorkerDiedError):
            self.collect(env)

    def test_unseeded_episode_that_is_lost_is_an_error_until_a_reset(self):
        env = self.make("kill", os.path.join(self.create_tempdir(), "died"), max_restarts=1)
        env.reset()
        env.reset()
        env.step([0] * 3)
        with (
            self.assertWarns(RuntimeWarning),
            self.assertRaisesRegex(batch_env.WorkerDiedError, "only seeded episodes"),
        ):
            env.step([0] * 3)
        env.reset()
        self.assertTrue(env.advance([0] * 3).live.all())

    def test_hang_ends_at_the_timeout(self):
        env = self.make("hold_gil", timeout=1)
        with self.assertRaisesRegex(batch_env.WorkerTimeoutError, "1 s .*environments 2 to 2"):
            self.collect(env)

    def test_a_stopped_worker_ends_at_the_timeout_even_in_a_long_send(self):
        env = self.make(timeout=1)
        os.kill(env.env_method("pid")[0], signal.SIGSTOP)
        large = policies.make_policy(env, hidden_sizes=(512, 512))
        with self.assertRaisesRegex(batch_env.WorkerTimeoutError, "worker 0"):
            contract.collect(env, large, 3)

    def test_hang_in_a_constructor_ends_at_the_timeout(self):
        with self.assertRaises(TimeoutError):
            self.make(timeout=0.5, initializer=functools.partial(time.sleep, 1000))

    @parameterized.parameters("hang", "hold_gil")
    def test_ctrl_c_interrupts_once_and_the_batch_goes_on(self, fault):
        marker = os.path.join(self.create_tempdir(), "stuck")
        env = self.make(fault, marker)
        pids = env.env_method("pid")
        # A shell starts a job in the background with SIGINT ignored.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, before)

        def press_ctrl_c():
            while not os.path.exists(marker):
                time.sleep(0.01)
            for pid in {*pids, os.getpid()}:
                os.kill(pid, signal.SIGINT)

        threading.Thread(target=press_ctrl_c, daemon=True).start()
        with self.assertRaises(KeyboardInterrupt):
            self.collect(env)
        self.assertEqual(env.reset().tolist(), [[0]] * 3)
        contract.assert_same_episodes(self.collect(env), self.undisturbed())
        self.assertEqual(env.env_method("pid"), pids)

    def test_worker_that_ignores_the_interruption_is_replaced(self):
        marker = os.path.join(self.create_tempdir(), "stuck")
        deaf = functools.partial(signal.signal, signal.SIGUSR1, signal.SIG_IGN)
        env = self.make("hang", marker, initializer=deaf)
        env.set_attr("fault", "step", 0)
        with self.assertRaises(KeyError):
            self.collect(env)
        with self.assertWarnsRegex(RuntimeWarning, "interrupted call"):
            env.set_attr("fault", None)
        contract.assert_same_episodes(self.collect(env), self.undisturbed())

    def test_workers_exit_when_the_parent_is_killed(self):
        marker = os.path.join(self.create_tempdir(), "stuck")
        parent = self.start_script(f"""
            from rollgrad import batch_env
            from tests import envs
            env = batch_env.make_batch_env(envs.Faulty, 2, backend="process", n_workers=2)
            env.set_attr("fault", "hold_gil", 1)
            env.set_attr("once", {marker!r}, 1)
            print(*env.env_method("pid"), flush=True)
            env.reset()
            while True:
                env.step([0, 0])
        """)
        pids = list(map(int, parent.stdout.readline().split()))
        while not os.path.exists(marker):
            time.sleep(0.01)
        parent.kill()
        self.assertEqual([has_ended(pid) for pid in pids], [True, True])

    @parameterized.parameters(
        ("shape", "numpy", r"Environment 2: The observation has shape \(\)"),
        ("info", "numpy", r"Environment 2: info\['lock'\]"),
        ("info", "graph", r"Environment 2: info\['lock'\]"),
    )
    def test_bad_value_names_the_environment_and_the_field(self, fault, actor, message):
        with self.assertRaisesRegex(ValueError, message):
            self.collect(self.reuse(fault), actor=actor, keep_infos=True)

    def test_unguarded_script_with_its_own_class_and_id(self):
        script = self.start_script("""
            import sys
            import gymnasium as gym
            from rollgrad import batch_env

            class Own(gym.Env):
                observation_space = action_space = gym.spaces.Discrete(9)
                def reset(self, seed=None, options=None):
                    return 7, {}

            gym.register("Own-v0", Own)
            env = batch_env.make_batch_env("Own-v0", 2, backend="process")
            print(env.reset().tolist(), "tensorflow" in sys.modules)
        """)
        self.assertEqual((script.stdout.read(), script.wait()), ("[7, 7] False\n", 0))

    def test_workers_stay_free_of_tensorflow_and_of_thread_pools(self):
        env = self.make(initializer=lambda: os.environ.update(ROLLGRAD_TEST="set"))
        self.collect(env)
        found = env.env_method(
            "evaluate",
            lambda: (
                "tensorflow" in sys.modules,
                os.environ["OPENBLAS_NUM_THREADS"],
                os.environ["ROLLGRAD_TEST"],
            ),
        )
        self.assertEqual(found, [(False, "1", "set")] * 3)

    def test_environment_may_print_and_start_a_child(self):
        env = self.make("child")
        env.set_attr("fault", "print", 0)
        contract.assert_same_episodes(self.collect(env), self.undisturbed())
        (child,) = env.get_attr("child_pid", 2)
        env.close()
        self.assertTrue(has_ended(child))

    @parameterized.parameters(("two_arguments", "lava at 7"), ("unpicklable_error", "holds a lock"))
    def test_awkward_exception_keeps_its_message(self, fault, message):
        with self.assertRaisesRegex(batch_env.WorkerError, f"(?s){message}.*environment 2.*Trace"):
            self.collect(self.reuse(fault))

    def test_answer_larger_than_the_shared_memory_arrives_whole(self):
        (answer,) = self.make().env_method("evaluate", lambda: np.arange(5_000_000), indices=0)
        np.testing.assert_array_equal(answer, np.arange(5_000_000))

    def test_dropped_batch_ends_its_workers(self):
        env = batch_env.make_batch_env(envs.Faulty, 1, backend="process")
        (pid,) = env.env_method("pid")
        del env
        self.assertFalse(psutil.pid_exists(pid))

    def test_factory_that_cannot_be_pickled_is_named(self):
        lock = threading.Lock()
        with self.assertRaisesRegex(ValueError, "cannot be pickled"):
            batch_env.make_batch_env(lambda: lock and gym.make("CartPole-v1"), backend="process")
