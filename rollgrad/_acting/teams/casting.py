"""The stage that sends each slot through its own policy's wrappers, one turn at a time.

A wrapper expects the outcome of an action at once, but in a world that takes turns it comes only
with the agent's next turn. So the actions go straight to the environments, and the wrappers step
later, over a `_Mailbox` that hands them the outcome.
"""

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rollgrad._acting import mask_sources
from rollgrad._acting.stages import Stages
from rollgrad._acting.teams.team import N_TURNS, Member, Side, Team
from rollgrad._batches.backends import world_rules
from rollgrad._batches.backends.protocol import WAITING, Infos, Outcome
from rollgrad._spaces import spaces
from rollgrad._spaces.action_masks import KEY
from rollgrad._spaces.spaces import Space
from rollgrad._support import trees
from rollgrad._support.trees import Tree


@dataclasses.dataclass(frozen=True)
class CastingFactory:
    """Makes a `Casting` of a shard.

    Attributes:
        team: The policies.
        space: From `view_space`.
        lasts: Whether the stage lives on from segment to segment.
    """

    team: Team
    space: Space
    lasts: bool

    def __call__(self, inner: Any) -> "Casting":
        return Casting(inner, self)

    def renew(self, stage: "Casting") -> None:
        """Gives the stage of an earlier segment the wrappers' new settings."""
        stage.team = self.team
        for own, member in zip(stage.lines, self.team.members, strict=True):
            own.stages.renew(member.layers)


class _Mailbox:
    """Stands in for the environments, and gives what they have given already."""

    def __init__(self, inner: Any, seat: int) -> None:
        agents, self.apply = inner.layout.agents, inner.apply
        self.layout = dataclasses.replace(
            inner.layout,
            observation_space=agents.observations.each[seat],
            action_space=agents.actions.each[seat],
            members_declare_spaces=False,
        )
        self.expected: Any = None
        self.answer: Any = None

    def reset(self, slots: np.ndarray, seeds: Any, options: Any) -> Any:
        return self.step(slots, ())

    def step(self, slots: np.ndarray, actions: Tree) -> Any:
        answer, self.answer = self.answer, None
        pairs = zip(trees.leaves((slots, actions)), trees.leaves(self.expected), strict=False)
        if answer is None or not all(x is y or np.array_equal(x, y) for x, y in pairs):
            raise _interference()
        return answer


class _MemberLine:
    """One member's wrappers, and the actions whose outcomes they have yet to see."""

    def __init__(self, inner: Any, member: Member, side: Side, lasts: bool) -> None:
        self._mailbox = mailbox = _Mailbox(inner, side.seats[0])
        self.stages = Stages(mailbox, member.layers, side.unnormalized_depth, last=lasts)
        self.seat, self.side, self.reads_masks = side.seats[0], member.side, member.reads_masks
        self.actions = spaces.zeros(mailbox.layout.action_space, mailbox.layout.n_slots)
        self._is_checked = False

    def begin(self, slots: np.ndarray, seen: Tree, infos: Infos, seeds: Any) -> tuple[Tree, Infos]:
        self._mailbox.expected, self._mailbox.answer = slots, (seen, infos)
        seen, infos = self.stages.top.reset(slots, seeds, None)
        if not self._is_checked:
            self._is_checked = True
            spaces.check_declared(self.stages.top.layout.observation_space, seen)
        return seen, infos

    def answer(self, slots: np.ndarray, outcome: Outcome) -> Outcome:
        actions = trees.take(self.actions, slots)
        self._mailbox.expected, self._mailbox.answer = (slots, trees.copy(actions)), outcome
        passed = self.stages.top.step(slots, actions)
        if (
            (passed.terminated | passed.truncated) != (outcome.terminated | outcome.truncated)
        ).any():
            raise _interference()
        return passed


