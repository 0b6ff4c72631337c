"""The logs of Stable-Baselines3 and RLlib, as they lie."""

import json
import pathlib
import shutil
import tempfile

import numpy as np
import pytest
from absl.testing import parameterized

from rollgrad import studies, training
from tests.cli.run_commands_test import command

RLLIB = pathlib.Path(__file__).parents[1] / "data" / "rllib"


def curve(run, **options):
    return training.plot_runs(run, **options).axes[0].lines[0].get_xydata()


@pytest.mark.extras
class StableBaselinesTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        from stable_baselines3 import A2C
        from stable_baselines3.common import callbacks, env_util, logger

        super().setUpClass()
        cls.run_folder = pathlib.Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        folder = str(cls.run_folder)
        env = env_util.make_vec_env("CartPole-v1", 2, seed=0, monitor_dir=folder)
        cls.evaluations = callbacks.EvalCallback(
            env_util.make_vec_env("CartPole-v1", 1, seed=1),
            n_eval_episodes=2,
            eval_freq=50,
            log_path=folder,
            verbose=0,
        )
        cls.model = A2C("MlpPolicy", env, n_steps=25, seed=0, device="cpu")
        cls.model.set_logger(logger.configure(folder, ["csv"]))
        cls.model.learn(300, cls.evaluations, log_interval=1)
        env.close()
        cls.returns = [episode["r"] for episode in cls.model.ep_info_buffer]

    def only(self, pattern):
        folder = pathlib.Path(self.create_tempdir())
        for path in self.run_folder.glob(pattern):
            shutil.copy(path, folder)
        return folder

    def test_progress(self):
        np.testing.assert_allclose(curve(self.run_folder)[-1], [300, np.mean(self.returns)])

    def test_monitors_of_several_environments(self):
        expected = np.transpose([np.cumsum(self.returns), self.returns])  # A step pays 1.
        np.testing.assert_array_equal(curve(self.only("*monitor.csv")), expected)

    def test_evaluations(self):
        expected = np.transpose([[100, 200, 300], np.mean(self.evaluations.evaluations_results, 1)])
        np.testing.assert_allclose(curve(self.only("*.npz")), expected)
        np.testing.assert_allclose(curve(self.run_folder, metric="eval_return"), expected)

    @pytest.mark.slow
    def test_a_score_is_the_evaluation_and_its_task_is_the_monitors(self):
        scores = studies.compare({"sb3": self.run_folder}).scores["sb3"]
        np.testing.assert_equal(scores, {"CartPole-v1": [self.evaluations.last_mean_reward]})

    def test_the_commands_need_no_flags(self):
        runs = f"SB3={self.run_folder}", f"RLlib={RLLIB}"
        out = pathlib.Path(self.create_tempdir(), "curves.svg")
        self.assertEqual(command("plot", *runs, f"--out={out}")[0], 0)
        self.assertRegex(command("compare", *runs)[1], r"(?s)SB3 +1 .*RLlib +1 .*in evaluation")


class RLlibTest(parameterized.TestCase):
    def test_progress_of_release_2_61(self):
        # The figures are those of Tune's own result of the run that wrote the file.
        np.testing.assert_allclose(curve(RLLIB), [[200, 199 / 11], [400, 382 / 22], [600, 24.75]])
        np.testing.assert_array_equal(curve(RLLIB, metric="eval_return")[:, 1], [21.5, 22.5, 19.5])

    def test_after_a_restart_the_later_row_counts(self):
        run = self.create_tempdir()
        run.create_file("progress.csv", "timesteps_total,episode_reward_mean\n1,5\n2,6\n2,7\n3,nan")
        np.testing.assert_array_equal(curve(run.full_path), [[1, 5], [2, 7]])

    def test_a_folder_without_a_log_is_refused(self):
        with self.assertRaisesRegex(FileNotFoundError, r"progress\.csv"):
            curve(self.create_tempdir().full_path)


def table(header, *columns):
    return "\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))])


def monitor(returns, times, env_id="CartPole-v1"):
    header = json.dumps({"t_start": 1000.0, "env_id": env_id})
    return table(f"#{header}\nr,l,t", returns, [10] * len(returns), times)


