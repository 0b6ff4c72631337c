"""The policies of a run: which are trained, by which learner, and against whom."""

import functools
import pathlib
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from rollgrad._runs import learner_choice, run_folder
from rollgrad._runs.options import Options
from rollgrad._support.errors import naming_role
from rollgrad._tracing import protocols
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import fitting_spec
from rollgrad.policies import FrozenPolicy
from rollgrad.training._policy_writer import PolicyWriter
from rollgrad.training._self_play import SelfPlay
from rollgrad.training._trainee import Trainee
from rollgrad.trajectory_collector import roles_in

# The name of the one policy of a run without roles.
SINGLE = ""


class LearnerPlan:
    """How each policy that is trained gets its learner. It checks the options at once.

    Attributes:
        makers: By the name of each, a function from the policy to its learner.
    """

    def __init__(self, policy: Any, learner: Any, given: Mapping[str, Any], taken: Any) -> None:
        firsts = firsts_of(policy)
        if not isinstance(learner, Mapping):
            names = [SINGLE] if SINGLE in firsts else [x for x in firsts if _can_learn(firsts[x])]
            if len(names) > 1 and not isinstance(learner, type | str | None):
                raise ValueError("Each role needs a learner of its own: pass learner={role: ...}.")
            learner = dict.fromkeys(names, learner)
        elif unknown := [name for name in learner if name not in firsts]:
            raise ValueError(f"There is a learner for {unknown[0]!r}, but no policy of that name.")
        if not learner:
            raise ValueError("No role has a policy to train. Give one weights, and a learner.")
        if len(learner) > 1 and (shared := _objects_among(given)):
            raise ValueError(
                f"All roles would share this {shared[0]}. Make a learner for each role with its "
                "own, and pass learner={role: ...}."
            )
        self.makers = {}
        for name in (name for name in firsts if name in learner):
            for other in (x for x in firsts if x != name and firsts[x] is firsts[name]):
                raise ValueError(
                    f"{name!r} and {other!r} have the same policy. To share it, make them one role "
                    "with make_batch_env(..., roles=); else give each its own."
                )
            with naming_role(name):
                self.makers[name] = _maker(learner[name], firsts[name], given, taken)


