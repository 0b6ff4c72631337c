import itertools
import pathlib

import numpy as np
from absl.testing import parameterized

from rollgrad._runs import metrics_file, study_folder
from rollgrad.studies import curves

DATA = pathlib.Path(__file__).parents[1] / "data"
CLEAN = "env_steps,mean_return\n10,1.5\n20,-2\n"


class CurvesTest(parameterized.TestCase):
    def run_of(self, content):
        folder = pathlib.Path(self.create_tempdir())
        (folder / "metrics.csv").write_bytes(content.encode() if type(content) is str else content)
        return folder

    def test_runs_are_aligned_on_the_steps_that_all_cover(self):
        runs = [
            self.run_of("env_steps,mean_return\n0,0\n20,20\n"),
            self.run_of("env_steps,mean_return\n10,12\n30,32\n"),
        ]
        (axes,) = curves.plot_runs({"a": runs}).axes
        np.testing.assert_allclose(axes.lines[0].get_xydata(), [[10, 11], [20, 21]])
        # The standard error is 1, and Student's t with one degree of freedom is 12.706.
        edges = np.unique(axes.collections[0].get_paths()[0].vertices[:, 1])
        np.testing.assert_allclose(edges, [-1.706, 8.294, 23.706, 33.706], atol=1e-3)

    def test_a_pattern_names_the_runs_and_the_band_is_explained_once(self):
        folder = self.create_tempdir()
        for seed, value in enumerate((-90, 1, 2, 50)):
            folder.create_file(f"seed-{seed}/metrics.csv", f"env_steps,mean_return\n1,{value}\n")
        pattern = f"{folder.full_path}/seed-*"
        (axes,) = curves.plot_runs({"a": pattern, "b": [pattern]}, statistic="iqm").axes
        self.assertEqual(axes.lines[0].get_ydata(), [1.5])
        # The IQM of four is their median. Here are all its resamples; t with 3 degrees is 3.182.
        medians = np.median(list(itertools.product((-90, 1, 2, 50), repeat=4)), axis=1)
        reach = 3.182 * np.sqrt(4 / 3) * medians.std()
        edges = np.unique(axes.collections[0].get_paths()[0].vertices[:, 1])
        np.testing.assert_allclose(edges, [1.5 - reach, 1.5 + reach], rtol=0.05)  # Of 2,000 draws.
        self.assertEqual([text.get_text() for text in axes.get_legend().get_texts()], ["a", "b"])
        self.assertEqual(axes.get_ylabel(), "return\nIQM of 4 runs, 95% band")

    def test_a_studys_failed_run_is_not_dropped_in_silence(self):
        good, bad = self.run_of(CLEAN), self.run_of("env_steps,mean_return\n10,99\n")
        study_folder.RunOutcome(study_folder.FAILED, error="lava").write(bad)
        with self.assertWarnsRegex(UserWarning, "1 of the 2 runs"):
            (axes,) = curves.plot_runs({"a": [good, bad]}).axes
        np.testing.assert_array_equal(axes.lines[0].get_ydata(), [1.5, -2])
        self.assertEqual(axes.get_legend().get_texts()[0].get_text(), "a (1 of 2 runs)")

    def test_smoothing_looks_only_back_and_skips_empty_cells(self):
        run = self.run_of("env_steps,mean_return\n1,2\n2,\n3,4\n4,8\n")
        line = curves.plot_runs({"a": run}, smooth=2).axes[0].lines[0]
        np.testing.assert_allclose(line.get_xydata(), [[1, 2], [3, 3], [4, 6]])

    def test_labels_stay_text(self):
        run, label = self.run_of(CLEAN), r"_costs $\bad{ and $5"
        figure = curves.plot_runs({label: run}, run / "curve.png", title=label)
        self.assertEqual(figure.axes[0].get_legend().get_texts()[0].get_text(), label)
        self.assertStartsWith((run / "curve.png").read_bytes(), b"\x89PNG")

    def test_a_run_named_twice_is_refused(self):
        run = self.run_of(CLEAN)
        with self.assertRaisesRegex(ValueError, "twice"):
            curves.plot_runs({"a": [run, run / "metrics.csv"]})

    @parameterized.named_parameters(
        ("bom_and_crlf", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("utf_16", CLEAN.encode("utf-16")),
        ("title_blanks_and_case", "My run\n\nEnv Steps, MEAN_RETURN\n\n10, 1.5\n,\n20, -2"),
        ("semicolons", "env_steps;mean_return\n10;1,5\n20;-2\n"),
    )
    def test_an_ordinary_file_reads_like_a_clean_one(self, content):
        line = curves.plot_runs({"a": self.run_of(content)}).axes[0].lines[0]
        np.testing.assert_array_equal(line.get_xydata(), [[10, 1.5], [20, -2]])

    @parameterized.parameters(
        (CLEAN + "30", "line 4.*cut short"),
        (CLEAN + "30,high\n", "line 4.*'high'"),
        ("env_steps;mean_return\n1,000;2\n", "line 2.*'1,000'"),
        ("env_steps;mean_return\n4.000;2\n", "line 2.*'4.000'"),
        ("env_steps;mean_return\n1;2,5\n2;1.250\n", "line 3.*'1.250'"),
        (CLEAN + "#DIV/0!,3\n", "line 4.*'#DIV/0!'"),
        (CLEAN + "20,3\n", "two rows"),
        ("env_steps,loss\n1,2\n", "it has env_steps, loss"),
        ("env_steps,mean_return,format_version\n1,2,2\n", "version 2"),
        ("", "empty"),
        (b"\x89PNG\r\n", "not a metrics file"),
    )
    def test_a_bad_file_is_named_with_its_cause(self, content, cause):
        with self.assertRaisesRegex(ValueError, f"metrics.csv.*{cause}"):
            curves.plot_runs({"a": self.run_of(content)})

    @parameterized.parameters(
        "env_steps;mean_return\n1;58,875\n2;19,4375\n",
        'env_steps,mean_return\n1,"58,875"\n2,"19,4375"\n',
        "env_steps;mean_return;loss\n1;58.875;0,5\n2;19.4375;1\n",
    )
    def test_one_cell_settles_its_columns_decimal_mark(self, content):
        line = curves.plot_runs({"a": self.run_of(content)}).axes[0].lines[0]
        np.testing.assert_array_equal(line.get_ydata(), [58.875, 19.4375])

    @parameterized.parameters("", "My run\n", '#{"t_start": 1, "a": 2, "b": 3}\n')
    def test_a_table_with_other_columns_has_them_listed(self, title):
        run = self.run_of(f"{title}time/steps,rollout/ep_rew\n1,2\n")
        with self.assertRaisesRegex(ValueError, "has time/steps, rollout/ep_rew.*--x and --metric"):
            curves.plot_runs({"a": run})
        line = (
            curves.plot_runs({"a": run}, x="time/steps", metric="rollout/ep_rew").axes[0].lines[0]
        )
        np.testing.assert_array_equal(line.get_xydata(), [[1, 2]])

    def test_version_1_metrics_still_read(self):
        (iterations,) = metrics_file.read(DATA / "run-v1" / "metrics.csv", ["iteration"])
        self.assertEqual(iterations.tolist(), [1, 2])
