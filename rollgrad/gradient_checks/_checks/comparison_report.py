"""Several estimators on the same batches, side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._reports import figures
from rollgrad._reports.reports import Report
from rollgrad.gradient_checks._checks.estimator_report import TOO_FEW_SAMPLES, EstimatorReport


class ComparisonReport(Report):
    """One table and one plot of bias against variance. `report[name]` is one estimator's own.

    Attributes:
        reports: An `EstimatorReport` for each name.
    """

    def __init__(self, reports: Mapping[str, EstimatorReport]) -> None:
        self.reports = dict(reports)
        self._first = next(iter(reports.values()))

    def __getitem__(self, name: str) -> EstimatorReport:
        return self.reports[name]

    def _title(self) -> str:
        first = self._first
        return (
            f"Estimators on the same {first.n_batches} batches of {first.n_trajectories} episodes"
        )

    def _table(self) -> Sequence[Sequence[str]]:
        rows = [("estimator", "verdict", "relative bias", "between", "cosine", "variance")]
        for name, each in self.reports.items():
            bounds = "{:.1%} and {:.1%}".format(*each.relative_bias_interval)
            figures = f"{each.relative_bias:.1%}", bounds, f"{each.cosine:.4f}"
            rows.append((str(name), each.verdict, *figures, f"{each.variance:.4g}"))
        return rows

    def _notes(self) -> Sequence[str]:
        first = self._first
        notes = [f"The tolerance is {first.tolerance:.1%}, and the seed {first.seed}."]
        if any(each.verdict == TOO_FEW_SAMPLES for each in self.reports.values()):
            notes.append("For more verdicts, try more batches, larger ones or a wider tolerance.")
        return notes

    def _draw(self, ax: Any, label: str | None) -> None:
        ax.axhline(100 * self._first.tolerance, color="0.6", linewidth=1)
        entries = []
        for name, each in self.reports.items():
            errors = np.abs(np.subtract(each.relative_bias_interval, each.relative_bias))[:, None]
            point = each.relative_variance, 100 * each.relative_bias
            drawn = ax.errorbar(*point, 100 * errors, fmt="o")
            entries.append((drawn, figures.named(label, str(name))))
        ax.set(
            title=self._title() if label is None else "",
            xlabel="a batch's variance / |exact gradient|²",
            ylabel="relative bias (%)\nbars: 99% bounds; line: tolerance",
        )
        variances = [each.variance for each in self.reports.values()]
        if 0 < 10 * min(variances) < max(variances):
            ax.set_xscale("log")
            figures.use_plain_numbers(ax)
        figures.add_legend(ax, entries)
