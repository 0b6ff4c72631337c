"""Several estimators on the same batches, side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._core.reports import Report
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

    def _draw(self, axes: Any) -> None:
        lines = [axes.axhline(100 * self._first.tolerance, color="0.6", linewidth=1)]
        for each in self.reports.values():
            errors = np.abs(np.subtract(each.relative_bias_interval, each.relative_bias))[:, None]
            point = each.relative_variance, 100 * each.relative_bias
            lines.append(axes.errorbar(*point, 100 * errors, fmt="o"))
        axes.set(
            title=self._title(),
            xlabel="variance of one batch, over the exact gradient's squared length",
            ylabel="relative bias (%), 99% bounds",
        )
        if all(each.variance > 0 for each in self.reports.values()):
            axes.set_xscale("log")
        for text in axes.legend(lines, ["tolerance", *map(str, self.reports)]).get_texts():
            text.set_parse_math(False)
