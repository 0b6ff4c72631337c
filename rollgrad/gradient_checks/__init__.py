"""Is a policy gradient right, and how noisy is it?

`check_estimator` compares a loss with the exact gradient of a small task. `check_policy` and
`measure_signal_to_noise` work on any environment.
"""

from rollgrad.gradient_checks._checks.comparison_report import ComparisonReport
from rollgrad.gradient_checks._checks.estimator import check_estimator, compare_estimators
from rollgrad.gradient_checks._checks.estimator_report import EstimatorReport
from rollgrad.gradient_checks._checks.findings import CheckReport, Finding
from rollgrad.gradient_checks._checks.finite_differences import check_finite_differences
from rollgrad.gradient_checks._checks.flow import check_gradient_flow
from rollgrad.gradient_checks._checks.padding import check_padding
from rollgrad.gradient_checks._checks.score_mean import check_score_mean
from rollgrad.gradient_checks._checks.signal_to_noise import (
    SignalToNoiseReport,
    measure_signal_to_noise,
)
from rollgrad.gradient_checks._checks.suite import check_policy
from rollgrad.gradient_checks._gradients.fisher import fisher_vector_product, mean_kl
from rollgrad.gradient_checks._gradients.flatten import flatten_gradients
from rollgrad.gradient_checks._gradients.per_episode import per_episode_gradients
from rollgrad.gradient_checks._tasks.clipped_bandit import ClippedBandit
from rollgrad.gradient_checks._tasks.kuhn_poker import KuhnPoker
from rollgrad.gradient_checks._tasks.linear_quadratic import LinearQuadratic
from rollgrad.gradient_checks._tasks.tabular import TabularMDP, delayed_reward_mdp, random_mdp
from rollgrad.gradient_checks._tasks.tabular_game import TabularGame
from rollgrad.gradient_checks._tasks.task import Task
from rollgrad.learners import reinforce_loss

__all__ = [
    "CheckReport",
    "ClippedBandit",
    "ComparisonReport",
    "EstimatorReport",
    "Finding",
    "KuhnPoker",
    "LinearQuadratic",
    "SignalToNoiseReport",
    "TabularGame",
    "TabularMDP",
    "Task",
    "check_estimator",
    "check_finite_differences",
    "check_gradient_flow",
    "check_padding",
    "check_policy",
    "check_score_mean",
    "compare_estimators",
    "delayed_reward_mdp",
    "fisher_vector_product",
    "flatten_gradients",
    "mean_kl",
    "measure_signal_to_noise",
    "per_episode_gradients",
    "random_mdp",
    "reinforce_loss",
]
