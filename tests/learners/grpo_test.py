"""GRPO's step against exact gradients, and its reference."""

import math
import pathlib
import shutil

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import (
    batch_env,
    gradient_checks,
    learners,
    objectives,
    param_utils,
    policies,
    training,
    wrappers,
)
from rollgrad._support import global_random
from rollgrad.trajectory_collector import Collector, score_trajectories
from tests.cli.run_commands_test import command
from tests.training import runs

pytestmark = pytest.mark.slow


def one_step_of(policy, **options):
    """Returns the gradient that one plain step of GRPO takes, for `check_estimator`."""
    options |= {"epochs": 1, "minibatch_size": 10**6, "max_gradient_norm": math.inf}
    learner = learners.GRPO(policy, optimizer=keras.optimizers.SGD(1.0), **options)

    def gradient(env, policy, seed):
        before = param_utils.get_flat_params(policy)
        learner.update(Collector(env, policy).act(seed=seed, group_size=8), learners.Context())
        step = param_utils.get_flat_params(policy) - before
        param_utils.set_flat_params(policy, before)
        return -step

    return gradient


class Regularised(gradient_checks.TabularMDP):
    """Two states, of which the action picks the next. Its exact return is less the divergence."""

    def __init__(self, rewards, weight):
        super().__init__(np.eye(2)[None].repeat(2, axis=0), rewards, horizon=3, start=[1, 0])
        self.table, self.weight = np.float32(rewards), weight
        self.reference = self.with_logits([[0, 0], [0, -3]])

    def with_logits(self, logits):
        policy = policies.make_policy(self)
        policy.output_layer.set_weights([np.float32(logits), np.zeros(2)])
        return policy

    def make_policy(self):
        return self.with_logits([[0, 0.3], [0, 0.8]])

    def differentiable_return(self, policy, discount):
        ours, theirs = (x.get_dist(np.eye(2)).probs_parameter() for x in (policy, self.reference))
        gains = tf.reduce_sum(ours * (self.table - self.weight * tf.math.log(ours / theirs)), 1)
        visits = tf.constant([[1.0, 0]])
        return tf.reduce_sum((visits + visits @ ours + visits @ ours @ ours) * gains)


class GradientTest(parameterized.TestCase):
    def test_it_is_consistent_for_episodes_of_unequal_lengths(self):
        policy = gradient_checks.delayed_reward_mdp().make_policy()
        report = gradient_checks.check_estimator(
            gradient_fn=one_step_of(policy), policy=policy, seed=0
        )
        self.assertEqual(report.verdict, "consistent")

    def test_with_a_reference_it_is_that_of_the_return_less_the_divergence(self):
        task = Regularised([[0, 1], [0, 0.5]], weight=0.7)
        policy = task.make_policy()
        gradient = one_step_of(policy, reference=task.reference, kl_weight=0.7)
        report = gradient_checks.check_estimator(
            gradient_fn=gradient, task=task, policy=policy, seed=0
        )
        self.assertEqual(report.verdict, "consistent")

    def test_the_checker_passes_the_penalty_and_finds_its_shortcut_biased(self):
        task = Regularised(np.zeros((2, 2)), weight=1.0)

        def theirs(result):
            return tf.stop_gradient(score_trajectories(task.reference, result).log_probs)

        losses = {
            "whole": lambda x: objectives.KLPenalty()(x.log_probs, theirs(x), x.masks),
            "own": lambda x: objectives.REINFORCE()(x.log_probs, theirs(x) - x.log_probs, x.masks),
        }
        found = gradient_checks.compare_estimators(losses, task=task, seed=0)
        self.assertEqual((found["whole"].verdict, found["own"].verdict), ("consistent", "biased"))

    def test_dividing_by_the_spread_scales_it_as_the_sum_over_all_groups_says(self):
        task = gradient_checks.TabularMDP(np.ones((1, 2, 1)), [[0, 1]], horizon=1)
        policy = policies.make_policy(task, layer_arguments={"kernel_initializer": "zeros"})
        report = gradient_checks.check_estimator(
            gradient_fn=one_step_of(policy, scale_by_spread=True),
            task=task,
            policy=policy,
            n_batches=60,
            seed=0,
        )
        self.assertAlmostEqual(report.scale, 1.8557, delta=0.02)


def make(backend="serial"):
    env = batch_env.make_batch_env("CartPole-v1", 4, backend=backend, max_episode_steps=40)
    return wrappers.Normalize(env, clip_observations=1.0)


def train(env, policy=None, **options):
    global_random.seed(0)
    options = {"iterations": 2, "n_trajectories": 16, "seed": 0, "show_progress": False} | options
    return training.train(env, policy or policies.make_policy(env), **options)


class ReferenceTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())
        self.first = self.folder / "first"

    @parameterized.product(
        backend=("serial", "process", "tensorflow"), unit=("episodes", "segments")
    )
    def test_unnormalized_observations_are_those_of_the_wrappers_inside(self, backend, unit):
        with batch_env.make_batch_env("CartPole-v1", 2, backend=backend) as raw:
            inner = wrappers.FrameStack(raw, 2)
            env = wrappers.Normalize(inner, clip_observations=0.1)
            blind = {"layer_arguments": {"kernel_initializer": "zeros"}}
            policy = policies.make_policy(env, **blind)
            batches = []
            for each in (env, inner):
                collect = getattr(Collector(each, policy, seed=0, keep_unnormalized=True), unit)
                batches.append([collect(9).batch for _ in range(2)][1])
        found = batches[0][1:].unnormalized().observations
        np.testing.assert_allclose(found, batches[1][1:].observations, atol=1e-6)

    def test_a_normalised_record_does_not_pass_for_an_unnormalised_one(self):
        policy = policies.make_policy(make())
        batch = Collector(make(), policy).act(8, group_size=8)
        with self.assertRaisesRegex(ValueError, "keep_unnormalized=True"):
            learners.GRPO(policy, reference=policy.copy()).update(batch, learners.Context())

    @parameterized.parameters("init_from", "reference", "object")
    def test_it_scores_raw_observations_with_its_own_frozen_statistics(self, source):
        env = make()
        trained = train(env, out=self.first).policy
        saved, expected = training.load_policy(self.first / "policy.keras"), []

        def note(progress):
            steps = progress.trajectories.batch.packed
            theirs = saved.log_prob(steps.unnormalized_observations, steps.actions)
            expected.append(np.sum(steps.log_probs - theirs) / 16)

        options = {source: self.first}
        if source == "object":  # It knows no wrappers, and so takes the batch's as they are now.
            options = {"reference": policies.make_policy(env)}
            options["reference"].set_weights(trained.get_weights())
        env = env if source == "object" else make()
        rows = train(env, algorithm="grpo", iterations=3, callbacks=[note], **options).metrics
        found = [row["reference_kl"] for row in rows]
        np.testing.assert_allclose(found, expected, atol=1e-4)
        self.assertEqual(abs(found[0]) < 1e-5, source == "init_from")

    def test_a_run_resumes_exactly_after_its_reference_has_gone(self):
        train(make(), out=self.first)
        whole, broken = self.folder / "whole", self.folder / "broken"
        options = {"algorithm": "grpo", "init_from": self.first, "iterations": 4}
        train(make(), out=whole, **options)
        train(make(), out=broken, callbacks=[lambda x: x.iteration == 2], **options)
        with self.assertRaisesRegex(ValueError, "another reference"):
            train(make(), out=broken, resume=True, reference=whole, **options)
        shutil.rmtree(self.first)
        train(make(), out=broken, resume=True, **options)
        runs.assert_same_files(broken, whole)

    def test_the_command_learns_and_stays_near_its_reference_as_it_is_weighted(self):
        def run(name, *flags):
            common = "--env=CartPole-v1", "--algorithm=grpo", "--iterations=12", "--noprogress"
            status, printed = command("train", *common, *flags, f"--out={self.folder / name}")
            self.assertEqual(status, 0, printed)
            return runs.metrics_of(self.folder / name)[-1]

        run("first", "--iterations=1", "--group_size=2")
        free = run("free", f"--reference={self.first}", "--kl_weight=0")
        held = run("held", f"--reference={self.first}", "--kl_weight=100")
        self.assertGreater(float(free["mean_return"]), 60)
        self.assertLess(float(held["reference_kl"]), float(free["reference_kl"]) / 10)
        self.assertIn("--group_size=8", (self.folder / "free" / "settings.flags").read_text())
        self.assertEqual(run("first", "--resume", "--iterations=2")["iteration"], "2")

    @parameterized.parameters(
        ({"kl_weight": 0.1}, "kl_weight needs a policy to stay near"),
        ({"group_size": 1}, "group_size must be .*at least 2"),
        ({"n_trajectories": 12}, "no multiple of group_size=8"),
        ({"reference": "nowhere"}, "reference is nowhere, which does not exist"),
    )
    def test_options_that_do_not_fit_are_refused(self, options, text):
        with self.assertRaisesRegex((ValueError, FileNotFoundError), text):
            train(make(), algorithm="grpo", **options)

    def test_a_learner_that_is_made_already_keeps_its_group_size(self):
        policy = policies.make_policy(make())
        with self.assertRaisesRegex(ValueError, "group_size is 8, but this GRPO has 4"):
            train(make(), policy, learner=learners.GRPO(policy, 4), group_size=8)

    def test_statistics_that_move_inside_the_environments_are_refused(self):
        env = batch_env.make_batch_env("CartPole-v1", wrappers=[gym.wrappers.NormalizeObservation])
        with self.assertRaisesRegex(ValueError, "those of NormalizeObservation move"):
            train(env, algorithm="grpo", reference=policies.make_policy(env))
