"""`metrics.csv`, with a row for each iteration; it reads other tables too. No TensorFlow."""

import csv
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._files import files, text_files
from rollgrad._files.files import PathLike
from rollgrad._reports import tables

FORMAT_VERSION = 1
MAX_BYTES = 256 * 2**20
VERSION_COLUMN = "format_version"
_MAX_HEADER = 100_000  # RLlib's has hundreds of long names.
_DELIMITERS = ",;\t|"
_COUNTS = ("iteration", "env_steps", "n_episodes")
_MISSING = ("", "na", "n/a", "#n/a", "null", "none")
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]$|N/A$)")  # A spreadsheet's #DIV/0! is a cell.

Row = Mapping[str, float | str | None]


class NoValuesError(ValueError):
    """A file is sound, but lacks what was asked of it."""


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
    lines = text_files.read(path, MAX_BYTES, "metrics").splitlines(keepends=True)
    choices = [[name, *(other_names or {}).get(name, ())] for name in map(_plain, columns)]
    start, delimiter, header = _find_header(path, lines, choices)
    wanted = [next(name for name in each if header.count(name) == 1) for each in choices]
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    has_commas = delimiter != "," and any(re.search(r"\d,\d", line) for line in lines[start:])
    rows = []
    try:
        for cells in reader:
            place = f"{path}, line {start + 1 + reader.line_num}"
            if not any(map(str.strip, cells)) or _COMMENT.match(cells[0]):
                continue
            if list(map(_plain, cells))[: len(header)] == header:
                continue
            if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
                raise ValueError(
                    f"{place} has {len(cells)} cells, but the header has {len(header)}. The file "
                    "is cut short or damaged: mend or delete that line, or resume the run."
                )
            row = dict(zip(header, cells, strict=False))
            if version := re.match(r"\s*(-?\d{1,9})", row.get(VERSION_COLUMN, "")):
                files.check_version(path, int(version[1]), FORMAT_VERSION)
            rows.append([(row[name], place) for name in wanted])
    except csv.Error as error:
        raise ValueError(f"{path} cannot be read as a CSV file: {error}.") from None
    if not rows:
        raise NoValuesError(f"{path} has no rows yet.")
    by_column = zip(wanted, zip(*rows, strict=True), strict=True)
    return [_read_column(name, cells, has_commas) for name, cells in by_column]


def _as_text(rows: Sequence[Row], columns: Sequence[str], with_header: bool) -> str:
    table: list[list[Any]] = [[*columns, VERSION_COLUMN]] if rows and with_header else []
    table += [[*map(row.get, columns), FORMAT_VERSION] for row in rows]
    return tables.as_csv(table)


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _find_header(
    path: PathLike, lines: list[str], choices: list[list[str]]
) -> tuple[int, str, list[str]]:
    widest: list[str] = []
    wanted = [each[0] for each in choices]
    for number, line in enumerate(lines[:100]):
        for delimiter in _DELIMITERS:
            cells = next(
                csv.reader([line[:_MAX_HEADER]], delimiter=delimiter, skipinitialspace=True), []
            )
            while cells and not cells[-1].strip():
                cells.pop()
            names = list(map(_plain, cells))
            if all(any(names.count(name) == 1 for name in each) for each in choices):
                return number, delimiter, names
            is_words = not line.startswith("#") and not any(map(_NUMBER.fullmatch, cells))
            if is_words and len(cells) > max(len(widest), not set(wanted) & set(names)):
                widest = [cell.strip() for cell in cells]
    needs = f"{path} needs one column each of {' and '.join(wanted)}"
    if not widest:
        raise NoValuesError(f"{needs}, but it is empty, or not a table with a header.")
    raise NoValuesError(
        f"{needs}, but it has {', '.join(widest)}. Name two of those with --x and --metric "
        "(x= and metric=)."
    )


def _read_column(name: str, cells: Sequence[tuple[str, str]], has_commas: bool) -> np.ndarray:
    """Takes each cell with its place. One whose mark must be decimal settles it for the others."""
    texts = [cell.strip().replace("\N{MINUS SIGN}", "-") for cell, _ in cells]
    plain = [text for text in texts if _NUMBER.fullmatch(text) and not _GROUPED.fullmatch(text)]
    decimal_marks = {mark for mark in ".," if any(mark in text for text in plain)}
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
