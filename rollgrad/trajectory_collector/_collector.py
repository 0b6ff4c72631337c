"""`Collector`: a batch, a policy and a spec, checked once."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._acting import choice, fitting_state, jobs, open_episodes, replay
from rollgrad._acting.audit import Audit, until_sound
from rollgrad._acting.grouping import Grouping
from rollgrad._acting.open_episodes import OpenEpisodes
from rollgrad._acting.plan import Plan
from rollgrad._acting.unroll import NO_LIMIT
from rollgrad._acting.world import World
from rollgrad._agents import statistics
from rollgrad._batches import action_spaces, roles, watching
from rollgrad._batches.backends import time_limits
from rollgrad._scoring.pathwise import Pathwise, check_pathwise
from rollgrad._scoring.spread import Spread, check_backend
from rollgrad._support import checks, forks, global_random, seeding
from rollgrad._support.errors import AgentsWaitError
from rollgrad._support.seeding import Seed
from rollgrad._tensorflow import graphs
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.native_envs.group import NativeGroup
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import _in_function, _tensor_seeds
from rollgrad.trajectory_collector._lineup import Lineup, with_agents
from rollgrad.trajectory_collector._player import Acted, Manner
from rollgrad.trajectory_collector.trajectories import Trajectories

Weights = Sequence[Any] | Mapping[str, Sequence[Any]] | None
ResetOptions = Sequence[Mapping[str, Any] | None]


class Collector:
    """Collects from one batch with one policy, whose present weights each call uses.

    Args:
        env: The batch. To step it by hand after a collection, reset it first.
        policy: A `Policy`; any object with `get_dist(features)`; or a callable from features to
            `(action, log_prob, entropy)`, which is taped step by step. It sees no action masks,
            and a choice that one forbids is an error. For a multi-agent batch it may also be a dict
            with a policy, or a list as a pool, for each role or agent. Numbers of episodes then
            count worlds, and results and `weights` are dicts. `env_spec` and `step_infos` may be.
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
            It may also list the roles whose own wrappers do.
        scoring: `"parent"`; or `"workers"`, on the process and Ray backends. The observations
            then stay in the workers, which score them and work out their shares of a gradient.
            The record fetches what is read of it. There is no second derivative.

    Attributes:
        env: The batch.
        policy: The policy.
        spec: The `EnvSpec` in use. Its features are those of the policy's `inputs`. For a dict of
            policies, a dict.
    """

    @graphs.unconverted
    def __init__(
        self,
        env: BatchEnv,
        policy: PolicyLike | Mapping[str, Any],
        env_spec: EnvSpec | Mapping[str, EnvSpec] | None = None,
        *,
        seed: Seed | None = None,
        max_steps: int | None = None,
        actor: str = "auto",
        keep_infos: bool = False,
        info_keywords: Sequence[str] = (),
        step_infos: Sequence[str] | Mapping[str, Sequence[str]] = (),
        keep_unnormalized: bool = False,
        use_action_masks: bool = True,
        drift_tolerance: float | None = None,
        deterministic: bool | None = None,
        learn: bool | Collection[str] = True,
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
        if env.batch_layout.role is not None:
            raise roles.cannot_move(env.batch_layout.role)
        if not isinstance(max_steps, time_limits.Default | None):
            max_steps = checks.check_count("max_steps", max_steps)
        self._max_steps = max_steps
        self._info_keywords = checks.check_names("info_keywords", info_keywords)
        self._manner = Manner(
            actor, deterministic, drift_tolerance, keep_unnormalized, bool(learn), use_action_masks
        )
        self._lineup = lineup = Lineup(env, policy, env_spec, step_infos, self._manner, learn)
        specs = {name: each.spec for name, each in zip(lineup.names, lineup.firsts, strict=True)}
        self.spec: Any = specs if lineup.has_roles else lineup.single.spec
        self._keep_infos = keep_infos
        self._check_can_spread()
        self._action_space = env.action_space
        self._open: OpenEpisodes | None = None
        is_symbolic = _tensor_seeds.is_tensor(seed) and not tf.executing_eagerly()
        self._seed: Any = seed if seed is None or is_symbolic else _tensor_seeds.for_python(seed)
        self._n_seeded = 0

    @graphs.unconverted
    def episodes(
        self,
        n_episodes: int | None = None,
        *,
        seed: Seed | None = None,
        weights: Weights = None,
        group_size: int | None = None,
        options: ResetOptions | None = None,
        pathwise: bool = False,
    ) -> Any:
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

        Returns:
            `Trajectories`. For a dict of policies, a dict of them: each has the columns of its
            role's first policy, and is absent if a pool gave that no seat.

        Raises:
            DriftError: If the policy is random or stateful in a way that would bias the gradient.
        """
        starts = self._starts(n_episodes, group_size, options)
        if not tf.executing_eagerly():
            return self._in_graph(*starts, seed, weights, pathwise)
        forks.TENSORFLOW.check()
        acted = self._act(weights, *starts, seed, is_scored=True, keep_env_inputs=pathwise)
        return self._handed_out(acted, _padded)

    def packed_episodes(
        self,
        n_episodes: int | None = None,
        *,
        seed: Seed | None = None,
        weights: Weights = None,
        group_size: int | None = None,
        options: ResetOptions | None = None,
    ) -> Any:
        """Collects as `episodes` does, without the padding that one long episode makes costly."""
        forks.TENSORFLOW.check()
        starts = self._starts(n_episodes, group_size, options)
        return self._handed_out(self._act(weights, *starts, seed, is_scored=True), Acted.scored)

    def segments(self, n_steps: int, *, weights: Weights = None) -> Any:
        """Takes `n_steps` steps in every slot, and scores them. The next call carries on.

        Each column is a fragment, a stretch of one episode; they are ordered by slot, and then by
        time. Bootstrap those that have not terminated from `batch.final_features()`. Slots that
        can only be reset together, such as the agents of one world, wait for each other.

        In a world that takes turns, a step is one move, and the games in progress are then played
        to their ends: a turn's reward is known only at the agent's next one.

        If anything else has reset the batch since the last call, it warns and starts new episodes.

        Args:
            n_steps: For each slot.
            weights: As for `episodes`.
        """
        return self._handed_out(self._segment(n_steps, weights), _padded)

    def packed_segments(self, n_steps: int, *, weights: Weights = None) -> Any:
        """Collects as `segments` does, without the padding."""
        return self._handed_out(self._segment(n_steps, weights), Acted.scored)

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
                self._check_fits(opened)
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
        weights: Weights = None,
        group_size: int | None = None,
        options: ResetOptions | None = None,
    ) -> Any:
        """Runs what `episodes` would, and returns the `EpisodeBatch`, or a dict of them, unscored.

        Args:
            n_episodes: Any number; one for each slot by default.
            seed: For this call alone, in place of the collector's.
            keep_observations: Without them a record takes little memory, but cannot be scored.
            weights: As for `episodes`.
            group_size: Likewise.
            options: Likewise.
        """
        starts = self._starts(n_episodes, group_size, options)
        acted = self._act(
            weights, *starts, seed, is_scored=False, keep_observations=keep_observations
        )
        return self._handed_out(acted, operator.attrgetter("batch"))

    def _handed_out(self, acted: dict[str, Acted], result_of: Callable[[Acted], Any]) -> Any:
        results = {name: result_of(each) for name, each in acted.items()}
        return results if self._lineup.has_roles else results[""]

    def _audits(self, weights: Weights, *, is_scored: bool) -> list[Audit]:
        _check_eager()
        self._check_action_space()
        self._check_can_spread()
        return self._lineup.audits(weights, is_scored=is_scored)

    def _check_can_spread(self) -> None:
        if self._is_spread and not self._lineup.is_plain:
            raise ValueError(
                'scoring="workers" takes one policy, whose agents all act at each step, and no '
                'world_state. Use scoring="parent".'
            )

    def _check_fits(self, opened: OpenEpisodes) -> None:
        lineup, is_of_team = self._lineup, "team" in opened.standing
        if is_of_team and lineup.is_plain and self.env.batch_layout.agents is not None:
            self.env.batch_core.agents_wait = True
        if opened.standing and is_of_team == lineup.is_plain:
            raise ValueError("it is of a collection with other roles")
        seen = self.env.observation_space if lineup.is_plain else lineup.view_space
        fitting_state.check(opened, self.env, [each.view() for each in lineup.players], seen)

    def _check_action_space(self) -> None:
        if (now := self.env.action_space) is not self._action_space:
            if now != self._action_space:
                raise action_spaces.changed(self._action_space, now)
            self._action_space = now

    def _starts(self, given: int | None, group_size: Any, options: Any) -> tuple[int, Grouping]:
        """Returns the number of episodes, and how they share their starts."""
        layout = self.env.batch_layout
        size = layout.world_size if self._lineup.has_roles else 1
        count = len(self.env) if given is None else size * checks.check_count("n_episodes", given)
        return count, Grouping.checked(layout, count, group_size, options, counts_worlds=size > 1)

    def _cut_at(self, n_ticks: int | None) -> int:
        is_cut_up = n_ticks and not self.env.batch_layout.takes_turns
        default = NO_LIMIT if is_cut_up else time_limits.FOR_COLLECTIONS
        return self.env.batch_core.max_steps(self._max_steps or default)

    def _in_graph(
        self,
        n_episodes: int,
        grouping: Grouping,
        seed: Any,
        weights: Any,
        pathwise: bool,
    ) -> Trajectories:
        player, manner = self._lineup.firsts[0], self._manner
        if pathwise:
            check_pathwise(player.env, player.view().at(player.spec), manner.actor)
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
        statistics.check_none_are_lent(player.policy, self.env, self.spec, learn=manner.learn)
        policy = player.view().at(self.spec, player.weights_in_place_of(weights))
        keeps_more = (
            self._keep_infos or self._info_keywords or player.unnormalized_depth is not None
        )
        return _in_function.collect(
            self.env,
            policy,
            key,
            n_episodes=n_episodes,
            grouping=grouping,
            max_steps=self._cut_at(None),
            actor=manner.actor,
            deterministic=player.takes_modes(policy),
            learn=manner.learn,
            use_action_masks=manner.use_action_masks,
            keeps_infos=bool(keeps_more),
            step_infos=player.step_infos,
            pathwise=pathwise,
            drift_tolerance=manner.drift_tolerance,
        )

    def _open_episodes(self) -> OpenEpisodes:
        core, opened = self.env.batch_core, self._open
        if opened is not None:
            if opened.n_slots != len(self.env):
                open_episodes.warn_of_loss(opened.n_slots, "the batch is now of another size")
            elif opened.has_run and core.holder is not opened and not core.layout.takes_turns:
                open_episodes.warn_of_loss(opened.n_slots, replay.DISTURBED)
            else:
                return opened
        core.warn_if_ignored(self._seed)
        start = (core.seeds.draw(), 0) if self._seed is None else (self._seed, self._n_seeded)
        self._open = OpenEpisodes(seeding.as_tuple(start[0]), start[1], len(self.env))
        return self._open

    def _segment(self, n_steps: int, weights: Weights) -> dict[str, Acted]:
        n_steps = checks.check_count("n_steps", n_steps)
        checks.check_count("steps_per_iteration", n_steps * len(self.env))
        forks.TENSORFLOW.check()
        audits, core = self._audits(weights, is_scored=True), self.env.batch_core
        with core.lock:
            opened = self._open_episodes()
            try:
                with core.collecting(opened), global_random.lent_to_environments():
                    plan = self._plan(opened.n_slots, opened.seed, opened.first_episode, n_steps)
                    acted = self._run(audits, plan, opened)
            except AgentsWaitError:
                if opened.standing:
                    open_episodes.warn_of_loss(opened.n_slots, "an agent is the first to join late")
                core.agents_wait = True
                self._open = OpenEpisodes(opened.seed, opened.n_used, opened.n_slots)
                return self._segment(n_steps, weights)
            if self._seed is not None:
                self._n_seeded = opened.n_used
        return acted

    def _act(
        self,
        weights: Weights,
        n_episodes: int,
        grouping: Grouping,
        seed: Seed | None,
        *,
        is_scored: bool,
        **kept: Any,
    ) -> dict[str, Acted]:
        audits, core = self._audits(weights, is_scored=is_scored), self.env.batch_core
        if kept.get("keep_env_inputs"):
            check_pathwise(self._lineup.firsts[0].env, audits[0].policy, self._manner.actor)
        goes_on = seed is None and self._seed is not None
        seed = self._seed if seed is None else _tensor_seeds.for_python(seed)
        core.warn_if_ignored(seed)
        with core.collecting():
            start = core.seeds.draw() if seed is None else seed, self._n_seeded if goes_on else 0
            plan = dataclasses.replace(
                self._plan(n_episodes, *start, None), grouping=grouping, **kept
            )
            with global_random.lent_to_environments(episodes_end=True):
                try:
                    acted = self._run(audits, plan, None)
                except AgentsWaitError:
                    core.agents_wait = True
                    acted = self._run(self._audits(weights, is_scored=is_scored), plan, None)
            for each in acted.values():
                grouping.warn_unless_shared(each.batch)
            if goes_on:
                self._n_seeded += plan.n_started(self.env.batch_layout)
        return acted

    def _plan(self, n_episodes: int, seed: Seed, first_episode: int, n_ticks: int | None) -> Plan:
        return Plan(
            n_episodes,
            len(self.env),
            self._cut_at(n_ticks),
            seeding.as_tuple(seed),
            n_ticks,
            keep_infos=self._keep_infos,
            info_keywords=self._info_keywords,
            watched_keywords=watching.keywords_of(self.env) if self._manner.learn else None,
            first_episode=first_episode,
            ends_episodes=n_ticks is not None and self.env.batch_layout.takes_turns,
        )

    def _run(
        self, audits: list[Audit], plan: Plan, opened: OpenEpisodes | None
    ) -> dict[str, Acted]:
        lineup = self._lineup
        if not lineup.is_plain:
            return until_sound(audits, lambda: lineup.try_once(audits, plan, opened))
        with lineup.single.with_own_statistics():
            return {"": until_sound(audits, lambda: self._try_alone(audits[0], plan, opened))}

    def _try_alone(self, audit: Audit, plan: Plan, opened: OpenEpisodes | None) -> Acted:
        """Acts once, with the one policy as the audit now has it."""
        env, player, policy, spread = self.env, self._lineup.single, audit.policy, None
        plan = dataclasses.replace(
            plan,
            use_action_masks=player.reads_masks(policy),
            step_infos=player.step_infos,
            unnormalized_depth=player.unnormalized_depth,
        )
        if self._is_spread and audit.is_scored:
            spread = Spread(env, policy, self._manner.drift_tolerance)
        chosen = player.choosing(
            audit,
            (opened or plan).shared_generator,
            began_in_python=opened is not None and opened.are_in_graph is False,
        ).make("xla" if plan.keep_env_inputs else self._manner.actor)
        # Read now, since the wrappers will have learned from the episodes.
        world = World.of(env) if plan.keep_env_inputs else None
        runner, in_graph = None, chosen.actor == "xla"
        if chosen.stays_because is None:
            runner = spread.run if spread else jobs.plain_runner(env)
        elif spread:
            raise ValueError(
                'scoring="workers" needs the policy to act in the workers, but '
                f'{chosen.stays_because}. Change that, or use scoring="parent".'
            )
        call = jobs.Attempt(
            env, chosen.make_executor, plan, runner, self._manner.learn, audit.check, in_graph
        )
        # init_scope hides what TensorFlow does from the caller's tape.
        with contextlib.nullcontext() if chosen.taping else tf.init_scope():
            found = opened.run(call) if opened else call.episodes()
        batch, rewards = (
            with_agents(player.completed(found, policy, chosen, plan.grouping), env),
            None,
        )
        if world is not None:
            of_record = Pathwise(world, policy, batch.deterministic).of_record
            rewards = functools.partial(of_record, env, batch, found.packed.extras["env_inputs"])
        return Acted(batch, player, policy, chosen, spread, rewards)


def _padded(acted: Acted) -> Trajectories:
    result = acted.scored().padded()
    return result._replace(rewards=acted.pathwise_rewards()) if acted.pathwise_rewards else result


def _check_eager() -> None:
    if not tf.executing_eagerly():
        raise RuntimeError(
            'Only whole, padded episodes on backend="tensorflow" can be collected inside '
            "tf.function, which would replay any others for ever. Collect eagerly, and compile "
            "only the loss and the update."
        )
