"""A learner's fields are its only table of options, in Python and on the command line."""

from __future__ import annotations

import dataclasses
import json
from typing import TYPE_CHECKING, Literal

import gymnasium as gym
import pytest
import tensorflow as tf
from absl.testing import parameterized

from rollgrad import batch_env, learners, training, trajectory_collector
from tests import envs, tiny
from tests.cli.run_commands_test import InFolder, command
from tests.training import runs
from tests.training.trainer_test import train

if TYPE_CHECKING:
    from rollgrad.policies import PolicyLike

SMALL = "--env=CartPole-v1 --n_envs=2 --n_trajectories=2 --max_steps=4 --hidden_sizes= --noprogress"


@dataclasses.dataclass
class Echo:
    """Learns nothing, and reports its settings."""

    policy: PolicyLike
    heat: learners.Schedule = learners.option(1.0, "How hot it is.", above=0)
    nRounds: int = 2  # Capitals must survive a flag file.
    mood: Literal["calm", "wild"] = "calm"
    loud: bool = True
    limit: float | None = None
    widths: tuple[int, ...] = ()
    note: str = ""
    learning_rate: float = 0.5
    extras: list[int] = dataclasses.field(default_factory=list)
    variables = ()

    def build(self, spec, seed):
        self.n_features = spec.total_obs_dim

    def update(self, batch, context):
        numbers = self.nRounds, self.loud, self.limit or 0, *self.widths, *self.extras
        return {
            "heat": learners.scheduled(self.heat, context.share_done),
            "sum": sum(numbers) + (self.mood == "wild") * 100 + len(self.note) * 1000,
            "rate": self.learning_rate,
            "n_features": self.n_features,
        }


@dataclasses.dataclass
class Clashing(Echo):
    seed: int = 0


@dataclasses.dataclass
class Demanding:
    policy: PolicyLike
    power: float
    update = Echo.update


@dataclasses.dataclass(eq=False, kw_only=True)
class Gentle(learners.PPO):
    clip: learners.Schedule = 0.1


class MaskedBox(envs.Pay):
    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"action_mask": [1]}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": [1]}


def own(name):
    return f"--learner={__name__}:{name}"


def column(folder, name):
    return [float(row[name]) for row in runs.metrics_of(folder)]


class OwnFlagsTest(InFolder):
    def test_the_fields_of_a_class_are_keywords(self):
        options = {"heat": 4, "final_heat": 0, "nRounds": 5, "extras": [20], "iterations": 2}
        rows = train(tiny.pay(1), learner=Echo, n_trajectories=1, **options).metrics
        self.assertEqual([(row["heat"], row["sum"]) for row in rows], [(4, 26), (2, 26)])

    @pytest.mark.slow
    def test_they_are_flags_and_lines_of_the_settings_that_repeat_and_resume_the_run(self):
        flags = "--heat 4 --final_heat=4 --nRounds=5 --mood=WILD --noloud --limit=0.5"
        flags = *flags.split(), "--widths=1", "--widths=2", "--note= 'a'", *SMALL.split()
        self.succeed(
            "train", own("Echo(extras=[20])"), *flags, "--iterations=1", f"--out={self.out}"
        )
        self.assertIn("--nRounds=5\n", (self.out / "settings.flags").read_text())
        self.succeed("train", f"--flagfile={self.out}/settings.flags", f"--out={self.folder}/again")
        self.assertEqual(runs.metrics_of(self.folder / "again"), runs.metrics_of(self.out))

        resume = "train", "--resume", f"--out={self.out}", "--iterations=2"
        self.assertRegex(command(*resume, "--nRounds=6")[1], "nRounds=5, so it cannot be resumed")
        self.assertIn("cannot be resumed", command(*resume, "--algorithm=ppo")[1])
        self.succeed(*resume, "--learning_rate=0.25")
        self.assertEqual(column(self.out, "sum"), [4128.5, 4128.5])
        self.assertEqual(column(self.out, "rate"), [0.5, 0.25])
        self.assertEqual(column(self.out, "n_features"), [4, 4])

        path = self.out / "settings.flags"
        path.write_text(path.read_text().replace(__name__, "since_deleted"))
        with training.load_run(self.out) as run:
            self.assertEqual((run.settings.heat, run.settings.mood), (4, "wild"))

    @pytest.mark.slow
    def test_a_study_varies_them(self):
        flags = *SMALL.split(), "--iterations=1", "--seeds=1", "--jobs=1", f"--out={self.out}"
        self.succeed("study", own("Echo"), "--vary=nRounds=3,7", "--noloud", *flags)
        for count in (3, 7):
            self.assertEqual(column(self.out / f"nRounds={count}/seed-0", "sum"), [count])
        self.assertIs(json.loads((self.out / "study.json").read_text())["settings"]["loud"], False)

    def test_help_lists_them_beside_those_of_the_built_in_learners(self):
        printed = " ".join(self.succeed("train", own("Echo"), "--help").split())
        self.assertIn("--heat: How hot it is. Defaults: Echo 1.0.", printed)
        self.assertIn("--baseline: <leave_one_out|mean|none|value>", printed)
        self.assertIn("Echo 0.5, reinforce 0.01, a2c 0.01, ppo 0.001", printed)

    @parameterized.parameters(
        ("Echo", "--heat=0", "heat must be a finite number above 0"),
        ("Echo", "--final_heat=-1", "final_heat must be a finite number of at least 0"),
        ("Echo", "--nRounds=1.5", "nRounds"),
        ("Echo", "--clip=0.1", "clip does not apply to Echo, only to ppo"),
        ("Echo", "--algorithm=ppo", "algorithm does not apply to learner="),
        ("Echo(nRounds=3)", "", "give it as --nRounds"),
        ("Gentle", "--clip=-1", "clip must be a finite number above 0"),
        ("Clashing", "", "field named seed"),
        ("Demanding", "", "missing a required argument: 'power'"),
        ("MaskedBox", "", "is no learner"),
        ("Absent", "", "has no class Absent"),
    )
    def test_a_mistake_is_named_and_leaves_no_folder(self, name, flag, cause):
        flags = own(name), *SMALL.split(), *flag.split(), f"--out={self.out}"
        status, printed = command("train", *flags)
        self.assertEqual((status, self.out.exists()), (2, False))
        self.assertIn(cause, printed)

    @pytest.mark.slow
    def test_a_subclass_of_ppo_runs_as_ppo_does(self):
        flags = "train", *SMALL.split(), "--iterations=1", "--epochs=1"
        self.succeed(*flags, own("Gentle"), f"--out={self.out}")
        self.succeed(*flags, "--algorithm=ppo", "--clip=0.1", f"--out={self.folder}/ppo")
        runs.assert_same_run(self.out, self.folder / "ppo")


