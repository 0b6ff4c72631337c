"""The trainer's own options. Those of an algorithm are its learner's fields. No TensorFlow."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from rollgrad._batches.backends.protocol import Layout
from rollgrad._support import checks, options
from rollgrad._support.options import option

DEFAULT_ITERATIONS, DEFAULT_EPISODES = 100, 16
# The fewest that leave-one-out and a standard error can work with. With steps_per_iteration the
# first collection takes no more, since it has no lengths to go by.
FEWEST_STARTS = 2
# The class in `learners` that each name stands for.
ALGORITHMS = {"reinforce": "Reinforce", "a2c": "A2C", "ppo": "PPO", "grpo": "GRPO", "trpo": "TRPO"}
# The trainer's own columns of metrics.csv, which nothing else may be named as.
COLUMNS = (
    *("iteration", "env_steps", "wall_time", "mean_return", "stderr_return", "eval_return"),
    *("n_episodes", "mean_length", "format_version"),
)
SIZES = ("n_trajectories", "steps_per_iteration", "segment_steps")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What `train` takes as keywords, and `rollgrad train` as flags, besides a learner's fields."""

    algorithm: str | None = option(
        None, "reinforce (the default), a2c, ppo, grpo or trpo.", choices=tuple(ALGORITHMS)
    )
    init_from: str | None = option(
        None,
        "A run's folder, a snapshot or a policy's file. The run starts from its weights and its "
        "statistics, and from a run's value network.",
    )
    iterations: int | None = option(
        None,
        "Stop after this many collections; 100 unless total_steps is given.",
        at_least=1,
        may_change=True,
    )
    total_steps: int | None = option(
        None,
        "Stop after the iteration that reaches this many environment steps.",
        at_least=1,
        may_change=True,
    )
    stop_at_return: float | None = option(
        None,
        "Stop once the mean return is at least this: that of an evaluation if there are any, or "
        "else that of an iteration's own episodes. With segments, those count only once all that "
        "began with them have ended.",
        may_change=True,
    )
    n_trajectories: int | None = option(
        None, "Episodes in each iteration; 16 for reinforce and a2c.", at_least=1
    )
    steps_per_iteration: int | None = option(
        None,
        "In place of n_trajectories, collect as many episodes as take about this many steps, "
        "judged by the last iteration's; 2048 for grpo and trpo.",
        at_least=1,
    )
    segment_steps: int | None = option(
        None,
        "In place of whole episodes, take this many steps in each environment, and carry the "
        "episodes on in the next iteration. ppo does so by default, with 2048 steps in all.",
        at_least=1,
    )
    group_size: int | None = option(
        None,
        "Run this many whole episodes from each start. With it, reinforce is RLOO; 8 for grpo.",
        at_least=1,
    )
    self_play: bool = option(
        False,
        "In a multi-agent world, have each policy meet its present self and its snapshots, in "
        "every seat. n_trajectories then counts worlds.",
    )
    max_steps: int | None = option(
        None,
        "Where an episode is truncated; by default at 10,000 steps, unless the environment has a "
        "longer time limit of its own.",
        at_least=1,
    )
    value_activation: str | None = option(
        None,
        "Of the default value network's last hidden layer: relu for ppo, and else tanh. A value "
        "network from an earlier run keeps its own.",
        choices=("relu", "tanh"),
        may_change=True,  # It may be left out or named. What is compared is the network.
    )
    scoring: str | None = option(
        None,
        "parent (the default); or workers, which keeps the observations in the workers of the "
        "process or ray backend. That takes a learner with no value network.",
        choices=("parent", "workers"),
        may_change=True,
    )
    actor: str = option(
        "auto", "numpy, graph, taped or xla; or auto, the fastest that fits.", may_change=True
    )
    use_action_masks: bool = option(
        True, "Obey the action masks that the environment gives.", may_change=True
    )
    drift_tolerance: float | None = option(
        None,
        "How far a scored log-probability may lie from the acting one; by default 0.001 in "
        "float32.",
        above=0,
        may_change=True,
    )
    info_keywords: tuple[str, ...] = option(
        (),
        "An entry of each episode's last info, such as is_success, whose mean becomes a column. "
        "Repeat it, or use commas, for more.",
    )
    eval_every: int = option(
        0,
        "Evaluate after every this many iterations and after the last, and keep the best policy; "
        "0 never does.",
        at_least=0,
    )
    eval_episodes: int = option(20, "Episodes in each evaluation.", at_least=1)
    eval_deterministic: bool = option(
        True, "Evaluate with the most likely action in place of a sample."
    )
    checkpoint_every: int = option(
        10,
        "Save after every this many iterations, and always at the end.",
        at_least=1,
        may_change=True,
    )
    snapshot_every: int = option(
        0,
        "Keep the first policy, and that after every this many iterations; 0 keeps none.",
        at_least=0,
        may_change=True,
    )
    tensorboard: bool = option(
        False,
        "Also write the metrics for TensorBoard. It needs the tensorboard extra.",
        may_change=True,
    )


