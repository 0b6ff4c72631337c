"""Lets each member act for its own slots, and divides the record among them."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rollgrad._acting.actor import Actor
from rollgrad._acting.plan import Plan
from rollgrad._acting.python_executor import PythonExecutor
from rollgrad._acting.samplers import OpenEpisode
from rollgrad._acting.stages import Layers
from rollgrad._acting.step_infos import StepInfoReader
from rollgrad._acting.teams.team import N_TURNS, Side, Team
from rollgrad._acting.unroll import Earlier
from rollgrad._batches.backends.protocol import Layout
from rollgrad._records.records import EpisodeBatch, Steps
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree

# Among a record's `extras`: whether the environment gave the step's mask.
HAS_MASK = "has_mask"


class TeamActor:
    """Does what an `Actor` does, for observations in `view_space`.

    Its only column is `"actions"`: each step's row among its member's turns, or -1 for none.
    """

    def __init__(self, team: Team, actors: Sequence[Actor], layout: Layout) -> None:
        self._team, self._actors, self._layout = team, actors, layout
        self._is_recorded = [team.sides[x.side].pool[0] == i for i, x in enumerate(team.members)]

    def begin(self, n_slots: int) -> None:
        for actor in self._actors:
            actor.begin(n_slots)
        # An episode's member is known only with its first observation.
        self._unstarted: dict[int, np.random.Generator] = {}
        self._logs: list[list[Tree]] = [[] for _ in self._actors]
        self._counts, self._rows = [0] * len(self._actors), list[np.ndarray]()

    def start_episode(self, slot: int, generator: np.random.Generator) -> None:
        self._unstarted[slot] = generator

    def carry_on(self, memory: Sequence[Any], noise: None, episodes: Iterable[OpenEpisode]) -> None:
        for actor, own in zip(self._actors, self.by_member(memory), strict=True):
            actor.carry_on(own, None, ())
        self._unstarted = {slot: generator for slot, generator, _ in episodes}

    def pause(self) -> None:
        pass

    def memory(self) -> list[np.ndarray]:
        return [leaf for actor in self._actors for leaf in actor.memory()]

    def by_member(self, leaves: Sequence[Any]) -> Tree:
        """Divides leaves like those of `memory`."""
        return trees.with_leaves(tuple(tuple(each.memory()) for each in self._actors), leaves)

    def visited(self, share: float) -> Any:
        return [actor.visited(share) for actor in self._actors]

    def set_live(self, slots: np.ndarray, ages: np.ndarray) -> None:
        self._slots = slots

    def act(self, view: Tree, _: None) -> Tree:
        team, agents = self._team, self._layout.agents
        assert agents is not None
        actions = spaces.zeros(self._layout.action_space, len(self._slots))
        members, turns = np.where(view["is_due"], view["member"], -1), np.full(len(self._slots), -1)
        for member in sorted(set(members.tolist()) - {-1}):
            rows, side = (members == member).nonzero()[0], team.members[member].side
            actor, slots, ages = self._actors[member], self._slots[rows], view["n_turns"][rows]
            for slot, age in (
                zip(slots.tolist(), ages.tolist(), strict=True) if self._unstarted else ()
            ):
                if slot in self._unstarted:
                    actor.start_episode(slot, self._unstarted.pop(slot), age)
            own, has_mask = trees.take(view["sides"][side], rows), view["has_mask"][rows]
            if "masks" in own:
                own["masks"] |= ~has_mask[:, None]
            actor.set_live(slots, ages)
            chosen = actor.act(own["seen"], own["masks"] if has_mask.any() else None)
            trees.put(agents.actions.part(actions, team.sides[side].seats[0]), rows, chosen)
            if self._is_recorded[member]:
                turns[rows] = self._counts[member] + np.arange(len(rows))
                self._counts[member] += len(rows)
                own |= {HAS_MASK: has_mask, "state": trees.take(view.get("state"), rows)}
                self._logs[member].append(own if team.keep_observations else own | {"seen": None})
        self._rows.append(turns)
        return actions

    def finish(self) -> dict[str, Tree]:
        turns = np.concatenate(self._rows)
        return {"actions": turns, "log_probs": np.zeros(len(turns), np.float32)}

    def turns_of(self, member: int) -> dict[str, Tree]:
        """Returns those columns of a member's steps that were known when it acted."""
        log = trees.concatenate(self._logs[member])
        columns = self._actors[member].finish()
        return columns | {
            "observations": log["seen"],
            "action_masks": log.get("masks"),
            "unnormalized_observations": log.get("unnormalized"),
            "world_states": log["state"],
            "extras": columns.get("extras", {}) | {HAS_MASK: log[HAS_MASK]},
        }


