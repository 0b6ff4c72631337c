"""The raw return of a policy, with a confidence interval."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from rollgrad._batches.backends import time_limits
from rollgrad._records import worlds
from rollgrad._records.records import EpisodeBatch
from rollgrad._support import checks
from rollgrad._support.seeding import Seed
from rollgrad._support.statistics import check_confidence, standard_error
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.evaluation import final_infos
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import Collector


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """What `evaluate_policy` measured.

    Attributes:
        returns: `[N]`, each episode's sum of raw rewards.
        lengths: `[N]`, its steps.
        truncated: `[N]`, whether it was cut off, by the environment or by `max_steps`.
        mean: Of the returns.
        stderr: The standard error of `mean`. The agents of one world count as one sample.
        interval: Student's confidence interval for `mean`. One episode gives an infinite one.
        confidence: The level of `interval`.
        infos: For each of the `info_keywords`, `[N]` numbers; NaN where an episode gave none, but
            0 if the entry is true or false where it is given.
    """

    returns: np.ndarray
    lengths: np.ndarray
    truncated: np.ndarray
    mean: float
    stderr: float
    interval: tuple[float, float]
    confidence: float
    infos: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        low, high = self.interval
        means = (
            f", {name} {'missing' if np.isnan(values).all() else format(np.nanmean(values), '.6g')}"
            for name, values in self.infos.items()
        )
        return (
            f"mean return {self.mean:.6g} ({100 * self.confidence:g}% interval {low:.6g} to "
            f"{high:.6g}) over {len(self.returns)} episodes of {self.lengths.mean():.6g} steps"
        ) + "".join(means)


class BelowThresholdError(AssertionError):
    """A policy's mean return fell short of `reward_threshold`.

    Attributes:
        evaluation: What was measured.
    """

    evaluation: Evaluation


def evaluate_policy(
    policy: PolicyLike | Mapping[str, Any],
    env: Any,
    n_episodes: int = 10,
    *,
    deterministic: bool = True,
    reward_threshold: float | None = None,
    callback: Callable[[EpisodeBatch], object] | None = None,
    seed: Seed | None = None,
    max_steps: int | None = None,
    env_spec: EnvSpec | Mapping[str, EnvSpec] | None = None,
    confidence: float = 0.95,
    info_keywords: Sequence[str] = (),
    use_action_masks: bool = True,
    actor: str = "auto",
) -> Any:
    """Runs the first `n_episodes` episodes started, and measures their raw returns.

    Rewards are taken from before any batch wrapper, and no wrapper's statistics change.

    Args:
        policy: Anything that the collector takes.
        env: A batch, or one environment.
        n_episodes: Any number. It is rounded up to whole worlds of a multi-agent environment.
            With a dict of policies, it counts worlds.
        deterministic: Take the most likely action in place of a sample.
        reward_threshold: The least mean return that does not raise.
        callback: Called with each episode's record, `infos` included, once all have ended.
        seed: As for the collector.
        max_steps: Where an episode is truncated. By default that is at 10,000 steps, unless the
            batch has a longer time limit of its own.
        env_spec: Converts observations and actions; `EnvSpec(env)` by default.
        confidence: The level of the interval.
        info_keywords: Entries of each episode's last `info` to report, such as `"is_success"`.
        use_action_masks: As for the collector.
        actor: As for the collector.

    Returns:
        An `Evaluation`; for a dict of policies, a dict of them.

    Raises:
        BelowThresholdError: If a mean return is below `reward_threshold`.
    """
    if isinstance(policy, BatchEnv) or isinstance(env, str):
        raise TypeError("Call evaluate_policy(policy, env), with env from make_batch_env(id).")
    checks.check_count("n_episodes", n_episodes)
    check_confidence(confidence)
    if reward_threshold is not None and math.isnan(reward_threshold):
        raise ValueError("reward_threshold must be a number, got NaN.")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of an episode's record, got {callback!r}.")
    collector = Collector(
        env if isinstance(env, BatchEnv) else BatchEnv([env]),
        policy,
        env_spec,
        max_steps=time_limits.FOR_RUNS if max_steps is None else max_steps,
        actor=actor,
        keep_infos=callback is not None,
        info_keywords=info_keywords,
        use_action_masks=use_action_masks,
        deterministic=deterministic,
        learn=False,
    )
    core = collector.env.batch_core
    core.check_has_raw_rewards()
    has_roles = isinstance(policy, Mapping)
    n_episodes = n_episodes if has_roles else worlds.whole(n_episodes, core.layout.world_size)
    found = collector.act(n_episodes, seed=seed, keep_observations=callback is not None)
    evaluations = {}
    for role, batch in found.items() if has_roles else [("", found)]:
        if callback is not None:
            for episode in range(len(batch)):
                callback(batch[episode])
        final_infos.note_flags(batch, core.flag_names)
        infos = final_infos.with_flags_filled(batch, core.flag_names)
        evaluations[role] = evaluation = _summarize(batch, infos, confidence)
        if reward_threshold is not None and not evaluation.mean >= reward_threshold:
            got = f"{role} got {evaluation}".strip()
            error = BelowThresholdError(f"The threshold is {reward_threshold}, but {got}.")
            error.evaluation = evaluation
            raise error
    return evaluations if has_roles else evaluations[""]


def _summarize(batch: EpisodeBatch, infos: dict[str, np.ndarray], confidence: float) -> Evaluation:
    returns = batch.episode_returns
    mean, stderr = float(returns.mean()), standard_error(returns, batch.worlds)
    freedom = len(np.unique(batch.worlds)) - 1
    reach = float(special.stdtrit(freedom, (1 + confidence) / 2)) * stderr if freedom else math.inf
    interval = mean - reach, mean + reach
    return Evaluation(
        returns,
        batch.lengths,
        batch.truncated,
        mean,
        stderr,
        interval,
        confidence,
        infos,
    )
