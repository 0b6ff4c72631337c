"""`init_from` brings an earlier policy's weights, critic and statistics."""

import pathlib
import shutil

import gymnasium as gym
import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, policies, training, wrappers
from rollgrad.trajectory_collector import Collector
from tests import envs
from tests._agents import cue
from tests._agents.cue import NORMALIZED, raw, score, train
from tests.cli.run_commands_test import command
from tests.training import remembering_test, runs

DATA = pathlib.Path(__file__).parents[1] / "data"
IDLE = {"iterations": 1, "learning_rate": 1e-9}
A2C = {"algorithm": "a2c"}


class WarmStartTest(cue.WithFolder):
    @parameterized.product(
        kind=list(NORMALIZED), source=("", "policy.keras", "snapshots/iteration-30.keras")
    )
    def test_the_first_iteration_scores_what_the_earlier_policy_did(self, kind, source):
        train(NORMALIZED[kind](), out=self.out, snapshot_every=30)
        env = NORMALIZED[kind]()
        result = train(env, init_from=self.out / source, **IDLE)
        self.assertGreater(result.metrics[0]["mean_return"], 7.5)
        self.assertEqual(score(result.policy, env), 8)

    def test_a_runs_critic_comes_with_the_scale_of_its_rewards(self):
        old, new = NORMALIZED["batch"](), NORMALIZED["batch"]()
        options = {"discount": 0.9, **A2C}
        before = train(old, out=self.out, iterations=2, **options).value_network
        after = train(new, init_from=self.out, seed=5, **options, **IDLE).value_network
        for ours, theirs in zip(after.get_weights(), before.get_weights(), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)
        self.assertEqual(new.reward_statistics.count, 3 * 16 * 8)

    def test_the_policy_applies_the_wrappers_that_the_batch_lacks_and_so_resumes(self):
        train(NORMALIZED["batch"](), out=self.out)
        more = self.folder / "more"
        policy = train(raw(), init_from=self.out, out=more, **IDLE).policy
        policy.set_deterministic(True)
        np.testing.assert_array_equal(policy.act([[100.0], [101.0]]), [0, 1])
        shutil.rmtree(self.out)
        rows = train(raw(), out=more, resume=True, iterations=2, learning_rate=1e-9).metrics
        self.assertGreater(min(row["mean_return"] for row in rows), 7.5)
        self.assertEqual(score(training.load_policy(more / "policy.keras"), raw()), 8)

    def test_a_resumed_run_keeps_its_own_weights(self):
        train(NORMALIZED["batch"](), out=self.out, iterations=1)
        options = {"init_from": self.out, "anneal": False}
        whole, broken = self.folder / "whole", self.folder / "broken"
        train(NORMALIZED["batch"](), out=whole, iterations=4, **options)
        for count in (2, 4):
            train(NORMALIZED["batch"](), out=broken, resume=True, iterations=count, **options)
        runs.assert_same_run(whole, broken)

    def test_one_spread_may_start_a_policy_that_has_one_for_each_dimension(self):
        env = batch_env.BatchEnv([envs.AnySpaces(action_space=envs.SPACES["box"])])
        training.save_policy(policies.make_policy(env, init_std=0.25), self.path, env)
        policy = policies.make_policy(env, per_dimension_std=True)
        train(env, policy, init_from=self.path, **IDLE)
        np.testing.assert_allclose(policy.get_dist([[0.0, 0.0]]).stddev(), [[0.25, 0.25]], 1e-5)

    @parameterized.parameters(
        ({"arm": (3,)}, {}, r"observation\['arm'\] is .* \(2,\), but here that is .* \(3,\)"),
        ({"arm": (2,), "leg": (1,)}, {}, r"observation\['leg'\] is missing"),
        (
            {"arm": (2,)},
            {"hidden_sizes": (5,)},
            r"hidden_layers\[0\].kernel has the shape \(2, 5\)",
        ),
        ({"arm": (2,)}, {"activation": "relu"}, "acts otherwise"),
    )
    def test_what_does_not_fit_is_named_and_nothing_changes(self, shapes, options, cause):
        def make(shapes):
            space = gym.spaces.Dict(
                {key: gym.spaces.Box(-9.0, 9.0, x) for key, x in shapes.items()}
            )
            return wrappers.Normalize(batch_env.BatchEnv([envs.AnySpaces(space)]))

        env = make({"arm": (2,)})
        train(env, policies.make_policy(env, hidden_sizes=(4,)), out=self.out, iterations=1)
        env, stored = make(shapes), self.path.read_bytes()
        policy = policies.make_policy(env, **{"hidden_sizes": (4,), **options})
        weights = policy.get_weights()
        with self.assertRaisesRegex(ValueError, cause):
            train(env, policy, init_from=self.out, out=self.out, overwrite=True)
        np.testing.assert_equal(policy.get_weights(), weights)
        self.assertEqual((self.path.read_bytes(), env.n_observations_seen), (stored, 0))

    def test_other_actions_and_a_missing_or_damaged_file_are_named(self):
        train(raw(), out=self.out, iterations=1)
        env = batch_env.BatchEnv([envs.AnySpaces(raw().observation_space, gym.spaces.Discrete(3))])
        with self.assertRaisesRegex(
            ValueError, r"action is Discrete\(2\), but here that is Discrete\(3\)"
        ):
            train(env, init_from=self.out)
        with self.assertRaisesRegex(FileNotFoundError, "init_from is .*nowhere"):
            train(raw(), init_from=self.folder / "nowhere")
        self.path.write_bytes(self.path.read_bytes()[:-50])
        with self.assertRaisesRegex(ValueError, "policy.keras cannot be read"):
            train(raw(), init_from=self.out)

    @parameterized.parameters(
        ("run-v1", None, wrappers.Normalize),
        ("run-v2", None, wrappers.Normalize),
        ("run-v3", None, wrappers.Normalize),
        ("run-v3-gym", None, lambda env: env),
        ("run-v1-own", "Pendulum-v1", wrappers.Normalize),
        ("run-v2-own", None, lambda env: remembering_test.stack(wrappers.Normalize(env))),
    )
    @pytest.mark.slow
    def test_a_run_of_an_earlier_release_starts_one_that_acts_as_it_did(self, name, task, wrap):
        with training.load_run(DATA / name, env=task, n_envs=2) as run:
            expected = Collector(run.env, run.policy, max_steps=5).act(seed=0).log_probs
            own = [gym.wrappers.NormalizeObservation] * ("gym" in name)
            env = wrap(batch_env.make_batch_env(run.settings.env, 2, wrappers=own))
        policy = training.load_policy(DATA / name / "policy.keras")
        policy.set_weights([0 * each + 1 for each in policy.get_weights()])
        if env.batch_wrappers:
            env.freeze()
        else:
            env.set_attr("update_running_mean", False)
        train(env, policy, init_from=DATA / name, max_steps=5, **IDLE)
        found = Collector(env, policy, max_steps=5).act(seed=0).log_probs
        np.testing.assert_allclose(found, expected, atol=1e-4)

    @pytest.mark.slow
    def test_the_command_takes_the_earlier_runs_policy_and_wrappers(self):
        flags = "--env=CartPole-v1", "--iterations=1", "--n_envs=2", "--noprogress"
        shape = "--hidden_sizes=5", "--frame_stack=2", "--algorithm=a2c"
        self.assertEqual(command("train", *flags, *shape, f"--out={self.out}")[0], 0)
        more, idle = self.folder / "more", ("--learning_rate=1e-9", f"--init_from={self.out}")
        status, printed = command("train", *flags, *idle, f"--out={more}")
        self.assertEqual(status, 0, printed)
        with training.load_run(self.out) as before, training.load_run(more) as after:
            self.assertEqual((after.settings.hidden_sizes, after.settings.frame_stack), ("5", 2))
            self.assertTrue(after.settings.normalize_observations)
            for ours, theirs in zip(after.policy.weights, before.policy.weights, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-6)
        shutil.rmtree(self.out)
        self.assertEqual(command("train", f"--out={more}", "--resume", "--iterations=2")[0], 0)

    @pytest.mark.slow
    def test_the_command_takes_the_network_of_a_file_from_python(self):
        env = batch_env.make_batch_env("CartPole-v1")
        policy = policies.make_policy(env, hidden_sizes=(3,), activation="relu")
        training.save_policy(policy, self.folder / "clone.keras", env)
        flags = "--env=CartPole-v1", "--algorithm=a2c", "--learning_rate=1e-9", f"--out={self.out}"
        for more in (
            ("--iterations=1", f"--init_from={self.folder}/clone.keras"),
            ("--iterations=2", "--resume"),
        ):
            status, printed = command("train", *flags, *more)
            self.assertEqual(status, 0, printed)
        shown = np.float32([[1, 2, 3, 4]])
        found = training.load_policy(self.path).get_dist(shown).logits
        np.testing.assert_allclose(found, policy.get_dist(shown).logits, atol=1e-5)
