"""`metrics.csv`, with a row for each iteration; it reads other tables too. No TensorFlow."""

import contextlib
import csv
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._files import files, text_files
from rollgrad._files.files import PathLike
from rollgrad._reports import tables

FORMAT_VERSION = 1
MAX_BYTES = 256 * 2**20
VERSION_COLUMN = "format_version"
_MOST_LINES_OF_HEADER = 10_000  # A name may hold line breaks.
_DELIMITERS = ",;\t|"
_COUNTS = ("iteration", "env_steps", "n_episodes")
_MISSING = ("", "na", "n/a", "#n/a", "null", "none")
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]$|N/A$)")  # A spreadsheet's #DIV/0! is a cell.

Row = Mapping[str, float | str | None]


class NoValuesError(ValueError):
    """A file is sound, but lacks what was asked of it."""


class NothingLoggedError(NoValuesError):
    """A log is of the kind that was asked for, but its run has put no value into it."""


def columns_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def write(path: PathLike, rows: Sequence[Row], columns: Sequence[str] = ()) -> None:
    """Replaces the file. Without rows it is empty."""
    with files.atomic_path(path) as partial:
        partial.write_text(
            _as_text(rows, columns or columns_of(rows), with_header=True), encoding="utf-8"
        )


def append(path: PathLike, row: Row) -> None:
    """Adds a row that has the file's columns, in their order."""
    with open(path, "a", encoding="utf-8") as file:
        file.write(_as_text([row], list(row), with_header=not file.tell()))


def read(
    path: PathLike, columns: Sequence[str], other_names: Mapping[str, Sequence[str]] | None = None
) -> list[np.ndarray]:
    """Returns the named columns, with NaN for an empty cell. `other_names` are tried in order."""
    return read_with_header(path, columns, other_names or {})[0]


def read_with_header(
    path: PathLike, columns: Sequence[str], other_names: Mapping[str, Sequence[str]]
) -> tuple[list[np.ndarray], list[str]]:
    """Returns those columns, and the names of all, as `plain` spells them."""
    # Unlike splitlines, this leaves a form feed or a Unicode separator in its cell.
    lines = re.findall(r".*\n|.+", text_files.read(path, MAX_BYTES, "metrics"))
    choices = [[name, *other_names.get(plain(name), ())] for name in columns]
    with _cells_of_any_length():
        start, delimiter, names, wanted = _find_header(path, lines, choices)
        header = list(map(plain, names))
        rows = list(_rows(path, lines, start, delimiter, header, wanted))
    if not rows:
        raise NothingLoggedError(f"{path} has no rows yet.")
    has_commas = delimiter != "," and any(re.search(r"\d,\d", line) for line in lines[start:])
    by_column = zip(wanted, zip(*rows, strict=True), strict=True)
    return [_read_column(header[i], cells, has_commas) for i, cells in by_column], header


def plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _rows(
    path: PathLike,
    lines: list[str],
    start: int,
    delimiter: str,
    header: list[str],
    wanted: list[int],
) -> Iterator[list[tuple[str, str]]]:
    """Yields the wanted cells of each row from the line `start` on, each with its place."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        place = f"{path}, line {start + reader.line_num}"
        if not any(map(str.strip, cells)) or _COMMENT.match(cells[0]):
            continue
        if list(map(plain, cells))[: len(header)] == header:
            continue
        if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            raise ValueError(
                f"{place} has {len(cells)} cells, but the header has {len(header)}. The file "
                "is cut short or damaged: mend or delete that line, or resume the run."
            )
        stated = dict(zip(header, cells, strict=False)).get(VERSION_COLUMN, "")
        if version := re.match(r"\s*(-?\d{1,9})", stated):
            files.check_version(path, int(version[1]), FORMAT_VERSION)
        yield [(cells[index], place) for index in wanted]


@contextlib.contextmanager
def _cells_of_any_length() -> Iterator[None]:
    before = csv.field_size_limit(MAX_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _as_text(rows: Sequence[Row], columns: Sequence[str], with_header: bool) -> str:
    table: list[list[Any]] = [[*columns, VERSION_COLUMN]] if rows and with_header else []
    table += [[*map(row.get, columns), FORMAT_VERSION] for row in rows]
    return tables.as_csv(table)


def _find_header(
    path: PathLike, lines: list[str], choices: list[list[str]]
) -> tuple[int, str, list[str], list[int]]:
    """Returns the line after it, the delimiter, its names, and the place of each wanted one."""
    widest: list[str] = []
    wanted = [plain(each[0]) for each in choices]
    for number, line in enumerate(lines[:100]):
        for delimiter in _DELIMITERS:
            following = lines[number : number + _MOST_LINES_OF_HEADER]
            reader = csv.reader(following, delimiter=delimiter, skipinitialspace=True)
            cells = next(reader)
            while cells and not cells[-1].strip():
                cells.pop()
            places = [place for each in choices for place in _place_of(each, cells)]
            if len(places) == len(choices):
                return number + reader.line_num, delimiter, cells, places
            is_words = not line.startswith("#") and not any(map(_NUMBER.fullmatch, cells))
            if is_words and len(cells) > max(len(widest), not {*wanted} & {*map(plain, cells)}):
                widest = [cell.strip() for cell in cells]
    needs = f"{path} needs one column each of {' and '.join(wanted)}"
    if not widest:
        raise NoValuesError(f"{needs}, but it is empty, or not a table with a header.")
    raise NoValuesError(
        f"{needs}, but it has {', '.join(widest)}. Name two of those with --x and --metric "
        "(x= and metric=)."
    )


def _place_of(names: Sequence[str], header: Sequence[str]) -> list[int]:
    """Returns that of the first name that stands there once, exactly or loosely; or none."""
    for name in (re.sub(r"\r\n?", "\n", each) for each in names):  # As the file's text is read.
        for spelt in (str, plain):
            spellings = spelt(name), spelt(str(tables.as_csv_cell(name)))
            places = [i for i, cell in enumerate(header) if spelt(cell) in spellings]
            if len(places) == 1:
                return places
    return []


def _read_column(name: str, cells: Sequence[tuple[str, str]], has_commas: bool) -> np.ndarray:
    """Takes each cell with its place. One whose mark must be decimal settles it for the others."""
    texts = [cell.strip().replace("\N{MINUS SIGN}", "-") for cell, _ in cells]
    clear = [text for text in texts if _NUMBER.fullmatch(text) and not _GROUPED.fullmatch(text)]
    decimal_marks = {mark for mark in ".," if any(mark in text for text in clear)}
    numbers = []
    for text, (cell, place) in zip(texts, cells, strict=True):
        grouped = _GROUPED.fullmatch(text)
        is_suspect = grouped and (has_commas or name in _COUNTS or grouped[1] == ",")
        if grouped and is_suspect and decimal_marks != {grouped[1]}:
            raise ValueError(
                f"{place}: {name} is {text!r}, whose mark could be a decimal one or separate "
                "thousands. Save the file with decimal points and no separators of thousands."
            )
        try:
            numbers.append(math.nan if text.lower() in _MISSING else float(text.replace(",", ".")))
        except ValueError:
            raise ValueError(
                f"{place}: {name} is {cell[:40]!r}, which is not a plain number. "
                "Write it as 1234.5."
            ) from None
    return np.array(numbers)
