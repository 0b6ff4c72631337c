"""What a batch shares with the wrappers around it: its backend, its seeds and its episodes."""

import contextlib
import copy
import dataclasses
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rollgrad._batches import action_spaces, as_made, roles
from rollgrad._batches.backends import attributes, member_state, routing, time_limits
from rollgrad._batches.backends.protocol import Backend, Result
from rollgrad._batches.changes import Changes, Setting
from rollgrad._batches.description import Description, Origin, Texts
from rollgrad._batches.stepping import Stepping, Transition
from rollgrad._spaces import action_masks, spaces
from rollgrad._support import checks, global_random, seeding, trees
from rollgrad._support.errors import WorkerDiedError, WorkerTimeoutError
from rollgrad._support.seeding import Seed
from rollgrad._support.trees import Tree

Indices = int | Iterable[int] | None

NONFINITE_MODES = ("raise", "warn", "ignore")
_MOVING = ("reset", "step")
# These may be called at every step, and change nothing.
ONLY_READING = ("render", action_masks.METHOD)


class Core:
    """Owns a batch's environments. Its wrappers, collections and adapters all share it.

    Attributes:
        layout: Of the environments, before any batch wrapper.
        seeds: For the resets and collections that name none.
        on_nonfinite: What a NaN or an infinity from an environment leads to.
        description: How the environments were made.
        flag_names: The entries of last infos that have been seen to be true or false.
        lock: Held by whatever uses the environments, so that threads take turns.
        holder: Stands for the segments whose episodes are open, until anything else moves them.
        seats: For each role, the places of its agents in a world.
        whole: For the core of one role, that of all; otherwise `None`.
        agents_wait: Whether the agents take turns, or one has been seen to join late.
    """

    def __init__(
        self,
        description: Description,
        seed: Seed | None,
        on_nonfinite: str,
        *,
        adopted: tuple[Backend, Changes] | None = None,
    ) -> None:
        """Makes the environments, unless it adopts some that were made as described."""
        checks.check_choice("on_nonfinite", on_nonfinite, NONFINITE_MODES)
        self.seeds, self.on_nonfinite = seeding.SeedStream(seed), on_nonfinite
        with global_random.lent_to_environments():
            self._backend, self._changes = adopted or (description.make_backend(), Changes())
        self.description = description
        if isinstance(self._backend, routing.RoutedBackend):
            self._backend.follow(self._changes.calls)
        # The caller may change an environment that it has reached. So its plain attributes are
        # noted, and compared before the batch next moves. Lent ones stay in the caller's reach.
        self._noted: dict[int, Any] = {}
        self._lent: set[int] = set()
        self._may_have_state: bool | None = None
        self._time_limit: int | None = None
        self._as_made: dict[str, Any] | None = None
        self.flag_names: set[str] = set()
        self.lock = threading.RLock()
        self.holder: object = None
        self._is_closed = self._is_collecting = False
        self.layout = self._backend.layout
        self._of_role: dict[str, Core] = {}
        self.whole: Core | None = None
        self.agents_wait = self.layout.takes_turns
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._backend.close)
            self.seats = roles.seats_of(self.layout.agents, description.roles)
            if description.world_state:
                state_space = roles.state_space_of(self._backend)
                self.layout = dataclasses.replace(self.layout, state_space=state_space)
            on_error.pop_all()
        self._take_action_space(self.layout.action_space)
        self._seeded = np.zeros(self.layout.n_slots, bool)
        # The episodes in progress belong to the layer that reset them; no other may step them.
        self._by_hand: tuple[weakref.ref[Any], Stepping] | None = None

    def __getstate__(self) -> dict[str, Any]:
        by_hand = self._by_hand and (self._by_hand[0](), self._by_hand[1])
        return {**vars(self), "lock": None, "holder": None, "_by_hand": by_hand}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())
        by_hand = state["_by_hand"]
        has_owner = by_hand is not None and by_hand[0] is not None
        self._by_hand = (weakref.ref(by_hand[0]), by_hand[1]) if has_owner else None

    @property
    def backend(self) -> Backend:
        self.check_open()
        return self._backend

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    @property
    def is_idle(self) -> bool:
        """Whether a collection could begin without ending any episode in progress."""
        return not (self._is_closed or self._is_collecting or self.holder or self._by_hand)

    def of_role(self, role: str) -> "Core":
        """Returns the core of that role's slots, whose environments are this one's."""
        if role not in self.seats:
            raise ValueError(f"There is no role {role!r}; the roles are {list(self.seats)}.")
        if role not in self._of_role:
            backend: Any = roles.RoleBackend(self.layout, self._reach, role, self.seats[role])
            made = Description(backend.reset, request=self.description.request)
            core = Core(made, None, self.on_nonfinite, adopted=(backend, Changes()))
            core.flag_names, core.whole, self._of_role[role] = self.flag_names, self, core
        return self._of_role[role]

    def _reach(self, slots: list[int], function: Callable[[Any], Result]) -> list[Result]:
        """A policy is also saved after its batch has been closed."""
        return (self._backend.apply if self._is_closed else self.apply)(slots, function)

    def give_up_segments(self) -> None:
        """Notes that nobody will go on with the open episodes."""
        self.holder = None

    def check_open(self) -> None:
        if self._is_closed:
            raise ValueError("This batch is closed, or has been joined into another.")

    def check_has_raw_rewards(self) -> None:
        """Raises if the rewards from before a `NormalizeReward` cannot be reached."""
        if not self.layout.has_raw_rewards:
            raise ValueError(
                "The environments' NormalizeReward runs in an AsyncVectorEnv, where the unscaled "
                "rewards cannot be reached, and scaled returns measure only that wrapper's age. "
                "Leave it out, and wrap the batch in wrappers.Normalize."
            )

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._backend.close()

    def disown(self) -> None:
        """Leaves the backend to the batch that has taken it over."""
        self._is_closed = True

    def slots(self, indices: Indices) -> list[int]:
        n_slots = self.layout.n_slots
        if indices is None:
            return list(range(n_slots))
        array = np.atleast_1d(np.asarray(list(indices) if np.iterable(indices) else indices))
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(
                f"indices must be integers, got {indices!r}. For a mask, pass np.flatnonzero(mask)."
            )
        if ((array < -n_slots) | (array >= n_slots)).any():
            raise IndexError(f"The indices {indices!r} do not fit a batch of {n_slots}.")
        return [index % n_slots for index in array.tolist()]

    def apply(self, indices: Indices, function: Callable[[Any], Result]) -> list[Result]:
        """Returns `function(environment)` for each slot, computed where the environment lives."""
        slots = self.slots(indices)
        with self.lock, global_random.lent_to_environments():
            method = attributes.method_called_by(function)
            name = attributes.name_set_by(function)
            # What these change is either no setting, or is recorded below.
            is_exempt = bool(name) or method in (*_MOVING, *ONLY_READING)
            if is_exempt:
                self._compare_noted()
            elif method:
                self.note(slots)
            if method in _MOVING:
                self.holder = None
            answers = self.backend.apply(slots, function)
            if name:
                value = function.keywords["value"]  # type: ignore[attr-defined]
                self._changes.add(Setting(name, tuple(sorted(set(slots))), value=value))
                self._may_have_state = None  # The value may be a variable.
                self._time_limit = None
            if is_exempt:
                self.note(self._lent)
        return answers

    def ask_first(self, function: Callable[[Any], Result]) -> Result:
        """Returns `function(environment)` for the first slot. A local one answers after `close`."""
        with self.lock:
            return self._backend.apply([0], function)[0]

    @property
    def vector_env(self) -> Any:
        """The Gymnasium `VectorEnv` that the batch was made of, or `None`."""
        return getattr(self._backend, "vector_env", None)

    def lend(self, slot: int) -> Any:
        """Returns an environment for the caller to keep, or a stand-in if it lives in a worker."""
        env = self.backend.environment(slot)
        if isinstance(env, attributes.RemoteMember):
            return attributes.RemoteMember(functools.partial(self.apply, slot))
        self._lent.add(slot)
        self.note([slot])
        return env

    def note(self, slots: Iterable[int]) -> None:
        """Lets what the caller goes on to change in these environments count as settings."""
        with self.lock:
            if not self._is_collecting and (new := sorted(set(slots) - self._noted.keys())):
                found = self.backend.apply(new, member_state.fingerprints)
                self._noted.update(zip(new, found, strict=True))

    def changes(self) -> Changes:
        """Returns all that has changed in the environments, as far as it can still be reached."""
        with self.lock, contextlib.suppress(WorkerDiedError, WorkerTimeoutError):
            self._compare_noted()
            self.note(self._lent)
            if self._may_have_state is None:
                self._may_have_state = any(self.apply(None, member_state.may_have_state))
            if self._may_have_state:
                self._changes.set_layers(self.apply(None, member_state.read))
        return self._changes

    def catch_up(self, changes: Changes) -> None:
        """Makes the same changes here."""
        with self.lock:
            self._compare_noted()
            self._changes.update(changes)
            self._time_limit = None
            # A run is also saved after its workers are lost, and the next call reports that.
            with contextlib.suppress(WorkerDiedError, WorkerTimeoutError):
                for slots, function in changes.calls(0, self.layout.n_slots):
                    self.backend.apply(slots, function)
                self.note(self._lent)
                if changes.settings:
                    self.follow_action_space(if_all_agree=True)

    def as_made(self) -> dict[str, Any]:
        """Returns the attributes from before the environments first moved, where they count."""
        with self.lock:
            if self._as_made is None:
                self._as_made = {} if self.description.says_all else as_made.note(self.backend)
            return self._as_made

    def _compare_noted(self) -> None:
        if self._as_made is None:
            self.as_made()
        if self._noted:
            before, self._noted = self._noted, {}
            self._changes.add_differences(self.backend, before)
            self._time_limit = None

    def max_steps(self, asked: int) -> int:
        """Returns where to truncate episodes: as asked, but a default lets time limits run out."""
        if not isinstance(asked, time_limits.Default):
            return asked
        with self.lock:
            self._compare_noted()
            if self._time_limit is None:
                self._time_limit = max(self.apply(None, time_limits.longest))
            self.note(self._lent)
            return max(int(asked), self._time_limit)

    @functools.cached_property
    def has_mask_method(self) -> bool:
        check = functools.partial(attributes.has_method, name=action_masks.METHOD)
        is_single = self.layout.agents is None and self.whole is None
        return is_single and any(self.apply(None, check))

    def texts(self) -> list[Texts]:
        """Returns the description in the form that a resumed run is compared with."""
        with self.lock:
            return self.description.texts(self.backend)

    def origin(self) -> Origin | None:
        """Returns the description in the form that `load_run` makes a batch from, if it has one."""
        with self.lock:
            return self.description.origin(self._backend)

    @contextlib.contextmanager
    def collecting(self, holder: object = None) -> Iterator[None]:
        """Gives a collection the batch to itself. Episodes stepped by hand are given up."""
        with self.lock:
            self._check_free()
            self._compare_noted()
            self._by_hand, self.holder, self._is_collecting = None, holder, True
            try:
                yield
            except action_spaces.ActionSpaceChangedError:
                self.follow_action_space()
                raise
            finally:
                self._is_collecting = False
            self.note(self._lent)

    def follow_action_space(self, *, if_all_agree: bool = False) -> None:
        """Takes the new action space that environments have, and gives up episodes in the old."""
        if not self.layout.members_declare_spaces:
            return
        with self.lock:
            found = self.apply(None, action_spaces.of_env)
            others = action_spaces.other_than(self.layout.action_space, found)
            if len(others) == 1 and not (
                if_all_agree and action_spaces.other_than(others[0], found)
            ):
                spaces.check_supported(others[0], "The action space")
                self._take_action_space(others[0])
                self._by_hand = self.holder = None

    def _take_action_space(self, space: spaces.Space) -> None:
        # A copy, since an environment may change its own in place.
        self.layout = dataclasses.replace(self.layout, action_space=copy.deepcopy(space))

    def remake(self) -> "Core | None":
        """Returns other environments made in the same way, or `None` if there can be none."""
        if not self.description.can_repeat:
            return None
        try:
            again = Core(self.description, self.seeds.root, self.on_nonfinite)
        except Exception:  # A simulator may allow no second copy.
            return None
        # A factory may hand out one object again and again. Closing that would close ours.
        ours, theirs = (getattr(each, "envs", ()) for each in (self._backend, again.backend))
        return None if _identities(ours) & _identities(theirs) else again

    def stepping_of(self, layer: object) -> Stepping:
        """Returns the episodes that this batch or wrapper has in progress."""
        stepping = self._find_stepping(layer)
        if stepping is None:
            raise ValueError(
                "This batch has no episodes in progress: call reset() before step(). "
                "A collection, or an error in an environment, also calls for a new reset()."
            )
        return stepping

    def reset_by_hand(
        self,
        layer: object,
        make_stepping: Callable[[], Stepping],
        asked: np.ndarray,
        seed: Any,
        options: dict[str, Any] | None,
    ) -> Tree:
        """Starts episodes in the `asked` slots, and returns their observations in that order."""
        with self.lock:
            stepping, order = self._find_stepping(layer), asked.argsort()
            seeds = self._reset_seeds(asked, seed)
            self.warn_if_ignored(seed)
            self._compare_noted()
            self.holder = None
            if stepping is None:
                stepping = make_stepping()
                self._by_hand = weakref.ref(layer), stepping
            with global_random.lent_to_environments():
                stepping.reset(asked[order], [seeds[index] for index in order], options)
            self._seeded[asked] = True
            self.note(self._lent)
            return trees.take(stepping.observations, asked)

    def advance_by_hand(
        self, layer: object, actions: Any, *, check_box_bounds: bool = True
    ) -> tuple[Transition, np.ndarray]:
        """Takes one step. Returns it, and its rewards from before any batch wrapper."""
        with self.lock:
            stepping = self.stepping_of(layer)
            self._compare_noted()
            return stepping.advance(actions, check_box_bounds)

    def warn_if_ignored(self, seed: Any) -> None:
        if not self.layout.takes_seeds and any(part is not None for part in np.ravel(seed)):
            warnings.warn(
                "This backend's environments are seeded once, by make_batch_env(seed=...). "
                "A later seed fixes the action noise, but not the resets.",
                UserWarning,
                stacklevel=2,
            )

    def _check_free(self) -> None:
        self.check_open()
        if self._is_collecting:
            raise RuntimeError(
                "This batch is in the middle of a collection, whose episodes would mix with these. "
                "Give the policy, wrapper or environment that asks a batch of its own."
            )

    def _find_stepping(self, layer: object) -> Stepping | None:
        self._check_free()
        if self._by_hand is None:
            return None
        owner, stepping = self._by_hand
        return stepping if owner() is layer and not stepping.is_broken else None

    def _reset_seeds(self, slots: np.ndarray, seed: Any) -> Sequence[int | None]:
        if isinstance(seed, list | np.ndarray):
            if len(seed) != len(slots):
                raise ValueError(
                    f"Got {len(seed)} seeds for {len(slots)} slots; give one for each."
                )
            given = [None if each is None else seeding.as_tuple(each)[0] for each in seed]
        elif seed is None:
            given = [None] * len(slots)
        else:
            return seeding.reset_seeds(seed, slots.tolist())
        if self._seeded[slots].all() or None not in given:
            return given
        fresh = seeding.reset_seeds(self.seeds.draw(), slots.tolist())
        return [
            new if old is None and not self._seeded[slot] else old
            for slot, old, new in zip(slots, given, fresh, strict=True)
        ]


def _identities(envs: Iterable[Any]) -> set[int]:
    return {id(getattr(env, "unwrapped", env)) for env in envs}
