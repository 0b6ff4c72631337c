"""The check that the score has a mean of zero."""

import numpy as np
import tensorflow as tf

from rollgrad._support.seeding import Seed
from rollgrad._tracing import variables
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.gradient_checks._checks import intervals
from rollgrad.gradient_checks._checks.findings import CheckReport, Finding, ratio
from rollgrad.gradient_checks._gradients import sampling
from rollgrad.policies import PolicyLike

_N_BATCHES_TO_AIM = 10
_N_BATCHES_TO_TEST = 30
_ADVICE = (
    "The actions are not drawn from the distribution that scores them. Look for an action that is "
    "clipped, rounded or replaced before its log_prob is taken."
)


def check_score_mean(
    env: BatchEnv,
    policy: PolicyLike,
    *,
    n_trajectories: int = 8,
    max_steps: int = 200,
    env_spec: EnvSpec | None = None,
    use_action_masks: bool = True,
    seed: Seed | None = None,
) -> CheckReport:
    """Checks that the gradient of `sum_t log_prob` has a mean of zero, as any true score has.

    Of 40 batches, 10 find each variable's most suspect direction, and the others test the mean
    along it. A right policy fails at most 1 time in 100.

    Args:
        env: Any batch. Its wrappers do not update their statistics.
        policy: Anything that the collector takes, with `trainable_variables`.
        n_trajectories: The episodes in each batch. More of them find a smaller fault.
        max_steps: Where an episode is truncated.
        env_spec: As for the collector.
        use_action_masks: Likewise.
        seed: Makes the check repeatable.
    """
    collector = sampling.make_collector(env, policy, env_spec, max_steps, use_action_masks)
    n_trajectories = sampling.batch_size("n_trajectories", n_trajectories, env)
    scores = sampling.gradients(
        collector,
        lambda result: tf.reduce_sum(result.log_probs),
        n_trajectories,
        _N_BATCHES_TO_AIM + _N_BATCHES_TO_TEST,
        env.batch_core.seeds.resolve(seed),
    )
    aim, held_out = scores[:_N_BATCHES_TO_AIM].mean(axis=0), scores[_N_BATCHES_TO_AIM:]
    spans = variables.spans(policy)
    findings = []
    for name, span in spans.items():
        along = held_out[:, span] @ aim[span] / (np.linalg.norm(aim[span]) or 1) / n_trajectories
        (margin,) = intervals.joint_half_widths(
            along[:, None], intervals.FALSE_ALARM_RATE / len(spans)
        )
        # A real mean points the same way in both sets of batches.
        error = ratio(max(along.mean(), 0.0), margin)
        detail = f"mean {along.mean():.3g} ± {margin:.2g}"
        findings.append(Finding("score mean", name, error, detail, _ADVICE))
    return CheckReport(tuple(findings))
