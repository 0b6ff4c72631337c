"""The gradient checks as assertions."""

from typing import Any

import numpy as np

from rollgrad import gradient_checks
from rollgrad._support import checks
from rollgrad.gradient_checks import CheckReport, EstimatorReport, SignalToNoiseReport
from rollgrad.policies import PolicyLike


class GradientAssertions:
    """A mixin for `absltest.TestCase`, or any other `unittest.TestCase`.

    Each assertion passes its arguments to the check that it names, and returns the report. A
    failure's message is the report. `seed` is 0 unless given, so a test never flickers.
    """

    def assertEstimatorConsistent(self, loss_fn: Any = None, **options: Any) -> EstimatorReport:
        """Fails unless `check_estimator` says `"consistent"`; too few samples is a failure."""
        report = gradient_checks.check_estimator(loss_fn, **{"seed": 0, **options})
        self._require(report.passed, report)
        return report

    def assertEstimatorBiased(self, loss_fn: Any = None, **options: Any) -> EstimatorReport:
        """Fails unless `check_estimator` says `"biased"`."""
        report = gradient_checks.check_estimator(loss_fn, **{"seed": 0, **options})
        self._require(report.verdict == "biased", report)
        return report

    def assertPolicyPassesChecks(
        self, env: Any, policy: PolicyLike, loss_fn: Any = None, **options: Any
    ) -> CheckReport:
        """Fails unless `check_policy` passes: the next four assertions in one."""
        options = {"seed": 0, **options}
        return self._require_pass(gradient_checks.check_policy(env, policy, loss_fn, **options))

    def assertGradientFlows(self, policy: PolicyLike, loss: Any) -> CheckReport:
        """Fails unless `check_gradient_flow` passes."""
        return self._require_pass(gradient_checks.check_gradient_flow(policy, loss))

    def assertMatchesFiniteDifferences(
        self, policy: PolicyLike, batch: Any, loss_fn: Any = None, **options: Any
    ) -> CheckReport:
        """Fails unless `check_finite_differences` passes."""
        report = gradient_checks.check_finite_differences(policy, batch, loss_fn, **options)
        return self._require_pass(report)

    def assertPaddingIgnored(
        self, policy: PolicyLike, batch: Any, loss_fn: Any = None
    ) -> CheckReport:
        """Fails unless `check_padding` passes."""
        return self._require_pass(gradient_checks.check_padding(policy, batch, loss_fn))

    def assertScoreHasZeroMean(self, env: Any, policy: PolicyLike, **options: Any) -> CheckReport:
        """Fails unless `check_score_mean` passes."""
        options = {"seed": 0, **options}
        return self._require_pass(gradient_checks.check_score_mean(env, policy, **options))

    def assertBatchSizeSuffices(
        self, env: Any, policy: PolicyLike, loss_fn: Any = None, *, batch_size: int, **options: Any
    ) -> SignalToNoiseReport:
        """Fails unless `measure_signal_to_noise` finds `batch_size` enough for `wanted_cosine`."""
        options = {"seed": 0, **options}
        report = gradient_checks.measure_signal_to_noise(env, policy, loss_fn, **options)
        needed = report.batch_size_for(report.wanted_cosine)
        self._require(needed is not None and needed <= batch_size, report)
        return report

    def assertMasksValid(self, masks: Any) -> None:
        """Fails unless each column of `[T, N]` masks is ones and then zeros."""
        masks = np.asarray(masks, np.float64)
        checks.check_time_major(masks=masks.shape)
        lengths = np.maximum(np.count_nonzero(masks, axis=0), 1)
        is_wrong = masks != (np.arange(len(masks))[:, None] < lengths)
        for episode in np.flatnonzero(is_wrong.any(axis=0))[:1]:
            self._require(
                False, f"Episode {episode} has the masks {masks[:, episode]}: not ones, then zeros."
            )

    def _require_pass(self, report: CheckReport) -> CheckReport:
        self._require(report.passed, report)
        return report

    def _require(self, condition: bool, message: object) -> None:
        if not condition:
            raise getattr(self, "failureException", AssertionError)(f"\n{message}")