class Casting:
    """Gives the executor observations in `view_space`, and the wrappers' rewards when they come.

    Attributes:
        team: The policies.
        lines: For each member.
    """

    def __init__(self, inner: Any, factory: CastingFactory) -> None:
        self._inner, self.layout, self.team = inner, inner.layout, factory.team
        self._agents, n_slots = inner.layout.agents, inner.layout.n_slots
        self._view = spaces.zeros(factory.space, n_slots)
        self._blanks = [spaces.example(side.seen_space, 1) for side in self.team.sides]
        self.lines = [
            _MemberLine(inner, each, self.team.sides[each.side], factory.lasts)
            for each in self.team.members
        ]
        self._seeds, self._n_ticks = np.zeros((2, n_slots), np.uint64)
        self._owed = np.zeros(n_slots)  # The raw reward since each slot's latest turn.

    def reset(
        self, slots: np.ndarray, seeds: Sequence[Any], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        observations, infos = self._inner.reset(slots, seeds, options)
        view, size = self._view, self.layout.world_size
        view["member"][slots] = np.concatenate([self.team.draw(x, size) for x in seeds[::size]])
        view["n_turns"][slots] = view["has_mask"][slots] = self._n_ticks[slots] = 0
        view["is_due"][slots] = is_due = np.array([WAITING not in info for info in infos])
        for parts, blank in zip(view["sides"], self._blanks, strict=True):
            trees.put(parts["seen"], slots, blank)  # For an agent that never gets a turn.
        self._seeds[slots] = seeds
        self._begin(slots, is_due, observations, infos)
        self._note_states(slots)
        return trees.take(view, slots), [{}] * len(slots)

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        view = self._view
        has_acted = view["is_due"][slots]
        for line, rows in self._by_line(slots, has_acted):
            own = self._agents.actions.part(actions, line.seat)
            trees.put(line.actions, slots[rows], trees.take(own, rows))
        view["n_turns"][slots] += has_acted
        self._n_ticks[slots] += 1
        self._owed[slots[has_acted]] = 0
        outcome = self._with_cuts(slots, self._inner.step(slots, actions))
        self._owed[slots] += outcome.raw_rewards
        has_ended, infos = outcome.terminated | outcome.truncated, list(outcome.infos)
        is_due = ~has_ended & [WAITING not in info for info in infos]
        view["is_due"][slots], n_turns = is_due, view["n_turns"][slots]
        rewards = np.zeros(len(slots))
        for line, rows in self._by_line(slots, (n_turns > 0) & (is_due | has_ended)):
            own, owed = slots[rows], self._owed[slots[rows]]
            seen = self._raw(line, outcome.observations, rows)
            flags = outcome.terminated[rows], outcome.truncated[rows]
            passed = line.answer(own, Outcome(seen, owed, owed, *flags, [infos[x] for x in rows]))
            self._show(line, own, passed.observations, passed.infos, has_ended[rows])
            rewards[rows] = passed.rewards
            for row, info in zip(rows.tolist(), passed.infos, strict=True):
                infos[row] = info
        self._begin(slots, is_due & (n_turns == 0), outcome.observations, infos)
        self._note_states(slots)
        for row in has_ended.nonzero()[0].tolist():
            infos[row] = {**infos[row], N_TURNS: int(n_turns[row])}
        return outcome._replace(observations=trees.take(view, slots), rewards=rewards, infos=infos)

    def report(self) -> list[Any]:
        return [line.stages.report() for line in self.lines]

    def get_state(self) -> Tree:
        return tuple((line.stages.get_state(), line.stages.totals) for line in self.lines)

    def set_state(self, state: Tree) -> None:
        for line, (own, totals) in zip(self.lines, state, strict=True):
            line.stages.set_state(trees.leaves(own))
            trees.put(line.stages.totals, slice(None), totals)

    def _by_line(
        self, slots: np.ndarray, chosen: np.ndarray
    ) -> Iterator[tuple[_MemberLine, np.ndarray]]:
        """Yields each member that has any of the chosen rows, with those."""
        members = np.where(chosen, self._view["member"][slots], -1)
        for member in sorted(set(members.tolist()) - {-1}):
            yield self.lines[member], (members == member).nonzero()[0]

    def _raw(self, line: _MemberLine, observations: Tree, rows: np.ndarray) -> Tree:
        return trees.take(self._agents.observations.part(observations, line.seat), rows)

    def _begin(self, slots: np.ndarray, chosen: np.ndarray, observations: Tree, infos: Any) -> None:
        """Starts the wrappers' episodes, for the agents whose first turn it is."""
        for line, rows in self._by_line(slots, chosen):
            own, seen = slots[rows], self._raw(line, observations, rows)
            shown = line.begin(own, seen, [infos[x] for x in rows], self._seeds[own].tolist())
            self._show(line, own, *shown, np.zeros(len(rows), bool))

    def _show(
        self, line: _MemberLine, slots: np.ndarray, seen: Tree, infos: Infos, ended: Any
    ) -> None:
        parts, has_mask = self._view["sides"][line.side], self._view["has_mask"]
        trees.put(parts["seen"], slots, seen)
        if (tap := line.stages.tap) is not None:
            trees.put(parts["unnormalized"], slots, trees.take(tap.observations, slots))
        if line.reads_masks and (has_mask[slots].any() or any(KEY in info for info in infos)):
            masks = mask_sources.read(line.stages.top.layout, slots, infos, ended)
            parts["masks"][slots], has_mask[slots] = masks, True

    def _note_states(self, slots: np.ndarray) -> None:
        if "state" in self._view:
            states = self._inner.apply(slots.tolist(), operator.methodcaller("state"))
            self._view["state"][slots] = states
            if not np.isfinite(self._view["state"][slots]).all():
                raise ValueError("A world's state() holds a NaN or an infinity. Correct it.")

    def _with_cuts(self, slots: np.ndarray, outcome: Outcome) -> Outcome:
        """Truncates each world in which an agent would take more turns than it may."""
        counts = self._view["n_turns"] if self._agents.take_turns else self._n_ticks
        if not (is_spent := counts[slots] >= self.team.max_turns).any():
            return outcome
        goes_on, size = ~(outcome.terminated | outcome.truncated), self.layout.world_size
        waits = np.array([WAITING in info for info in outcome.infos]) & self._agents.take_turns
        is_cut = goes_on & np.isin(slots // size, slots[is_spent & goes_on & ~waits] // size)
        rows, infos = (is_cut & waits).nonzero()[0].tolist(), list(outcome.infos)
        seen, rewards = trees.copy(outcome.observations), outcome.rewards.copy()
        by_world = self._inner.apply(slots[rows].tolist(), world_rules.outstanding) if rows else ()
        for row, by_agent in zip(rows, by_world, strict=True):
            seat, side = slots[row] % size, self._agents.observations
            if (news := by_agent.get(self._agents.names[seat])) is not None:
                write = spaces.make_writer(side.each[seat], "The observation")
                write(side.part(seen, seat), row, news.observation)
                rewards[row], infos[row] = np.asarray(news.reward).item(), news.info
        return Outcome(
            seen, rewards, rewards, outcome.terminated, outcome.truncated | is_cut, infos
        )


def _interference() -> ValueError:
    return ValueError(
        "A batch wrapper changes the actions, the number of steps or the end of an episode, which "
        "it cannot do for roles, turns or a world's state. Do that in a PettingZoo wrapper."
    )
