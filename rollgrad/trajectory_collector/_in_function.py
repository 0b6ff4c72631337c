"""A collection inside `tf.function`: what it needs, and how its parts go together."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._acting import stages
from rollgrad._acting.graph_loop import GraphLoop, Inputs, Outputs
from rollgrad._acting.graph_reports import GraphReports
from rollgrad._acting.grouping import Grouping
from rollgrad._acting.world import World, obstacle
from rollgrad._batches import watching
from rollgrad._records.worlds import Labels
from rollgrad._scoring import drift, graph_context
from rollgrad._scoring.graph_scorer import Scored, Scorer
from rollgrad._scoring.pathwise import Path, Pathwise
from rollgrad._scoring.tensor_batch import TensorBatch
from rollgrad._support import trees
from rollgrad._support.trees import Tree
from rollgrad._tensorflow import users_function
from rollgrad._tensorflow.loops import masked
from rollgrad._tracing import steps
from rollgrad._tracing.view import Snapshot
from rollgrad.batch_env import BatchEnv
from rollgrad.native_envs import calls as native
from rollgrad.trajectory_collector import trajectories
from rollgrad.trajectory_collector._tensor_seeds import noise_of
from rollgrad.trajectory_collector.trajectories import Trajectories

# The arrays are made whole at the start, however soon the episodes end.
_MOST_PLACES = 2**28


def collect(
    env: BatchEnv,
    policy: Snapshot,
    seed: tf.Tensor,
    *,
    n_episodes: int,
    grouping: Grouping,
    max_steps: int,
    actor: str,
    deterministic: bool,
    learn: bool,
    use_action_masks: bool,
    keeps_infos: bool,
    step_infos: Sequence[str],
    pathwise: bool,
    drift_tolerance: float | None,
) -> Trajectories:
    _check(env, policy, use_action_masks, keeps_infos, n_episodes * max_steps)
    uses_xla, world = _uses_xla(policy, actor), World.of(env)
    backend: Any = env.batch_core.backend
    backend.alarm.raise_if_set()
    backend.users_graphs.add(tf.compat.v1.get_default_graph())
    listener = _who_needs_python(env, world, learn)
    if listener and users_function.is_under_xla():
        raise ValueError(
            f"{listener} under jit_compile=True, which cannot call Python. Leave jit_compile out, "
            'which is nearly as fast; or freeze the wrapper, let it "raise", or use '
            "Collector(..., learn=False)."
        )
    limit = world.env.max_episode_steps
    step = steps.drawing(policy, deterministic)
    extra_logs = "entropies", "memory", *["env_inputs"] * pathwise
    watched = (watching.keywords_of(env) if learn else None) or ()
    n_ticks = min(max_steps, limit or max_steps)
    loop = GraphLoop(world, policy, step, extra_logs, n_ticks, step_infos, watched)
    weights, values = policy.values(), _values_of_wrappers(env, world)

    def run() -> tuple[Outputs, dict[str, tf.Tensor]]:
        outputs = loop(_inputs(loop, weights, values, seed, n_episodes, grouping))
        return outputs, _rules(world, outputs)

    outputs, rules = graph_context.constants_of(run, jit_compile=uses_xla)
    # Every array is masked by the lengths, so none of them is used before the checks.
    lengths, finals = graph_context.checked(
        [outputs.taken, outputs.lanes.observations], rules, backend.alarm
    )
    if listener:
        _hand_in(env, world, outputs._replace(taken=lengths), learn)
    logs = {name: log for name, log in outputs.logs.items() if name != "seen"}
    logs = trees.map_leaves(lambda log: _lengthened(log, max_steps), logs)
    live = tf.range(max_steps)[:, None] < lengths
    kept = ("rewards", "raw_rewards", "log_probs", "observations", "actions", "unsquashed_actions")
    batch = TensorBatch(
        **{name: None if logs[name] is None else masked(live, logs[name]) for name in kept},
        masks=tf.cast(live, tf.float32),
        lengths=lengths,
        terminated=outputs.terminated,
        truncated=~outputs.terminated | tf.equal(lengths, min(limit or 0, max_steps + 1)),
        final_observations=finals,
        spec=policy.spec,
        deterministic=deterministic,
        alarm=backend.alarm,
        groups=grouping.groups_of(np.arange(n_episodes)),
        step_infos={x: masked(live, tf.cast(logs["infos"][x], tf.float32)) for x in step_infos},
    )
    batch.masks.labels = Labels(groups=batch.groups)
    scorer = Scorer(policy, batch, drift.tolerance_of(policy, drift_tolerance), uses_xla)
    known = Scored(logs["log_probs"], logs["entropies"], logs["memory"])
    log_probs, entropies = scorer.on_tape(weights, known)
    if deterministic:
        log_probs = trajectories.warning_of_modes(log_probs)
    actor = "xla" if uses_xla else "graph"
    result = trajectories.assemble(batch, log_probs, entropies, actor=actor, engine="tensorflow")
    if not pathwise:
        return result
    states, _, noise = logs["env_inputs"]
    path = Path(states, noise, logs["actions"], logs["unsquashed_actions"])
    rewards = Pathwise(world, policy, deterministic)(weights, values, lengths, path, batch.rewards)
    return result._replace(rewards=rewards)


def score(policy: Snapshot, batch: TensorBatch) -> Trajectories:
    _check_traced(policy)
    scorer = Scorer(policy, batch, drift.tolerance_of(policy, None), _uses_xla(policy, "auto"))
    return trajectories.assemble(batch, *scorer.on_tape(policy.values(), None))


def _check(
    env: BatchEnv, policy: Snapshot, use_action_masks: bool, keeps_infos: bool, n_places: int
) -> None:
    cause = obstacle(env, policy.spec.numpy_conversions(), use_action_masks, with_rewards=True)
    if keeps_infos:
        cause = cause or "a graph can hold no keep_infos, info_keywords or keep_unnormalized"
    if cause:
        raise ValueError(f"This cannot be collected inside tf.function, since {cause}.")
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
    fitting = ("auto", "xla") if users_function.is_under_xla() else ("auto", "xla", "graph")
    if actor not in fitting:
        raise ValueError(f"Inside this tf.function, actor must be one of {fitting}; got {actor!r}.")
    return (
        users_function.is_under_xla()
        or actor == "xla"
        or (actor == "auto" and policy.traced.suits_xla)
    )


def _inputs(
    loop: GraphLoop,
    weights: Sequence[Any],
    values: Tree,
    seed: tf.Tensor,
    n_lanes: int,
    grouping: Grouping,
) -> Inputs:
    """Returns what starts an episode in each lane."""
    n_ticks, policy = loop.n_ticks, loop.policy
    of_reset, of_actions, of_env = noise_of(seed, loop.world.env, n_ticks, n_lanes // grouping.span)
    if (groups := grouping.groups_of(np.arange(n_lanes))) is not None:
        of_reset, of_env = tf.gather(of_reset, groups), tf.gather(of_env, groups, axis=1)
    states = [
        native.reset_from_noise(loop.world.env, of_reset[rows], options)
        for rows, options in grouping.resets(np.arange(n_lanes), grouping.span)
    ]
    lanes = loop.world.first_tensors(policy, weights, n_lanes)._replace(states=tf.concat(states, 0))
    return Inputs(weights, values, lanes, lanes, None, None, of_actions, of_env)


def _values_of_wrappers(env: BatchEnv, world: World) -> Tree:
    """Returns them as they are when the function runs, and not as they are while it is traced."""
    specs = [tf.TensorSpec(np.shape(x), np.asarray(x).dtype) for x in trees.leaves(world.values)]
    if not specs:
        return world.values

    def read() -> list[np.ndarray]:
        return list(map(np.asarray, trees.leaves(World.of(env).values)))

    if users_function.is_under_xla():  # No wrapper learns there, so once for each call is enough.
        return trees.with_leaves(world.values, users_function.read_at_each_call(read, specs))
    found = tf.nest.flatten(tf.numpy_function(read, [], [each.dtype for each in specs]))
    return trees.with_leaves(world.values, map(tf.ensure_shape, found, (x.shape for x in specs)))


def _who_needs_python(env: BatchEnv, world: World, learn: bool) -> str | None:
    """Says who must be told of the episodes, and for what."""
    names = ["The batch", *(type(each).__name__ for each in watching.with_stages(env))]
    for name, stage in zip(names, world.onlookers, strict=True):
        if stage.on_nonfinite == "warn":
            return f"{name} cannot warn of a NaN"
        if learn and stage.reports and not (stage.is_frozen and users_function.is_under_xla()):
            return f"{name} cannot learn"
    watchers = [type(each).__name__ for each in env.batch_wrappers if each.watches_episodes]
    return f"{watchers[0]} cannot hear of episodes" if learn and watchers else None


def _hand_in(env: BatchEnv, world: World, outputs: Outputs, learn: bool) -> None:
    parts = (
        outputs.taken,
        outputs.seen,
        *(outputs.logs[x] for x in ("seen", "raw_rewards", "infos")),
    )
    form = trees.map_leaves(lambda _: 0, parts)

    def tell(*leaves: np.ndarray) -> list[Any]:
        lengths, at_resets, at_steps, rewards, infos = trees.with_leaves(form, leaves)
        reports, ended = GraphReports(world, len(env)), []
        reports.add(at_resets, lengths > 0, at_steps, lengths, 0 * lengths)
        if (keys := watching.keywords_of(env)) is not None:
            ended = [
                watching.EndedEpisode(
                    lane % len(env),
                    float(rewards[:length, lane].sum(dtype=np.float64)),
                    length,
                    time.time(),
                    watching.entries_of(trees.take(infos, (length - 1, lane)), keys),
                )
                for lane, length in sorted(enumerate(lengths.tolist()), key=lambda each: each[1])
            ]
        stages.hand_in(env, [reports.result()], ended, learn=learn)
        return []

    # The lengths come out of the checks, so that no wrapper learns a NaN.
    tf.numpy_function(tell, trees.leaves(parts), [])


def _rules(world: World, outputs: Outputs) -> dict[str, tf.Tensor]:
    """Returns, for each error's text, whether the episodes are free of that error."""
    logs, space = outputs.logs, world.env.action_space
    live = tf.range(logs["rewards"].shape[0])[:, None] < outputs.taken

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
    checked = []
    for stage, at_resets, at_steps in zip(world.onlookers, outputs.seen, logs["seen"], strict=True):
        if stage.on_nonfinite == "raise":
            checked += trees.leaves(at_resets)
            checked += [masked(live, log) for log in trees.leaves(at_steps[:2])]
    if checked:
        text = "An environment gave a non-finite observation or reward. Fix it."
        rules[text] = are_finite(checked)
    if isinstance(space, gym_spaces.Discrete):
        actions = masked(live, logs["actions"])
        rules[f"The policy gave an action that does not fit the action space {space}."] = (
            tf.reduce_all((actions >= 0) & (actions < int(space.n)))
        )
    return rules


def _lengthened(log: tf.Tensor, n_rows: int) -> tf.Tensor:
    missing = n_rows - log.shape[0]
    return tf.concat([log, tf.zeros((missing, *log.shape[1:]), log.dtype)], 0) if missing else log