class CuresTest(parameterized.TestCase):
    def test_masks_that_no_policy_could_obey_can_be_left_unread(self):
        env = batch_env.make_batch_env(lambda: MaskedBox(2))
        options = {"learner": Echo, "iterations": 1, "n_trajectories": 1, "eval_every": 1}
        with self.assertRaisesRegex(ValueError, "Pass use_action_masks=False"):
            train(env, **options)
        self.assertLen(train(env, use_action_masks=False, **options).metrics, 1)

    @pytest.mark.slow
    def test_the_commands_leave_them_unread_as_the_run_did(self):
        gym.register("MaskedBox-v0", lambda: MaskedBox(2), disable_env_checker=True)
        self.addCleanup(gym.registry.pop, "MaskedBox-v0")
        out = self.create_tempdir().full_path
        flags = *SMALL.split(), "--env=MaskedBox-v0", own("Echo"), "--iterations=1"
        self.assertEqual(command("train", *flags, "--nouse_action_masks", f"--out={out}")[0], 0)
        self.assertEqual(command("evaluate", out, "--n_episodes=1")[0], 0)
        self.assertIn("use_action_masks=False", command("evaluate", out, "--use_action_masks")[1])
        checked = "check", out, "--n_trajectories=2"
        self.assertIn("use_action_masks=False", command(*checked, "--use_action_masks")[1])
        self.assertEqual(command(*checked)[0], 0)
        self.assertEqual(command(*checked, "--noise")[0], 0)

    def test_the_tolerance_of_drift_can_be_raised(self):
        policy = tiny.Own(lambda w, x: tiny.tfd.Normal(w + x - tf.reduce_mean(x), 1.0))
        options = {"learner": Echo, "iterations": 1, "n_trajectories": 1, "actor": "graph"}
        with self.assertRaisesRegex(trajectory_collector.DriftError, "raise drift_tolerance"):
            train(tiny.pay(3), policy, **options)
        self.assertLen(train(tiny.pay(3), policy, drift_tolerance=1e3, **options).metrics, 1)

    @pytest.mark.slow
    def test_every_setting_of_a_built_in_learner_is_a_keyword(self):
        settings = {"baseline": "value", "gae_lambda": 0.5, "value_learning_rate": 0.1}

        def losses(options_for):
            env = tiny.pay(3)
            policy = tiny.plain()
            rows = train(env, policy, iterations=2, n_trajectories=2, **options_for(policy)).metrics
            return [(row["loss"], row["value_loss"]) for row in rows]

        made = losses(lambda policy: {"learner": learners.Reinforce(policy, **settings)})
        self.assertEqual(losses(lambda _: settings), made)