class RestartsTest(parameterized.TestCase):
    SB3, RLLIB = "time/total_timesteps,rollout/ep_rew_mean", "timesteps_total,episode_reward_mean"

    def run_of(self, files):
        folder = self.create_tempdir()
        for name, text in files.items():
            folder.create_file(name, text)
        return pathlib.Path(folder)

    @parameterized.named_parameters(
        ("continued", SB3, [100, 200, 300, 100, 200], {100: 0, 200: 1, 300: 2, 400: 3, 500: 4}),
        ("continued_twice", SB3, [5, 10, 5, 10, 5], {5: 0, 10: 1, 15: 2, 20: 3, 25: 4}),
        ("one_row_a_call", SB3, [5, 5, 5], {5: 0, 10: 1, 15: 2}),
        ("counting_on_from_a_checkpoint", SB3, [1, 2, 3, 4, 3], {1: 0, 2: 1, 3: 4}),
        ("sorted_downwards", SB3, [3, 2, 1], {1: 2, 2: 1, 3: 0}),
        ("restored", RLLIB, [100, 200, 300, 400, 200, 300], {100: 0, 200: 4, 300: 5}),
        ("restored_between_rows", RLLIB, [10, 20, 30, 15, 25], {10: 0, 15: 3, 25: 4}),
        ("begun_again", RLLIB, [1, 2, 3, 1, 2], {1: 3, 2: 4}),
    )
    def test_a_count_that_goes_back_is_read_as_its_library_means_it(self, header, steps, expected):
        for name in ("progress.csv", "renamed.csv"):
            run = self.run_of({name: table(header, steps, range(len(steps)))}) / name
            np.testing.assert_array_equal(curve(run), list(expected.items()))
            self.assertEqual(studies.compare({"a": run}).mean["a"], expected[max(expected)])

    def test_rows_of_evaluations_and_of_episodes_that_end_together_restart_nothing(self):
        header = f"{self.SB3},eval/mean_reward"
        rows = table(header, [5, 5, 10, 5, 5], ["", 1, 2, "", 3], [7, "", "", 8, ""])
        run = self.run_of({"progress.csv": rows})
        np.testing.assert_array_equal(curve(run), [[5, 1], [10, 2], [15, 3]])
        np.testing.assert_array_equal(curve(run, metric="eval_return"), [[5, 7], [15, 8]])
        rows = table(f"{self.SB3},time/episodes", [5, 5, 9, 8], [1, 2, 3, 4], [1, 2, 3, 1])
        run = self.run_of({"progress.csv": rows})
        np.testing.assert_array_equal(curve(run), [[5, 2], [9, 3], [17, 4]])

    def test_a_continued_runs_clock_goes_on(self):
        rows = table(f"{self.SB3},time/time_elapsed", [1, 2, 1, 2], [1, 2, 3, 4], [3, 6, 2, 5])
        found = curve(self.run_of({"progress.csv": rows}), x="wall_time")
        np.testing.assert_array_equal(found, [[3, 1], [6, 2], [8, 3], [11, 4]])

    def test_a_monitor_that_was_added_to_keeps_its_order(self):
        run = self.run_of({"monitor.csv": monitor([10, 20, 30, 40, 50], [1, 2, 3, 0.5, 1.5])})
        np.testing.assert_array_equal(curve(run), [[x, x] for x in (10, 20, 30, 40, 50)])
        np.testing.assert_array_equal(curve(run, x="wall_time")[:, 0], [1, 2, 3, 3.5, 4.5])
        self.assertEqual(studies.compare({"a": run}).mean["a"], 50)

    def test_a_monitor_that_was_sorted_newest_first_is_turned_over(self):
        run = self.run_of({"monitor.csv": monitor([30, 20, 10], [3, 2, 1])})
        np.testing.assert_array_equal(curve(run), [[10, 10], [20, 20], [30, 30]])

    def test_several_monitors_that_were_added_to_restart_together(self):
        first, second = monitor([1, 2, 4], [1, 2, 0.5]), monitor([3, 5], [9, 0.7])
        run = self.run_of({"0.monitor.csv": first, "1.monitor.csv": second})
        np.testing.assert_array_equal(curve(run)[:, 1], [1, 2, 3, 4, 5])

    def test_a_continued_runs_evaluations_count_on(self):
        run = self.run_of({})
        np.savez(run / "evaluations.npz", timesteps=[5, 10, 5], results=[[1], [2], [3]])
        np.testing.assert_array_equal(curve(run), [[5, 1], [10, 2], [15, 3]])

    def test_a_run_in_which_no_episode_ended_has_no_score(self):
        logs = (
            {"progress.csv": "time/total_timesteps,time/fps\n5,1\n"},
            {"monitor.csv": monitor([], [])},
        )
        self.assertEqual(studies.compare({"a": list(map(self.run_of, logs))}).n_missing["a"], 2)

    def test_monitors_of_two_environments_are_not_one_run(self):
        other = monitor([-1000], [1], "Pendulum-v1")
        run = self.run_of({"0.monitor.csv": monitor([500], [1]), "1.monitor.csv": other})
        for use in (studies.compare, training.plot_runs):
            with self.assertRaisesRegex(ValueError, "CartPole-v1 and Pendulum-v1"):
                use({"a": run})

    @parameterized.parameters(
        ("0.monitor.csv", "1.monitor.csv"),
        ("progress.csv", "monitor.csv"),
        ("metrics.csv", "monitor/0.monitor.csv"),
    )
    def test_the_logs_of_one_run_are_not_several_runs(self, *names):
        run = self.run_of(dict.fromkeys(names, monitor([1], [1])))
        for use in (studies.compare, training.plot_runs):
            with self.assertRaisesRegex(ValueError, "2 logs.*Name the folder"):
                use({"a": f"{run}/**/*.csv"})

    def test_tables_with_names_of_their_own_may_share_a_folder(self):
        run = self.run_of({f"seed-{i}.csv": table(self.SB3, [1], [i]) for i in (1, 3)})
        self.assertEqual(studies.compare({"a": f"{run}/*.csv"}).mean["a"], 2)
