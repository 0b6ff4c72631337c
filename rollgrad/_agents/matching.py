"""Which of an agent's parts a batch applies already, so that none is applied twice.

Each function takes one side's parts. The package's docstring defines sides and levels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym

from rollgrad._agents import parts as kinds
from rollgrad._agents.formulas import Affine
from rollgrad._agents.parts import AgentPart
from rollgrad._spaces import conversions, spaces
from rollgrad._support import trees

Keys = Sequence[Any] | None


class MisfitError(ValueError):
    """The agent cannot act on what it is given."""


class Match(NamedTuple):
    """How a batch meets an agent.

    Attributes:
        n_applied: The level that the batch is at: how many of the agent's parts it applies.
        pairs: Each part of the agent's that the batch has, and the batch's.
        foreign: The batch's other parts, which count as its environment.
    """

    n_applied: int
    pairs: list[tuple[AgentPart, AgentPart]]
    foreign: list[AgentPart]


def match(
    ours: Sequence[AgentPart], theirs: Sequence[AgentPart], space: Any, inputs: Keys = None
) -> Match:
    """Pairs the agent's parts with the batch's by name.

    The batch's `space` may show that it also does further ones under other names, as a task does
    whose frames come stacked.
    """
    pairs, foreign, start = [], [], 0
    for part in theirs:
        names = [each.name for each in ours[start:]]
        if part.name not in names:
            foreign.append(part)
            continue
        place = start + names.index(part.name)
        _check_can_be_passed_over(ours[start:place])
        if ours[place].signature != part.signature:
            raise MisfitError(
                f"The policy was trained behind a {part.name} with {ours[place].signature}, but "
                f"this one has {part.signature}. Make it as it was, or leave it out."
            )
        pairs.append((ours[place], part))
        start = place + 1
    # Values that have the bounds which a rescaling would give them need none, however that came.
    for part in ours[start : start + 1]:
        start += isinstance(part.stage, Affine) and part.inner != space == part.outer
    level = level_of(ours, start, lambda x, strict: fits(x, space, strict), space, inputs)
    return Match(level, pairs, foreign)


def level_of(
    ours: Sequence[AgentPart],
    start: int,
    accepts: Callable[[Any, bool], bool],
    given: Any,
    inputs: Keys = None,
) -> int:
    """Returns the lowest level, from `start` on, whose space fits what is given.

    Args:
        ours: The agent's parts.
        start: How many are known to be applied.
        accepts: Says whether what is given is of a space. Its second argument is true where no
            other shape with the same features will do.
        given: What errors call that.
        inputs: The network's. Other keys may be missing, where no part needs them.
    """
    first = first_held(ours, start)
    for level in range(first, len(ours) + 1):
        if level == start == len(ours) or accepts(needed_at(ours, level, inputs), level > start):
            _check_can_be_passed_over(ours[start:level])
            return level
    _check_can_be_passed_over(ours[start:first])
    noun = "gives actions" if ours[0].of_actions else "takes observations"
    source = f", as behind {ours[first - 1].name}" if first else ""
    raise MisfitError(
        f"The policy {noun} in {needed_at(ours, first, inputs)}{source}; got {given}. Use the "
        "environment that it was trained on, or one with the same spaces."
    )


def first_held(ours: Sequence[AgentPart], start: int = 0) -> int:
    """Returns the lowest level, from `start` on, beyond which every part is held."""
    return max([start, *(place + 1 for place, each in enumerate(ours) if each.stage is None)])


def space_at(ours: Sequence[AgentPart], level: int) -> Any:
    """Returns the space at that level."""
    return ours[level].inner if level < len(ours) else ours[-1].outer


def needed_at(ours: Sequence[AgentPart], level: int, inputs: Keys) -> Any:
    """Returns as much of the space at that level as the network's `inputs` are made from."""
    space = space_at(ours, level)
    # Our own parts treat each key of a Dict by itself. A user's may make one from another.
    are_apart = all(
        not each.is_users and isinstance(each.inner, gym.spaces.Dict) for each in ours[level:]
    )
    return spaces.narrowed(space, inputs if are_apart else None)


def fits(space: Any, given: Any, strict: bool) -> bool:
    """Says whether two spaces have the same form; or, unless `strict`, the same feature shape."""
    if isinstance(space, spaces.Narrowed):
        if not (isinstance(given, gym.spaces.Dict) and space.keys() <= given.keys()):
            return False
        given = spaces.narrowed(given, space.keys())
    if space is None or strict:
        return kinds.form_of(space) == kinds.form_of(given)
    return conversions.Featurizer(space).shape == conversions.Featurizer(given).shape


def check_normalizes_once(found: Match, ours: Sequence[AgentPart]) -> None:
    """Raises if the batch has a normaliser at work that the agent was not trained behind."""
    for part in found.foreign:
        values = part.stage.values if part.kind == kinds.BATCH and part.stage else None
        if part.normalizes and (values is None or trees.leaves(values["observations"])):
            own = [each.name for each in ours if each.normalizes]
            cause = f"holds the statistics of its {own[0]}" if own else "was trained without one"
            raise MisfitError(
                f"The batch's {part.name} would normalise the observations of a policy that "
                f"{cause}. Leave it out; for rewards, use Normalize(env, observations=False)."
            )


def _check_can_be_passed_over(passed: Sequence[AgentPart]) -> None:
    """Raises unless the form of what is given shows that these parts have been applied."""
    for part in reversed(passed):
        if not (part.changes_form or part.is_declared):
            raise MisfitError(_lacking(part))
        if part.stage is None:
            return


def _lacking(part: AgentPart) -> str:
    if part.kind == kinds.SPEC:
        return (
            f"The policy acted through a {part.name}, whose conversions no file can hold. Pass "
            "that spec as env_spec=; or convert in a wrapper, or in the policy's get_dist."
        )
    what = "actions" if part.of_actions else "observations"
    if part.stage is not None:
        return (
            f"The policy was trained behind {part.name}, but is given {what} from further on that "
            "have not passed through it. Give it raw ones, or all the wrappers that it had."
        )
    needs = " That takes a graph_stage, plain arguments and an imported class." * (
        part.kind == kinds.BATCH
    )
    return (
        f"The policy was trained behind {part.name}, which changes {what} in a way that no file "
        f"can hold.{needs} Act in an environment that has it; by hand, say so with "
        f"load_policy(path, env=env). To save or export, pass part_of_env=[{part.name!r}], and "
        "apply it yourself."
    )
