"""`BatchEnv`: many environments behind one interface, none of which is ever revived."""

import dataclasses
import functools
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np

from rollgrad._batches import action_spaces, description, watching
from rollgrad._batches.backends import attributes, concatenation, local, protocol, serial, vector
from rollgrad._batches.backends.protocol import Stepper
from rollgrad._batches.changes import Changes
from rollgrad._batches.core import ONLY_READING, Core, Indices
from rollgrad._batches.description import Description, Request
from rollgrad._batches.finite_check import FiniteCheck
from rollgrad._batches.stepping import ReportingAtOnce, Stepping, Transition
from rollgrad._spaces import spaces
from rollgrad._support import checks
from rollgrad._support.seeding import Seed
from rollgrad._support.trees import Tree


class BatchEnv:
    """A batch of environments with equal spaces. An ended episode stays ended until a reset.

    Public attributes that it lacks are read from its first environment; `set_attr` sets them.

    Args:
        envs: Environments, or functions that make one. Old-style Gym environments work too.
            A PettingZoo environment gets a slot for each of its agents.
        seed: Makes the sequence of resets and collections that name no seed repeatable.
        on_nonfinite: `"raise"`, `"warn"` or `"ignore"` at a NaN or infinite reward or observation.
    """

    def __init__(
        self, envs: Iterable[Any] | Core, *, seed: Seed | None = None, on_nonfinite: str = "raise"
    ) -> None:
        # The prefix keeps these from hiding an environment's own `core` or `layout`.
        self.batch_core = envs if isinstance(envs, Core) else _serial_core(envs, seed, on_nonfinite)
        self.batch_layout = self.batch_core.layout

    @staticmethod
    def from_vector_env(
        vector_env: Any, *, seed: Seed | None = None, on_nonfinite: str = "raise"
    ) -> "BatchEnv":
        """Makes a batch of a Gymnasium `VectorEnv`, in any auto-reset mode, and takes it over."""
        made = Description(lambda: vector.VectorGroup(vector_env))
        return BatchEnv(Core(made, seed, on_nonfinite))

    @staticmethod
    def concatenate(batches: Sequence["BatchEnv"], *, seed: Seed | None = None) -> "BatchEnv":
        """Puts batches side by side and takes them over: closing the result closes them.

        Args:
            batches: With equal spaces and equally many agents in a world, on any backends.
            seed: As for `BatchEnv`; by default, that of the first batch.
        """
        if not batches or any(type(batch) is not BatchEnv for batch in batches):
            raise ValueError(
                f"Expected one or more plain batches, got {batches!r}. Put batch wrappers around "
                "the result instead."
            )
        cores = [batch.batch_core for batch in batches]
        if len(set(cores)) < len(cores):
            raise ValueError("A batch is given twice, so its episodes would mix. Make another.")
        joined = _joined(cores, cores[0].seeds.root if seed is None else seed)
        for core in cores:
            core.disown()
        return BatchEnv(joined)

    @property
    def batch_wrappers(self) -> tuple[Any, ...]:
        """The batch wrappers from this layer inwards; none for a plain batch."""
        return ()

    @property
    def observation_space(self) -> Any:
        """The observation space of one environment."""
        return self.batch_layout.observation_space

    @property
    def action_space(self) -> Any:
        """The action space of one environment. It follows one that the environments change."""
        return self.batch_core.layout.action_space

    @property
    def worlds(self) -> np.ndarray:
        """For each slot, the number of its world. Only agents of one world share a number."""
        return np.arange(len(self)) // self.batch_layout.world_size

    @property
    def roles(self) -> tuple[str, ...]:
        """Those of a PettingZoo environment's agents; otherwise none."""
        return tuple(self.batch_core.seats)

    def of_role(self, role: str) -> "BatchEnv":
        """Returns the batch as one role sees it, with its spaces and wrappers of its own.

        It is for making, saving and exporting that role's policy, and cannot be stepped. Where
        there is only one role, it is the batch itself.
        """
        core = self.batch_core.of_role(role)
        return self if len(self.roles) == 1 else BatchEnv(core)

    @property
    def reset_infos(self) -> list[dict[str, Any]]:
        """The `info` of each slot's latest `reset`, such as its first action mask."""
        return list(self.batch_core.stepping_of(self).reset_infos)

    def __len__(self) -> int:
        return self.batch_layout.n_slots

    def __getitem__(self, index: int) -> Any:
        """Returns an environment, or a stand-in for it if it lives in a worker."""
        (slot,) = self.batch_core.slots(operator.index(index))
        return self.batch_core.lend(slot)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        # A class attribute gets here only when its own getter failed.
        if name.startswith("_") or hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        if "batch_core" not in vars(self):
            raise AttributeError(
                f"{type(self).__name__}.__init__ must call super().__init__ first."
            )
        owners = self._wrappers_with(name)
        if len(owners) > 1:
            names = " and ".join(type(owner).__name__ for owner in owners)
            raise AttributeError(
                f"{names} each define {name!r}, so it is unclear which is meant. Keep a reference "
                "to the wrapper you mean, or reach it through .env."
            )
        if owners:
            return getattr(owners[0], name)
        first = self.batch_core.backend.environment(0)
        is_remote = isinstance(first, attributes.RemoteMember)
        found = attributes.get_attr(self[0] if is_remote else first, name)
        if not is_remote and not _is_fixed(found):
            self.batch_core.note([0])
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        # A wrapper's own methods may give it any attribute, whatever is inside it.
        is_own = is_own or sys._getframe(1).f_locals.get("self") is self  # noqa: SLF001
        if not is_own and "batch_core" in vars(self):
            if owners := self._wrappers_with(name):
                raise AttributeError(
                    f"{name!r} belongs to the {type(owners[0]).__name__} inside this wrapper, "
                    "which would not see the change. Set it there: reach it through .env."
                )
            if hasattr(self, name):
                raise AttributeError(
                    f"{name!r} belongs to the environments, which would not see the change. Call "
                    f"set_attr({name!r}, value)."
                )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} x {self.observation_space}, {self.action_space})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def reset(
        self,
        indices: Indices = None,
        *,
        seed: Seed | list[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> Tree:
        """Starts new episodes and returns their first observations.

        Args:
            indices: The slots to reset, all by default. The result has these alone, in this order.
            seed: An integer or a tuple, from which each slot gets a stream of its own; or a list
                with the very seed to give each environment. Without one, a slot's first reset gets
                a fresh seed, so that copies differ, and later ones go on from there.
            options: Passed to each environment.
        """
        self.batch_core.check_open()
        asked = np.array(self.batch_core.slots(indices), np.intp)
        if not len(asked):
            return spaces.zeros(self.observation_space, 0)
        self._check_resettable(asked, np.unique(asked))
        core = self.batch_core
        try:
            return core.reset_by_hand(self, self._make_stepping, asked, seed, options)
        except action_spaces.ActionSpaceChangedError:
            core.follow_action_space()
            if len(asked) < len(self):
                raise
        return core.reset_by_hand(self, self._make_stepping, asked, seed, options)

    def advance(self, actions: Any) -> Transition:
        """Steps the slots whose episodes have not ended.

        Args:
            actions: One for each slot: an array, a nest of arrays, or a list of single actions.
                All are checked before any environment moves. Those of ended slots are ignored.
        """
        return self.batch_core.advance_by_hand(self, actions)[0]

    def step(self, actions: Any) -> tuple[Tree, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Like `advance`, but returns `(obs, rewards, dones, infos)`."""
        result = self.advance(actions)
        return result.obs, result.rewards, result.terminated | result.truncated, result.infos

    def get_attr(self, name: str, indices: Indices = None) -> list[Any]:
        """Returns an attribute of each environment, looking through its wrappers."""
        core, slots = self.batch_core, self.batch_core.slots(indices)
        found = core.apply(slots, functools.partial(attributes.get_attr, name=name))
        if isinstance(core.backend, protocol.LocalBackend) and not all(map(_is_fixed, found)):
            core.note(slots)
        return found

    def set_attr(self, name: str, value: Any, indices: Indices = None) -> None:
        """Sets an attribute on the wrapper, or the innermost environment, that defines it."""
        core, slots = self.batch_core, self.batch_core.slots(indices)
        core.apply(slots, functools.partial(attributes.check_settable, name=name))
        core.apply(slots, functools.partial(attributes.set_attr, name=name, value=value))
        core.follow_action_space(if_all_agree=True)

    def env_method(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> Any:
        """Calls a method of each environment and returns a list of the results."""
        call = functools.partial(attributes.call_method, name=name, args=args, kwargs=kwargs)
        answers = self.batch_core.apply(indices, call)
        if name not in ONLY_READING:
            self.batch_core.follow_action_space(if_all_agree=True)
        return answers

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        """Says of each environment whether a `wrapper_class` is around it."""
        check = functools.partial(attributes.is_wrapped, wrapper_class=wrapper_class)
        return self.batch_core.apply(indices, check)

    def render(self, indices: Indices = None) -> list[Any]:
        """Returns what each environment's `render` gives: a frame in `rgb_array` mode."""
        return self.env_method("render", indices=indices)

    def close(self) -> None:
        """Closes the environments and ends any workers. It may be called again."""
        self.batch_core.close()

    def _wrappers_with(self, name: str) -> list[Any]:
        return [w for w in self.batch_wrappers if name in vars(w) or hasattr(type(w), name)]

    def _make_stepping(self) -> Stepping:
        core = self.batch_core
        watched = action_spaces.Watch(core.backend, self.action_space)
        stepper: Stepper = FiniteCheck(watched, core.on_nonfinite, warn_at_once=True)
        stepper.layout = dataclasses.replace(stepper.layout, by_hand=True)
        for wrapper in watching.with_stages(self):
            stage = protocol.showing(wrapper.stage_factory()(stepper), wrapper.observation_space)
            stepper = ReportingAtOnce(stage, wrapper)
        is_watched = watching.keywords_of(self) is not None
        return Stepping(watching.Watching(stepper, self) if is_watched else stepper)

    def _check_resettable(self, asked: np.ndarray, slots: np.ndarray) -> None:
        if len(slots) != len(asked):
            raise ValueError(f"indices names a slot twice: {asked.tolist()}.")
        size = self.batch_layout.reset_size
        if size > 1 and len(np.unique(slots // size)) * size != len(slots):
            raise ValueError(
                f"Each run of {size} slots in this batch can only be reset together, but indices "
                f"is {asked.tolist()}. Name all the slots of a run."
            )


def _serial_core(envs: Any, seed: Seed | None, on_nonfinite: str) -> Core:
    if isinstance(envs, str) or not isinstance(envs, Iterable):
        raise TypeError(
            f"BatchEnv takes a list of environments or factories, got {envs!r}. "
            "Put it in a list, or call make_batch_env(env, n_envs)."
        )
    listed = list(itertools.islice(envs, checks.LIMITS["n_envs"] + 1))
    if not listed:
        raise ValueError("A batch needs at least one environment, but the list is empty.")
    checks.check_count("n_envs", len(listed))
    are_factories = all(map(serial.is_factory, listed))
    is_one = are_factories and all(each is listed[0] for each in listed)
    request = Request(listed[0]) if is_one else None
    made = Description(lambda: local.make_group(listed), are_factories, request)
    return Core(made, seed, on_nonfinite)


def _joined(cores: Sequence[Core], seed: Seed | None) -> Core:
    """Returns a core that takes over the backends of others, with all that has been set there."""
    texts = description.distinct(each for core in cores for each in core.texts())
    parts, changes, start = [core.description for core in cores], Changes(), 0
    for core in cores:
        for setting in core.changes().settings:
            slots = tuple(start + slot for slot in setting.slots)
            changes.add(dataclasses.replace(setting, slots=slots))
        start += core.layout.n_slots
    made = Description(
        lambda: concatenation.ConcatenatedBackend([each.make_backend() for each in parts]),
        can_repeat=all(each.can_repeat for each in parts),
        known_texts=texts,
        roles=parts[0].roles,
        world_state=parts[0].world_state,
    )
    backend = concatenation.ConcatenatedBackend([core.backend for core in cores])
    return Core(made, seed, cores[0].on_nonfinite, adopted=(backend, changes))


def _is_fixed(value: Any) -> bool:
    """Says whether nobody can change an environment through this attribute of it."""
    return isinstance(value, int | float | str | np.generic | gym.Space | None)
