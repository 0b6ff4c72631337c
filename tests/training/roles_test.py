"""Runs of several policies, and self-play: training, resuming, and what they leave."""

import json
import pathlib
import shutil

import numpy as np
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import (
    batch_env,
    evaluation,
    gradient_checks,
    learners,
    policies,
    training,
    video,
    wrappers,
)
from rollgrad._support import global_random
from rollgrad.trajectory_collector import Collector
from tests._exports import runtimes
from tests.cli.run_commands_test import InFolder, command
from tests.training import runs
from tests.trajectory_collector.roles_test import choosing, make, new_team

pytestmark = [pytest.mark.extras, pytest.mark.slow]
HUNT = "--env=tests.worlds:Hunt"


def train(env, team=None, **options):
    options = {"iterations": 2, "seed": 0, "show_progress": False} | options
    return training.train(env, new_team(env) if team is None else team, **options)


def stored_run(out, iterations):
    """Made `data/run-v5-roles`, with 2 iterations."""
    env = wrappers.Normalize(make("Hunt", 4))
    options = {"segment_steps": 3, "self_play": True, "anneal": False, "resume": True}
    loss_fn = lambda x: -tf.reduce_mean(x.log_probs * x.rewards)  # noqa: E731
    team = policies.make_policies(env, layer_arguments={"kernel_initializer": "zeros"})
    train(env, team, loss_fn=loss_fn, iterations=iterations, out=out, **options)


def weights_of(policy):
    return np.concatenate([np.ravel(each) for each in policy.get_weights()])


