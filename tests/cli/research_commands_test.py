"""`rollgrad check` and `rollgrad landscape`."""

import contextlib
import io
import pathlib
import re
import subprocess
import sys
import tempfile

import pytest
from absl.testing import parameterized

from rollgrad._cli import cli


def run(command):
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = cli.main(command.split())
    return status, out.getvalue(), err.getvalue()


@pytest.mark.slow
class ResearchCommandsTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.enterClassContext(
            contextlib.chdir(cls.enterClassContext(tempfile.TemporaryDirectory()))
        )
        for seed, (name, width) in enumerate({"a": 4, "b": 4, "wide": 5}.items()):
            flags = f"--seed={seed} --hidden_sizes={width} --out={name} --normalize_observations"
            status, _, err = run(f"train --env=CartPole-v1 --iterations=1 {flags}")
            assert status == 0, err

    def test_consistent_estimator_exits_with_0_and_saves_its_report(self):
        status, out, _ = run("check --baseline=leave_one_out --discount=0.9 --out=report.html")
        self.assertEqual((status, out.splitlines()[0]), (0, "Estimator: consistent"))
        self.assertIn("Estimator: consistent", pathlib.Path("report.html").read_text("utf-8"))

    def test_own_biased_loss_exits_with_1(self):
        pathlib.Path("own_losses.py").write_text(
            "import tensorflow as tf\n"
            "def ascent(result):\n"
            "    return tf.reduce_mean(result.log_probs * result.rewards)\n"
        )
        status, out, _ = run("check --task=clipped_bandit --loss=own_losses:ascent")
        self.assertEqual(status, 1)
        self.assertIn("sign is wrong", out)

    @parameterized.parameters(
        ("check a --max_steps=10", "Gradient checks: all 14 passed"),
        ("check --env=Pendulum-v1 --noise --max_steps=2 --n_trajectories=8", "Signal to noise"),
    )
    def test_checks_on_an_environment(self, command, title):
        status, out, err = run(command)
        self.assertEqual((status, out.splitlines()[0]), (0, title), out + err)

    def test_ends_of_the_line_are_the_runs_own_returns(self):
        status, out, _ = run("landscape a b/policy.keras --n_points=2 --n_episodes=4 --out=l.png")
        self.assertEqual(status, 0)
        self.assertStartsWith(pathlib.Path("l.png").read_bytes(), b"\x89PNG")
        for name, mean in zip("ab", re.findall(r"([\d.]+) ± [\d.]+", out), strict=True):
            evaluation = run(f"evaluate {name} --n_episodes=4 --nodeterministic --json")[1]
            self.assertIn(f'"mean": {float(mean)},', evaluation)

    @parameterized.parameters(
        ("a --n_directions=3 --radius=0.5", "0.5 away, in 3 directions"),
        ("a --plane --n_points=2 --span=-2,2", "over a plane"),
        ("a b a --n_points=2", "over a plane"),
    )
    def test_number_of_runs_picks_the_landscape(self, arguments, title):
        status, out, err = run(f"landscape {arguments} --n_episodes=2 --out=l.svg")
        self.assertEqual(status, 0, err)
        self.assertIn(title, out)

    @parameterized.parameters(
        ("check --noise", "--noise needs a run's folder or --env"),
        ("check --env=CartPole-v1 --task=random_mdp", "--task needs an exact gradient"),
        ("check --env=Nowhere-v0", "Unknown environment id"),
        ("check --loss=no_such_module:loss", "cannot be imported"),
        ("check --loss=math:pi", "must name a function"),
        ("check --loss=math:sin --whiten", "--whiten is an option of REINFORCE"),
        ("check --out=report.txt", "must be one of"),
        ("check missing", "does not exist"),
        ("landscape", "one, two or three runs"),
        ("landscape a wide", "different shapes"),
        ("landscape a missing", "does not exist"),
        ("landscape a b --radius=1", "--radius does not apply"),
        ("landscape a b --span=x,y", "two numbers"),
    )
    def test_mistake_prints_one_message(self, command, message):
        status, out, err = run(command)
        self.assertEqual((status, out, err.count("\n")), (2, "", 1))
        self.assertIn(message, err)

    def test_help_does_not_import_tensorflow(self):
        code = (
            "import sys; from rollgrad._cli import cli;"
            "cli.main(['check', '--help']); cli.main(['landscape', '--help']);"
            "print('tensorflow' in sys.modules)"
        )
        out = subprocess.check_output([sys.executable, "-c", code], text=True)
        self.assertRegex(out, r"(?s)--baseline.*--n_directions.*False\n$")
