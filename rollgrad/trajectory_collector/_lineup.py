"""Which policies fill which seats of a multi-agent batch, and one try at their collection."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._acting import jobs
from rollgrad._acting.audit import Audit
from rollgrad._acting.open_episodes import OpenEpisodes
from rollgrad._acting.plan import Plan
from rollgrad._acting.stages import Layers
from rollgrad._acting.teams import team as teams
from rollgrad._acting.teams.attempt import TeamAttempt
from rollgrad._acting.teams.casting import CastingFactory
from rollgrad._acting.teams.executor import TeamExecutor
from rollgrad._acting.unroll import NO_LIMIT
from rollgrad._batches import watching
from rollgrad._records.records import EpisodeBatch
from rollgrad._spaces.spaces import Space
from rollgrad._support.errors import naming_role
from rollgrad.batch_env import BatchEnv
from rollgrad.trajectory_collector._player import Acted, Manner, Player


class Lineup:
    """A collector's policies. A single one is the case of one side, which has every seat.

    Attributes:
        has_roles: Whether they were given as a dict.
        names: Of the sides: roles, or agents that stand for themselves.
        players: The team's members.
        firsts: For each side, its player that is recorded.
    """

    def __init__(
        self, env: BatchEnv, policy: Any, spec: Any, step_infos: Any, manner: Manner, learn: Any
    ) -> None:
        self._env, self._manner, self.has_roles = env, manner, isinstance(policy, Mapping)
        self.players: list[Player] = []
        self._sides: list[teams.Side] = []
        # A wrapper that takes whole worlds stays inside the casting, and is no policy's.
        self._of_worlds = [each for each in env.batch_wrappers[:1] if each.takes_whole_worlds]
        if not self.has_roles:
            if isinstance(policy, list | tuple):
                raise TypeError("A pool of policies needs its role: pass {role: [policy, ...]}.")
            self.names, self.single = [""], Player(env, policy, spec, step_infos, manner)
            seats = tuple(range(env.batch_layout.world_size))
            is_filmed = self._of_worlds and env.batch_layout.agents
            player = Player(env.env, policy, spec, step_infos, manner) if is_filmed else self.single
            self._add(seats, [player], [0])
        else:
            seats_by_name = seats_of(env, policy)
            self.names = list(seats_by_name)
            for name, (role, seats) in seats_by_name.items():
                pool = policy[name] if isinstance(policy[name], list | tuple) else [policy[name]]
                distinct = list({id(each): each for each in pool}.values())
                given = (x.get(name) if isinstance(x, Mapping) else x for x in (spec, step_infos))
                own_spec, keys = given
                with naming_role(name, tf.errors.InvalidArgumentError):
                    if not pool:
                        raise ValueError("its pool is empty. Give it a policy.")
                    view = env.of_role(role)
                    learns = name in learn if isinstance(learn, Collection) else manner.learn
                    players = [
                        Player(
                            view,
                            x,
                            own_spec,
                            keys or (),
                            manner._replace(learn=learns and x is pool[0]),
                        )
                        for x in distinct
                    ]
                self._add(seats, players, [list(map(id, distinct)).index(id(x)) for x in pool])
        self.firsts = [self.players[side.pool[0]] for side in self._sides]

    def _add(self, seats: tuple[int, ...], players: list[Player], pool: list[int]) -> None:
        first, depth = players[0], players[0].unnormalized_depth
        inner = None if depth is None else watching.behind_stages(first.env, depth)
        self._sides.append(
            teams.Side(
                seats,
                tuple(len(self.players) + place for place in pool),
                first.env.observation_space,
                depth,
                None if inner is None else inner.observation_space,
                first.step_infos,
            )
        )
        self.players += players

    @property
    def is_plain(self) -> bool:
        """Whether one policy acts for every live slot at every tick, and needs nothing else."""
        core = self._env.batch_core
        return not (self.has_roles or core.agents_wait or core.layout.state_space is not None)

    @functools.cached_property
    def view_space(self) -> Space:
        acted = [each.env.action_space for each in self.firsts]
        return teams.view_space(self._sides, acted, self._env.batch_layout.state_space)

    def audits(self, weights: Any, *, is_scored: bool) -> list[Audit]:
        """Returns one for each player. With roles, any weights are a dict by role."""
        if self.is_plain:
            return [self.single.audit(weights, is_scored=is_scored)]
        by_name = ({} if weights is None else weights) if self.has_roles else {"": weights}
        if not isinstance(by_name, Mapping) or by_name.keys() - set(self.names):
            raise ValueError(f"With roles, weights must be a dict for some of {self.names}.")
        given = {each: by_name.get(x) for x, each in zip(self.names, self.firsts, strict=True)}
        return [x.audit(given.get(x), is_scored=is_scored and x in given) for x in self.players]

    def try_once(
        self, audits: Sequence[Audit], plan: Plan, opened: OpenEpisodes | None
    ) -> dict[str, Acted]:
        """Acts once as a team, with the policies as their audits now have them."""
        env, chosen, members = self._env, [], []
        generator = functools.cache((opened or plan).shared_generator)
        sides = {member: index for index, x in enumerate(self._sides) for member in x.pool}
        for index, (player, audit) in enumerate(zip(self.players, audits, strict=True)):
            with player.with_own_statistics():  # Its stages are made with them.
                own = player.choosing(audit, generator, keeps_time=False).make(self._manner.actor)
            chosen.append(own)
            members.append(teams.Member(sides[index], own.layers, player.reads_masks(audit.policy)))
        state_space = env.batch_layout.state_space
        team = teams.Team(
            self._sides,
            members,
            plan.max_steps,
            state_space,
            plan.keep_observations,
            plan.keep_infos,
        )
        lasts = plan.n_ticks is not None and not plan.ends_episodes
        factories = [(x.stage_factory(), env.observation_space) for x in self._of_worlds]
        factories.append((CastingFactory(team, self.view_space, lasts), self.view_space))
        layers = Layers(factories, None, env.action_space)
        stays = self._of_worlds or any(each.stays_because for each in chosen)
        call = TeamAttempt(
            env,
            functools.partial(TeamExecutor, layers, team, [each.in_python for each in chosen]),
            self._of_ticks(plan),
            None if stays else jobs.plain_runner(env),
            team=team,
            learns=[each.learns for each in self.players],
            views=[each.env for each in self.firsts],
            checks=[each.check for each in audits],
        )
        with contextlib.ExitStack() as stack:
            for player in self.firsts:
                stack.enter_context(player.with_own_statistics())
            if not any(each.taping for each in chosen):
                stack.enter_context(tf.init_scope())  # It hides TensorFlow's work from any tape.
            records: Any = opened.run(call) if opened else call.episodes()
        acted = {}
        for name, side, batch in zip(self.names, self._sides, records, strict=True):
            if (batch := self._kept(name, side, batch, plan)) is not None:
                first = side.pool[0]
                player, audit, own = self.players[first], audits[first], chosen[first]
                batch = player.completed(batch, audit.policy, own, plan.grouping)
                acted[name] = Acted(with_agents(batch, env), player, audit.policy, own)
        return acted

    def _of_ticks(self, plan: Plan) -> Plan:
        """Returns the executor's plan, which leaves to the team all that differs by side."""
        watched = plan.watched_keywords
        return dataclasses.replace(
            plan,
            max_steps=NO_LIMIT,
            keep_observations=False,
            keep_infos=plan.keep_infos or any(side.step_infos for side in self._sides),
            use_action_masks=False,
            watched_keywords=None if watched is None else (*watched, teams.N_TURNS),
            step_infos=(),
            unnormalized_depth=None,
        )

    def _kept(self, name: str, side: teams.Side, batch: Any, plan: Plan) -> EpisodeBatch | None:
        """Returns a side's record, or `None` if it has had no seat or has yet to join."""
        if batch is None or (batch.packed is None and batch.cut.all() and self.has_roles):
            return None
        if batch.packed is None:
            raise ValueError(
                f"{f'The role {name!r}' if name else 'The policy'} got no turn in any of these "
                "worlds, so it has no steps. Collect more worlds, or see that its agents are "
                "selected and join."
            )
        if not (is_kept := (batch.lengths > 0) | ~batch.cut).all():
            batch = batch[is_kept]
        is_even = not plan.ends_episodes and len(set(side.pool)) == 1
        return dataclasses.replace(batch, n_ticks=plan.n_ticks if is_even else None)


