"""From `algorithm` or `learner`, and the other options, to a learner. TensorFlow at first use."""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from rollgrad._runs import options as trainer_options
from rollgrad._support import options
from rollgrad._support.options import Option
from rollgrad._support.recipes import Recipe

FINAL = "final_"
# The one option of the trainer that a learner may have as a field too.
GROUP_SIZE = "group_size"


@dataclasses.dataclass(frozen=True)
class StraightLine:
    """The schedule that an option and its `final_NAME` stand for."""

    first: float
    last: float

    def __call__(self, share_done: float) -> float:
        return self.first + share_done * (self.last - self.first)


@dataclasses.dataclass(frozen=True)
class LearnerClass:
    """A class of learners, as the user named it.

    Attributes:
        kind: The class.
        label: What errors call it.
        arguments: For its constructor, from `module:Class(arguments)`.
    """

    kind: type
    label: str
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def table(self) -> dict[str, Option]:
        """Its fields but for the policy and `group_size`, and a `final_NAME` for each schedule."""
        fields = options.of(self.kind)
        fields.pop(next(iter(inspect.signature(self.kind).parameters), ""), None)
        fields.pop(GROUP_SIZE, None)
        table = {}
        for name, each in fields.items():
            table[name] = each
            if each.is_schedule and FINAL + name not in fields:
                table[FINAL + name] = _end_of_schedule(each)
        return table

    def check_names(self, taken: Collection[str]) -> None:
        """Raises if a field has a name that means something else to the trainer."""
        for name in self.table.keys() & taken:
            raise ValueError(
                f"{self.label} has a field named {name}, as one of the trainer's own options is. "
                "Rename that field."
            )

    def check(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the learner's options among those given, checked. `None` is the default."""
        own = {
            name: value
            for name, value in given.items()
            if value is not None and name not in trainer_options.TABLE
        }
        _check_known(given.keys() - trainer_options.TABLE.keys(), self.table)
        for name in sorted(own.keys() - self.table.keys()):
            raise ValueError(
                f"{name} does not apply to {self.label}, only to {', '.join(_users_of(name))}."
            )
        return options.check_all(self.table, own)

    def make(self, policy: Any, given: Mapping[str, Any]) -> Any:
        values, fields = self.check(given), options.of(self.kind)
        if GROUP_SIZE in fields and given.get(GROUP_SIZE) and GROUP_SIZE not in self.arguments:
            values[GROUP_SIZE] = given[GROUP_SIZE]
        for end in sorted(values.keys() - fields.keys()):
            name = end.removeprefix(FINAL)
            first = values.get(name, fields[name].default)
            if callable(first):
                raise ValueError(f"{name} is a schedule already, so leave out {end}.")
            if first in (None, dataclasses.MISSING):
                raise ValueError(f"{end} needs {name}, the value to start from.")
            values[name] = StraightLine(first, values.pop(end))
        try:
            inspect.signature(self.kind).bind(policy, **self.arguments, **values)
        except TypeError as error:
            raise ValueError(
                f"{self.label} cannot be made: {error}. It gets the policy, and its fields by "
                "name: give a field its option or a default, and take the spec in "
                "build(spec, seed)."
            ) from None
        return self.kind(policy, **self.arguments, **values)


def built_in() -> dict[str, LearnerClass]:
    from rollgrad import learners

    names = trainer_options.ALGORITHMS
    return {label: LearnerClass(getattr(learners, name), label) for label, name in names.items()}


def find(algorithm: str | None, learner: type | str | None) -> LearnerClass:
    """Returns the class that one of the two names. It imports the module of `module:Class`."""
    if learner is None:
        return built_in()[trainer_options.TABLE["algorithm"].check(algorithm) or "reinforce"]
    if algorithm is not None:
        raise ValueError("algorithm does not apply to learner=, which names the algorithm too.")
    recipe = Recipe.parse(learner) if isinstance(learner, str) else None
    kind = learner if recipe is None else recipe.find(object)
    # Checked before anything calls it, since the name may come from a run's file.
    if not isinstance(kind, type) or not is_learner_class(kind):
        raise ValueError(f"{learner} is no learner: it needs a method update(batch, context).")
    found = LearnerClass(kind, kind.__name__, {} if recipe is None else recipe.kwargs)
    if recipe is not None and recipe.args:
        raise ValueError(f"Give the arguments of {recipe.name} by name, as in {recipe.name}(n=2).")
    for name in found.arguments.keys() & found.table.keys():
        if found.table[name].kind is not None:
            raise ValueError(f"{name} is an option of {found.label}: give it as --{name}=VALUE.")
    return found


def check_ready_made(learner: Any, policy: Any, given: Mapping[str, Any]) -> None:
    """Raises unless a learner that the caller made fits the other arguments of `train`."""
    if not callable(getattr(learner, "update", None)):
        raise TypeError(
            "learner must be an object with update(batch, context), such as learners.PPO(policy), "
            f"or its class; got {learner!r}."
        )
    others = given.keys() - (trainer_options.TABLE.keys() - {"algorithm"})
    _check_known(others - {"algorithm"}, options.of(type(learner)))
    for name in sorted(name for name in others if given[name] is not None):
        raise ValueError(f"{name} does not apply to learner=, which has its own settings.")
    if getattr(learner, "policy", policy) is not policy:
        raise ValueError("The learner was made for another policy than the one that would act.")


def _check_known(names: Collection[str], table: Collection[str]) -> None:
    if unknown := sorted(name for name in names if name not in table and not _users_of(name)):
        known = ", ".join([*trainer_options.TABLE, *table])
        raise TypeError(f"Unknown options: {', '.join(unknown)}. There are: {known}.")


def _users_of(name: str) -> list[str]:
    return [label for label, each in built_in().items() if name in each.table]


def is_learner_class(kind: type) -> bool:
    """Says whether it has an `update` that takes a batch and a context."""
    try:
        inspect.signature(kind.update).bind("self", "batch", "context")  # type: ignore[attr-defined]
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def _end_of_schedule(start: Option) -> Option:
    """Returns the option `final_NAME`. Its value is never reached, so may be an open bound."""
    return dataclasses.replace(
        start,
        name=FINAL + start.name,
        default=None,
        help=f"Move {start.name} along a straight line, to this at the end of the run.",
        takes_functions=False,
        takes_objects=False,
        is_checked=True,
        above=None,
        at_least=start.at_least if start.above is None else start.above,
    )
