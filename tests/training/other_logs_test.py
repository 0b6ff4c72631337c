"""The logs of Stable-Baselines3 and RLlib, as they lie."""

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
