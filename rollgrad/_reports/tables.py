"""A table with its title and notes, in several formats. In each, a user's text stays text."""

import csv
import dataclasses
import html
import io
import re
from collections.abc import Iterable, Sequence

from rollgrad._files import text_files

_LATEX = str.maketrans(
    {each: rf"\{each}" for each in "&%$#_{}"}
    | {each: f"{{{each}}}" for each in "[]*"}  # At a row's start, they would be options of \\.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


@dataclasses.dataclass(frozen=True)
class Table:
    """The first of `rows` is the header."""

    title: str
    rows: Sequence[Sequence[str]]
    notes: Sequence[str]

    def to_text(self) -> str:
        rows = [list(map(_on_one_line, row)) for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([_on_one_line(self.title), *lines, *map(_on_one_line, self.notes)])

    def to_html(self) -> str:
        header, *rows = self.rows
        body = "".join(_html_row("td", row) for row in rows)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        # The classes keep a notebook's MathJax from reading dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{html.escape(self.title)}</strong></p><table>"
            f"<thead>{_html_row('th', header)}</thead><tbody>{body}</tbody></table>{notes}</div>"
        )

    def to_markdown(self) -> str:
        header, *rows = (f"| {' | '.join(map(_as_markdown, row))} |" for row in self.rows)
        table = "\n".join([header, "|---" * len(self.rows[0]) + "|", *rows])
        parts = [f"**{_as_markdown(self.title)}**", table, *map(_as_markdown, self.notes)]
        return "\n\n".join(parts) + "\n"

    def to_latex(self) -> str:
        header, *rows = (" & ".join(map(_as_latex, row)) + r" \\" for row in self.rows)
        caption = " ".join(map(_as_latex, [f"{self.title}.", *self.notes]))
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}.",
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{caption}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(self.rows[0])}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(text_files.as_cell, row) for row in rows)
    return text.getvalue()


def _on_one_line(text: str) -> str:
    """Takes a terminal's control characters out too."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def _as_markdown(text: str) -> str:
    # Within a word, an underscore starts no emphasis.
    marks = r"[\\`*\[\]|#]|(?<![^\W_])_|_(?![^\W_])"
    escaped = re.sub(marks, r"\\\g<0>", html.escape(_on_one_line(text), quote=False))
    return escaped.replace("$", "&#36;").replace("~", "&#126;")


def _as_latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", _on_one_line(text).translate(_LATEX))


def _html_row(tag: str, cells: Sequence[str]) -> str:
    style = 'style="text-align: left"'
    return f"<tr>{''.join(f'<{tag} {style}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
