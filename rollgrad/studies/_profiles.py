"""Performance profiles."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollgrad._reports import figures
from rollgrad._reports.reports import Report
from rollgrad.studies._estimates import Estimate

_MOST_ROWS = 11


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Profiles(Report):
    """For each label, the share of its runs that score above a threshold, averaged over tasks.

    Attributes:
        thresholds: `[K]`.
        shares: By label, `[K]`.
        intervals: By label, `[2, K]`. Each holds for its own threshold, not for all at once.
        confidence: Their level.
        n_missing: By label, how many runs failed, are unfinished or have no score.
        notes: What those count as.
    """

    thresholds: np.ndarray
    shares: dict[str, np.ndarray]
    intervals: dict[str, np.ndarray]
    confidence: float
    n_missing: dict[str, int]
    notes: Sequence[str]

    def _title(self) -> str:
        return f"The share of runs above each score, with {100 * self.confidence:g}% intervals"

    def _table(self) -> Sequence[Sequence[str]]:
        shown = np.unique(np.linspace(0, len(self.thresholds) - 1, _MOST_ROWS).round().astype(int))
        rows = [("score", *self.shares)]
        for k in shown:
            cells = (Estimate(x[k], *self.intervals[name][:, k]) for name, x in self.shares.items())
            rows.append((f"{self.thresholds[k]:.4g}", *map(repr, cells)))
        return rows

    def _notes(self) -> Sequence[str]:
        return self.notes

    def _draw(self, ax: Any, label: str | None) -> None:
        entries = []
        for name, shares in self.shares.items():
            (line,) = ax.step(self.thresholds, shares, where="post")
            style = {"step": "post", "color": line.get_color(), "alpha": 0.15, "linewidth": 0}
            ax.fill_between(self.thresholds, *self.intervals[name], **style)
            lacking = f" ({self.n_missing[name]} missing)" * bool(self.n_missing[name])
            entries.append((line, figures.named(label, name) + lacking))
        ylabel = f"share of runs above the score\nwith a {100 * self.confidence:g}% band"
        ax.set(xlabel="score", ylabel=ylabel, ylim=(-0.03, 1.03))
        ax.grid(alpha=0.3)
        figures.add_legend(ax, entries)
