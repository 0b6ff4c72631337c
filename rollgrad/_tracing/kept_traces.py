"""The trace that is kept for each policy, and when it is made again."""

import collections
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import cachetools
import keras

from rollgrad._spaces import spaces
from rollgrad._support import forks
from rollgrad._support.errors import one_line
from rollgrad._tracing import fingerprints
from rollgrad._tracing.tracing import Arguments, Trace
from rollgrad.env_spec import EnvSpec

N_MADE_UP_ROWS = 5
_MANY_TRACES = 4
_MOST_HELD = 8
_MOST_SHARED = 16


class KeptTrace:
    """What lasts as long as a policy does. Each method takes a `PolicyView` of that policy.

    Attributes:
        lock: Is held while the trace is compared or replaced.
        trace: `None` for a policy that must run eagerly.
        has_changed_unseen: The policy has once changed in a way that its attributes did not show.
        checked_for: A weak reference to the latest record that the trace was held to.
        checked_spec: The latest spec that the policy was found to fit.
        checked_kind: All that counts of that spec.
        own_spec: The latest such spec that has conversions of its own.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.trace: Trace | None = None
        self.has_changed_unseen = False
        self.checked_for: Callable[[], Any] = lambda: None
        self.checked_spec: Any = None
        self.checked_kind: Any = None
        self.own_spec: Any = None
        self._marks: list[Any] | None = None
        self._changes_itself = True  # Until a run of it leaves its marks as they were.
        self._n_changes_in_a_row = 0
        self._warned: set[str] = set()

    def forget_attributes(self) -> None:
        """Makes the next `follow_attributes` trace the policy again."""
        self._marks = None

    def follow_attributes(self, view: Any, spec: EnvSpec) -> bool:
        """Traces the policy again if an attribute has changed, and says whether one had."""
        if self._marks == fingerprints.take(view.policy):
            return False
        made_up = view.features(spec, spaces.varied(spec.observation_space, N_MADE_UP_ROWS))
        self._trace_again(view, (made_up, None))
        return True

    def hold_to_policy(self, view: Any, arguments: Arguments, *, gradient: bool) -> None:
        """Runs the policy eagerly on these rows, and traces it again if the trace differs."""
        assert self.trace is not None
        forks.TENSORFLOW.check()
        if not self.trace.agrees_with(view, arguments, gradient=gradient):
            self.look_again(view)
            return
        self._n_changes_in_a_row = 0
        if self._changes_itself:
            before, self._marks = self._marks, fingerprints.take(view.policy)
            self._changes_itself = self._marks != before

    def look_again(self, view: Any) -> None:
        """Traces the policy again. If nothing has changed, `trace` stays the same object."""
        before = self.trace
        assert before is not None
        self._trace_again(view, before.probe_arguments)
        if self.trace is not None and self.trace.is_same_as(before):
            self.trace = before
        else:
            self.has_changed_unseen = True

    def give_up(self, view: Any, cause: str) -> None:
        """Lets the policy run eagerly, until one of its attributes changes."""
        self.trace = None
        self.warn_once(f"The {view.name} cannot be traced, so it runs eagerly and slowly: {cause}")

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _trace_again(self, view: Any, arguments: Arguments) -> None:
        forks.TENSORFLOW.check()
        before, self._marks, features = self.trace, None, arguments[0]

        def run() -> None:
            view.step(features, None, view.first_state(features))

        if before is not None:
            run()  # A new layer is built here, outside any scope.
        try:
            with keras.StatelessScope():  # It hides the caller's.
                self.trace = Trace(view, arguments)
        except Exception as error:
            run()  # A fault that is not of the tracing shows here.
            self.give_up(view, one_line(str(error)))
        else:
            self._inherit(view, self.trace, before)
        self._marks, self._changes_itself = fingerprints.take(view.policy), True

    def _inherit(self, view: Any, trace: Trace, before: Trace | None) -> None:
        """Gives a new trace what was derived from an earlier one that computes the same."""
        if view.capabilities.is_pure:
            key = type(view.policy), view.capabilities.choice_dtype, trace.digest
            with _sharing:
                trace.cache = _shared.setdefault(key, trace.cache)
        elif before is not None and before.digest == trace.digest:
            trace.cache = before.cache
        elif before is not None:
            self._n_changes_in_a_row += 1
            if self._n_changes_in_a_row == _MANY_TRACES:
                self.warn_once(
                    f"The {view.name} reads a Python value that changes between collections, so "
                    "it is traced again for each, which is slow. Hold the value in a variable: "
                    "self.add_weight(..., trainable=False), and assign to it."
                )


# By the policy's id, and dropped with the policy: not every `tf.Module` can be hashed.
_kept: dict[int, KeptTrace] = {}
# The latest policies that allow no weak reference, and so must be held for their ids to last.
_held: collections.deque[Any] = collections.deque()
# What was derived from the latest pure traces, for other policies that differ only in their values.
_shared = cachetools.LRUCache[Any, dict[Hashable, Any]](_MOST_SHARED)
_sharing = threading.Lock()


def of(policy: Any) -> KeptTrace:
    key = id(policy)
    if key not in _kept:
        try:
            weakref.finalize(policy, _kept.pop, key, None)
        except TypeError:
            _held.append(policy)
            if len(_held) > _MOST_HELD:
                del _kept[id(_held.popleft())]
        _kept[key] = KeptTrace()
    return _kept[key]
