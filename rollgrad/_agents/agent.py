"""What a policy knows of the wrappers and the spec that it was trained behind."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cachetools

from rollgrad._agents import fitted, matching, reading
from rollgrad._agents import parts as kinds
from rollgrad._agents.fitted import Fitted
from rollgrad._agents.matching import Match, MisfitError
from rollgrad._agents.parts import AgentPart
from rollgrad._batches.batch import BatchEnv
from rollgrad._spaces import action_masks, space_config, spaces
from rollgrad._spaces.spaces import Space
from rollgrad._support import checks
from rollgrad._support.errors import WorkerError
from rollgrad._tracing import protocols
from rollgrad._tracing.protocols import AGENT
from rollgrad.env_spec import EnvSpec

# Where an agent's action masks come from.
IN_OBSERVATIONS, GIVEN, IGNORED = "observations", "given", "ignored"


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """All that stands between a network and the raw environment.

    Attributes:
        observation_space: Of the batch that the network acted on.
        action_space: Likewise.
        parts: Innermost first.
        masks: `IN_OBSERVATIONS`, `GIVEN` or `IGNORED`; `None` if none are known.
        has_gym_parts: Whether the parts cover Gymnasium's wrappers. In old files they do not.
    """

    observation_space: Space
    action_space: Space
    parts: tuple[AgentPart, ...] = ()
    masks: str | None = None
    has_gym_parts: bool = True

    @functools.cached_property
    def sides(self) -> tuple[list[AgentPart], list[AgentPart]]:
        """The parts of observations, and those of actions."""
        return sides_of(self.parts)

    def spaces_at(self, levels: Sequence[int]) -> tuple[Space, Space]:
        """Returns the observation space and the action space at these levels."""
        own = self.observation_space, self.action_space
        observed, acted = (
            matching.space_at(side, level) if side else space
            for side, level, space in zip(self.sides, levels, own, strict=True)
        )
        return observed, acted

    def raw_levels(self, start: Sequence[int] = (0, 0)) -> tuple[int, ...]:
        """Returns the lowest levels, from `start` on, beyond which every part is held.

        Raises:
            MisfitError: If raw input could be mistaken for input of those levels.
        """
        return tuple(
            matching.level_of(side, level, lambda *_: True, None)
            for side, level in zip(self.sides, start, strict=True)
        )

    def declaring(self, names: Sequence[str]) -> "Surroundings":
        """Returns a copy in which the wrappers so named belong to the environment."""
        names = checks.check_names("part_of_env", names)
        known = [each.name for each in self.parts if each.kind != kinds.SPEC]
        if unknown := [name for name in names if name not in known]:
            raise ValueError(
                f"part_of_env names {unknown[0]}, but the wrappers that change observations or "
                f"actions are: {', '.join(known) or 'none'}."
            )
        declared: Any = {"stage": None, "recipe": None, "is_declared": True}
        found = (dataclasses.replace(x, **declared) if x.name in names else x for x in self.parts)
        return dataclasses.replace(self, parts=tuple(found))

    def left_out(self) -> str:
        """Says what a file takes or gives in place of the raw environment's values."""
        texts = "takes the observations of", "gives the actions of"
        levels = map(matching.first_held, self.sides)
        pairs = zip(texts, self.sides, levels, strict=True)
        return ", and ".join(
            f"{text} {side[n - 1].name}"
            for text, side, n in pairs
            if n and not side[n - 1].is_declared
        )

    def to_config(self) -> dict[str, Any]:
        stored = list(map(space_config.to_config, (self.observation_space, self.action_space)))
        listed = [each.to_config() for each in self.parts]
        flags = {"masks": self.masks, "has_gym_parts": self.has_gym_parts}
        return {"spaces": stored, "parts": listed, **flags}

    @staticmethod
    def from_config(config: dict[str, Any]) -> "Surroundings":
        observed, acted = map(space_config.from_config, config["spaces"])
        found = tuple(map(AgentPart.from_config, config["parts"]))
        checks.check_choice("masks", config["masks"], (None, IN_OBSERVATIONS, GIVEN, IGNORED))
        return Surroundings(observed, acted, found, config["masks"], config["has_gym_parts"])


class _Training(NamedTuple):
    env: BatchEnv
    spec: EnvSpec
    policy: Any


