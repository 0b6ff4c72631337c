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
        rows = [list(map(on_one_line, row)) for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([on_one_line(self.title), *lines, *map(on_one_line, self.notes)])

    def to_html(self) -> str:
        header, *rows = self.rows
        body = "".join(_html_row("td", row) for row in rows)
        notes = "".join(f"<p>{_as_html(note)}</p>" for note in self.notes)
        # The classes keep a notebook's MathJax from reading dollar signs.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{_as_html(self.title)}</strong></p><table>"
            f"<thead>{_html_row('th', header)}</thead><tbody>{body}</tbody></table>{notes}</div>"
        )

    def to_markdown(self) -> str:
        header, *rows = (f"| {' | '.join(map(_as_markdown, row))} |" for row in self.rows)
        table = "\n".join([header, "|---" * len(self.rows[0]) + "|", *rows])
        parts = [f"**{_as_markdown(self.title)}**", table, *map(_as_paragraph, self.notes)]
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
    lines = []
    for row in rows:
        # Before Python 3.13, a cell is quoted only for the characters that end a line here.
        csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(map(as_csv_cell, row))
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def as_csv_cell(value: object) -> object:
    """Returns a cell that is no formula, with an escape for what a UTF-8 text file cannot hold."""
    if isinstance(cell := text_files.as_cell(value), str):
        return cell.replace("\0", r"\x00").encode(errors="backslashreplace").decode()
    return cell


def on_one_line(text: str) -> str:
    """Takes out a terminal's control characters too, and all that XML or UTF-8 cannot hold."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]+", " ", text)


def _as_html(text: str) -> str:
    return html.escape(on_one_line(text))


def _as_paragraph(text: str) -> str:
    """Keeps the start of a line of Markdown from opening a list, a block of code or the like."""
    escaped = re.sub(r"^(\d+(?=[.)])|(?=[-+]))", r"\1\\", _as_markdown(text))
    return re.sub(r"^[^\w\\&]", lambda mark: f"&#{ord(mark[0])};", escaped)


def _as_markdown(text: str) -> str:
    # Within a word, an underscore starts no emphasis.
    marks = r"[\\`*\[\]|#]|(?<![^\W_])_|_(?![^\W_])"
    escaped = re.sub(marks, r"\\\g<0>", html.escape(on_one_line(text), quote=False))
    return escaped.replace("$", "&#36;").replace("~", "&#126;")


def _as_latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", on_one_line(text).translate(_LATEX))


def _html_row(tag: str, cells: Sequence[str]) -> str:
    style = 'style="text-align: left"'
    return f"<tr>{''.join(f'<{tag} {style}>{_as_html(cell)}</{tag}>' for cell in cells)}</tr>"
