import os
import pathlib

import nbclient
import nbformat
import numpy as np
import pytest
from absl.testing import absltest

from examples import maml, natural_gradient
from rollgrad import gradient_checks

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
CLAIMS = {
    "checking_an_estimator": "assert usual.verdict == 'biased' and corrected.passed",
    "entropy_and_landscapes": """
narrow, wide = (
    landscapes.line(env, policy_at(-1, std), policy_at(1, std), **options) for std in (0.1, 1.2)
)
assert narrow.means.min() < 0.2 * narrow.means[0]
assert wide.means.min() == wide.means[0]
assert (around.changes > 0).any(axis=1).all()
""",
}


class ExamplesTest(absltest.TestCase):
    def test_natural_gradient_climbs_in_steps_of_the_chosen_kl(self):
        task = gradient_checks.delayed_reward_mdp()
        returns, divergences = np.transpose(natural_gradient.main(n_steps=3, step_kl=0.02))
        self.assertTrue((np.diff([task.expected_return(task.make_policy()), *returns]) > 0.3).all())
        np.testing.assert_allclose(divergences, 0.02, rtol=0.25)

    @pytest.mark.slow
    def test_maml_learns_to_adapt_where_no_one_policy_can_do_well(self):
        before, after = np.transpose(maml.main(n_iterations=15, n_episodes=64))
        self.assertLessEqual(before.max(), 0.5 + 1e-6)
        self.assertGreater(after[-3:].mean(), max(0.9, after[0] + 0.1))

    @pytest.mark.slow
    def test_notebooks_run_and_show_what_they_say(self):
        # One kernel for both, since starting TensorFlow takes longer than either.
        joined = nbformat.v4.new_notebook()
        for name, claims in CLAIMS.items():
            for cell in nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4).cells:
                self.assertFalse(cell.get("outputs"))
                if cell.cell_type == "code":
                    joined.cells.append(nbformat.v4.new_code_cell(cell.source))
            joined.cells += map(nbformat.v4.new_code_cell, (claims, "%reset -f"))
        client = nbclient.NotebookClient(joined, kernel_name="python3", startup_timeout=200)
        # Importing EnvPool, as other tests do, sets MPLBACKEND to one that shows no plot.
        client.execute(env={name: os.environ[name] for name in os.environ.keys() - {"MPLBACKEND"}})
        shown = [
            kind for cell in joined.cells for out in cell.outputs for kind in out.get("data", ())
        ]
        self.assertEqual((shown.count("text/html"), shown.count("image/png")), (3, 4))
