"""Is a policy gradient right, and how noisy is it?

`check_estimator` compares a loss with the exact gradient of a small task. `check_policy` and
`measure_signal_to_noise` work on any environment.
"""

from rollgrad._research.checks.estimator import check_estimator
from rollgrad._research.checks.estimator_report import EstimatorReport
from rollgrad._research.checks.findings import CheckReport, Finding
from rollgrad._research.checks.finite_differences import check_finite_differences
from rollgrad._research.checks.flow import check_gradient_flow
from rollgrad._research.checks.padding import check_padding
from rollgrad._research.checks.score_mean import check_score_mean
from rollgrad._research.checks.signal_to_noise import SignalToNoiseReport, measure_signal_to_noise
from rollgrad._research.checks.suite import check_policy
from rollgrad._research.gradients.fisher import fisher_vector_product, mean_kl
from rollgrad._research.gradients.per_episode import per_episode_gradients
from rollgrad._research.gradients.sampling import reinforce_loss
from rollgrad._research.gradients.variables import flatten_gradients
from rollgrad._research.tasks.clipped_bandit import ClippedBandit
from rollgrad._research.tasks.linear_quadratic import LinearQuadratic
from rollgrad._research.tasks.tabular import TabularMDP, delayed_reward_mdp, random_mdp
from rollgrad._research.tasks.task import Task

__all__ = [
    "CheckReport",
    "ClippedBandit",
    "EstimatorReport",
    "Finding",
    "LinearQuadratic",
    "SignalToNoiseReport",
    "TabularMDP",
    "Task",
    "check_estimator",
    "check_finite_differences",
    "check_gradient_flow",
    "check_padding",
    "check_policy",
    "check_score_mean",
    "delayed_reward_mdp",
    "fisher_vector_product",
    "flatten_gradients",
    "mean_kl",
    "measure_signal_to_noise",
    "per_episode_gradients",
    "random_mdp",
    "reinforce_loss",
]
