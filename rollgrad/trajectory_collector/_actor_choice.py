"""The first phase of a collection: picks the actor and its engine, and runs the episodes."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._core import conversions as conversions_module
from rollgrad._core import forks, spaces, trees
from rollgrad._core.conversions import Conversions
from rollgrad._core.records import EpisodeBatch
from rollgrad._rollout import dispatch, families, heads
from rollgrad._rollout.actors import HeadActor
from rollgrad._rollout.schedule import Plan
from rollgrad.batch_env import BatchEnv
from rollgrad.policies.reading import UnknownFamilyError
from rollgrad.policies.view import Snapshot
from rollgrad.trajectory_collector import _engines, _native_world, _xla_actor
from rollgrad.trajectory_collector._audit import Audit
from rollgrad.trajectory_collector._open_episodes import OpenEpisodes
from rollgrad.trajectory_collector._sampling_actor import SamplingActor
from rollgrad.trajectory_collector._taping import TapedActor

ACTORS = ("auto", "numpy", "graph", "taped", "xla")
_NEEDS = {
    "numpy": "a built-in policy of dense layers, whose forward pass is not overridden",
    "graph": "a policy with get_dist",
    "xla": (
        "backend='tensorflow', batch wrappers that have a graph_stage, a policy that can be traced "
        "and has a common distribution, a plain EnvSpec, no keep_infos or info_keywords, and for "
        "segments on_nonfinite='raise'"
    ),
}


class Acted(NamedTuple):
    """A record, the names of what made it, and any scores that are already taped."""

    batch: EpisodeBatch
    actor: str
    engine: str
    scores: tuple[tf.Tensor, tf.Tensor] | None = None


def act(
    env: BatchEnv,
    audit: Audit,
    conversions: Conversions,
    plan: Plan,
    *,
    actor: str,
    deterministic: bool,
    learn: bool,
    segment: tuple[OpenEpisodes, int] | None = None,
    runner: dispatch.Runner | None = None,
) -> Acted:
    """Runs the plan's episodes; or, given a `segment`, so many steps of each slot.

    With a `runner`, which is for scoring in the workers, the policy must act there.
    """
    policy = audit.policy
    able = policy.view.capabilities
    # Copying the weights is wasted on the compiled actor, so it waits until it is asked for.
    in_numpy = functools.cache(lambda: _in_numpy(policy))
    fits = {
        "xla": lambda: (
            (segment is None or env.batch_core.on_nonfinite == "raise")
            and _can_compile(env, policy, conversions, plan, deterministic)
        ),
        "numpy": lambda: in_numpy() is not None,
        "graph": lambda: able.has_dist,
        "taped": lambda: True,
    }
    name = _choose(actor, fits, able.is_pure or able.compiles)
    if name != "numpy" or conversions.need_tensorflow:
        forks.TENSORFLOW.check()
    # init_scope hides what TensorFlow does from the caller's tape.
    with contextlib.nullcontext() if name == "taped" else tf.init_scope():
        options: dict[str, Any] = {"learn": learn, "check": audit.check}
        if name == "xla":
            step, n_visits = _engines.traced_step(policy, deterministic), audit.n_visits
            run = _engines.on_xla(policy, step, n_visits)
            audit.check_engine = functools.partial(_engines.holds, policy, step, name, run)
            compiled: dict[str, Any] = {
                **options,
                "deterministic": deterministic,
                "n_visits": n_visits,
            }
            batch = (
                _xla_actor.roll_out(env, policy, plan, **compiled)
                if segment is None
                else segment[0].run_compiled(env, policy, plan, segment[1], **compiled)
            )
            if batch is not None:
                return Acted(batch, name, "tensorflow")
            # The graph actor runs the same episodes, and can say where the NaN began.
            name, audit.check_engine = "graph", None
        if name == "numpy":
            (network, head), engine = in_numpy(), "numpy"
            chosen: Any = _head_actor(policy, network, head, conversions, deterministic)
        else:
            shared = plan.shared_generator if segment is None else lambda: segment[0].generator
            chosen, engine = _from_policy(
                audit, conversions, shared, deterministic, name == "taped"
            )
        if (obstacle := _obstacle_to_workers(env, conversions, engine)) is None:
            runner = runner or dispatch.plain_runner(env)
        elif runner is not None:
            raise ValueError(
                f'scoring="workers" needs the policy to act in the workers, but {obstacle}. Change '
                'that, or use scoring="parent".'
            )
        options["runner"] = runner
        batch = (
            dispatch.roll_out(env, chosen, plan, **options)
            if segment is None
            else segment[0].run(env, chosen, plan, segment[1], **options)
        )
    return Acted(batch, name, engine, chosen.packed_scores(batch) if name == "taped" else None)


def _obstacle_to_workers(env: BatchEnv, conversions: Conversions, engine: str) -> str | None:
    if engine == "tensorflow":
        return "it acts on TensorFlow: it is taped, or a warning has said why"
    if conversions.need_tensorflow:
        return "the EnvSpec has conversions of its own"
    staying = [type(each).__name__ for each in env.batch_wrappers if not each.runs_in_workers]
    return f"{staying[0]} does not run there" if staying else None


def _in_numpy(policy: Snapshot) -> Any:
    if (copy := policy.view.capabilities.in_numpy) is None:
        return None
    with tf.init_scope(), policy.in_place():
        return copy()


def _can_compile(
    env: BatchEnv, policy: Snapshot, conversions: Conversions, plan: Plan, deterministic: bool
) -> bool:
    keeps_infos = bool(plan.keep_infos or plan.info_keywords)
    if _native_world.obstacle(env, conversions, keeps_infos) or policy.trace is None:
        return False
    if fault := policy.traced.left_engines.get("xla"):
        policy.view.warn_once(f"The policy acts more slowly, since XLA cannot run it: {fault}.")
        return False
    try:
        step = _engines.traced_step(policy, deterministic)
    except UnknownFamilyError:
        return False
    return not step.gives_modes and _stays_in(env.action_space, step.head.tree)


def _choose(wanted: str, fits: dict[str, Callable[[], bool]], compiles: bool) -> str:
    """Takes the test of each actor, fastest first."""
    if wanted == "auto":
        # XLA may lack an operation of the user's own network, so that takes asking for.
        return next(
            name for name, can_run in fits.items() if (compiles or name != "xla") and can_run()
        )
    if not fits[wanted]():
        fitting = [name for name, can_run in fits.items() if can_run()]
        raise ValueError(
            f"The {wanted!r} actor needs {_NEEDS[wanted]}. Here, use 'auto' or one of {fitting}."
        )
    return wanted


def _from_policy(
    audit: Audit,
    conversions: Conversions,
    shared_generator: Callable[[], np.random.Generator],
    deterministic: bool,
    taped: bool,
) -> tuple[Any, str]:
    """Returns an actor that runs the policy's own code, traced or not; and its engine's name."""
    actor: Any = None
    policy, n_visits = audit.policy, 0 if taped else audit.n_visits
    try:
        if policy.view.capabilities.has_dist and (taped or policy.trace is None):
            eager = _engines.EagerEngine(policy, deterministic)
            actor = _head_actor(policy, eager, eager.head, conversions, deterministic)
            actor.make_states = _engines.TapedStates
        elif not taped:
            step = _engines.traced_step(policy, deterministic)
            engine, name = _engines.fastest(policy, step)
            if name == "onnxruntime":
                run = engine.outputs_for
                audit.check_engine = functools.partial(_engines.holds, policy, step, name, run)
            actor = _head_actor(policy, engine, step.head, conversions, deterministic)
            actor.n_visits = n_visits
            return actor, name
    except UnknownFamilyError as error:
        if not taped:
            policy.view.warn_once(
                f"The policy's distribution, a {error}, is sampled by TensorFlow, which is slower, "
                "stays out of the workers, and gives other episodes for another batch size. Its "
                "gradient is not affected."
            )
    actor = actor or SamplingActor(
        policy,
        conversions,
        shared_generator(),
        deterministic=deterministic,
        taped=taped,
        n_visits=n_visits,
    )
    return TapedActor(actor) if taped else actor, "tensorflow"


def _head_actor(
    policy: Snapshot, engine: Any, head: heads.Head, conversions: Conversions, deterministic: bool
) -> HeadActor:
    space, convert = policy.spec.action_space, conversions.convert_action
    if not all(trees.leaves(trees.map_leaves(_stays_in, spaces.as_tree(space), head.tree))):
        convert = conversions_module.CheckedConverter(space, convert)
    return HeadActor(conversions.featurize, engine, head, convert, deterministic)


def _stays_in(leaf: Any, part: heads.Part) -> bool:
    """Says whether each draw is sure to be a raw action of the space."""
    if isinstance(leaf, gym_spaces.Box):
        return True
    if isinstance(leaf, gym_spaces.MultiBinary):
        return isinstance(part.family, families.Bernoulli)
    return getattr(part.family, "n_choices", None) == spaces.choice_sizes(leaf)
