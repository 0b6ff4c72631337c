"""A collection inside `tf.function`: what it needs, and how its parts go together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._core import trees
from rollgrad._core.trees import Tree
from rollgrad.batch_env import BatchEnv
from rollgrad.policies.view import Snapshot
from rollgrad.trajectory_collector import _drift, _native_world, trajectories
from rollgrad.trajectory_collector._compiled import context
from rollgrad.trajectory_collector._compiled.gradient import Scored, Scorer
from rollgrad.trajectory_collector._compiled.record import TensorBatch, masked
from rollgrad.trajectory_collector._compiled.rollout import Episodes, Rollout
from rollgrad.trajectory_collector._native_world import World
from rollgrad.trajectory_collector.trajectories import Trajectories

# The arrays are made whole at the start, however soon the episodes end.
_MOST_PLACES = 2**28


def collect(
    env: BatchEnv,
    policy: Snapshot,
    seed: tf.Tensor,
    *,
    n_episodes: int,
    max_steps: int,
    actor: str,
    deterministic: bool,
    learn: bool,
    keeps_infos: bool,
    drift_tolerance: float | None,
) -> Trajectories:
    _check(env, policy, keeps_infos, n_episodes * max_steps)
    uses_xla, world = _uses_xla(policy, actor), World.of(env)
    group: Any = env.batch_core.backend
    group.alarm.raise_if_set()
    group.users_graphs.add(tf.compat.v1.get_default_graph())
    limit = world.env.max_episode_steps
    rollout = Rollout(world, policy, n_episodes, min(max_steps, limit or max_steps), deterministic)
    weights, values = policy.values(), _values_of_wrappers(env, world, learn)

    def run() -> tuple[Episodes, dict[str, tf.Tensor]]:
        episodes = rollout(weights, values, seed)
        return episodes, _rules(env, episodes)

    episodes, rules = context.constants_of(run, jit_compile=uses_xla)
    # Every array is masked by the lengths, so none of them is used before the checks.
    lengths, finals = context.checked(
        [episodes.lengths, episodes.final_observations], rules, group.alarm
    )
    logs, episodes = episodes.logs, episodes._replace(lengths=lengths, final_observations=finals)
    if not context.is_under_xla() and any(stage.reports for stage in world.stages):
        _hand_in(env, world, episodes, learn)
    logs = trees.map_leaves(lambda log: _lengthened(log, max_steps), logs)
    live = tf.range(max_steps)[:, None] < lengths
    kept = ("rewards", "raw_rewards", "log_probs", "observations", "actions", "unsquashed_actions")
    batch = TensorBatch(
        **{name: None if logs[name] is None else masked(live, logs[name]) for name in kept},
        masks=tf.cast(live, tf.float32),
        lengths=lengths,
        terminated=episodes.terminated,
        truncated=~episodes.terminated | tf.equal(lengths, min(limit or 0, max_steps + 1)),
        final_observations=episodes.final_observations,
        spec=policy.spec,
        deterministic=deterministic,
        alarm=group.alarm,
    )
    scorer = Scorer(policy, batch, _drift.tolerance_of(policy, drift_tolerance), uses_xla)
    known = Scored(logs["log_probs"], logs["entropies"], logs["memory"])
    log_probs, entropies = scorer.on_tape(weights, known)
    if deterministic:
        log_probs = trajectories.warning_of_modes(log_probs)
    actor = "xla" if uses_xla else "graph"
    return trajectories.assemble(batch, log_probs, entropies, actor=actor, engine="tensorflow")


def score(policy: Snapshot, batch: TensorBatch) -> Trajectories:
    _check_traced(policy)
    scorer = Scorer(policy, batch, _drift.tolerance_of(policy, None), _uses_xla(policy, "auto"))
    return trajectories.assemble(batch, *scorer.on_tape(policy.values(), None))


def _check(env: BatchEnv, policy: Snapshot, keeps_infos: bool, n_places: int) -> None:
    conversions = policy.spec.numpy_conversions()
    needed = _native_world.obstacle(env, conversions, keeps_infos)
    if conversions.convert_rewards is not np.asarray:
        needed = needed or "an EnvSpec that leaves rewards alone; use wrappers.ScaleReward"
    if env.batch_core.on_nonfinite == "warn":
        needed = needed or 'on_nonfinite="raise" or "ignore"'
    if needed:
        raise ValueError(f"Collecting inside tf.function needs {needed}.")
    if n_places > _MOST_PLACES:
        raise ValueError(
            f"Inside tf.function the arrays are [max_steps, episodes], which makes {n_places:,} "
            f"places; the limit is {_MOST_PLACES:,}. Lower max_steps."
        )
    _check_traced(policy)


def _check_traced(policy: Snapshot) -> None:
    if policy.trace is None:
        raise ValueError(
            "Inside tf.function the policy must have get_dist, and be a pure function of its "
            "weights that can be traced. Change it as any warning above says, or collect eagerly."
        )


def _uses_xla(policy: Snapshot, actor: str) -> bool:
    fitting = ("auto", "xla") if context.is_under_xla() else ("auto", "xla", "graph")
    if actor not in fitting:
        raise ValueError(f"Inside this tf.function, actor must be one of {fitting}; got {actor!r}.")
    return context.is_under_xla() or actor == "xla" or (actor == "auto" and policy.traced.suits_xla)


def _values_of_wrappers(env: BatchEnv, world: World, learn: bool) -> Tree:
    """They are read at each call, unless XLA keeps the function from calling Python."""
    arrays = list(map(np.asarray, trees.leaves(world.values)))
    if context.is_under_xla() or not arrays:
        for wrapper, stage in zip(env.batch_wrappers[::-1], world.stages, strict=True):
            if context.is_under_xla() and learn and stage.reports and not stage.is_frozen:
                raise ValueError(
                    f"{type(wrapper).__name__} cannot learn under jit_compile=True, which cannot "
                    "call Python. Leave jit_compile out, which is nearly as fast; or freeze the "
                    "wrapper, or use Collector(..., learn=False)."
                )
        return trees.with_leaves(world.values, map(tf.constant, arrays))
    read = tf.numpy_function(
        lambda: trees.leaves(World.of(env).values), [], [each.dtype for each in arrays]
    )
    shaped = map(tf.ensure_shape, tf.nest.flatten(read), (each.shape for each in arrays))
    return trees.with_leaves(world.values, shaped)


def _hand_in(env: BatchEnv, world: World, episodes: Episodes, learn: bool) -> None:
    logs = episodes.logs
    parts = episodes.seen, logs["seen"], logs["totals"]
    form = trees.map_leaves(lambda _: 0, parts)

    def absorb(lengths: np.ndarray, *leaves: np.ndarray) -> list[Any]:
        at_resets, *of_steps = trees.with_leaves(form, leaves)
        seen, totals = trees.map_leaves(
            lambda log: log[np.arange(len(log))[:, None] < lengths], tuple(of_steps)
        )
        world.hand_in(env, trees.concatenate([at_resets, seen]), totals, learn=learn)
        return []

    # The lengths come out of the checks, so that no wrapper learns a NaN.
    tf.numpy_function(absorb, [episodes.lengths, *trees.leaves(parts)], [])


def _rules(env: BatchEnv, episodes: Episodes) -> dict[str, tf.Tensor]:
    logs, space = episodes.logs, env.action_space
    live = tf.range(logs["rewards"].shape[0])[:, None] < episodes.lengths

    def are_finite(values: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.reduce_all(
            [tf.reduce_all(tf.math.is_finite(x)) for x in values if x.dtype.is_floating]
        )

    # The policy comes first, since its NaN goes on into the environment.
    seen = tf.reshape(tf.cast(logs["observations"], tf.float32), (*live.shape, -1))
    is_fair = live & tf.reduce_all(tf.math.is_finite(seen), axis=2)
    rules = {
        "The policy's log-probability came out as NaN or infinite. Its weights may have diverged: "
        "lower the learning rate, or clip the gradient.": are_finite(
            [masked(is_fair, logs["log_probs"])]
        )
    }
    if env.batch_core.on_nonfinite == "raise":
        given = [masked(live, logs[name]) for name in ("observations", "raw_rewards")]
        rules["An environment gave a non-finite observation or reward. Fix it."] = are_finite(
            [*given, episodes.final_observations]
        )
    if isinstance(space, gym_spaces.Discrete):
        actions = masked(live, logs["actions"])
        rules[f"The policy gave an action that does not fit the action space {space}."] = (
            tf.reduce_all((actions >= 0) & (actions < int(space.n)))
        )
    return rules


def _lengthened(log: tf.Tensor, n_rows: int) -> tf.Tensor:
    missing = n_rows - log.shape[0]
    return tf.concat([log, tf.zeros((missing, *log.shape[1:]), log.dtype)], 0) if missing else log
