"""Stable-Baselines3's `monitor.csv`: a line of JSON after a `#`, and then a CSV table."""

import csv
import json
import math
import os
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

from rollgrad._files import files, text_files

FORMAT_VERSION = 1
_MAX_HEADER_CHARACTERS = 2**16


class MonitorFile:
    """One slot's log. It is made at the first episode, and an existing one is added to."""

    def __init__(
        self, path: pathlib.Path, columns: Sequence[str], env_id: str | None, start_time: float
    ) -> None:
        self._path, self._columns = path.absolute(), list(columns)
        self._env_id = env_id
        # The latter is that of the file, which may be older than this object.
        self._own_start = self._start = start_time
        if self.size():
            self._read_header()

    def is_in(self, folder: pathlib.Path) -> bool:
        return self._path.parent.resolve() == folder.resolve()

    def in_folder(self, folder: pathlib.Path) -> "MonitorFile":
        """Returns the log of the same name there."""
        return MonitorFile(folder / self._path.name, self._columns, self._env_id, self._own_start)

    def size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def rewind(self, size: int) -> None:
        """Drops the episodes that were logged since the file had this size. The header stays."""
        if size and self.size() > size:
            os.truncate(self._path, size)
        elif not size and self._path.exists():
            self._write_header()

    def append(self, episodes: Iterable[dict[str, Any]]) -> None:
        """Logs episodes whose `t` is the time since the epoch."""
        if not self.size():
            self._write_header()
        with self._path.open("a", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            for episode in episodes:
                row = {**episode, "t": round(episode["t"] - self._start, 6)}
                writer.writerow([text_files.as_cell(row[column]) for column in self._columns])

    def _write_header(self) -> None:
        self._start = self._own_start
        header = {"t_start": self._start, "env_id": self._env_id, "rollgrad_format": FORMAT_VERSION}
        with (
            files.atomic_path(self._path) as partial,
            partial.open("w", newline="", encoding="utf-8") as file,
        ):
            file.write(f"#{json.dumps(header)}\n")
            csv.writer(file).writerow(map(text_files.as_cell, self._columns))

    def _read_header(self) -> None:
        try:
            with self._path.open(encoding="utf-8-sig") as file:
                first, second = (file.readline(_MAX_HEADER_CHARACTERS) for _ in range(2))
            header = json.loads(first.removeprefix("#"))
            self._start = float(header["t_start"])
            if not math.isfinite(self._start):
                raise ValueError
            version = int(header.get("rollgrad_format", FORMAT_VERSION))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise ValueError(
                f"{self._path} exists, but is cut short or is not a monitor file. Move it, or "
                "log to another folder."
            ) from None
        files.check_version(self._path, version, FORMAT_VERSION)
        found = next(csv.reader([second]))
        if [name.removeprefix("'") for name in found] != list(map(str, self._columns)):
            raise ValueError(
                f"{self._path} has the columns {found}, but this monitor writes {self._columns}. "
                "Log to another folder."
            )