class TrainingTest(InFolder):
    @parameterized.parameters(
        {"algorithm": "reinforce"}, {"algorithm": "ppo", "segment_steps": 16, "epochs": 2}
    )
    def test_each_role_learns_its_own_task_and_has_its_own_columns(self, **options):
        env = wrappers.Normalize(make("Hunt", 4))
        rows = train(env, iterations=25, learning_rate=0.1, **options).metrics
        self.assertGreater(rows[-1]["hunter/mean_return"], 0.9 * rows[-1]["hunter/mean_length"])
        self.assertGreater(rows[-1]["prey/mean_return"], rows[0]["prey/mean_return"] / 4)
        self.assertEqual(rows[-1]["mean_return"], rows[-1]["hunter/mean_return"])

    def test_a_role_without_a_learner_stays_as_it_is(self):
        env = wrappers.Normalize(make("Hunt"))
        team = new_team(env)
        before = {role: weights_of(each) for role, each in team.items()}
        result = train(env, team, learner={"prey": learners.A2C(team["prey"])})
        self.assertEqual([np.array_equal(weights_of(team[x]), before[x]) for x in team], [1, 0])
        self.assertLess(env.of_role("hunter").n_observations_seen, 1)
        self.assertEqual(list(result.value_network), ["prey"])
        self.assertNotIn("hunter/loss", result.metrics[0])

    @parameterized.parameters(
        ("Hunt", {"joins_at": 1}, {"algorithm": "ppo", "segment_steps": 3, "epochs": 1}),
        (
            "Hunt",
            {"world_state": True},
            {"algorithm": "a2c", "segment_steps": 7, "self_play": True},
        ),
        ("Script", {}, {"learner": {"a": learners.PPO, "b": learners.A2C}, "segment_steps": 4}),
        ("Script", {"roles": {"b": "a"}}, {"self_play": True, "steps_per_iteration": 40}),
    )
    def test_a_run_resumes_exactly(self, name, arguments, options):
        options = options | {"iterations": 5, "eval_every": 2, "snapshot_every": 2}
        stop = {"callbacks": [lambda progress: progress.iteration == 3]}
        for out, more in (("whole", {}), ("run", stop), ("run", {"resume": True})):
            env = wrappers.Normalize(make(name, **arguments))
            train(env, out=self.folder / out, **options, **more)
        runs.assert_same_run(self.out, self.folder / "whole")
        for role in env.roles:
            for file in ("policy.keras", "best_policy.keras", "snapshots/iteration-4.keras"):
                paths = (self.folder / each / "roles" / role / file for each in ("run", "whole"))
                np.testing.assert_equal(*(weights_of(training.load_policy(x)) for x in paths))

    def test_a_stored_run_with_roles_opens_and_goes_on_as_an_unbroken_one(self):
        shutil.copytree(pathlib.Path(__file__).parents[1] / "data" / "run-v5-roles", self.out)
        self.assertCountEqual(
            training.load_run(self.out, env=make("Hunt")).policy, ["hunter", "prey"]
        )
        for out in (self.out, self.folder / "whole"):
            stored_run(out, iterations=3)
        found, expected = (runs.metrics_of(x)[2] for x in (self.out, self.folder / "whole"))
        for name in ("hunter/loss", "prey/entropy", "steps_per_world"):
            np.testing.assert_allclose(float(found[name]), float(expected[name]), rtol=1e-3)

    def test_other_roles_or_learners_do_not_resume_a_run(self):
        train(make("Hunt"), out=self.out)
        with self.assertRaisesRegex(ValueError, "learner=hunter: Reinforce, prey: Reinforce"):
            train(make("Hunt"), out=self.out, resume=True, learner={"prey": learners.Reinforce})
        with self.assertRaisesRegex(ValueError, "discount=0.99"):
            train(make("Hunt"), out=self.out, resume=True, discount=0.5)

    def test_overwriting_leaves_no_file_of_the_old_roles(self):
        train(make("Hunt"), out=self.out)
        train(make("Script"), out=self.out, overwrite=True)
        self.assertCountEqual([x.parent.name for x in self.out.rglob("policy.keras")], ["a", "b"])

    def test_a_roles_name_cannot_lead_out_of_the_folder(self):
        env = make("Script", roles={"a": "..", "b": "x/y"})
        train(env, out=self.out)
        self.assertLen(list(self.out.glob("roles/*/policy.keras")), 2)
        self.assertCountEqual(training.load_run(self.out, env=env).policy, ["..", "x/y"])

    @parameterized.parameters(
        {"algorithm": "ppo", "segment_steps": 64, "minibatch_size": 32},
        {"algorithm": "ppo", "n_trajectories": 8, "recurrent": "gru", "minibatch_size": 32},
        {"algorithm": "trpo", "n_trajectories": 64},
    )
    def test_a_central_critic_learns_from_the_worlds_state(self, recurrent=None, **options):
        env = make("Hunt", world_state=True)
        team = new_team(env, recurrent=recurrent)
        result = train(env, team, learner={"hunter": None}, iterations=8, **options)
        soon, late = result.value_network["hunter"](np.float32([[0, 0.5, 1], [0, 0.5, 6]]))[:, 0]
        self.assertGreater(late - soon, 0.5)

    @parameterized.parameters(
        (lambda team: {"learner": learners.PPO(team["prey"])}, "a learner of its own"),
        (lambda team: {"learner": {"wolf": None}}, "a learner for 'wolf'"),
        (
            lambda team: {"learner": {"hunter": learners.PPO(team["prey"])}},
            "'hunter'.*another policy",
        ),
        (
            lambda team: {"algorithm": "a2c", "value_network": team["prey"]},
            "would share this value_",
        ),
    )
    def test_learners_that_do_not_fit_are_refused(self, options_of, text):
        env = make("Hunt")
        team = new_team(env)
        with self.assertRaisesRegex(ValueError, text):
            train(env, team, **options_of(team))

    def test_self_play_needs_a_world(self):
        env = gradient_checks.delayed_reward_mdp().make_batch_env(1)
        with self.assertRaisesRegex(ValueError, "self_play needs a PettingZoo environment"):
            train(env, policies.make_policy(env), self_play=True)

    def test_self_play_learns_from_one_seat_of_each_world_and_half_of_the_others(self):
        global_random.seed(0)
        env, seats = gradient_checks.KuhnPoker().make_batch_env(256), []
        policy = policies.make_policy(env)
        note = [lambda progress: seats.extend(progress.trajectories.batch.agents)]
        train(env, policy, self_play=True, iterations=30, n_trajectories=256, callbacks=note)
        for agent in ("player_0", "player_1"):  # The standard error is 0.005.
            self.assertAlmostEqual(seats.count(agent) / (30 * 256), 0.75, delta=0.02)


