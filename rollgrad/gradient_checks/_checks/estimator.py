"""The gradients of losses against the exact one."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tqdm

from rollgrad import param_utils
from rollgrad._support import checks, seeding
from rollgrad._support.seeding import Seed
from rollgrad._tracing import variables
from rollgrad.batch_env import BatchEnv
from rollgrad.gradient_checks._checks import intervals
from rollgrad.gradient_checks._checks.comparison_report import ComparisonReport
from rollgrad.gradient_checks._checks.estimator_report import TOO_FEW_SAMPLES, EstimatorReport
from rollgrad.gradient_checks._gradients import sampling
from rollgrad.gradient_checks._tasks import tabular
from rollgrad.gradient_checks._tasks.task import Task
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import Trajectories

GradientFn = Callable[[BatchEnv, Any, int], Any]

_EPISODE_BUDGET = 49_152
_BATCH_BUDGET = 512
_MAX_SLOTS = 512


def check_estimator(
    loss_fn: sampling.LossFn | None = None,
    *,
    gradient_fn: GradientFn | None = None,
    task: Task | None = None,
    policy: PolicyLike | None = None,
    discount: float = 1.0,
    n_trajectories: int = 256,
    n_batches: int | None = None,
    tolerance: float = 0.1,
    seed: Seed | None = None,
    actor: str = "auto",
    env: BatchEnv | None = None,
    progress: bool = False,
) -> EstimatorReport:
    """Says whether an estimator's mean is the exact gradient of the expected discounted return.

    An unbiased estimator is called `"biased"` at most 1 time in 100, all coordinates together.
    That rests on the central limit theorem: a reward too rare to be sampled can defeat it.

    Args:
        loss_fn: Takes what the collector returns and gives a scalar, whose gradient should be
            minus that of the expected discounted return.
        gradient_fn: In place of `loss_fn`, for an estimator that collects for itself.
            `gradient_fn(env, policy, seed)` gets a batch of `n_trajectories` slots and a new
            integer each time. It gives the gradient of the loss, as a list or as one vector.
        task: `delayed_reward_mdp()` by default.
        policy: `task.make_policy()` by default. Its weights must stay as they are.
        discount: Of the return whose gradient is estimated.
        n_trajectories: The episodes in a batch. Some biases show only in small batches.
        n_batches: How many to draw; a verdict needs at least 20. By default, it stops at a verdict,
            at 512 batches, or after about 50,000 episodes.
        tolerance: The bias that still counts as consistent, over the exact gradient's length.
        seed: Makes the check repeatable.
        actor: Which of the collector's actors runs the episodes for `loss_fn`.
        env: A batch with the task's dynamics, such as on another backend, to collect from.
        progress: Show a progress bar.
    """
    if (loss_fn is None) == (gradient_fn is None):
        raise ValueError("Give either loss_fn or gradient_fn, and not both.")
    setting = task, policy, discount, n_trajectories, n_batches, tolerance, seed, actor, env
    functions: Any = ([loss_fn], []) if gradient_fn is None else ([], [gradient_fn])
    (report,) = _check(functions[0], functions[1], *setting, progress)
    return report


def compare_estimators(
    loss_fns: Mapping[str, sampling.LossFn] | None = None,
    *,
    gradient_fns: Mapping[str, GradientFn] | None = None,
    task: Task | None = None,
    policy: PolicyLike | None = None,
    discount: float = 1.0,
    n_trajectories: int = 256,
    n_batches: int | None = None,
    tolerance: float = 0.1,
    seed: Seed | None = None,
    actor: str = "auto",
    env: BatchEnv | None = None,
    progress: bool = False,
) -> ComparisonReport:
    """Does `check_estimator` for several estimators on the very same batches.

    Their differences are then not those of luck. Without `n_batches`, it goes on until each has a
    verdict. The other arguments are those of `check_estimator`.

    Args:
        loss_fns: By the names that the table and the plot show.
        gradient_fns: Likewise, each as the `gradient_fn` of `check_estimator`. One that collects
            with its seed gets the losses' episodes.
    """
    losses, others = loss_fns or {}, gradient_fns or {}
    if not (isinstance(losses, Mapping) and isinstance(others, Mapping) and (losses or others)):
        raise TypeError(
            'loss_fns must be a dict such as {"plain": loss_fn}, and so must any gradient_fns; got '
            f"{loss_fns!r} and {gradient_fns!r}."
        )
    for name in losses.keys() & others.keys():
        raise ValueError(f"{name!r} names both a loss and a gradient function. Rename one.")
    setting = task, policy, discount, n_trajectories, n_batches, tolerance, seed, actor, env
    reports = _check(list(losses.values()), list(others.values()), *setting, progress)
    return ComparisonReport(dict(zip([*losses, *others], reports, strict=True)))


def _check(
    loss_fns: Sequence[Any],
    gradient_fns: Sequence[GradientFn],
    task: Task | None,
    policy: PolicyLike | None,
    discount: float,
    n_trajectories: int,
    n_batches: int | None,
    tolerance: float,
    seed: Seed | None,
    actor: str,
    env: BatchEnv | None,
    progress: bool,
) -> list[EstimatorReport]:
    task = tabular.delayed_reward_mdp() if task is None else task
    if not isinstance(task, Task):
        raise TypeError(
            f"task must have an exact gradient, as TabularMDP has; got {task!r}. "
            "For any other environment, call check_policy."
        )
    n_trajectories = checks.check_count("n_trajectories", n_trajectories)
    tolerance = checks.check_positive("tolerance", tolerance)
    looks = _looks(n_trajectories, n_batches)
    policy = task.make_policy() if policy is None else policy
    exact = task.exact_gradient(policy, discount)
    if np.linalg.norm(exact) <= 1e-6 * abs(task.expected_return(policy, discount)):
        raise ValueError(
            "The exact gradient is 0 at this policy, so no bias can be measured relative to it. "
            "Change the policy's weights or the task."
        )
    sampling.check_storable(looks[-1] * (len(loss_fns) + len(gradient_fns)), len(exact))
    own, root = variables.trainable(policy), seeding.SeedStream(None).resolve(seed)
    judge = functools.partial(
        EstimatorReport,
        exact_gradient=exact,
        spans=variables.spans(policy),
        n_trajectories=n_trajectories,
        tolerance=tolerance,
        seed=root,
        # Each look is another chance of a false alarm.
        error_rate=intervals.FALSE_ALARM_RATE / len(looks),
    )
    with contextlib.ExitStack() as stack:
        if env is None:
            n_slots = n_trajectories if gradient_fns else min(n_trajectories, _MAX_SLOTS)
            env = stack.enter_context(task.make_batch_env(n_slots))

        def of_losses(batch_seed: int) -> list[Any]:
            with tf.GradientTape(persistent=True) as tape:
                result = task.collect(env, policy, n_trajectories, batch_seed, actor)
                # Each gets arrays of its own, which it may change in place.
                losses = [sampling.scalar_loss(each, _copy_of(result)) for each in loss_fns]
            return [tape.gradient(loss, own) for loss in losses]

        stack.enter_context(variables.restoring(own))
        weights = param_utils.get_flat_params(own)
        bar = stack.enter_context(tqdm.tqdm(total=looks[-1], unit="batch", disable=not progress))
        estimates: list[list[np.ndarray]] = []
        for look in looks:
            for batch_seed in seeding.reset_seeds(root, range(len(estimates), look)):
                gradients = of_losses(batch_seed) if loss_fns else []
                gradients += [each(env, policy, batch_seed) for each in gradient_fns]
                estimates.append([-sampling.as_vector(each, policy) for each in gradients])
                bar.update()
            if not np.array_equal(weights, param_utils.get_flat_params(own)):
                raise ValueError(
                    "The estimator changed the policy's weights. Do not apply it here."
                )
            reports = [judge(each) for each in np.array(estimates).swapaxes(0, 1)]
            if all(report.verdict != TOO_FEW_SAMPLES for report in reports):
                break
    return reports


def _looks(n_trajectories: int, n_batches: int | None) -> list[int]:
    """Returns the numbers of batches after which the check may stop."""
    if n_batches is not None:
        return [checks.check_count("n_batches", n_batches, minimum=2)]
    most = int(np.clip(_EPISODE_BUDGET // n_trajectories, intervals.MIN_SAMPLES, _BATCH_BUDGET))
    return [most // part for part in (8, 4, 2, 1) if most // part >= intervals.MIN_SAMPLES]


def _copy_of(result: Trajectories) -> Trajectories:
    return result._replace(rewards=result.rewards.copy(), masks=result.masks.copy())
