"""`check_policy`: all the checks that pass or fail, on any environment."""

from typing import Any

from rollgrad._support.seeding import Seed
from rollgrad._tracing import protocols
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.gradient_checks._checks import finite_differences, flow, padding, score_mean
from rollgrad.gradient_checks._checks.findings import CheckReport
from rollgrad.gradient_checks._gradients import sampling
from rollgrad.learners import reinforce_loss
from rollgrad.policies import PolicyLike


def check_policy(
    env: BatchEnv,
    policy: PolicyLike,
    loss_fn: sampling.LossFn | None = None,
    *,
    n_trajectories: int = 8,
    max_steps: int = 200,
    env_spec: EnvSpec | None = None,
    use_action_masks: bool = True,
    seed: Seed | None = None,
) -> CheckReport:
    """Checks gradient flow, finite differences, padding and the score's mean, in one report.

    Args:
        env: Any batch. Its wrappers do not update their statistics.
        policy: Anything that the collector takes, with `trainable_variables`.
        loss_fn: Takes what the collector returns and gives a scalar; plain REINFORCE by default.
        n_trajectories: The episodes in a batch. The checks collect 42 batches.
        max_steps: Where an episode is truncated.
        env_spec: As for the collector.
        use_action_masks: Likewise.
        seed: Makes the checks repeatable.
    """
    collector = sampling.make_collector(env, policy, env_spec, max_steps, use_action_masks)
    n_trajectories = sampling.batch_size("n_trajectories", n_trajectories, env)
    chosen = reinforce_loss() if loss_fn is None else loss_fn
    root = env.batch_core.seeds.resolve(seed)
    gradient_flow = flow.check_gradient_flow(
        policy, lambda: sampling.scalar_loss(chosen, collector.episodes(n_trajectories, seed=root))
    )
    if not any(finding.passed for finding in gradient_flow.findings):
        return CheckReport(gradient_flow.findings, ("The other checks need a gradient.",))
    reports, remarks = [gradient_flow], []
    if not protocols.capabilities_of(policy).has_dist:
        remarks.append("Finite differences and padding were not checked: they need get_dist.")
    else:
        batch = collector.episodes(n_trajectories, seed=root).batch
        reports.append(finite_differences.check_finite_differences(policy, batch, chosen))
        reports.append(padding.check_padding(policy, batch, chosen))
    options: dict[str, Any] = {"max_steps": max_steps, "env_spec": collector.spec, "seed": root}
    options["use_action_masks"] = use_action_masks
    reports.append(
        score_mean.check_score_mean(env, policy, n_trajectories=n_trajectories, **options)
    )
    findings = tuple(finding for report in reports for finding in report.findings)
    return CheckReport(findings, tuple(remarks))