class RunTeam:
    """Makes the trainees. A single policy is the case of one, whose name is `SINGLE`.

    Attributes:
        trainees: By name, in the order of the roles. The first leads: its return is the run's.
        counts_worlds: Whether the collector gets a dict of policies.
    """

    def __init__(
        self,
        env: BatchEnv,
        policy: Any,
        spec: Any,
        plan: LearnerPlan,
        options: Options,
        resumed: pathlib.Path | None,
    ) -> None:
        self._given, self._has_roles = policy, isinstance(policy, Mapping)
        self.counts_worlds = self._has_roles or options.self_play
        if options.self_play and not self._has_roles and len(env.roles) != 1:
            raise ValueError(
                "self_play needs a PettingZoo environment; and where that has several roles, a "
                "dict with a policy for each."
            )
        roles = roles_in(env, policy) if self._has_roles else {}
        self._views = {name: env.of_role(role) for name, role in roles.items()} or {SINGLE: env}
        self._keys = {name: name or next(iter(env.roles), SINGLE) for name in self._views}
        self._specs = {x: spec.get(x) if isinstance(spec, Mapping) else spec for x in self._views}
        self.trainees: dict[str, Trainee] = {}
        for name in (name for name in self._views if name in plan.makers):
            view, folder = self._views[name], functools.partial(run_folder.of_role, role=name)
            if any(each.env is view for each in self.trainees.values()) and view.batch_wrappers:
                raise ValueError(
                    f"{name!r} would share its batch wrappers with another policy that is trained. "
                    "Give it a role of its own, with make_batch_env(..., roles=)."
                )
            with naming_role(name, tf.errors.InvalidArgumentError):
                self.trainees[name] = trainee = Trainee(
                    view,
                    firsts_of(policy)[name],
                    self._specs[name],
                    plan.makers[name],
                    options.init_from and str(run_folder.source_of(options.init_from, name)),
                    resumed and folder(resumed),
                )
            trainee.self_play = SelfPlay(trainee.policy) if options.self_play else None
            self._specs[name] = trainee.spec

    def for_collector(self) -> dict[str, Any]:
        """Returns the collector's arguments that differ by role."""
        pools = self._by_name(self._given)
        for name, each in self.trainees.items():
            if each.self_play is not None:
                own = pools[name] if isinstance(pools[name], list | tuple) else [pools[name]]
                pools[name] = [*each.self_play.pool, *own[1:]]
        infos = {name: getattr(x.learner, "step_infos", ()) for name, x in self.trainees.items()}
        found = {"policy": pools, "env_spec": self._specs, "step_infos": infos}
        if not self.counts_worlds:
            return {name: each[SINGLE] for name, each in found.items()} | {"learn": True}
        keyed = {name: {self._keys[x]: each[x] for x in each} for name, each in found.items()}
        return keyed | {"learn": [self._keys[name] for name in self.trainees]}

    def for_evaluation(self) -> dict[str, Any]:
        """Returns those of `evaluate_policy`, which meets no snapshots."""
        specs = self._specs if self._has_roles else self._specs[SINGLE]
        return {"policy": self._given, "env_spec": specs}

    def of_collection(self, results: Any) -> dict[str, Any]:
        """Returns, by name, the results of the trainees that have any."""
        if not self.counts_worlds:
            return {SINGLE: results}
        return {x: results[self._keys[x]] for x in self.trainees if self._keys[x] in results}

    def of_evaluation(self, results: Any) -> dict[str, Any]:
        return {x: each for x, each in self._by_name(results).items() if x in self.trainees}

    def as_given(self, by_name: Mapping[str, Any]) -> Any:
        """Returns a dict for roles, and otherwise its one value."""
        return dict(by_name) if self._has_roles else by_name[SINGLE]

    def writers(self, max_steps: int | None) -> list[PolicyWriter]:
        """Returns one for each policy. Those that stay fixed are saved too."""
        found = []
        for name, policy in firsts_of(self._given).items():
            view, trainee = self._views[name], self.trainees.get(name)
            spec = trainee.spec if trainee else fitting_spec(view, self._specs[name])
            reference = trainee.reference.file if trainee else None
            found.append(PolicyWriter(name, policy, view, spec, max_steps, reference))
        return found

    def _by_name(self, value: Any) -> dict[str, Any]:
        return dict(value) if self._has_roles else {SINGLE: value}


def firsts_of(policy: Any) -> dict[str, Any]:
    """Returns, by name, each policy or the first of each pool."""
    if not isinstance(policy, Mapping):
        return {SINGLE: policy}
    return {k: x[0] if isinstance(x, list | tuple) and x else x for k, x in policy.items()}


def _can_learn(policy: Any) -> bool:
    if isinstance(policy, FrozenPolicy | list | tuple):
        return False
    is_unbuilt = getattr(policy, "built", True) is False and getattr(policy, "layers", None)
    has_weights = bool(getattr(policy, "trainable_variables", None) or is_unbuilt)
    return has_weights and protocols.capabilities_of(policy).has_dist


def _maker(learner: Any, policy: Any, given: Mapping[str, Any], taken: Any) -> Any:
    if not isinstance(learner, type | str | None):
        learner_choice.check_ready_made(learner, policy, given)
        return lambda _: learner
    chosen = learner_choice.find(given.get("algorithm"), learner)
    chosen.check_names(taken)
    chosen.check(given)
    return functools.partial(chosen.make, given=given)


def _objects_among(given: Mapping[str, Any]) -> list[str]:
    """Names the options that hold weights."""
    return [
        name for name, value in given.items() if hasattr(value, "variables") and name != "reference"
    ]
