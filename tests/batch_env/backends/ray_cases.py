"""The tests that start Ray. `scripts/test-ray` runs them, under `scripts/loopback-only`."""

import functools
import os
import pathlib
import signal
import threading
import time
import warnings
from unittest import mock

import pytest
import ray
from absl.testing import absltest, parameterized
from ray.cluster_utils import Cluster

from benchmarks import loopback
from rollgrad import batch_env, policies, studies
from rollgrad._workers.ray_transport import RayChannel
from rollgrad._workers.transport import Addend
from rollgrad.trajectory_collector import Collector
from tests import envs, own_policies
from tests.batch_env.backends import contract
from tests.studies import functions
from tests.trajectory_collector import parity, roles_test, spread

pytestmark = pytest.mark.slow


def setUpModule():
    loopback.require_loopback_only()


class LocalRayTest(contract.OwnEnvironmentsContract, parameterized.TestCase):
    options = {"backend": "ray", "n_workers": 2}

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        # While one batch is open, the Ray that it started serves the others.
        cls.signals = []
        signal.signal(signal.SIGTERM, lambda number, _: cls.signals.append(number))
        cls.first = batch_env.make_batch_env(envs.Faulty, 1, backend="ray")

    @classmethod
    def tearDownClass(cls):
        cls.first.close()
        assert not ray.is_initialized()
        # The caller's handler is back, for the kernel too.
        signal.raise_signal(signal.SIGTERM)
        assert cls.signals == [signal.SIGTERM]
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        super().tearDownClass()

    def test_usage_statistics_are_off(self):
        setting = self.first.env_method("evaluate", lambda: os.environ["RAY_USAGE_STATS_ENABLED"])
        self.assertEqual(setting, ["0"])

    def test_own_policies_act_in_the_workers_as_they_do_here(self):
        for name in ("beta", "two_layer_lstm", "image_and_vector"):
            policy, kwargs = own_policies.make(name)
            here = batch_env.make_batch_env(envs.AnySpaces, 2, env_kwargs=kwargs)
            with self.subTest(name), self.make(envs.AnySpaces, 3, env_kwargs=kwargs) as env:
                found, expected = (Collector(each, policy).act(7, seed=5) for each in (env, here))
                own_policies.assert_same_episodes(found, expected)
                ((modules, _),) = env.batch_core.apply(0, envs.process_facts)
                self.assertEqual({"onnxruntime", "tensorflow"} & set(modules), {"onnxruntime"})

    @parameterized.named_parameters(parity.named_cases("ray"))
    def test_it_equals_the_serial_eager_result(self, *values):
        parity.check(parity.Case(*values), lambda task: self.make(task, parity.N_SLOTS))

    @parameterized.parameters(
        ("Hunt", {"joins_at": 2}, "segments", "gru"),
        ("Script", {"orders": ("aab", "a", "babba")}, "episodes", None),
    )
    def test_roles_and_turns_give_the_serial_eager_result(self, *case):
        roles_test.check_backend(functools.partial(roles_test.make, backend="ray"), *case)

    def test_errors_deaths_and_hangs_are_named(self):
        for fault, error, message in [
            ("two_arguments", envs.TwoArgumentError, "(?s)lava at 7.*environment 1.*Traceback"),
            ("exit", batch_env.WorkerDiedError, "environments 1 to 1"),
            ("hang", batch_env.WorkerTimeoutError, "environments 1 to 1"),
        ]:
            with self.subTest(fault), self.make(envs.Faulty, 2, timeout=3) as env:
                env.set_attr("fault", fault, 1)
                with self.assertRaisesRegex(error, message):
                    contract.collect(env, policies.make_policy(env), 2)

    def test_a_tree_adds_each_answer_once_and_names_the_worker_that_spoils_it(self):
        env = batch_env.make_batch_env(envs.Faulty, 4, backend="ray", n_workers=4, timeout=3)
        pool = self.enter_context(env).batch_core.backend
        terms = {i: functools.partial(lambda i, _: Addend([10**i, None]), i) for i in range(4)}
        with mock.patch.object(RayChannel, "send") as send, warnings.catch_warnings(action="error"):
            for indices, total in [([0, 1, 2, 3], 1111), ([3, 1], 1010), ([2], 100)]:
                self.assertEqual(pool.add_up({i: terms[i] for i in indices}), Addend([total, None]))
        send.assert_not_called()
        # Worker 3 is two steps from the root.
        self.assertIsNone(pool.add_up(terms | {3: lambda _: "no addend"}))
        with self.assertRaisesRegex(ZeroDivisionError, "In worker 3"):
            pool.add_up(terms | {3: lambda _: 1 / 0})
        with self.assertRaisesRegex(batch_env.WorkerTimeoutError, r"from worker 3 \([^)]*\)\."):
            pool.add_up(terms | {3: lambda _: time.sleep(60)})