def seats_of(env: BatchEnv, names: Any) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Returns the role and the seats of each name, if together they have every seat once.

    An agent's name takes that seat out of its role.
    """
    agents, by_role = env.batch_layout.agents, env.batch_core.seats
    if agents is None:
        raise TypeError("A dict of policies is for a PettingZoo environment. Pass one policy.")
    if unknown := [name for name in names if name not in by_role and name not in agents.names]:
        raise ValueError(
            f"There is a policy for {unknown[0]!r}, but the roles are {list(by_role)}, and the "
            f"agents {list(agents.names)}."
        )
    found: dict[str, tuple[str, tuple[int, ...]]] = {}
    for role, seats in by_role.items():
        own = {agents.names[x]: x for x in seats if agents.names[x] in set(names) - set(by_role)}
        rest = tuple(seat for seat in seats if seat not in own.values())
        if rest and role not in names:
            raise ValueError(
                f"The role {role!r} has no policy, for its agent {agents.names[rest[0]]!r}. Give "
                f"one for each of {list(by_role)}; policies.RandomPolicy will do."
            )
        if role in names and not rest:
            raise ValueError(f"The role {role!r} has no seat left, since all its agents are named.")
        found |= {role: (role, rest)} if rest else {}
        found |= {name: (role, (seat,)) for name, seat in own.items()}
    return found


def roles_in(env: BatchEnv, policies: Mapping[str, Any]) -> dict[str, str]:
    """Returns the role of each key of a dict of policies, in order; or raises at a misfit."""
    return {name: role for name, (role, _) in seats_of(env, policies).items()}


def with_agents(batch: EpisodeBatch, env: BatchEnv) -> EpisodeBatch:
    """Returns the record with the name of each column's agent, if the batch has agents."""
    if (agents := env.batch_layout.agents) is None:
        return batch
    names = np.array(list(map(str, agents.names)))
    return dataclasses.replace(batch, agents=names[batch.slots % len(names)])
