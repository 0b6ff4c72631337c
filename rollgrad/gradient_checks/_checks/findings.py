"""The report of the checks that pass or fail."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollgrad._reports import figures
from rollgrad._reports.reports import Report


@dataclasses.dataclass(frozen=True)
class Finding:
    """One comparison.

    Attributes:
        check: The check's name.
        subject: What was compared, such as a variable.
        error: As a multiple of what is allowed: above 1 is a failure.
        detail: The measured values.
        advice: What a failure means.
    """

    check: str
    subject: str
    error: float
    detail: str
    advice: str

    @property
    def passed(self) -> bool:
        """Whether the error is within what is allowed."""
        return bool(self.error <= 1)


@dataclasses.dataclass(frozen=True, repr=False)
class CheckReport(Report):
    """The findings of one or more checks.

    Attributes:
        findings: One for each comparison.
        remarks: What could not be checked.
    """

    findings: tuple[Finding, ...]
    remarks: tuple[str, ...] = ()

    @property
    def failures(self) -> tuple[Finding, ...]:
        """The findings that did not pass."""
        return tuple(finding for finding in self.findings if not finding.passed)

    @property
    def passed(self) -> bool:
        """Whether all the findings passed."""
        return not self.failures

    def _title(self) -> str:
        count = len(self.findings)
        outcome = (
            f"all {count} passed" if self.passed else f"{len(self.failures)} of {count} failed"
        )
        return f"Gradient checks: {outcome}"

    def _table(self) -> Sequence[Sequence[str]]:
        rows = [
            (each.check, each.subject, "ok" if each.passed else "FAILED", each.detail)
            for each in self.findings
        ]
        return [("check", "of", "result", ""), *rows]

    def _notes(self) -> Sequence[str]:
        return [*dict.fromkeys(finding.advice for finding in self.failures), *self.remarks]

    def _draw(self, ax: Any, label: str | None) -> None:
        errors = np.nan_to_num([finding.error for finding in self.findings], nan=np.inf)
        colours = ["C0" if finding.passed else "C3" for finding in self.findings]
        names = [figures.named(each.check, each.subject) for each in self.findings]
        ax.scatter(np.clip(errors, 1e-3, 1e3), range(len(names)), c=colours)
        ax.axvline(1, color="0.6", linewidth=1)
        ax.set_yticks(range(len(names)), names, fontsize="small", parse_math=False)
        ax.yaxis.set_inverted(True)
        ax.set(xscale="log", xlabel="error over what is allowed")
        figures.set_texts(ax, title=self._title() if label is None else label)


def ratio(error: float, allowed: float) -> float:
    """Returns `error / allowed`, where no error is fine even if none is allowed."""
    return 0.0 if error == 0 else float(error / allowed) if allowed > 0 else np.inf
