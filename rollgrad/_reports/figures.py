"""What all plots share: their axes, a legend that covers no data, and their files."""

import io
import math
import pathlib
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure

from rollgrad._files import files
from rollgrad._reports import tables
from rollgrad._support import checks

SUFFIXES = (".png", ".svg", ".pdf", ".jpg")
_LEGEND_POINTS = 9


class _NotebookFigure(Figure):
    """Shows in a notebook that has never imported pyplot."""

    def _repr_png_(self) -> bytes:
        return as_png(self)


def axes_or_new(ax: Any) -> Any:
    if ax is None:
        return _NotebookFigure(figsize=(6.4, 4.0), dpi=100, layout="constrained").subplots()
    if not isinstance(ax, matplotlib.axes.Axes):
        raise TypeError(f"ax must be one Matplotlib Axes, as plt.subplots() makes; got {ax!r}.")
    return ax


def set_texts(ax: Any, **texts: str) -> None:
    """Sets the `title`, `xlabel` or `ylabel`. A dollar sign in one starts no formula."""
    for place, text in texts.items():
        getattr(ax, f"set_{place}")(drawable(text), parse_math=False)


def use_plain_numbers(ax: Any) -> None:
    """Marks logarithmic axes with 2, 5 and 10, in place of powers."""
    for axis in (ax.xaxis, ax.yaxis):
        if axis.get_scale() == "log":
            is_wide = math.log10(max(ends := axis.get_view_interval()) / min(ends)) > 3
            axis.set_major_locator(ticker.LogLocator(subs=(1,) if is_wide else (1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(ticker.NullFormatter())


def named(label: str | None, name: str) -> str:
    """Returns the name of one of several series, in a plot that was given `label`."""
    return drawable(name if label is None else f"{label}: {name}")


def add_legend(ax: Any, entries: Sequence[tuple[Any, str]]) -> None:
    """Adds `(artist, text)` pairs to a legend between the axes and their title. Call it last."""
    entries = [(artist, drawable(text)) for artist, text in entries]
    ours = {**getattr(ax.get_legend(), "entries_of_rollgrad", {}), **dict(entries)}
    if not ours:
        return
    for artist, text in entries:
        artist.set_label(text)
    everything = dict(zip(*ax.get_legend_handles_labels(), strict=True)) | ours
    width = 72 * ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi
    column = _LEGEND_POINTS * (3 + 0.6 * max(map(len, everything.values())))
    n_rows = math.ceil(len(everything) / max(1, width // column))
    legend = ax.legend(
        everything.keys(),
        everything.values(),
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=math.ceil(len(everything) / n_rows),
        fontsize=_LEGEND_POINTS,
        frameon=False,
        borderaxespad=0,
        columnspacing=1.2,
        handlelength=1.5,
        handletextpad=0.5,
    )
    legend.entries_of_rollgrad = ours
    for artist, text in zip(everything, legend.get_texts(), strict=True):
        text.set_parse_math(artist not in ours)
    ax.set_title(ax.get_title(), pad=72 * legend.get_window_extent().height / ax.figure.dpi + 5)


def check_file_name(path: files.PathLike, suffixes: Sequence[str] = SUFFIXES) -> str:
    """Returns its suffix, in small letters."""
    suffix = pathlib.Path(path).suffix.lower()
    checks.check_choice(f"The ending of {path}", suffix, suffixes)
    return suffix


def save(figure: Any, path: files.PathLike) -> None:
    with files.atomic_path(path) as partial:
        _write(figure, partial)


def as_png(figure: Any) -> bytes:
    image = io.BytesIO()
    _write(figure, image, format="png")
    return image.getvalue()


def drawable(text: str) -> str:
    """Returns the text without control characters, which would make an SVG file ill-formed."""
    return "\n".join(map(tables.on_one_line, str(text).split("\n")))


def _write(figure: Any, target: Any, **options: Any) -> None:
    # Many conferences refuse a PDF with Matplotlib's usual Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.get_figure(root=True).savefig(target, **options)