class Agent:
    """Fits a policy to what it is given, by applying the parts that the giver lacks.

    A policy that has been trained or loaded keeps its agent as an attribute.

    Args:
        policy: The network.
        surroundings: What it was trained behind.
        is_whole: True for a loaded policy: its own methods go through the agent, and a batch that
            does not fit is an error. A trained policy only remembers its surroundings: its methods
            are the network's, and a batch that does not fit is taken as it is.

    Attributes:
        start: The lowest levels that a call by hand can be at. `load_policy(env=)` raises them.
    """

    def __init__(self, policy: Any, surroundings: Surroundings, *, is_whole: bool) -> None:
        self.policy, self._surroundings, self.is_whole = policy, surroundings, is_whole
        self.start: tuple[int, ...] = (0, 0)
        self._training: _Training | None = None
        self._fitted = cachetools.LRUCache[tuple[Any, ...], Fitted](4)

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes today's statistics, and no part in a run that is under way."""
        state = {"_surroundings": self.surroundings, "_training": None}
        return vars(self) | state | {"_fitted": cachetools.LRUCache(4)}

    @property
    def surroundings(self) -> Surroundings:
        """What it stands behind. During a run, that has the batch's latest statistics."""
        if self._training is not None:
            self.follow(*self._training[:2])
        return self._surroundings

    @surroundings.setter
    def surroundings(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings

    @property
    def masks(self) -> str | None:
        return self._surroundings.masks

    @property
    def inputs(self) -> matching.Keys:
        """The keys of a Dict that the network sees; `None` for the whole observation."""
        return protocols.inputs_of(self.policy)

    def needed_at(self, level: int) -> Space:
        """Returns as much of the observation space at that level as the network's inputs need."""
        if side := self._surroundings.sides[0]:
            return matching.needed_at(side, level, self.inputs)
        return spaces.narrowed(self._surroundings.observation_space, self.inputs)

    def note_masks(self, source: str) -> None:
        self._surroundings = dataclasses.replace(self._surroundings, masks=source)

    def is_training_through(self, spec: EnvSpec) -> bool:
        return self._training is not None and spec is self._training.spec

    def matches(self, theirs: Sequence[AgentPart], spec: EnvSpec) -> tuple[Match, Match]:
        """Returns how a batch's parts meet its own: of observations, and of actions."""
        ours, given = self._surroundings, (spec.observation_space, spec.action_space)
        if not ours.has_gym_parts:
            theirs = [each for each in theirs if each.kind != kinds.GYMNASIUM]
        keys = self.inputs, None
        observed, acted = map(matching.match, ours.sides, sides_of(theirs), given, keys)
        waiting = ours.sides[0][observed.n_applied :] + ours.sides[1][acted.n_applied :]
        if any(each.normalizes for each in waiting):
            matching.check_normalizes_once(observed, waiting)
        own_specs = [x.name for x in (*observed.foreign, *acted.foreign) if x.kind == kinds.SPEC]
        if waiting and own_specs:
            raise MisfitError(
                f"The policy was trained behind {waiting[0].name}, and cannot apply that behind a "
                f"{own_specs[0]}. Leave env_spec out."
            )
        return observed, acted

    def for_spec(self, spec: EnvSpec) -> Any:
        """Returns the policy that takes this spec's features, and gives its raw actions."""
        if self._training and self.is_training_through(spec):
            return self._training.policy
        ours = self.surroundings
        try:
            if spec.batch_parts is not None:
                return self.at([each.n_applied for each in self.matches(spec.batch_parts, spec)])
        except MisfitError:
            if self.is_whole:
                raise
        if not self.is_whole:
            return self.policy
        given = spec.observation_space, spec.action_space
        own = sides_of(list(reading.of_spec(spec)))
        return self.at(
            list(map(_level_by_spaces, ours.sides, self.start, given, own, (self.inputs, None)))
        )

    def at(self, levels: Sequence[int]) -> Any:
        """Returns the policy that takes features, and gives actions, at these levels."""
        observed, acted = (
            x[level:] for x, level in zip(self._surroundings.sides, levels, strict=True)
        )
        if not (observed or acted or (self.is_whole and self._surroundings.parts)):
            return self.policy
        key = (*observed, *acted, self.inputs)
        if key not in self._fitted:
            self._fitted[key] = Fitted(self.policy, observed, acted)
        return self._fitted[key]

    def by_hand(
        self, leading: Callable[[Space], int | None], given: str, start: Sequence[int]
    ) -> tuple[int, ...]:
        """Returns the levels of a call by hand, going by the shape and the kind of its input.

        Args:
            leading: Returns how many axes lead the input, if that is of a space. Otherwise it
                returns `None`, or raises.
            given: What errors call the input.
            start: The lowest levels that the call can be at.
        """
        ours = self.surroundings
        side = ours.sides[0]

        def n_axes(space: Space) -> int | None:
            with contextlib.suppress(ValueError, TypeError):
                return leading(space)
            return None

        levels = range(matching.first_held(side, start[0]), len(side) + 1) if side else ()
        found = [n_axes(self.needed_at(level)) for level in levels]
        # Stacked frames could also be single ones with one more leading axis.
        wanted = (1,) if 1 in found else range(32)
        observed = matching.level_of(
            side, start[0], lambda x, _: n_axes(x) in wanted, given, self.inputs
        )
        return ours.raw_levels((observed, start[1]))

    def first_levels(self) -> list[int]:
        """Returns the lowest levels that it can act at by hand."""
        return list(map(matching.first_held, self.surroundings.sides, self.start))

    def prefers(self, ours: AgentPart, theirs: AgentPart) -> bool:
        """Says whether a part's state counts, in place of that of the batch's part like it."""
        if self.is_whole:
            return not ours.is_declared and (ours.normalizes or bool(ours.state))
        return (theirs.n_samples or 0) < (ours.n_samples or 0)

    def behind(self, env: BatchEnv, spec: EnvSpec, *, probe: bool) -> Surroundings:
        """Returns the batch's parts, and then those of its own that the batch lacks."""
        ours, theirs = self.surroundings, reading.read(env, spec, probe=probe)
        try:
            found = self.matches(theirs, spec)
        except MisfitError:
            if self.is_whole:
                raise
            return _around(env, spec, theirs, ours.masks)
        if self.is_whole:
            matching.check_normalizes_once(found[0], ours.parts)
        pairs = (*found[0].pairs, *found[1].pairs)
        own = {
            y: dataclasses.replace(x, place=y.place)
            for x, y in pairs
            if x.is_declared or self.prefers(x, y)
        }
        listed = [own.get(each, each) for each in theirs]
        for side, each in zip(ours.sides, found, strict=True):
            listed += side[each.n_applied :]
        return _around(env, spec, listed, ours.masks)

    def follow(self, env: BatchEnv, spec: EnvSpec) -> None:
        """Takes over the statistics of the batch's wrappers that are its own too."""
        ours = self._surroundings
        with contextlib.suppress(WorkerError, MisfitError):
            found = self.matches(reading.read(env, spec, probe=False), spec)
            latest = {part: other for part, other in found[0].pairs if not part.is_declared}
            parts = tuple(latest.get(each, each) for each in ours.parts)
            self._surroundings = dataclasses.replace(ours, parts=parts)

    @contextlib.contextmanager
    def training(self, env: BatchEnv, spec: EnvSpec) -> Iterator[None]:
        """Marks a run. Whatever acts through this very spec then uses the batch's statistics."""
        self._training = _Training(env, spec, self.for_spec(spec))
        try:
            yield
        finally:
            self._training = None
            self.follow(env, spec)


def of(policy: Any) -> Agent | None:
    """Returns the agent of a policy that has been trained or loaded."""
    return getattr(policy, "__dict__", {}).get(AGENT)


def outside(policy: Any) -> Agent | None:
    """Returns the agent that a call of the policy's methods goes through, if there is one."""
    agent = of(policy)
    is_in_the_way = agent is not None and agent.is_whole and not fitted.is_running(policy)
    return agent if is_in_the_way else None


def waiting(policy: Any, spec: EnvSpec) -> Sequence[AgentPart]:
    """Returns the parts that the policy applies by itself, when it acts through this spec."""
    acting = policy if (agent := of(policy)) is None else agent.for_spec(spec)
    return acting.parts if isinstance(acting, Fitted) else ()


def spec_for(policy: Any, env: BatchEnv, spec: EnvSpec) -> EnvSpec:
    """Returns the spec to collect with. For an agent, it names the batch's parts."""
    agent = of(policy)
    if agent is None or agent.is_training_through(spec) or not agent.surroundings.parts:
        return spec
    return naming_parts(env, spec)


def spec_seen_by(policy: Any, env: BatchEnv, spec: EnvSpec) -> EnvSpec:
    """Returns that spec with the features that the policy takes through it."""
    spec = spec_for(policy, env, spec)
    return spec.seeing(protocols.inputs_of(protocols.for_spec(policy, spec)))


def naming_parts(env: BatchEnv, spec: EnvSpec) -> EnvSpec:
    """Returns a copy of the spec that names the batch's parts."""
    spec, found = copy.copy(spec), reading.read(env, spec, probe=False)
    spec.batch_parts = tuple(
        dataclasses.replace(x, stage=None, recipe=None, state={}) for x in found
    )
    return spec


def surroundings_on(
    policy: Any, env: BatchEnv, spec: EnvSpec, *, probe: bool = True
) -> Surroundings:
    """Returns all that stands before the network when the policy acts on this batch."""
    if (agent := of(policy)) is None:
        return _around(env, spec, reading.read(env, spec, probe=probe), None)
    return agent.behind(env, spec, probe=probe)


def _around(
    env: BatchEnv, spec: EnvSpec, parts: Sequence[AgentPart], masks: str | None
) -> Surroundings:
    raw_space = env.batch_core.layout.observation_space
    if masks is None and action_masks.observations_hold_them(raw_space, env.action_space):
        masks = IN_OBSERVATIONS
    return Surroundings(spec.observation_space, spec.action_space, tuple(parts), masks)


def sides_of(parts: Sequence[AgentPart]) -> tuple[list[AgentPart], list[AgentPart]]:
    return [x for x in parts if not x.of_actions], [x for x in parts if x.of_actions]


def _level_by_spaces(
    ours: Sequence[AgentPart],
    start: int,
    space: Space,
    of_spec: list[AgentPart],
    inputs: matching.Keys,
) -> int:
    """Finds the level of a record or a dataset that does not name its wrappers."""
    if ours and of_spec and ours[-1].name == of_spec[0].name:
        return len(ours)
    levels = range(matching.first_held(ours, start), len(ours) + 1) if ours else ()
    for level in levels:
        if matching.space_at(ours, level) == space:
            return level
    return matching.match(ours[start:], (), space, inputs).n_applied + start
