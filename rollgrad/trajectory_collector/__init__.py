"""Episodes or segments as `[time, episode]` arrays, differentiable under the caller's tape.

A collection first acts, unseen by the tape, and then scores all its steps in one pass.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import tensorflow as tf

from rollgrad._records import records
from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring import drift, scoring
from rollgrad._scoring.drift import DriftError
from rollgrad._scoring.rows import Spans
from rollgrad._scoring.tensor_batch import TensorBatch
from rollgrad._support import checks
from rollgrad._support.seeding import Seed
from rollgrad._tensorflow import graphs
from rollgrad._tracing.view import PolicyView
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec, fitting_spec
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import _in_function, trajectories
from rollgrad.trajectory_collector._collector import Collector, ResetOptions
from rollgrad.trajectory_collector._lineup import roles_in as roles_in
from rollgrad.trajectory_collector.trajectories import PackedTrajectories, Trajectories

__all__ = [
    "Collector",
    "DriftError",
    "EpisodeBatch",
    "PackedTrajectories",
    "TensorBatch",
    "Trajectories",
    "collect_trajectories",
    "pad_and_stack_tensors",
    "repeat_collect_trajectories",
    "score_trajectories",
]


@graphs.unconverted
def collect_trajectories(
    env: BatchEnv,
    policy: PolicyLike | Mapping[str, Any],
    max_steps: int | None = None,
    env_spec: EnvSpec | None = None,
    *,
    seed: Seed | None = None,
    actor: str = "auto",
    **options: Any,
) -> Trajectories:
    """Collects one episode for each environment. See `repeat_collect_trajectories`."""
    n_trajectories = len(env) if isinstance(env, BatchEnv) else 1
    if isinstance(env, BatchEnv) and isinstance(policy, Mapping):
        n_trajectories //= env.batch_layout.world_size
    return repeat_collect_trajectories(
        env, policy, n_trajectories, env_spec, max_steps, seed=seed, actor=actor, **options
    )


@graphs.unconverted
def repeat_collect_trajectories(
    env: BatchEnv,
    policy: PolicyLike | Mapping[str, Any],
    n_trajectories: int,
    env_spec: EnvSpec | None = None,
    max_steps: int | None = None,
    *,
    seed: Seed | None = None,
    actor: str = "auto",
    keep_infos: bool = False,
    step_infos: Sequence[str] = (),
    use_action_masks: bool = True,
    drift_tolerance: float | None = None,
    weights: Sequence[Any] | None = None,
    scoring: str = "parent",
    group_size: int | None = None,
    options: ResetOptions | None = None,
    pathwise: bool = False,
) -> Trajectories:
    """Collects the first `n_trajectories` episodes started, each from a reset to its end.

    It is one call of `Collector.episodes`, and the other arguments are those of `Collector`. A free
    slot starts the next episode at once. Without a seed, each call gives new episodes.
    """
    collector = Collector(
        env,
        policy,
        env_spec,
        seed=seed,
        max_steps=max_steps,
        actor=actor,
        keep_infos=keep_infos,
        step_infos=step_infos,
        use_action_masks=use_action_masks,
        drift_tolerance=drift_tolerance,
        scoring=scoring,
    )
    count = checks.check_count("n_trajectories", n_trajectories)
    return collector.episodes(
        count, weights=weights, group_size=group_size, options=options, pathwise=pathwise
    )


@runtime_checkable
class _Stored(Protocol):
    """Episodes that were kept apart from any policy, such as a `datasets.Dataset`."""

    def as_record(self, env_spec: EnvSpec) -> EpisodeBatch: ...


@graphs.unconverted
def score_trajectories(
    policy: PolicyLike,
    batch: EpisodeBatch | TensorBatch | Trajectories | _Stored,
    *,
    weights: Sequence[Any] | None = None,
    env_spec: EnvSpec | None = None,
) -> Trajectories:
    """Scores a record with the policy's present weights, under any tape that is open.

    It is twice differentiable. The acting log-probabilities stay in `result.batch.log_probs`.

    Args:
        policy: One with `get_dist`, or a recurrent one.
        batch: A record, or a dataset. If that has no `log_probs`, the acting ones are NaN, and its
            actions are scored as the environment got them.
        weights: Tensors in the order of `policy.trainable_variables`. They score in the variables'
            place, and get the gradient.
        env_spec: For a dataset; by default that of its spaces.
    """
    if isinstance(batch, _Stored):
        batch = batch.as_record(fitting_spec(batch, env_spec))
    elif env_spec is not None:
        raise ValueError("env_spec is for a dataset: a record has its own.")
    if isinstance(of_graph := getattr(batch, "batch", batch), TensorBatch):
        view = PolicyView.through(policy, of_graph.spec)
        return _in_function.score(view.at(of_graph.spec, weights), of_graph)
    batch = records.record_of(batch)
    view = PolicyView.through(policy, batch.spec)
    if not view.capabilities.has_dist:
        raise TypeError(
            "Scoring needs a policy with get_dist(features): a callable cannot be asked for the "
            "probability of an action that it took before."
        )
    scores = scoring.score(view.scoring(batch, weights), batch.packed, Spans.of(batch))
    is_watched = tf.executing_eagerly() and not batch.deterministic
    narrowness = drift.find_narrowness(scores) if is_watched else None
    log_probs = trajectories.guarded(scores.log_probs, narrowness)
    return PackedTrajectories(batch, log_probs, scores.entropies, None, None).padded()


def pad_and_stack_tensors(
    tensors: Sequence[Any], max_trajectory_length: int | None = None
) -> tf.Tensor:
    """Pads tensors with zeros at the end of time, and joins them along the episode axis.

    Args:
        tensors: Each one episode, `[T]`, or several, `[T, N, ...]`. Their `T` may differ.
        max_trajectory_length: The result's `T`; the longest by default.
    """
    parts = [tf.convert_to_tensor(tensor) for tensor in tensors]
    if not parts or not all(part.shape.rank for part in parts):
        raise ValueError("Give one or more tensors, each with time as its first axis.")
    parts = [part[:, None] if part.shape.rank == 1 else part for part in parts]
    longest = max(part.shape[0] for part in parts)
    if max_trajectory_length is not None:
        longest = checks.check_count(
            "max_trajectory_length", max_trajectory_length, minimum=longest
        )
    padded = [
        tf.pad(part, [[0, longest - part.shape[0]]] + [[0, 0]] * (part.shape.rank - 1))
        for part in parts
    ]
    return tf.concat(padded, axis=1)