class ClusterTest(absltest.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        head = {"num_cpus": 1, "include_dashboard": False}
        cls.cluster = Cluster(initialize_head=True, head_node_args=head)
        cls.addClassCleanup(cls.cluster.shutdown)

    def add_second_node(self):
        """Each test removes it again."""
        self.assertEmpty(self.cluster.worker_nodes)
        return self.cluster.add_node(num_cpus=1)

    def remove_once_stuck(self, node, marker):
        def remove_node():
            while not os.path.exists(marker):
                time.sleep(0.05)
            self.cluster.remove_node(node)

        remover = threading.Thread(target=remove_node, daemon=True)
        remover.start()
        return remover

    def make_on_two_nodes(self, env):
        """Returns a batch with an environment for each worker, and the node that may be removed."""
        node = self.add_second_node()
        options = {"n_workers": 4, "address": self.cluster.address, "max_restarts": 4}
        return self.enter_context(batch_env.make_batch_env(env, 4, backend="ray", **options)), node

    def test_gradients_add_up_in_a_tree_and_outlast_a_node(self):
        env, node = self.make_on_two_nodes(envs.Pictures)
        homes = env.env_method("evaluate", lambda: ray.get_runtime_context().get_node_id())
        self.assertLen(set(homes), 2)
        policy = spread.policy_of("cnn")
        gradient, expected = spread.taped(env, policy, "workers")[1], spread.in_parent(policy)[1]()
        with mock.patch.object(RayChannel, "send") as send:
            spread.assert_same_gradient(gradient(), expected)
        send.assert_not_called()
        self.cluster.remove_node(node)
        with self.assertWarnsRegex(RuntimeWarning, "was lost") as caught:
            spread.assert_same_gradient(gradient(), expected)
        self.assertNotIn("reach each other", str([each.message for each in caught.warnings]))

    def test_node_removed_in_mid_collection_changes_no_episode(self):
        env, node = self.make_on_two_nodes(envs.Faulty)
        homes = env.env_method("evaluate", lambda: ray.get_runtime_context().get_node_id())
        self.assertLen(set(homes), 2)
        marker = os.path.join(self.create_tempdir(), "stuck")
        env.set_attr("fault", "hang", homes.index(node.node_id))
        env.set_attr("once", marker)
        remover = self.remove_once_stuck(node, marker)
        policy = policies.make_policy(env)
        with self.assertWarnsRegex(RuntimeWarning, "was lost"):
            found = contract.collect(env, policy, 9, seed=0).batch
        remover.join()
        expected = contract.collect(batch_env.BatchEnv([envs.Faulty]), policy, 9, seed=0).batch
        contract.assert_same_episodes(found, expected)

    def test_a_study_outlasts_a_node_and_its_runs_files_come_back(self):
        node, folder = self.add_second_node(), pathlib.Path(self.create_tempdir())
        settings = {"marker": folder / "stuck", "node": node.node_id}
        remover = self.remove_once_stuck(node, settings["marker"])
        study = studies.run(
            functions.stuck_once,
            folder / "study",
            seeds=3,
            settings=settings,
            address=self.cluster.address,
        )
        remover.join()
        self.assertEqual(study.compare().scores["all"][None].tolist(), [0, 1, 2])
        written = [(run / "inner" / "seed").read_text() for run in study.runs["all"]]
        self.assertEqual(written, ["0", "1", "2"])