class TeamExecutor(PythonExecutor):
    """The Python executor, with a record for each side.

    Its plan must ask for no observations, masks or `step_infos`, which are the team's to keep.
    """

    def __init__(
        self,
        layers: Layers,
        team: Team,
        actors: Sequence[Actor],
        shard: Any,
        plan: Plan,
        earlier: Earlier | None = None,
    ) -> None:
        self._team, self._team_actor = team, TeamActor(team, actors, shard.layout)
        super().__init__(layers, self._team_actor, shard, plan, earlier)

    def pause(self) -> Earlier:
        standing, alive = super().pause()
        return Earlier(standing | {"team": (np.ones(self.layout.n_slots, bool),)}, alive)

    def divided(self, ticks: EpisodeBatch) -> list[EpisodeBatch | None]:
        """Returns the record of each side's first member; `None` if that has had no seat.

        The `packed` of one that has had no turn is `None`.
        """
        members = ticks.final_observations["member"]
        return [
            self._of_side(index, side, ticks[columns]) if columns.any() else None
            for index, side in enumerate(self._team.sides)
            for columns in [members == side.pool[0]]
        ]

    def _of_side(self, index: int, side: Side, ticks: EpisodeBatch) -> EpisodeBatch:
        member, finals, packed = side.pool[0], ticks.final_observations, ticks.packed
        times, columns = ticks.step_indices
        is_turn = packed.actions >= 0
        lengths = np.bincount(columns[is_turn], minlength=len(ticks))
        # A turn takes in the ticks up to the agent's next one. Those before its first are in none.
        turns = np.cumsum(is_turn) - 1
        has_begun = turns >= (np.cumsum(lengths) - lengths)[columns]
        before = np.bincount(columns, packed.raw_rewards * ~has_begun, len(ticks))
        steps: Any = None
        if lengths.any():
            turns = turns[has_begun]
            infos: Any = None
            if packed.infos is not None:
                is_last = np.append(turns[1:] != turns[:-1], True)
                infos = packed.infos[has_begun][is_last]
                for info in infos:
                    info.pop(N_TURNS, None)
            read = StepInfoReader(side.step_infos, 0)
            steps = Steps(
                **trees.take(self._team_actor.turns_of(member), packed.actions[is_turn]),
                rewards=np.bincount(turns, packed.rewards[has_begun]).astype(np.float32),
                raw_rewards=np.bincount(turns, packed.raw_rewards[has_begun]),
                infos=infos if self._team.keep_infos else None,
                step_infos=read(ticks.slots[columns[is_turn]], infos),
                ticks=(ticks.first_steps[columns] + times)[is_turn],
            )
        states = (
            self._team_actor.by_member(ticks.first_states)[member] if ticks.first_states else ()
        )
        return dataclasses.replace(
            ticks,
            packed=steps,
            lengths=lengths,
            final_observations=finals["sides"][index]["seen"],
            final_world_states=finals.get("state"),
            first_steps=finals["n_turns"] - lengths,
            earlier_returns=ticks.earlier_returns + before,
            first_states=states,
        )