TABLE = options.of(Options)


def resolve(given: Mapping[str, Any]) -> Options:
    """Returns the trainer's options among those given, checked. `None` stands for the default.

    The size of a collection stays open, if none is given, for `with_default_size`.
    """
    own = {name: given[name] for name in TABLE if given.get(name) is not None}
    if len(sizes := [name for name in SIZES if name in own]) > 1:
        raise ValueError(f"Give {sizes[0]} or {sizes[1]}, not both.")
    if "total_steps" not in own:
        own.setdefault("iterations", DEFAULT_ITERATIONS)
    own = options.check_all(TABLE, own)
    own["info_keywords"] = split_keywords(own.get("info_keywords", ()))
    return Options(**own)


def with_default_size(
    own: Options,
    learner: Any,
    layout: Layout,
    can_cut: Callable[[], bool],
    *,
    counts_worlds: bool = False,
) -> Options:
    """Returns the options with the size of collection that the learner wants, if they have none.

    Args:
        own: From `resolve`.
        learner: A learner or its class.
        layout: Of the batch.
        can_cut: Says whether segments would be allowed. It is asked only if they are wanted.
        counts_worlds: Whether `n_trajectories` does.
    """
    are_grouped = (own.group_size or 1) > 1
    if are_grouped and own.segment_steps:
        raise ValueError("A group is made of whole episodes: give group_size or segment_steps.")
    if any(getattr(own, name) for name in SIZES):
        return own
    if not (steps := getattr(learner, "steps_per_iteration", None)):
        count = DEFAULT_EPISODES
        if are_grouped:
            span = (own.group_size or 1) * (1 if counts_worlds else layout.world_size)
            count = max(math.ceil(count / span), FEWEST_STARTS) * span
        return dataclasses.replace(own, n_trajectories=count)
    steps = checks.check_count("steps_per_iteration", steps)
    n_acting = layout.n_slots // layout.world_size if layout.takes_turns else layout.n_slots
    if getattr(learner, "wants_segments", False) and not are_grouped and can_cut():
        return dataclasses.replace(own, segment_steps=math.ceil(steps / n_acting))
    return dataclasses.replace(own, steps_per_iteration=steps)


def split_names(given: tuple[str, ...]) -> tuple[str, ...]:
    """Returns each name once, from a flag that may be repeated or have commas."""
    parts = (part.strip() for name in given for part in name.split(","))
    return tuple(dict.fromkeys(filter(None, parts)))


def split_keywords(given: tuple[str, ...]) -> tuple[str, ...]:
    """Returns each of the `info_keywords` once, if its columns of `metrics.csv` are free."""
    keywords = split_names(given)
    for keyword in keywords:
        of_others = (f"eval_{other}" for other in keywords if other != keyword)
        if {keyword, f"eval_{keyword}"} & {*COLUMNS, "entropy", *of_others}:
            raise ValueError(
                f"info_keywords names {keyword!r}, whose column is taken. Rename that entry."
            )
    return keywords
