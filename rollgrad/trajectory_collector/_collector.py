"""`Collector`: a batch, a policy and a spec, checked once."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rollgrad._acting import choice, fitting_state, jobs, open_episodes, replay, unnormalized
from rollgrad._acting.audit import Audit
from rollgrad._acting.grouping import Grouping
from rollgrad._acting.open_episodes import OpenEpisodes
from rollgrad._acting.plan import Plan
from rollgrad._acting.unroll import NO_LIMIT
from rollgrad._acting.world import World
from rollgrad._agents import agent as agents
from rollgrad._agents import statistics
from rollgrad._batches import action_spaces, watching
from rollgrad._batches.backends import time_limits
from rollgrad._records.records import EpisodeBatch
from rollgrad._scoring import drift, scoring
from rollgrad._scoring.pathwise import Pathwise, check_pathwise
from rollgrad._scoring.rows import Spans
from rollgrad._scoring.spread import Spread, check_backend
from rollgrad._spaces import action_masks
from rollgrad._support import checks, forks, global_random, seeding
from rollgrad._support.seeding import Seed
from rollgrad._tensorflow import graphs
from rollgrad._tracing import protocols
from rollgrad._tracing.view import PolicyView, Snapshot
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec, fitting_spec
from rollgrad.native_envs.group import NativeGroup
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import _in_function, _tensor_seeds, trajectories
from rollgrad.trajectory_collector.trajectories import PackedTrajectories, Trajectories

ResetOptions = Sequence[Mapping[str, Any] | None]


class _Acted(NamedTuple):
    """A record, with the policy and the actor that made it, and the workers that keep it."""

    batch: EpisodeBatch
    policy: Snapshot
    chosen: choice.Chosen
    spread: Spread | None
    pathwise_rewards: Callable[[], tf.Tensor] | None


class Collector:
    """Collects from one batch with one policy, whose present weights each call uses.

    Args:
        env: The batch. To step it by hand after a collection, reset it first.
        policy: A `Policy`; any object with `get_dist(features)`; or a callable from features to
            `(action, log_prob, entropy)`, which is taped step by step. It sees no action masks,
            and a choice that one forbids is an error.
        env_spec: Converts observations, actions and rewards; `EnvSpec(env)` by default.
        seed: An integer or a tuple of them. Episode `k` takes its reset seed and its action noise
            from `(seed, k)`, and `k` counts on from call to call. Without it, the batch's own
            seed decides.
        max_steps: Where an episode is truncated. By default a whole episode is cut at 1,500 steps,
            unless the batch has a longer time limit of its own, and one in segments is never cut.
        actor: `"numpy"`, `"graph"`, `"taped"` or `"xla"`; by default the fastest that fits.
        keep_infos: Keep each step's `info` in the record's `infos`.
        info_keywords: Entries of each episode's last `info` to keep in its `final_infos`.
        step_infos: Entries of each step's `info`, numbers or vectors, to keep in its `step_infos`.
        keep_unnormalized: Also keep the observations from before `Normalize`, for the record's
            `unnormalized()`.
        use_action_masks: Obey a mask in `info["action_mask"]`, from the environment's
            `action_masks()`, or under `"action_mask"` in a Dict observation.
        drift_tolerance: A scored log-probability may differ from the acting one by this much,
            times one plus its size: 0.001 by default, 0.05 in float16 or TensorFloat-32, and
            0.25 in bfloat16.
        deterministic: Take the most likely action; by default as the policy is set. A callable
            has no such switch.
        learn: Whether the batch's wrappers take in the episodes: update their statistics, and log.
        scoring: `"parent"`; or `"workers"`, on the process and Ray backends. The observations
            then stay in the workers, which score them and work out their shares of a gradient.
            The record fetches what is read of it. There is no second derivative.

    Attributes:
        env: The batch.
        policy: The policy.
        spec: The `EnvSpec` in use. Its features are those of the policy's `inputs`.
    """

    @graphs.unconverted
    def __init__(
        self,
        env: BatchEnv,
        policy: PolicyLike,
        env_spec: EnvSpec | None = None,
        *,
        seed: Seed | None = None,
        max_steps: int | None = None,
        actor: str = "auto",
        keep_infos: bool = False,
        info_keywords: Sequence[str] = (),
        step_infos: Sequence[str] = (),
        keep_unnormalized: bool = False,
        use_action_masks: bool = True,
        drift_tolerance: float | None = None,
        deterministic: bool | None = None,
        learn: bool = True,
        scoring: str = "parent",
    ) -> None:
        if not isinstance(env, BatchEnv):
            raise TypeError(f"env must be a BatchEnv, got {env!r}. Pass BatchEnv([env]).")
        checks.check_choice("actor", actor, choice.ACTORS)
        checks.check_choice("scoring", scoring, ("parent", "workers"))
        self._is_spread = scoring == "workers"
        if self._is_spread:
            check_backend(env)
        if drift_tolerance is not None:
            checks.check_positive("drift_tolerance", drift_tolerance)
        self.env, self.policy = env, policy
        spec = agents.spec_for(policy, env, fitting_spec(env, env_spec))
        self.spec = spec.seeing(PolicyView.through(policy, spec).inputs)
        if not isinstance(max_steps, time_limits.Default | None):
            max_steps = checks.check_count("max_steps", max_steps)
        self._max_steps = max_steps
        self._info_keywords = checks.check_names("info_keywords", info_keywords)
        self._step_infos = checks.check_names("step_infos", step_infos)
        depth = unnormalized.depth_in(env)
        self._unnormalized_depth = depth if keep_unnormalized else None
        self._unnormalized_spec = self.spec if depth is None else None
        if keep_unnormalized:
            self._unnormalized_spec = unnormalized.spec_at(depth, env, self.spec)
        self._action_space = env.action_space
        self._open: OpenEpisodes | None = None
        is_symbolic = _tensor_seeds.is_tensor(seed) and not tf.executing_eagerly()
        self._seed: Any = seed if seed is None or is_symbolic else _tensor_seeds.for_python(seed)
        self._n_seeded = 0
        self._actor, self._drift_tolerance = actor, drift_tolerance
        self._keep_infos, self._use_action_masks = keep_infos, use_action_masks
        self._deterministic, self._learn = deterministic, learn
        self._view().prepare(self.spec)

    @graphs.unconverted
    def episodes(
        self,
        n_episodes: int | None = None,
        *,
        seed: Seed | None = None,
        weights: Sequence[Any] | None = None,
        group_size: int | None = None,
        options: ResetOptions | None = None,
        pathwise: bool = False,
    ) -> Trajectories:
        """Collects the first `n_episodes` episodes started, and scores them under any open tape.

        On `backend="tensorflow"` it also works inside `tf.function`. The arrays are then
        `[max_steps, N]` tensors, and the record is a `TensorBatch`.

        Args:
            n_episodes: Any number; one for each slot by default.
            seed: For this call alone, in place of the collector's. Inside `tf.function` it must be
                an integer tensor of shape `[2]`.
            weights: Tensors in the order of `policy.trainable_variables`. They act and score in
                the variables' place, and get the gradient.
            group_size: Each run of this many episodes, or worlds, shares a reset seed and differs
                in its action noise. `batch.groups` numbers them, and the masks carry that.
            options: For `reset`: a dict for each group; without groups, for each episode or world.
            pathwise: On `backend="tensorflow"`, with continuous actions: `rewards` is a tensor
                that is differentiable through the samples and the dynamics. That gradient is
                blind to any jump, such as an episode's termination.

        Raises:
            DriftError: If the policy is random or stateful in a way that would bias the gradient.
        """
        starts = self._starts(n_episodes, group_size, options)
        if not tf.executing_eagerly():
            return self._in_graph(*starts, seed, weights, pathwise)
        forks.TENSORFLOW.check()
        audit = self._audit(weights, is_scored=True)
        if pathwise:
            check_pathwise(self.env, audit.policy, self._actor)
        acted = self._act(audit, *starts, seed, keep_env_inputs=pathwise)
        result = self._scored(acted).padded()
        return (
            result._replace(rewards=acted.pathwise_rewards()) if acted.pathwise_rewards else result
        )

    def packed_episodes(
        self,
        n_episodes: int | None = None,
        *,
        seed: Seed | None = None,
        weights: Sequence[Any] | None = None,
        group_size: int | None = None,
        options: ResetOptions | None = None,
    ) -> PackedTrajectories:
        """Collects as `episodes` does, without the padding that one long episode makes costly."""
        forks.TENSORFLOW.check()
        starts = self._starts(n_episodes, group_size, options)
        return self._scored(self._act(self._audit(weights, is_scored=True), *starts, seed))

    def segments(self, n_steps: int, *, weights: Sequence[Any] | None = None) -> Trajectories:
        """Takes `n_steps` steps in every slot, and scores them. The next call carries on.

        Each column is a fragment, a stretch of one episode; they are ordered by slot, and then by
        time. Bootstrap those that have not terminated from `batch.final_features()`. Slots that
        can only be reset together, such as the agents of one world, wait for each other.

        If anything else has reset the batch since the last call, it warns and starts new episodes.

        Args:
            n_steps: For each slot.
            weights: As for `episodes`.
        """
        return self.packed_segments(n_steps, weights=weights).padded()

    def packed_segments(
        self, n_steps: int, *, weights: Sequence[Any] | None = None
    ) -> PackedTrajectories:
        """Collects as `segments` does, without the padding."""
        n_steps = checks.check_count("n_steps", n_steps)
        checks.check_count("steps_per_iteration", n_steps * len(self.env))
        forks.TENSORFLOW.check()
        audit, core = self._audit(weights, is_scored=True), self.env.batch_core
        with core.lock:
            opened = self._open_episodes()
            with (
                core.collecting(opened),
                self._with_own_statistics(),
                global_random.lent_to_environments(),
            ):
                plan = self._plan(audit, opened.n_slots, opened.seed, opened.first_episode, n_steps)
                acted = audit.run(lambda: self._try(audit, plan, opened))
            if self._seed is not None:
                self._n_seeded = opened.n_used
        return self._scored(acted)

    def get_state(self) -> dict[str, np.ndarray]:
        """Returns what `set_state` needs to go on with the open episodes of the segments."""
        return {} if self._open is None else self._open.get_state()

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Goes back to what `get_state` gave, perhaps in another process.

        The next segment first replays the open episodes. Set the wrappers' states too.
        """
        try:
            opened = OpenEpisodes.from_state(state) if state else None
            if opened is not None:
                fitting_state.check(opened, self.env, self._view())
        except (LookupError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"The state of the open episodes is damaged: {cause}.") from None
        self._open, self._n_seeded = opened, 0 if opened is None else opened.n_used

    def act(
        self,
        n_episodes: int | None = None,
        *,
        seed: Seed | None = None,
        keep_observations: bool = True,
        weights: Sequence[Any] | None = None,
        group_size: int | None = None,
        options: ResetOptions | None = None,
    ) -> EpisodeBatch:
        """Runs what `episodes` would, and returns the record without scoring it.

        Args:
            n_episodes: Any number; one for each slot by default.
            seed: For this call alone, in place of the collector's.
            keep_observations: Without them a record takes little memory, but cannot be scored.
            weights: As for `episodes`.
            group_size: Likewise.
            options: Likewise.
        """
        starts = self._starts(n_episodes, group_size, options)
        audit = self._audit(weights, is_scored=False)
        return self._act(audit, *starts, seed, keep_observations=keep_observations).batch

    def _audit(self, weights: Sequence[Any] | None, *, is_scored: bool) -> Audit:
        _check_eager()
        self._check_action_space()
        view = self._view()
        return Audit(
            self.env, lambda: view.at(self.spec, weights, compare=False), is_scored=is_scored
        )

    def _view(self) -> PolicyView:
        """Returns a new one, since the policy's capabilities may have changed."""
        return PolicyView.through(self.policy, self.spec)

    def _with_own_statistics(self) -> contextlib.AbstractContextManager[None]:
        return statistics.lent(self.policy, self.env, self.spec, learn=self._learn)

    def _check_action_space(self) -> None:
        if (now := self.env.action_space) is not self._action_space:
            if now != self._action_space:
                raise action_spaces.changed(self._action_space, now)
            self._action_space = now

    def _starts(self, given: int | None, group_size: Any, options: Any) -> tuple[int, Grouping]:
        """Returns the number of episodes, and how they share their starts."""
        count = len(self.env) if given is None else checks.check_count("n_episodes", given)
        return count, Grouping.checked(self.env.batch_layout, count, group_size, options)

    def _cut_at(self, n_ticks: int | None) -> int:
        default = NO_LIMIT if n_ticks else time_limits.FOR_COLLECTIONS
        return self.env.batch_core.max_steps(self._max_steps or default)

    def _takes_modes(self, policy: Snapshot) -> bool:
        if self._deterministic is None or not policy.view.capabilities.has_dist:
            return protocols.is_deterministic(self.policy)
        return self._deterministic

    def _in_graph(
        self,
        n_episodes: int,
        grouping: Grouping,
        seed: Any,
        weights: Sequence[Any] | None,
        pathwise: bool,
    ) -> Trajectories:
        if pathwise:
            check_pathwise(self.env, self._view().at(self.spec, weights), self._actor)
        if not isinstance(self.env.batch_core.backend, NativeGroup):
            _check_eager()
        self._check_action_space()
        key = _tensor_seeds.for_graph(self._seed if seed is None else seed)
        if seed is None:
            key = (
                tf.random.fold_in(key, tf.constant(self._n_seeded, tf.int64))
                if self._n_seeded
                else key
            )
            self._n_seeded += 1
        statistics.check_none_are_lent(self.policy, self.env, self.spec, learn=self._learn)
        policy = self._view().at(self.spec, weights)
        return _in_function.collect(
            self.env,
            policy,
            key,
            n_episodes=n_episodes,
            grouping=grouping,
            max_steps=self._cut_at(None),
            actor=self._actor,
            deterministic=self._takes_modes(policy),
            learn=self._learn,
            use_action_masks=self._use_action_masks,
            keeps_infos=bool(self._keep_infos or self._info_keywords)
            or self._unnormalized_depth is not None,
            step_infos=self._step_infos,
            pathwise=pathwise,
            drift_tolerance=self._drift_tolerance,
        )

    def _open_episodes(self) -> OpenEpisodes:
        core, opened = self.env.batch_core, self._open
        if opened is not None:
            if opened.n_slots != len(self.env):
                open_episodes.warn_of_loss(opened.n_slots, "the batch is now of another size")
            elif opened.has_run and core.holder is not opened:
                open_episodes.warn_of_loss(opened.n_slots, replay.DISTURBED)
            else:
                return opened
        core.warn_if_ignored(self._seed)
        start = (core.seeds.draw(), 0) if self._seed is None else (self._seed, self._n_seeded)
        self._open = OpenEpisodes(seeding.as_tuple(start[0]), start[1], len(self.env))
        return self._open

    def _act(
        self,
        audit: Audit,
        n_episodes: int,
        grouping: Grouping,
        seed: Seed | None,
        **kept: Any,
    ) -> _Acted:
        core = self.env.batch_core
        goes_on = seed is None and self._seed is not None
        seed = self._seed if seed is None else _tensor_seeds.for_python(seed)
        core.warn_if_ignored(seed)
        with core.collecting(), self._with_own_statistics():
            start = core.seeds.draw() if seed is None else seed, self._n_seeded if goes_on else 0
            plan = self._plan(audit, n_episodes, *start, None)
            plan = dataclasses.replace(plan, grouping=grouping, **kept)
            with global_random.lent_to_environments(episodes_end=True):
                acted = audit.run(lambda: self._try(audit, plan, None))
            grouping.warn_unless_shared(acted.batch)
            if goes_on:
                self._n_seeded += plan.n_started(self.env.batch_layout)
        return acted

    def _plan(
        self, audit: Audit, n_episodes: int, seed: Seed, first_episode: int, n_ticks: int | None
    ) -> Plan:
        # A callable is only held to masks, so those that no policy could obey are left unread.
        has_dist = audit.policy.view.capabilities.has_dist
        reads_masks = has_dist or action_masks.can_be_masked(self.env.action_space)
        return Plan(
            n_episodes,
            len(self.env),
            self._cut_at(n_ticks),
            seeding.as_tuple(seed),
            n_ticks,
            keep_infos=self._keep_infos,
            use_action_masks=self._use_action_masks and reads_masks,
            info_keywords=self._info_keywords,
            watched_keywords=watching.keywords_of(self.env) if self._learn else None,
            first_episode=first_episode,
            step_infos=self._step_infos,
            unnormalized_depth=self._unnormalized_depth,
        )

    def _try(self, audit: Audit, plan: Plan, opened: OpenEpisodes | None) -> _Acted:
        """Acts once, with the policy as the audit now has it."""
        env, policy, spread = self.env, audit.policy, None
        deterministic = self._takes_modes(policy)
        conversions = policy.view.conversions(self.spec)
        if self._is_spread and audit.is_scored:
            spread = Spread(env, policy, self._drift_tolerance)
        chosen = choice.Choice(
            env,
            audit,
            conversions,
            deterministic,
            plan.use_action_masks,
            (opened or plan).shared_generator,
            began_in_python=opened is not None and opened.are_in_graph is False,
        ).make("xla" if plan.keep_env_inputs else self._actor)
        # Made now, since the wrappers will have learned from the episodes.
        pathwise = Pathwise(World.of(env), policy, deterministic) if plan.keep_env_inputs else None
        runner, in_graph = None, chosen.actor == "xla"
        if chosen.stays_because is None:
            runner = spread.run if spread else jobs.plain_runner(env)
        elif spread:
            raise ValueError(
                'scoring="workers" needs the policy to act in the workers, but '
                f'{chosen.stays_because}. Change that, or use scoring="parent".'
            )
        call = jobs.Attempt(
            env, chosen.make_executor, plan, runner, self._learn, audit.check, in_graph
        )
        # init_scope hides what TensorFlow does from the caller's tape.
        with contextlib.nullcontext() if chosen.taping else tf.init_scope():
            batch = opened.run(call) if opened else call.episodes()
        steps = chosen.taping.take_rows(batch.packed) if chosen.taping else batch.packed
        extras, converted = steps.extras, conversions.convert_rewards(steps.rewards)
        steps = dataclasses.replace(steps, rewards=converted, extras={})
        batch = dataclasses.replace(
            batch,
            packed=steps,
            spec=self.spec,
            unnormalized_spec=self._unnormalized_spec,
            deterministic=deterministic,
            groups=plan.grouping.groups(len(batch)),
        )
        rewards = None
        if pathwise is not None:
            rewards = functools.partial(pathwise.of_record, env, batch, extras["env_inputs"])
        return _Acted(batch, policy, chosen, spread, rewards)

    def _scored(self, acted: _Acted) -> PackedTrajectories:
        batch, policy, chosen, spread, _ = acted
        scores: Any
        if chosen.taping:
            scores, narrowness = chosen.taping.packed_scores(), None
        else:
            batch, scores, narrowness = (spread.finish if spread else self._score_here)(
                policy, batch
            )
            policy.view.note_check_for(batch)
        log_probs = (
            trajectories.warning_of_modes(scores[0])
            if batch.deterministic
            else trajectories.guarded(scores[0], narrowness)
        )
        return PackedTrajectories(batch, log_probs, scores[1], chosen.actor, chosen.engine)

    def _score_here(
        self, policy: Snapshot, batch: EpisodeBatch
    ) -> tuple[EpisodeBatch, scoring.Scores, drift.Narrowness | None]:
        scores = scoring.score(policy, batch.packed, Spans.of(batch))
        if found := drift.find(batch, scores, drift.tolerance_of(policy, self._drift_tolerance)):
            drift.refuse(policy, found)
        return batch, scores, drift.find_narrowness(scores)


def _check_eager() -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(
            'Only whole, padded episodes on backend="tensorflow" can be collected inside '
            "tf.function, which would replay any others for ever. Collect eagerly, and compile "
            "only the loss and the update."
        )
