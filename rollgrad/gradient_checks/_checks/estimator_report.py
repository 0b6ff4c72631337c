"""What a sample of gradient estimates says about their estimator."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._reports import figures
from rollgrad._reports.reports import Report
from rollgrad.gradient_checks._checks import intervals

CONSISTENT, BIASED, TOO_FEW_SAMPLES = "consistent", "biased", "too few samples"


class EstimatorReport(Report):
    """An estimator against the exact gradient. Vectors are gradients of the return, not the loss.

    Attributes:
        verdict: `"consistent"` if `relative_bias_interval` lies within the tolerance. Otherwise
            `"biased"` if it excludes 0, and `"too few samples"` if not.
        exact_gradient: `[P]`.
        estimates: `[n_batches, P]`, minus each batch's gradient of the loss.
        bias: `[P]`, the mean estimate less the exact gradient.
        bias_interval: `[2, P]`, lower and upper bounds that hold together 99 times in 100.
        relative_bias: The length of `bias` over that of the exact gradient.
        relative_bias_interval: Its lower and upper bound, each at 99%.
        variance: Of one batch's estimate, summed over the coordinates.
        relative_variance: `variance` over the exact gradient's squared length.
        cosine: Between the mean estimate and the exact gradient.
        scale: The mean estimate's component along the exact gradient, as a multiple of it.
        n_batches: How many estimates were drawn.
        n_trajectories: The episodes in each.
        tolerance: The relative bias that still counts as consistent.
        seed: Repeats the check.
    """

    def __init__(
        self,
        estimates: np.ndarray,
        exact_gradient: np.ndarray,
        *,
        spans: Mapping[str, slice],
        n_trajectories: int,
        tolerance: float,
        seed: tuple[int, ...],
        error_rate: float = intervals.FALSE_ALARM_RATE,
    ) -> None:
        self.estimates, self.exact_gradient, self._spans = estimates, exact_gradient, spans
        self.n_batches, self.n_trajectories = len(estimates), n_trajectories
        self.tolerance, self.seed = tolerance, seed[0] if len(seed) == 1 else seed
        mean, length = estimates.mean(axis=0), float(np.linalg.norm(exact_gradient))
        self.bias = mean - exact_gradient
        self.relative_bias = float(np.linalg.norm(self.bias)) / length
        self.variance = float(estimates.var(axis=0, ddof=1).sum())
        self.relative_variance = self.variance / length**2
        self.scale = float(mean @ exact_gradient) / length**2
        self.cosine = self.scale * length / float(np.linalg.norm(mean)) if mean.any() else 0.0

        margins = intervals.joint_half_widths(estimates, error_rate)
        self.bias_interval = np.array([self.bias - margins, self.bias + margins])
        self._proven = np.maximum(np.abs(self.bias) - margins, 0.0)
        low = float(np.linalg.norm(self._proven)) / length
        high = self.relative_bias
        high += intervals.largest_error_along_a_line(estimates, error_rate) / length
        self.relative_bias_interval = low, high
        if self.n_batches < intervals.MIN_SAMPLES:
            self.verdict = TOO_FEW_SAMPLES
        else:
            self.verdict = CONSISTENT if high <= tolerance else BIASED if low else TOO_FEW_SAMPLES

    @property
    def passed(self) -> bool:
        """Whether the verdict is `"consistent"`."""
        return self.verdict == CONSISTENT

    def _title(self) -> str:
        return f"Estimator: {self.verdict}"

    def _table(self) -> Sequence[Sequence[str]]:
        low, high = self.relative_bias_interval
        return [
            ("measure", "value", ""),
            ("relative bias", f"{self.relative_bias:.1%}", f"between {low:.1%} and {high:.1%}"),
            ("tolerance", f"{self.tolerance:.1%}", "of the exact gradient's length"),
            ("cosine", f"{self.cosine:.4f}", "of the mean estimate and the exact gradient"),
            ("scale", f"{self.scale:.3f}", "along the exact gradient"),
            ("variance", f"{self.variance:.4g}", "of one batch, summed over the coordinates"),
            ("batches", f"{self.n_batches}", f"of {self.n_trajectories} episodes"),
            ("seed", f"{self.seed}", ""),
        ]

    def _notes(self) -> Sequence[str]:
        if self.verdict == TOO_FEW_SAMPLES:
            return [f"Try n_batches={self._batches_needed()}, larger batches or a wider tolerance."]
        if self.verdict == CONSISTENT:
            return []
        names = [name for name, span in self._spans.items() if self._proven[span].any()]
        notes = [f"The bias shows in {', '.join(names)}."]
        if self.cosine < -0.99:
            notes.append("The sign is wrong: a loss's gradient is minus that of the return.")
        elif self.cosine > 0.99:
            notes.append(f"The direction is close, but it is scaled by {self.scale:.3g}.")
        return notes

    def _batches_needed(self) -> int:
        # The bound shrinks as one over the square root of the batches, if there is no bias.
        shortfall = max(self.relative_bias_interval[1] / self.tolerance, 1.0)
        return max(math.ceil(2 * self.n_batches * shortfall**2), intervals.MIN_SAMPLES)

    def _draw(self, ax: Any, label: str | None) -> None:
        mean, margins = self.exact_gradient + self.bias, self.bias_interval[1] - self.bias
        ax.axline((0, 0), slope=1, color="0.6", linewidth=1)
        spans = self._spans if label is None else {label: slice(None)}
        entries = [
            (ax.errorbar(self.exact_gradient[span], mean[span], margins[span], fmt="o"), name)
            for name, span in spans.items()
        ]
        title = self._title() if label is None else ""
        ax.set(title=title, xlabel="exact gradient", ylabel="mean estimate, 99% interval")
        figures.add_legend(ax, entries)
