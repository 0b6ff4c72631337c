"""Which runs have a score, and what it is."""

import contextlib
import json
import math
import pathlib
import shutil
from unittest import mock

import numpy as np
from absl.testing import parameterized

from rollgrad import policies, studies, training
from rollgrad._runs import metrics_file, study_folder
from rollgrad._support import state
from tests import tiny
from tests.cli.run_commands_test import command

DATA = pathlib.Path(__file__).parents[1] / "data"


def compare(runs, **options):
    return studies.compare(runs, **{"n_resamples": 100, **options})


def train(out, *callbacks, **options):
    options = {"iterations": 100, "n_trajectories": 2, "show_progress": False} | options
    env = tiny.pay(2)
    policy = policies.make_policy(env, hidden_sizes=())
    return training.train(env, policy, out=out, callbacks=callbacks, **options)


def interrupt(progress):
    if progress.iteration == 3:
        raise KeyboardInterrupt


class ScoresTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())

    def run_of(self, name, **columns):
        """Writes a run of 20 rows. Each column has its values by row, from 1."""
        rows = [
            {"env_steps": row} | {key: values.get(row) for key, values in columns.items()}
            for row in range(1, 21)
        ]
        metrics_file.write(self.folder / name / "metrics.csv", rows)
        return self.folder / name

    @parameterized.parameters((0.1, 6), (0, 8))
    def test_a_run_without_an_episode_near_its_end_has_no_score(self, last, score):
        returns = {"early": {1: 3}, "never": {}, "late": {17: 100, 18: 4, 19: 8}}
        runs = {name: self.run_of(name, mean_return=each) for name, each in returns.items()}
        found = compare(runs, last=last)
        self.assertEqual(found.n_missing, {"early": 1, "never": 1, "late": 0})
        self.assertEqual(found.mean["late"], score)
        self.assertIn("no mean_return in the last 10% of its steps", repr(found))
        self.assertEqual(compare(runs, failed_score=-1).mean["early"], -1)
        with self.assertWarnsRegex(UserWarning, "1 of the 1 runs of 'never'"):
            self.assertLen(training.plot_runs(runs).axes[0].lines, 2)

    def test_an_evaluation_from_long_before_the_end_gives_way_to_the_training_return(self):
        stale = self.run_of("stale", mean_return={20: 5}, eval_return={10: 1})
        fresh = self.run_of("fresh", mean_return={20: 6}, eval_return={20: 2})
        self.assertEqual(compare({"a": stale, "b": fresh}).mean, {"a": 5, "b": 6})
        self.assertEqual(compare({"b": fresh}).mean, {"b": 2})
        self.assertEqual(compare({"a": stale}, metric="eval_return").n_missing, {"a": 1})

    def test_a_metric_that_is_no_column_is_refused(self):
        with self.assertRaisesRegex(ValueError, "it has env_steps, mean_return"):
            compare({"a": self.run_of("a", mean_return={})}, metric="mean_retrun")

    @parameterized.parameters(2, 3)
    def test_an_interrupted_run_is_unfinished_until_it_is_resumed_to_its_end(self, iterations):
        with self.assertRaises(KeyboardInterrupt):
            train(self.folder, interrupt)
        for run in (self.folder, self.folder / "metrics.csv"):
            found = compare({"c": run}, failed_score=-7)
            self.assertEqual((found.n_missing["c"], found.mean["c"]), (1, -7))
        train(self.folder, iterations=iterations, resume=True)
        self.assertEqual(compare({"c": self.folder}).n_missing["c"], 0)

    def test_a_finished_run_is_unfinished_while_it_goes_on_and_if_that_fails(self):
        train(self.folder, iterations=1)
        seen = []

        def look_and_fail(_):
            seen.append(compare({"c": self.folder}).n_missing["c"])
            raise KeyError

        with self.assertRaises(KeyError):
            train(self.folder, look_and_fail, resume=True)
        self.assertEqual([*seen, compare({"c": self.folder}).n_missing["c"]], [1, 1])

    @parameterized.parameters(([lambda _: True], None), ([], -1000))
    def test_a_run_that_was_told_to_stop_early_is_finished(self, callbacks, goal):
        try:
            raise KeyError("A caller may train while it handles an error of its own.")
        except KeyError:
            result = train(self.folder, *callbacks, stop_at_return=goal)
        self.assertLess(len(result.metrics), 100)
        self.assertEqual(compare({"c": self.folder}).n_missing["c"], 0)

    @parameterized.product(
        [
            {"goals": {"iterations": 1}, "n_missing": 0},
            {"goals": {"iterations": 100}, "n_missing": 1},
            {"goals": {"iterations": 100, "total_steps": 1}, "n_missing": 0},
            {"goals": {"iterations": None, "total_steps": 10**6}, "n_missing": 1},
            {"goals": {"iterations": 100, "stop_at_return": -1e9}, "n_missing": 0},
            {"goals": {"iterations": 100, "stop_at_return": 1e9}, "n_missing": 1},
        ],
        name=("run-v1", "run-v2", "run-v4"),
    )
    def test_an_older_run_is_finished_if_it_met_one_of_its_goals(self, name, goals, n_missing):
        path = shutil.copytree(DATA / name, self.folder / name) / "checkpoint.npz"
        with np.load(path) as archive:
            arrays = dict(archive)
        stored = state.from_leaf(arrays["history"])
        stored.get("description", stored)["options"] |= {"total_steps": None} | goals
        np.savez(path, **arrays | {"history": state.as_leaf(stored)})
        self.assertEqual(compare({"a": path.parent}).n_missing["a"], n_missing)

    @parameterized.parameters("run-v3", "run-v5")
    def test_an_older_run_in_which_no_episode_ended_is_finished_all_the_same(self, name):
        self.assertIn("no mean_return in the last", repr(compare({"a": DATA / name})))

    def test_a_version_1_status_opens(self):
        run = self.run_of("a", mean_return={20: 1})
        shutil.copy(DATA / "status-v1.json", run / "rollgrad_status.json")
        self.assertEqual(compare({"a": run}).n_missing["a"], 1)

    def test_a_failed_run_is_above_no_score(self):
        nan = math.nan
        runs = {"a": [1, nan, nan, nan], "b": [1, 1, 1, 0], "z": [nan] * 4}
        profiles = compare(runs).profiles([0.5])
        np.testing.assert_equal(profiles.shares, {"a": [0.25], "b": [0.75], "z": [0]})
        self.assertRegex(repr(profiles), r"0\.25 \(.* 0\.75 \(")
        self.assertIn("a lacks 3 of its 4 runs, and each is above no score", repr(profiles))
        self.assertEqual(compare(runs, failed_score=9).profiles([0.5]).shares["z"], [1])
        self.assertFalse(compare({"z": [nan]}).profiles().shares["z"].any())

    @parameterized.parameters((200, 1), (20, 10))
    def test_a_studys_plan_is_not_read_again_for_each_run_or_arm(self, n_seeds, n_arms):
        arms = {f"v={i}": {"v": str(i)} for i in range(n_arms)}
        plan = json.loads((DATA / "study-v1" / "study.json").read_text())
        plan |= {"arms": arms, "seeds": {arm: list(range(n_seeds)) for arm in arms}}
        (self.folder / "study.json").write_text(json.dumps(plan))
        study_folder.RunOutcome(study_folder.FINISHED, 1.0).write(self.folder / "v=0" / "seed-0")
        with mock.patch.object(
            study_folder, "folder_of_run", wraps=study_folder.folder_of_run
        ) as listing:
            self.assertEqual(compare(self.folder).n_missing["v=0"], n_seeds - 1)
        self.assertLessEqual(listing.call_count, 2 * n_seeds * n_arms)

    def test_the_flags_that_an_error_names_are_there(self):
        (self.folder / "a").mkdir()
        (self.folder / "a" / "progress.csv").write_text("step,score\n1,2\n")
        with contextlib.chdir(self.folder):
            self.assertIn("--x and --metric", command("compare", "a")[1])
            self.assertRegex(command("compare", "a", "--x=step", "--metric=score")[1], r"a +1 +2 ")

    def test_any_name_or_text_of_a_callback_reads_back(self):
        names = ["a\nb", "a\rb", "a\r\n\nb", "f\x0c\x85\u2028", "n\0", "s\udcff", "-x", '"', "#"]
        names += ["Mean Return", "env-steps", "w" * 200_000]
        added = {name: float(place) for place, name in enumerate(names)}
        added["text"] = "1\r2,\n\x1c\0" + "t" * 200_000
        result = train(self.folder, lambda p: p.metrics.update(added), iterations=2)
        self.assertEqual(compare({"a": self.folder}).mean["a"], result.metrics[-1]["mean_return"])
        for name in names[2:]:  # The first two are read alike, since any line end is accepted.
            found = compare({"a": self.folder}, metric=name).mean["a"]
            self.assertEqual(found, added[name], ascii(name[:20]))

    @parameterized.parameters("a\nb", "a\rb")
    def test_a_name_may_hold_a_line_break(self, name):
        metrics_file.write(self.folder / "metrics.csv", [{"env_steps": 1, name: 4}])
        self.assertEqual(compare({"a": self.folder}, metric=name).mean["a"], 4)
