"""What holds for every plot."""

import functools
import itertools
import pathlib

import pytest
from absl.testing import parameterized
from matplotlib.figure import Figure

from rollgrad import batch_env, gradient_checks, landscapes, studies, training
from tests.landscapes.landscapes_test import EXACT, Bowl, at

RUN = pathlib.Path(__file__).parents[1] / "data" / "run-v1"
LABEL = r"_a $\bad{ or $5"


@functools.cache
def plots():
    task, loss = gradient_checks.delayed_reward_mdp(), gradient_checks.reinforce_loss()
    env, policy = task.make_batch_env(8), task.make_policy()
    bowl, scores = batch_env.make_batch_env(Bowl, 2), studies.compare({"a": [1, 2], "b": [2, 4]})
    losses = dict.fromkeys(("one", "two"), loss)
    compared = gradient_checks.compare_estimators(losses, n_trajectories=8, n_batches=3, seed=0)
    reports = {
        "estimators": compared,
        "estimator": compared["one"],
        "check": gradient_checks.check_gradient_flow(policy, policy.trainable_variables),
        "noise": gradient_checks.measure_signal_to_noise(
            env, policy, loss, batch_sizes=(8,), n_trajectories=64, seed=0, progress=False
        ),
        "line": landscapes.line(bowl, at(0, 0), at(1, 1), n_points=2, **EXACT),
        "plane": landscapes.plane(bowl, at(0, 0), n_points=2, **EXACT),
        "directions": landscapes.random_directions(bowl, at(0, 0), n_directions=2, **EXACT),
        "scores": scores,
        "profiles": scores.profiles(),
    }
    curves = functools.partial(training.plot_runs, dict.fromkeys("abcdefgh", RUN), title="Eight")
    return {"curves": curves, **{name: report.plot for name, report in reports.items()}}


class FiguresTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_each_draws_on_given_axes_with_its_label_as_text_and_nothing_covered(self):
        for name, plot in plots().items():
            with self.subTest(name):
                figure = Figure(layout="constrained")
                ax = figure.subplots()
                self.assertIs(plot(ax=ax, label=LABEL), figure)
                figure.draw_without_rendering()
                legend = ax.get_legend()
                texts = [ax.title, *ax.get_yticklabels(), *(legend.get_texts() if legend else ())]
                self.assertTrue(any(LABEL in text.get_text() for text in texts))
                parts = filter(None, [ax, legend, ax.title if ax.get_title() else None])
                for one, other in itertools.combinations(parts, 2):
                    boxes = one.get_window_extent(), other.get_window_extent()
                    self.assertFalse(boxes[0].fully_overlaps(boxes[1]))

    def test_a_legend_keeps_earlier_curves_and_the_users_own(self):
        ax = Figure().subplots()
        ax.plot([1], label="mine")
        for label in ("first", "_second"):
            training.plot_runs(RUN, ax=ax, label=label)
        texts = [each.get_text() for each in ax.get_legend().get_texts()]
        self.assertEqual(texts, ["mine", "first", "_second"])

    def test_an_array_of_axes_is_refused(self):
        with self.assertRaisesRegex(TypeError, "one Matplotlib Axes"):
            training.plot_runs(RUN, ax=Figure().subplots(2))
