import pathlib

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, evaluation, objectives, policies, training, wrappers
from rollgrad._support import global_random
from tests import custom_policies, envs
from tests.training import runs


class PaysForOne(envs.Counter):
    """Pays 1 for action 1, and shows nothing."""

    def observe(self):
        return np.zeros(1, np.float32)

    def step(self, action):
        self.reward = float(action)
        return super().step(action)


class Masked(PaysForOne):
    """The action that would pay most is forbidden."""

    def __init__(self):
        super().__init__(action_space=gym.spaces.Discrete(3))

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_mask": [1, 1, 0]}

    def step(self, action):
        assert action != 2
        return *super().step(action)[:4], {"action_mask": [1, 1, 0]}


def train(env, policy=None, **options):
    global_random.seed(0)
    policy = policy or policies.make_policy(env)
    return training.train(env, policy, show_progress=False, **options)


def own_loss(trajectories):
    return objectives.REINFORCE()(trajectories.log_probs, trajectories.rewards, trajectories.masks)


class LearningTest(parameterized.TestCase):
    @parameterized.parameters("reinforce", "a2c", "ppo")
    @pytest.mark.slow
    def test_each_algorithm_learns_the_best_allowed_action(self, algorithm):
        env = batch_env.make_batch_env(Masked, 8)
        result = train(
            env, algorithm=algorithm, n_trajectories=32, iterations=12, learning_rate=0.3
        )
        chance = evaluation.action_probability(result.policy, [0.0], 1, action_masks=[1, 1, 0])
        self.assertGreater(chance, 0.9)
        self.assertEqual(result.metrics[-1]["env_steps"], 12 * 32 * 3)

    def test_one_step_on_a_users_loss_is_gradient_descent(self):
        env, seen = batch_env.make_batch_env(PaysForOne, 4, env_kwargs={"length": 1}), []
        result = train(
            env,
            loss_fn=own_loss,
            optimizer=keras.optimizers.SGD(2.0),
            max_gradient_norm=np.inf,
            iterations=1,
            callbacks=[seen.append],
        )
        # At equal logits, each paid action adds (-0.5, 0.5) to the gradient of the return.
        paid = seen[0].trajectories.rewards.mean()
        self.assertBetween(paid, 0.1, 0.9)
        np.testing.assert_allclose(result.policy.output_layer.bias, [-paid, paid], rtol=1e-6)

    @parameterized.parameters((True, 2.0), (False, 1.0))
    @pytest.mark.slow
    def test_the_critic_bootstraps_at_truncation_alone(self, truncates, expected):
        class OneStep(envs.Counter):
            observe = PaysForOne.observe

        env = batch_env.BatchEnv([OneStep(1, truncates=truncates)])
        result = train(
            env,
            algorithm="a2c",
            discount=0.5,
            value_network=keras.layers.Dense(1),
            value_weight=1,
            optimizer=keras.optimizers.SGD(1.0),
            iterations=20,
            n_trajectories=1,
        )
        # Cut off, the value solves v = 1 + v / 2. Terminated, it is 1.
        np.testing.assert_allclose(result.value_network(tf.zeros((1, 1))), [[expected]], rtol=1e-4)

    @parameterized.named_parameters(
        ("squashed", "box", lambda env: policies.make_policy(env, squash=True)),
        ("nested", "nested", policies.make_policy),
        ("lstm", "discrete", lambda env: policies.make_policy(env, recurrent="lstm")),
        ("own_recurrent", "discrete", lambda env: custom_policies.RunningSum()),
    )
    @pytest.mark.slow
    def test_ppo_scores_its_minibatches_as_they_were_acted(self, action_space, make_policy):
        env = batch_env.BatchEnv([envs.AnySpaces(action_space=envs.SPACES[action_space])])
        (row,) = train(
            env,
            make_policy(env),
            algorithm="ppo",
            optimizer=keras.optimizers.SGD(0.0),
            iterations=1,
            epochs=1,
            n_trajectories=6,
            minibatch_size=8,
        ).metrics
        self.assertLess(row["approximate_kl"], 1e-6)
        self.assertGreater(row["gradient_norm"], 1e-2)


class BookkeepingTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.out = pathlib.Path(self.create_tempdir(), "run")
        self.env = batch_env.make_batch_env(PaysForOne, 2)

    @pytest.mark.extras
    @pytest.mark.slow
    def test_the_folder_holds_the_run_and_each_row_is_there_at_once(self):
        from tensorboard.backend.event_processing import event_accumulator

        n_rows = []
        count = lambda progress: n_rows.append(len(runs.metrics_of(self.out)))  # noqa: E731
        train(self.env, out=self.out, iterations=3, callbacks=[count], tensorboard=True)
        self.assertEqual(n_rows, [1, 2, 3])
        self.assertCountEqual(
            [path.name for path in self.out.iterdir()],
            [
                *("metrics.csv", "policy.keras", "checkpoint.npz", "rollgrad_status.json"),
                *("learning_curve.png", "tensorboard"),
            ],
        )
        events = event_accumulator.EventAccumulator(str(self.out / "tensorboard")).Reload()
        self.assertEqual(
            [
                (e.step, float(tf.make_ndarray(e.tensor_proto)))
                for e in events.Tensors("mean_return")
            ],
            [
                (int(row["env_steps"]), float(row["mean_return"]))
                for row in runs.metrics_of(self.out)
            ],
        )

    @pytest.mark.slow
    def test_evaluation_keeps_the_best_policy_and_not_the_last(self):
        def spoil(progress):
            progress.policy.output_layer.bias.assign([0, 9] if progress.iteration < 3 else [9, 0])

        train(
            self.env, out=self.out, iterations=5, eval_every=2, eval_episodes=2, callbacks=[spoil]
        )
        with np.load(self.out / "evaluations.npz") as saved:
            self.assertEqual(saved["timesteps"].tolist(), [2 * 48, 4 * 48, 5 * 48])
            self.assertEqual(saved["results"].tolist(), [[3, 3], [0, 0], [0, 0]])
        for name, expected in {"best_policy.keras": 3, "policy.keras": 0}.items():
            policy = training.load_policy(self.out / name)
            self.assertEqual(evaluation.evaluate_policy(policy, self.env).mean, expected)

    @parameterized.named_parameters(
        ("callback", {"callbacks": [lambda progress: progress.iteration == 2]}, 2),
        ("total_steps", {"total_steps": 100}, 3),
        ("training_return", {"stop_at_return": 3}, 1),
        ("evaluation_return", {"stop_at_return": 3, "eval_every": 2}, 2),
    )
    def test_it_stops_early(self, options, n_iterations):
        result = train(batch_env.make_batch_env(envs.Counter, 2), **options)
        self.assertLen(result.metrics, n_iterations)

    @pytest.mark.slow
    def test_steps_per_iteration_follows_the_episodes_length(self):
        metrics = train(self.env, steps_per_iteration=60, iterations=2).metrics
        self.assertEqual(metrics[1]["n_episodes"], 20)

    @pytest.mark.slow
    def test_an_earlier_run_goes_only_when_asked_and_other_files_stay(self):
        train(self.env, out=self.out, iterations=2, eval_every=1)
        (self.out / "notes.txt").write_text("mine")
        with self.assertRaisesRegex(FileExistsError, "already holds a run"):
            train(self.env, out=self.out, iterations=1)
        self.assertLen(runs.metrics_of(self.out), 2)
        train(self.env, out=self.out, iterations=1, overwrite=True)
        self.assertLen(runs.metrics_of(self.out), 1)
        self.assertFalse((self.out / "best_policy.keras").exists())
        self.assertEqual((self.out / "notes.txt").read_text(), "mine")

    @pytest.mark.slow
    def test_two_runs_cannot_share_a_folder(self):
        def second_run(progress):
            train(self.env, out=self.out, resume=True)

        with self.assertRaisesRegex(FileExistsError, "Another run is training"):
            train(self.env, out=self.out, callbacks=[second_run])

    def test_a_diverged_update_is_undone(self):
        policy = policies.make_policy(self.env)
        with self.assertRaisesRegex(batch_env.NonFiniteError, "Iteration 1 diverged"):
            train(self.env, policy, loss_fn=lambda each: own_loss(each) * np.nan)
        np.testing.assert_array_equal(policy.output_layer.bias, [0, 0])

    @parameterized.parameters(
        (lambda each: each.log_probs, "scalar tensor, got shape"),
        (lambda each: tf.reduce_sum(each.batch.log_probs), "no gradient"),
    )
    def test_an_unusable_loss_is_explained(self, loss_fn, cause):
        with self.assertRaisesRegex(ValueError, cause):
            train(self.env, loss_fn=loss_fn)

    @parameterized.parameters(
        ({"discount": 1.5}, "discount must lie between"),
        ({"n_trajectories": 0}, "n_trajectories must be at least 1"),
        ({"max_steps": -1}, "max_steps must be at least 1"),
        ({"algorithm": "dqn"}, "algorithm must be one of"),
        ({"algorithm": "ppo", "baseline": "mean"}, "baseline does not apply to ppo"),
        ({"loss_fn": own_loss, "discount": 0.9}, "does not apply to your own loss_fn"),
        ({"n_trajectories": 2, "steps_per_iteration": 2}, "not both"),
        ({"learning_rat": 0.1}, "Unknown options: learning_rat"),
        ({"seed": -1}, "seed must be"),
    )
    def test_bad_options_are_named_before_anything_moves(self, options, cause):
        with self.assertRaisesRegex((ValueError, TypeError), cause):
            train(self.env, out=self.out, **options)
        self.assertEqual(self.env.get_attr("n_resets"), [0, 0])
        self.assertFalse(self.out.exists())


class ResumeTest(parameterized.TestCase):
    def train(self, out, stop_at=None, **options):
        def noisy_loss(trajectories):
            return own_loss(trajectories) * np.random.uniform()  # noqa: NPY002

        def interrupt(progress):
            if progress.iteration == stop_at:
                raise KeyboardInterrupt

        env = wrappers.Normalize(batch_env.make_batch_env("CartPole-v1", 3))
        options = {"iterations": 4, "eval_every": 1, "eval_episodes": 2, **options}
        train(env, out=out, loss_fn=noisy_loss, callbacks=[interrupt], **options)

    def test_an_interrupted_run_saves_and_then_ends_as_an_undisturbed_one(self):
        whole, broken = (pathlib.Path(self.create_tempdir()) for _ in range(2))
        self.train(whole)
        with self.assertRaises(KeyboardInterrupt):
            self.train(broken, stop_at=3)
        self.assertLen(runs.metrics_of(broken), 2)
        with self.assertRaisesRegex(ValueError, r"has seed=.\d+., so it cannot be resumed"):
            self.train(broken, resume=True, seed=1)
        self.train(broken, resume=True)
        runs.assert_same_run(broken, whole)

    @pytest.mark.slow
    def test_another_policy_cannot_take_over_a_checkpoint(self):
        out, env = self.create_tempdir(), batch_env.make_batch_env(PaysForOne)
        train(env, out=out, iterations=1)
        with self.assertRaisesRegex(ValueError, "checkpoint.npz is from another set-up"):
            train(env, policies.make_policy(env, hidden_sizes=(3,)), out=out, resume=True)
