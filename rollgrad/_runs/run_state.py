"""A run's state: one tree of arrays, with all that decides how the run goes on.

| branch | holds |
|---|---|
| `policy` | its variables by their place, and its `dials` |
| `learner` | its `own` state, and its `dials` |
| `env` | what `batch_state.of` gives |
| `open_episodes` | what `Collector.get_state` gives |
| `random` | Python's and NumPy's global generators, which serve the user's code |
| `opponents` | in self-play, the snapshots' weights |
| `roles` | for each that is trained: its `policy`, `learner`, `opponents` and own `wrappers` |

The trainer's own random streams need none: each is seeded by the iteration's number.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._batches import batch_state
from rollgrad._runs.run_dials import Dials, Values
from rollgrad._support import checks, global_random, state
from rollgrad._support.errors import WorkerError
from rollgrad._support.state import State
from rollgrad._tensorflow import graphs, optimizers
from rollgrad._tracing import variables as variable_utils
from rollgrad.trajectory_collector import Collector

# What JSON, and the code that takes its values, raise at those of the wrong kind.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
_ROLES = "roles"


class LiveRun:
    """The objects that training changes.

    Attributes:
        env: The batch.
        parts: For each role that is trained; or for the one policy, under the empty name.
        dials: Those of each part's policy and learner, as `dials_in` names them.
    """

    def __init__(self, collector: Collector, parts: Mapping[str, "LivePart"]) -> None:
        self._collector, self.env, self.parts = collector, collector.env, parts
        self.dials = {
            name_of(role, owner): dials
            for role, part in parts.items()
            for owner, dials in part.dials.items()
        }

    def get_state(self) -> State:
        parts = {role: part.get_state() for role, part in self.parts.items()}
        return parts.get("", {_ROLES: parts}) | {
            "env": batch_state.of(self.env),
            "open_episodes": self._collector.get_state(),
            "random": state.as_leaf(global_random.get_state()),
        }

    def go_back_to(self, tree: State) -> None:
        """Puts back an earlier state of this run. Variables that were made since then stay."""
        for role, own in parts_in(tree).items():
            self.parts[role].go_back_to(own)
        with contextlib.suppress(WorkerError):  # A run is also saved after its workers are lost.
            self._set_episodes(tree)
        global_random.set_state(state.from_leaf(tree["random"]))

    def resume(self, tree: State, rehearse: Callable[[], None]) -> None:
        """Puts in a stored state, or else says what is wrong with it and changes no weight.

        Args:
            tree: From a file, and so not to be trusted.
            rehearse: Has the learners take an update, in which they may make variables.
        """
        present, stored = self.get_state(), parts_in(tree)
        try:
            _check_generators(tree["random"])
            if sum(part.prepare_for(stored[role]) for role, part in self.parts.items()):
                rehearse()
            for role, part in self.parts.items():
                part.set_learner(stored[role]["learner"].get("own", {}))
            if name := self.spoilt_variable(tree, present):
                raise ValueError(f"It holds a NaN or an infinity in {name}.")
            self._set_episodes(tree)
            for role, part in self.parts.items():
                part.set_surroundings(stored[role])
        except MALFORMED:
            for role, own in parts_in(present).items():
                self.parts[role].set_dials(own)
                with contextlib.suppress(ValueError):  # A rehearsal may have made more variables.
                    self.parts[role].set_learner(own["learner"]["own"])
            raise
        for role, part in self.parts.items():
            part.set_weights(stored[role])
        global_random.set_state(state.from_leaf(tree["random"]))

    def spoilt_variable(self, tree: State, before: State) -> str | None:
        """Names a variable that has a NaN or an infinity where it had none. Logits may be -inf."""
        for role, part in self.parts.items():
            if name := part.spoilt_variable(parts_in(tree)[role], parts_in(before)[role]):
                return name_of(role, name)
        return None

    def _set_episodes(self, tree: State) -> None:
        self._collector.set_state(tree["open_episodes"])
        batch_state.restore(self.env, tree["env"])  # Last, since a monitor cuts its files.


class LivePart:
    """One policy and its learner. Each method takes their own part of the tree.

    Args:
        policy: The policy.
        learner: The learner.
        wrappers: A role's own.
        opponents: In self-play, what keeps them.

    Attributes:
        learner: The learner.
        policy_variables: All of the policy's, frozen ones too, by their place.
        dials: Those of the `policy` and of the `learner`.
    """

    def __init__(self, policy: Any, learner: Any, wrappers: Sequence[Any], opponents: Any) -> None:
        self.learner, self._wrappers, self._opponents = learner, wrappers, opponents
        _check_declared(getattr(learner, "variables", ()))
        held = getattr(policy, "variables", variable_utils.trainable(policy))
        self.policy_variables = {str(place): each for place, each in enumerate(held)}
        self._reader = graphs.Reader()
        self.dials = {
            "policy": Dials.of_policy(policy, self.policy_variables),
            "learner": Dials.of_learner(learner, policy, self.learner_variables),
        }

    def learner_variables(self) -> dict[str, Any]:
        found = state.variables_of(self.learner, without=self.policy_variables.values())
        retired = set(map(id, optimizers.retired()))
        return {path: each for path, each in found.items() if id(each) not in retired}

    def get_state(self) -> State:
        held = {"policy": self.policy_variables, "learner": self.learner_variables()}
        dials = {owner: state.as_leaf(each.read(held[owner])) for owner, each in self.dials.items()}
        every = [variable_utils.as_tf(x) for group in held.values() for x in group.values()]
        values = map(np.array, self._reader(every))
        weights, variables = ({path: next(values) for path in group} for group in held.values())
        has_own = state.has_own(self.learner)
        own = state.of(self.learner) if has_own else state.default_of(self.learner, variables)
        tree: State = {
            "policy": weights | {"dials": dials["policy"]},
            "learner": {"own": own, "dials": dials["learner"]},
        }
        if self._wrappers:
            tree["wrappers"] = {str(depth): state.of(x) for depth, x in enumerate(self._wrappers)}
        return tree | ({"opponents": state.of(self._opponents)} if self._opponents else {})

    def go_back_to(self, tree: State) -> None:
        self.set_dials(tree)
        own = tree["learner"]["own"]
        if not state.has_own(self.learner):
            earlier, present = own.get("variables", {}), self.learner_variables()
            values = {x: earlier[x] if x in earlier else present[x].numpy() for x in present}
            own = own | {"variables": {path: np.asarray(each) for path, each in values.items()}}
        self.set_learner(own)
        self.set_weights(tree)
        self.set_surroundings(tree)

    def prepare_for(self, tree: State) -> bool:
        """Checks its weights and takes its dials. Says whether the learner lacks variables."""
        self._check_weights(tree["policy"])
        self.set_dials(tree)  # First, since an optimiser's state follows what is trainable.
        return bool(self._of_learner_in(tree).keys() - self.learner_variables().keys())

    def set_surroundings(self, tree: State) -> None:
        for depth, wrapper in enumerate(self._wrappers):
            state.restore(wrapper, tree.get("wrappers", {}).get(str(depth), {}))
        if self._opponents:
            state.restore(self._opponents, tree.get("opponents"))

    def spoilt_variable(self, tree: State, before: State) -> str | None:
        earlier = self._variables_in(before)
        for name, values in self._variables_in(tree).items():
            if not checks.all_finite(values):
                old = earlier.get(name)
                is_new = old is None or old.shape != values.shape or values != old
                if (~np.isfinite(values) & is_new).any():
                    owner, _, path = name.partition("/")
                    held = self.policy_variables if owner == "policy" else self.learner_variables()
                    return f"{name} ({held[path].name})"
        return None

    def _variables_in(self, tree: State) -> dict[str, np.ndarray]:
        found = {f"policy/{place}": tree["policy"][place] for place in self.policy_variables}
        return found | {f"learner/{path}": x for path, x in self._of_learner_in(tree).items()}

    def _of_learner_in(self, tree: State) -> dict[str, np.ndarray]:
        """Returns the values of the learner's variables; none if it has a state of its own."""
        own = {} if state.has_own(self.learner) else tree["learner"].get("own", {})
        return own.get("variables", {})

    def set_learner(self, own: State) -> None:
        self.learner_variables()  # Looking at an optimiser may rebuild it.
        others = [*self.policy_variables.values(), *optimizers.retired()]
        state.restore(self.learner, own, without=others)

    def set_dials(self, tree: State) -> None:
        for owner, values in dials_in(tree).items():
            self.dials[owner].write(values)

    def set_weights(self, tree: State) -> None:
        for place, variable in self.policy_variables.items():
            variable.assign(tree["policy"][place])

    def _check_weights(self, stored: Mapping[str, np.ndarray]) -> None:
        def outline(array: Any) -> str:
            is_text = isinstance(array, np.ndarray) and array.dtype.kind in "SUMm"
            found = "not numbers" if is_text else f"of shape {tuple(getattr(array, 'shape', ()))}"
            return "missing" if array is None else found

        for place in sorted((stored.keys() | self.policy_variables.keys()) - {"dials"}):
            found, needed = (outline(each.get(place)) for each in (stored, self.policy_variables))
            if found != needed and not (place in stored and "None" in needed):  # An open axis.
                raise ValueError(f"Its policy/{place} is {found}, but this run's is {needed}.")


def parts_in(tree: State) -> dict[str, State]:
    """Returns the tree of each role; or that of the one policy, under the empty name."""
    return tree.get(_ROLES, {"": tree})


def name_of(role: str, name: str) -> str:
    """Returns the name of a role's own dials, column or variable."""
    return f"{role}/{name}" if role else name


def dials_in(tree: State) -> dict[str, Values]:
    """Returns those of each `policy` and each `learner`, by `name_of`."""
    return {
        name_of(role, owner): dict(state.from_leaf(own[owner]["dials"]))
        for role, own in parts_in(tree).items()
        for owner in ("policy", "learner")
    }


def _check_generators(leaf: np.ndarray) -> None:
    try:
        with global_random.left_as_found():
            global_random.set_state(state.from_leaf(leaf))
    except MALFORMED as error:
        raise ValueError(f"Its random state is unreadable ({error}).") from None


def _check_declared(declared: Any) -> None:
    if not isinstance(declared, Sequence) or not all(map(state.is_variable, declared)):
        raise TypeError(
            "A learner's variables must be a list of the variables that a checkpoint must hold, "
            f"besides those among its attributes; got {declared!r}."
        )
