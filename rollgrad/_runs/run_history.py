"""A run's metrics and evaluations, stored so that a checkpoint's cost does not grow with them.

The checkpoint holds the latest rows. Older ones are sealed, a block to a line, in a file that only
grows; the checkpoint says how much of that file is its own.
"""

import dataclasses
import json
import math
import numbers
import os
import pathlib
import zlib
from typing import Any

from rollgrad._files import files

FORMAT_VERSION = 1
MAX_BYTES = 2**30
_BLOCK = 256
# The latest rows are never sealed, since a run may yet go back over them.
_OPEN = 2
_NEEDED = ("iteration", "env_steps", "wall_time", "mean_return", "mean_length")

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Seal:
    """How much of the history `history.jsonl` holds, with the size and checksum of that part."""

    n_metrics: int = 0
    n_evaluations: int = 0
    size: int = 0
    checksum: int = 0


@dataclasses.dataclass
class History:
    """What has happened so far.

    Attributes:
        metrics: A row for each iteration.
        evaluations: For each, its `env_steps`, `returns` and `lengths`, and any `info/NAME`.
    """

    metrics: list[Row] = dataclasses.field(default_factory=list)
    evaluations: list[Row] = dataclasses.field(default_factory=list)
    seal: _Seal = dataclasses.field(default_factory=_Seal)

    def store(self, path: pathlib.Path) -> dict[str, Any]:
        """Seals a block into `path` if one is full, and returns the rest for the checkpoint."""
        if self.seal.size and (not path.exists() or path.stat().st_size < self.seal.size):
            self.seal = _Seal()
        if len(self.metrics) - self.seal.n_metrics >= _BLOCK + _OPEN:
            self._seal_block(path)
        return {
            "metrics": self.metrics[self.seal.n_metrics :],
            "evaluations": self.evaluations[self.seal.n_evaluations :],
            "sealed": {"size": self.seal.size, "checksum": self.seal.checksum},
        }

    @staticmethod
    def load(path: pathlib.Path, stored: dict[str, Any]) -> "History":
        """The inverse of `store`."""
        history, sealed = History(), stored.get("sealed", {"size": 0})
        if not 0 <= sealed["size"] <= MAX_BYTES:
            raise ValueError(f"it claims {sealed['size']:,} bytes; the limit is {MAX_BYTES:,}")
        if sealed["size"]:
            text = b""
            if path.exists():
                with path.open("rb") as file:
                    text = file.read(sealed["size"])
            if (len(text), zlib.crc32(text)) != (sealed["size"], sealed["checksum"]):
                raise ValueError(f"{path.name}, which belongs beside it, is missing or changed")
            for block in map(json.loads, text.splitlines()):
                files.check_version(path, block["format_version"], FORMAT_VERSION)
                history.extend(block)
            counts = len(history.metrics), len(history.evaluations)
            history.seal = _Seal(*counts, len(text), sealed["checksum"])
        history.extend(stored)
        history.check()
        return history

    def _seal_block(self, path: pathlib.Path) -> None:
        seal = self.seal
        n_metrics = len(self.metrics) - _OPEN
        n_evaluations = max(len(self.evaluations) - _OPEN, seal.n_evaluations)
        block = {
            "format_version": FORMAT_VERSION,
            "metrics": self.metrics[seal.n_metrics : n_metrics],
            "evaluations": self.evaluations[seal.n_evaluations : n_evaluations],
        }
        line = json.dumps(block).encode() + b"\n"
        with path.open("ab") as file:
            file.truncate(seal.size)  # A killed run may have sealed more than it saved.
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        size, checksum = seal.size + len(line), zlib.crc32(line, seal.checksum)
        self.seal = _Seal(n_metrics, n_evaluations, size, checksum)

    def extend(self, block: dict[str, Any]) -> None:
        self.metrics += map(dict, block["metrics"])
        self.evaluations += map(dict, block["evaluations"])

    def check(self) -> None:
        for number, row in enumerate(self.metrics, 1):
            if row.get("n_episodes") == 0:  # A segment in which none ended.
                row = {**row, "mean_return": 0, "mean_length": 1}
            are_numbers = all(isinstance(row[name], numbers.Real) for name in _NEEDED)
            are_counts = are_numbers and 1 <= row["mean_length"] <= row["env_steps"] < math.inf
            if not (are_counts and row["iteration"] == number and math.isfinite(row["wall_time"])):
                raise ValueError(f"the metrics of iteration {number} are impossible")
        scored = [row for row in self.metrics if row["eval_return"] is not None]
        if len(scored) != len(self.evaluations):
            raise ValueError("its metrics and its evaluations differ in number")
        for row, evaluation in zip(scored, self.evaluations, strict=True):
            numbers_given = [row["eval_return"], *evaluation["returns"], *evaluation["lengths"]]
            are_numbers = all(isinstance(each, numbers.Real) for each in numbers_given)
            if not are_numbers or evaluation["env_steps"] != row["env_steps"]:
                raise ValueError(f"the evaluation of iteration {row['iteration']} is impossible")
