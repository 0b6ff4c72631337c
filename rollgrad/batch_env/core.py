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

from rollgrad._core import action_masks, checks, global_random, seeding, spaces, trees
from rollgrad._core.seeding import Seed
from rollgrad._core.trees import Tree
from rollgrad.batch_env import action_spaces, task
from rollgrad.batch_env.backends import attributes
from rollgrad.batch_env.backends.protocol import Backend, Result
from rollgrad.batch_env.origin import Origin
from rollgrad.batch_env.stepping import Stepping, Transition

Indices = int | Iterable[int] | None

NONFINITE_MODES = ("raise", "warn", "ignore")
_MOST_DESCRIBED = 64


class Core:
    """The way to a batch's environments, for collections and adapters too.

    Attributes:
        layout: Of the environments, before any batch wrapper.
        seeds: For the resets and collections that name none.
        on_nonfinite: What a NaN or an infinity from an environment leads to.
        recipe: Makes another backend like this one; `None` if the environments were given.
        origin: How the environments were made, if `make_batch_env`'s arguments tell it.
        request: The arguments that they were made from, if they all have the same.
        settings: The latest `set_attr` for each name and slots.
        flag_names: The entries of last infos that have been seen to be true or false.
        lock: Held by whatever uses the environments, so that threads take turns.
        holder: Stands for the segments whose episodes are open, until anything else moves them.
    """

    def __init__(
        self,
        make_backend: Callable[[], Backend],
        seed: Seed | None,
        on_nonfinite: str,
        *,
        can_remake: bool = False,
    ) -> None:
        checks.check_choice("on_nonfinite", on_nonfinite, NONFINITE_MODES)
        self.seeds, self.on_nonfinite = seeding.SeedStream(seed), on_nonfinite
        with global_random.lent_to_environments():
            self._backend = make_backend()
        self.recipe = make_backend if can_remake else None
        self.origin: Origin | None = None
        self.request: task.Request | None = None
        self.settings: dict[tuple[str, tuple[int, ...]], Callable[[Any], Any]] = {}
        self.flag_names: set[str] = set()
        self.lock = threading.RLock()
        self.holder: object = None
        self._is_closed = self._is_collecting = False
        self.layout = self._backend.layout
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

    def check_open(self) -> None:
        if self._is_closed:
            raise ValueError("This batch is closed, or has been joined into another.")

    def check_has_raw_rewards(self) -> None:
        """Is for whatever reports returns."""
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
            if attributes.moves_episodes(function):
                self.holder = None
            answers = self.backend.apply(slots, function)
            if name := attributes.name_set_by(function):
                self.settings.pop((name, tuple(slots)), None)
                self.settings[name, tuple(slots)] = function
        return answers

    @functools.cached_property
    def has_mask_method(self) -> bool:
        check = functools.partial(attributes.has_method, name=action_masks.METHOD)
        return self.layout.world_size == 1 and any(self.apply(None, check))

    @functools.cached_property
    def descriptions(self) -> list[task.Description]:
        """One for each kind of environment among the slots, as they were when first asked."""
        requested = {} if self.request is None else task.of_request(self.request)
        n_slots = 1 if self.request else self.layout.n_slots
        slots = np.unique(np.linspace(0, n_slots - 1, min(n_slots, _MOST_DESCRIBED), dtype=int))
        found = self.apply(slots, functools.partial(task.of_environment, requested=requested))
        return [each for index, each in enumerate(found) if each not in found[:index]]

    @contextlib.contextmanager
    def collecting(self, holder: object = None) -> Iterator[None]:
        """Gives a collection the batch to itself. Episodes stepped by hand are given up."""
        with self.lock:
            self._check_free()
            self._by_hand, self.holder, self._is_collecting = None, holder, True
            try:
                yield
            except action_spaces.ActionSpaceChangedError:
                self.follow_action_space()
                raise
            finally:
                self._is_collecting = False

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
        if self.recipe is None:
            return None
        try:
            again = Core(self.recipe, self.seeds.root, self.on_nonfinite, can_remake=True)
        except Exception:  # A simulator may allow no second copy.
            return None
        # A factory may hand out one object again and again. Closing that would close ours.
        ours, theirs = (getattr(each.backend, "envs", ()) for each in (self, again))
        return None if _identities(ours) & _identities(theirs) else again

    def take_settings_of(self, other: "Core") -> None:
        """Repeats here what `set_attr` has set there."""
        for (_, slots), function in other.settings.items():
            self.apply(slots, function)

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
            self.holder = None
            if stepping is None:
                stepping = make_stepping()
                self._by_hand = weakref.ref(layer), stepping
            with global_random.lent_to_environments():
                stepping.reset(asked[order], [seeds[index] for index in order], options)
            self._seeded[asked] = True
            return trees.take(stepping.observations, asked)

    def advance_by_hand(
        self, layer: object, actions: Any, *, check_box_bounds: bool = True
    ) -> tuple[Transition, np.ndarray]:
        """Also returns the rewards from before any batch wrapper."""
        with self.lock:
            return self.stepping_of(layer).advance(actions, check_box_bounds)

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
