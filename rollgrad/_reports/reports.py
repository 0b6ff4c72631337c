"""What all reports share: one table, and one figure."""

import base64
import html
from collections.abc import Sequence
from typing import Any

from rollgrad._files import files
from rollgrad._reports import figures, tables

SUFFIXES = (*figures.SUFFIXES, ".html", ".md", ".tex", ".csv")
_STYLE = (
    "body {font-family: sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em} "
    "table {border-collapse: collapse} th, td {padding: .25em 1.2em .25em 0} "
    "th {border-bottom: 1px solid} td {white-space: nowrap} img {max-width: 100%; margin-top: 1em}"
)


class Report:
    """Prints as text, shows as HTML in a notebook, and can plot itself."""

    def plot(self, ax: Any = None, *, label: str | None = None) -> Any:
        """Draws the report, and returns the figure.

        Args:
            ax: Matplotlib axes to draw on, in place of a new figure.
            label: Names it in the legend, or else in the title, to tell several apart.
        """
        ax = figures.axes_or_new(ax)
        self._draw(ax, None if label is None else str(label))
        return ax.figure

    def save(self, path: files.PathLike) -> None:
        """Writes what the name's ending asks for.

        That is the figure for `.png`, `.svg`, `.pdf` or `.jpg`; the table for `.md`, `.tex` or
        `.csv`; and both for `.html`.
        """
        suffix = check_file_name(path)
        if suffix in figures.SUFFIXES:
            figures.save(self.plot(), path)
            return
        writers = {".md": self.to_markdown, ".tex": self.to_latex, ".csv": self.to_csv}
        with files.atomic_path(path) as partial:
            partial.write_text(writers.get(suffix, self._page)(), encoding="utf-8")

    def to_html(self) -> str:
        """Returns the report as a fragment of HTML."""
        return self._whole_table().to_html()

    def to_markdown(self) -> str:
        """Returns the report as Markdown."""
        return self._whole_table().to_markdown()

    def to_latex(self) -> str:
        """Returns a `table` environment, which needs the packages `booktabs` and `graphicx`."""
        return self._whole_table().to_latex()

    def to_csv(self) -> str:
        """Returns the table. Text that a spreadsheet would run gets a `'` in front."""
        return tables.as_csv(self._table())

    def __repr__(self) -> str:
        return self._whole_table().to_text()

    def _repr_html_(self) -> str:
        return self.to_html()

    def _whole_table(self) -> tables.Table:
        return tables.Table(self._title(), self._table(), self._notes())

    def _page(self) -> str:
        images = (base64.b64encode(figures.as_png(each)).decode() for each in self._figures())
        title = html.escape(tables.on_one_line(self._title()))
        return (
            f'<!doctype html><meta charset="utf-8"><title>{title}</title>'
            f"<style>{_STYLE}</style>{self.to_html()}"
        ) + "".join(f'<img alt="A figure" src="data:image/png;base64,{each}">' for each in images)

    def _title(self) -> str:
        raise NotImplementedError

    def _table(self) -> Sequence[Sequence[str]]:
        """Returns the header and then the rows."""
        raise NotImplementedError

    def _notes(self) -> Sequence[str]:
        return ()

    def _figures(self) -> Sequence[Any]:
        return [self.plot()]

    def _draw(self, ax: Any, label: str | None) -> None:
        raise NotImplementedError


def check_file_name(path: files.PathLike) -> str:
    return figures.check_file_name(path, SUFFIXES)
