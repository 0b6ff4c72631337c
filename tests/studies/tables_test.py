"""A comparison's files, in which labels stay text."""

import csv
import html.parser
import io
import math
import pathlib
from xml.etree import ElementTree

import pytest
from absl.testing import parameterized
from matplotlib.figure import Figure

from rollgrad import studies

LABELS = ["<img src=x onerror=alert(1)> &amp;", r"a|b *c* `d` [e](f) _g_ \ $x^2$ ~", "=1+1", "x_y"]


def cells_of(page):
    """Returns the text of each cell, and all the tags that were opened."""
    cells, tags = [], []

    class Parser(html.parser.HTMLParser):
        def handle_starttag(self, tag, _):
            tags.append(tag)

        def handle_data(self, data):
            cells.extend([data] if tags and tags[-1] == "td" else [])

    Parser().feed(page)
    return cells, tags


class TablesTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.comparison = studies.compare(dict.fromkeys(LABELS, (1, 2, 6)), n_resamples=100)

    def saved(self, name):
        self.comparison.save(path := pathlib.Path(self.create_tempdir(), name))
        return path.read_bytes().decode(errors="replace")

    @pytest.mark.slow
    def test_html(self):
        cells, tags = cells_of(self.saved("table.html"))
        self.assertContainsSubset(LABELS, cells)
        self.assertEqual(tags.count("img"), 2)  # The scores, and their profiles.
        self.assertContainsSubset(LABELS, cells_of(self.comparison._repr_html_())[0])

    @pytest.mark.extras
    def test_markdown(self):
        import markdown

        cells, tags = cells_of(markdown.markdown(self.saved("table.MD"), extensions=["tables"]))
        self.assertContainsSubset(LABELS, cells)
        self.assertNoCommonElements(tags, ["img", "em", "code", "a"])

    @parameterized.parameters("- a", "+ a", "1. a", "12) a", "    a", "> a", "# a", ": a", "~~~a")
    @pytest.mark.extras
    def test_a_note_in_markdown_is_a_paragraph_that_starts_with_its_label(self, label):
        import markdown

        self.comparison = studies.compare({label: [1, 2, math.nan]}, n_resamples=100)
        page = html.unescape(markdown.markdown(self.saved("table.md"), extensions=["extra"]))
        self.assertIn(f"</table>\n<p>{label} lacks 1 of its runs", page)

    def test_no_label_breaks_a_file(self):
        label = "a\x1b\x00\uffff\udcff\rb"
        comparison = studies.compare({label: [1, 2, math.nan]}, n_resamples=100)
        for self.comparison in (comparison, comparison.profiles([1])):
            ElementTree.fromstring(self.saved("figure.svg"))
            self.assertIn("a b", self.saved("table.md"))
            self.assertIn("a b", self.comparison.to_html())
            self.assertLen(list(csv.reader(io.StringIO(self.saved("table.csv"), newline=""))), 2)

    def test_latex(self):
        self.comparison = studies.compare({"[1] 5% a_b & $c$ \\x #{~}--": [1, 2]})
        self.assertIn(
            r"{[}1{]} 5\% a\_b \& \$c\$ \textbackslash{}x \#\{\textasciitilde{}\}-{}- & 2 & ",
            self.saved("table.tex"),
        )

    def test_csv(self):
        rows = list(csv.DictReader(self.saved("table.csv").splitlines()))
        self.assertEqual([row["label"] for row in rows], [*LABELS[:2], "'=1+1", "x_y"])
        expected = {"runs": "3", "mean": "3.0", "median": "2.0", "probability_over_first": "0.5"}
        self.assertContainsSubset(expected.items(), rows[1].items())

    def test_text_holds_no_control_character(self):
        self.assertIn("a [31mb c", repr(studies.compare({"a\x1b[31mb\nc": [1]})))

    @pytest.mark.slow
    def test_figures_are_vectors_with_fonts_that_publishers_take(self):
        self.assertIn("<svg", self.saved("scores.svg"))
        self.assertRegex(pdf := self.saved("scores.pdf"), "(?s)^%PDF.*/FontFile2")
        self.assertNotIn("/Type3", pdf)

    def test_two_comparisons_share_axes(self):
        ax = Figure().subplots()
        for label in ("old", "new"):
            studies.compare({"a": [1, 2]}).plot(ax=ax, label=label)
        self.assertEqual([each.get_text() for each in ax.get_yticklabels()], ["old: a", "new: a"])

    def test_an_unknown_ending_is_refused(self):
        with self.assertRaisesRegex(ValueError, r"table\.docx.*\.tex"):
            self.saved("table.docx")
