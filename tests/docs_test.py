"""Runs the Python blocks of each page, in order, in an empty folder."""

import contextlib
import pathlib
import re

import pytest
from absl.testing import parameterized

ROOT = pathlib.Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if BLOCK.search(page.read_text())
]


@pytest.mark.slow
class DocsTest(parameterized.TestCase):
    @parameterized.named_parameters((str(page.relative_to(ROOT)), page) for page in PAGES)
    def test_examples_run(self, page):
        text, namespace = page.read_text(), {"__name__": "__main__"}
        with contextlib.chdir(self.create_tempdir().full_path):
            for block in BLOCK.finditer(text):
                # Blank lines first, so that a traceback gives the page's own line numbers.
                source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
                exec(compile(source, str(page), "exec"), namespace)