class SavedTest(InFolder):
    def test_the_saved_team_acts_on_the_raw_world_as_the_trained_one_did(self):
        env = wrappers.FrameStack(wrappers.Normalize(make("Hunt", world_state=True)), 2)
        team = train(env, algorithm="a2c", out=self.out).policy
        expected = Collector(env, team, learn=False).act(3, seed=0)
        with training.load_run(self.out, env=make("Hunt")) as saved:
            found = Collector(saved.env, saved.policy).act(3, seed=0)
        for role in team:
            np.testing.assert_allclose(found[role].log_probs, expected[role].log_probs, atol=1e-4)
            np.testing.assert_allclose(found[role].rewards, expected[role].raw_rewards, atol=1e-4)

        path, seen = self.folder / "prey.onnx", found["prey"][0].packed.observations
        training.export_policy(team["prey"], path, env.of_role("prey"))
        greedy = Collector(env, team, learn=False, deterministic=True).act(1, seed=0)["prey"]
        actions = [each["action"] for each in runtimes.replay(path, seen)]
        np.testing.assert_allclose(actions, greedy.packed.actions, atol=1e-4)

    def test_two_loaded_policies_of_one_role_each_have_their_own_statistics(self):
        loaded = []
        for iterations in (1, 4):
            env = wrappers.Normalize(make("Hunt", joins_at=iterations - 1))
            train(env, out=self.out, overwrite=True, iterations=iterations, n_trajectories=2)
            loaded.append(training.load_run(self.out, env=make("Hunt")).policy)
        team = {
            "hunter_0": loaded[0]["hunter"],
            "hunter_1": loaded[1]["hunter"],
            "prey": loaded[0]["prey"],
        }
        batches = wrappers.Normalize(make("Hunt")), make("Hunt")
        behind, raw = (Collector(x, team, learn=False).act(3, seed=0) for x in batches)
        for name in team:
            np.testing.assert_allclose(behind[name].log_probs, raw[name].log_probs, atol=1e-4)

    def test_a_new_run_starts_each_role_from_its_own_policy_and_critic(self):
        first = train(wrappers.Normalize(make("Hunt")), algorithm="a2c", out=self.out)
        options = {"algorithm": "a2c", "iterations": 1, "learning_rate": 1e-9}
        second = train(wrappers.Normalize(make("Hunt")), init_from=self.out, **options)
        for role in first.policy:
            for name in ("policy", "value_network"):
                pair = (weights_of(getattr(each, name)[role]) for each in (first, second))
                np.testing.assert_allclose(*pair, atol=1e-6)

    def test_a_shared_policys_video_shows_each_turn(self):
        import imageio_ffmpeg

        env = batch_env.make_batch_env(
            "pettingzoo.classic:tictactoe_v3", env_kwargs={"render_mode": "rgb_array"}
        )
        (path,) = video.record_episodes(env, choosing(0, 9), self.folder)
        self.assertEqual(imageio_ffmpeg.count_frames_and_secs(path)[0], 8)

    def test_a_video_shows_each_move_of_a_world(self):
        import imageio_ffmpeg

        env = wrappers.Normalize(make("Hunt"))
        team = new_team(env)
        paths = video.record_episodes(env, team, self.folder, n_episodes=2, seed=0)
        lengths = evaluation.evaluate_policy(team, env, 2, seed=0)["prey"].lengths
        n_frames = [imageio_ffmpeg.count_frames_and_secs(path)[0] for path in paths]
        np.testing.assert_array_equal(n_frames, lengths + 1)


class CommandsTest(InFolder):
    @parameterized.parameters("mpe2.simple_spread_v4:parallel_env", "mpe2:simple_spread_v4")
    def test_a_world_of_one_role_gets_one_shared_policy(self, name):
        self.succeed("train", f"--env={name}", "--iterations=1", f"--out={self.out}")
        self.assertEqual(runs.metrics_of(self.out)[0]["n_episodes"], "18")
        with training.load_run(self.out, n_envs=2) as saved:
            self.assertEqual((len(saved.env), saved.policy.CONTINUOUS), (6, False))

    def test_no_other_function_of_a_module_is_called(self):
        status, printed = command("train", "--env=os:getcwd", f"--out={self.out}")
        self.assertEqual((status, "Unknown environment id" in printed), (2, True))

    def test_the_commands_take_a_run_with_roles(self):
        flags = "--algorithm=ppo", "--segment_steps=8", "--world_state", "--n_envs=2"
        roles = '--roles={"prey": "deer"}'
        self.succeed("train", HUNT, roles, *flags, "--iterations=1", f"--out={self.out}")
        self.succeed("train", "--resume", "--iterations=2", f"--out={self.out}")
        self.assertIn("deer/value_loss", runs.metrics_of(self.out)[1])
        printed = self.succeed("evaluate", str(self.out), "--n_episodes=3", "--json")
        found = json.loads(printed[printed.index('{"') :].splitlines()[0])
        self.assertEqual({k: len(x["returns"]) for k, x in found.items()}, {"hunter": 6, "deer": 3})
        self.succeed("export", str(self.out))
        self.assertLen(list(self.out.glob("roles/*/policy.onnx")), 2)
        self.succeed("record", str(self.out))
        self.assertTrue((self.out / "videos" / "episode-0.mp4").exists())
        self.assertIn("a policy for each", command("landscape", str(self.out))[1])
        again = f"--init_from={self.out}", f"--out={self.out}2", "--iterations=1"
        self.succeed("train", HUNT, roles, *flags, *again)

    def test_self_play_on_a_turn_based_game_can_be_evaluated_and_exported(self):
        flags = "--env=pettingzoo.classic:tictactoe_v3", "--self_play", "--iterations=2"
        self.succeed("train", *flags, f"--out={self.out}")
        self.assertIn("mean return 0 ", self.succeed("evaluate", str(self.out), "--n_episodes=4"))
        self.assertIn("observation.action_mask", self.succeed("export", str(self.out)))

    def test_a_study_compares_a_roles_column(self):
        flags = "--vary=learning_rate=0.1,1e-6", "--seeds=2", "--iterations=8", "--n_envs=2"
        self.succeed("study", HUNT, *flags, f"--out={self.out}")
        printed = self.succeed("compare", str(self.out), "--metric=prey/mean_return")
        self.assertRegex(printed, r"learning_rate=0.1 +2 +-\d")
