"""`init_from`: a new run takes the weights, the critic and the statistics of an earlier one."""

import collections
import pathlib
import re
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf

from rollgrad._agents import agent as agents
from rollgrad._agents import fitted, parts, reading, statistics, whole
from rollgrad._agents.agent import Agent, Surroundings
from rollgrad._agents.by_hand import EnvInterface
from rollgrad._agents.matching import MisfitError
from rollgrad._batches import batch_state
from rollgrad._distributions import distributions
from rollgrad._files import array_files
from rollgrad._files.files import PathLike
from rollgrad._runs import policy_files, run_folder, run_state
from rollgrad._runs.blueprint import Blueprint
from rollgrad._runs.checkpoints import Checkpoint
from rollgrad._spaces import spaces
from rollgrad._support import global_random, state, trees
from rollgrad._support.trees import Arrays
from rollgrad._tensorflow import agreement
from rollgrad._tracing import variables
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.learners import value_networks
from rollgrad.wrappers import Normalize, stored_statistics

_N_ROWS = 8
_CURE = "Make the policy as that one was made, or train the one that load_policy gives."


class WarmStart:
    """An earlier policy, read whole before anything changes.

    Args:
        source: A run's folder or a policy's file. The `policy.keras` of a run stands for the run.
        resumed: The folder of the new run, if that is being resumed. Its own policy then takes the
            place of the source, which may be gone.

    Attributes:
        policy: As it was loaded.
        value_activation: That of its run's value network, if there is one.
    """

    def __init__(self, source: PathLike, resumed: PathLike | None = None) -> None:
        path = pathlib.Path(source).expanduser()
        if resumed is not None and (own := pathlib.Path(resumed, run_folder.POLICY)).exists():
            path = own
        if not path.exists():
            raise FileNotFoundError(f"init_from is {path}, which does not exist.")
        if path.is_dir():
            path = run_folder.policy_path(path, best=False, snapshot=None)
        self._path = path
        with global_random.left_as_found():
            self.policy = policy_files.read(self._path)
        self._blueprint = Blueprint.read(self._path) or Blueprint()
        self.value_activation: str | None = None
        self._of_learner: Arrays = {}
        self._statistics: Arrays = {}
        self._has_same_features = True
        if path.name != run_folder.POLICY:
            return
        run = path.parents[min(2, len(path.parents) - 1)]
        role = next((x for x, y in run_folder.find_roles(run).items() if y == path.parent), "")
        if (checkpoint := (run if role else path.parent) / run_folder.CHECKPOINT).exists():
            saved = Checkpoint.read(checkpoint)
            parts = run_state.parts_in(saved.state)
            self._of_learner = state.flatten(parts[role]["learner"]) if role in parts else {}
            if any(map(_names_a_critic, _groups_in(self._of_learner))):
                self.value_activation = saved.description.networks.of_role(role).value_activation
        if (stored := path.with_name(run_folder.STATISTICS)).exists():
            self._statistics = array_files.read(stored, "statistics", stored_statistics.VERSION)

    def give_surroundings(self, policy: Any, env: BatchEnv, spec: EnvSpec) -> None:
        """Loads its statistics into the batch. The policy takes on any wrapper that this lacks."""
        try:
            ours = self._surroundings(env, spec)
            agent, ends = Agent(self.policy, ours, is_whole=True), tuple(map(len, ours.sides))
            theirs = agents.surroundings_on(None, env, spec, probe=False)
            try:
                found = agent.matches(theirs.parts, spec)
            except MisfitError:  # The raw spaces tell best which of their parts is to blame.
                _check_spaces(ours.spaces_at((0, 0)), theirs.spaces_at((0, 0)))
                raise
            levels = tuple(each.n_applied for each in found)
            _check_spaces(ours.spaces_at(levels), (spec.observation_space, spec.action_space))
            behind_all = spec if levels == ends else EnvSpec(EnvInterface(*ours.spaces_at(ends)))
            self._check_acts_alike(policy, behind_all)
            statistics.give_for_training(agent, env, spec)
        except MisfitError as error:
            raise ValueError(f"{self._path} does not fit this batch. {error}") from None
        self._has_same_features = levels[0] == ends[0]
        if agents.outside(policy) or levels != ends:
            whole.attach(policy, ours).start = levels
        else:
            whole.remember(policy, agent.behind(env, spec, probe=False))

    def give_weights(self, policy: Any, value_network: Any, env: BatchEnv) -> None:
        """Also gives the batch the scale of the rewards that the value network has learned."""
        self._give_weights(policy)
        normalizers = [each for each in env.batch_wrappers if isinstance(each, Normalize)]
        if normalizers and self._statistics:
            normalizers[0].take_statistics(self._statistics, of_observations=False)
        groups = _groups_in(self._of_learner)
        groups.pop("variables/reference", None)  # A policy, whose shapes may happen to fit.
        critics = [each for name, each in groups.items() if _names_a_critic(name)]
        if value_network is None or not groups:
            return
        needed = [tuple(each.shape) for each in value_network.variables]
        fitting = [
            x for x in (*critics, *groups.values()) if [y.shape for y in x[: len(needed)]] == needed
        ]
        activations = {self.value_activation, value_networks.activation_of(value_network)} - {None}
        if fitting and self._has_same_features and len(activations) < 2:
            for variable, value in zip(value_network.variables, fitting[0], strict=False):
                variable.assign(value)
        elif critics:
            warnings.warn(
                f"The value network of {self._path.parent} has other inputs, another activation or "
                "other shapes than this run's, which therefore starts anew.",
                stacklevel=4,
            )

    def _check_acts_alike(self, policy: Any, spec: EnvSpec) -> None:
        """Raises unless the network would act as the earlier one does, once it had its weights."""
        with fitted.as_network(self.policy) as theirs, fitted.as_network(policy) as ours:
            if {*(theirs.inputs or ())} != {*(ours.inputs or ())}:
                raise ValueError(
                    f"The policy in {self._path} has the inputs {theirs.inputs or 'all'}, but this "
                    f"one has {ours.inputs or 'all'}. {_CURE}"
                )
            ours.prepare(spec)
            features = ours.features(spec, spaces.varied(spec.observation_space, _N_ROWS))
            with variables.restoring(_weights_of(policy)):
                self._give_weights(policy)
                dists = [x.step(features, None, x.first_state(features))[0] for x in (theirs, ours)]
                actions = distributions.choose(dists[0], False, seed=[0, 0])[0]
                expected, found = ([distributions.log_prob(each, actions)] for each in dists)
        if not agreement.are_close(expected, found, 1e-2):
            raise ValueError(
                f"With the weights of {self._path}, this policy acts otherwise than that one, as "
                f"with another activation or class. {_CURE}"
            )

    def _give_weights(self, policy: Any) -> None:
        ours, theirs = _weights_of(policy), _weights_of(self.policy)
        names, their_names = variables.names(ours, policy), variables.names(theirs, self.policy)
        for name, variable, other in zip(names, ours, theirs, strict=False):
            # One standard deviation can stand for one in each dimension.
            if np.size(other) != 1 and tuple(other.shape) != tuple(variable.shape):
                raise ValueError(
                    f"The policy's {name} has the shape {tuple(variable.shape)}, but that in "
                    f"{self._path} has {tuple(other.shape)}. {_CURE}"
                )
        if len(ours) != len(theirs):
            name = max(names, their_names, key=len)[min(len(ours), len(theirs))]
            raise ValueError(
                f"Only one of this policy and that in {self._path} has {name}. {_CURE}"
            )
        for variable, other in zip(ours, theirs, strict=True):
            values = np.resize(other.numpy(), variable.shape)
            variable.assign(tf.cast(values, variable.dtype))

    def _surroundings(self, env: BatchEnv, spec: EnvSpec) -> Surroundings:
        """Returns those of the file, or what stands for them in one of an earlier release."""
        agent, known = agents.of(self.policy), getattr(self.policy, "env_interface", None)
        if agent is not None and agent.surroundings.has_gym_parts:
            return agent.surroundings
        states = [each.state for each in self._blueprint.layers if each.normalizes]
        if not (states or agent or known) and any("observations" in x for x in self._statistics):
            states = [self._statistics]
        self._give_old_statistics(env, spec, states)
        if agent is not None:
            return agent.surroundings
        # It was trained behind the batch's wrappers, but for any further normalisers.
        held = [
            x for x in reading.read(env, spec, probe=False) if x.kind == parts.BATCH and x.stage
        ]
        surplus = [each for each in held if each.normalizes][len(states) :]
        own = tuple(each for each in held if states and each not in surplus)
        sides = (known or spec).observation_space, (known or spec).action_space
        return Surroundings(*sides, own, has_gym_parts=False)

    def _give_old_statistics(self, env: BatchEnv, spec: EnvSpec, states: Sequence[Arrays]) -> None:
        """Such a file leaves those to the batch."""
        present = [each for each in reading.read(env, spec, probe=False) if each.normalizes]
        normalizers = [env.batch_wrappers[::-1][x.place] for x in present if x.kind == parts.BATCH]
        of_gym = self._blueprint.environments.get("statistics", {})
        lacks_gym = len(normalizers) == len(present) and any("obs_rms" in x for x in of_gym)
        if lacks_gym or len(normalizers) < len(states):
            name = "gym.wrappers.NormalizeObservation" if lacks_gym else "wrappers.Normalize"
            raise MisfitError(f"Its file does not hold its normaliser, so the batch needs {name}.")
        batch_state.write_statistics(env.batch_core, of_gym)
        for normalizer, stored in zip(normalizers, states, strict=False):
            normalizer.take_statistics(stored)


def _weights_of(policy: Any) -> list[Any]:
    return list(getattr(policy, "weights", None) or getattr(policy, "variables", ()))


def _check_spaces(needed: Sequence[Any], given: Sequence[Any]) -> None:
    """Raises for the first part of the observations or the actions that has another form."""
    for noun, *both in zip(("observation", "action"), needed, given, strict=True):
        theirs, ours = (dict(trees.named_leaves(spaces.as_tree(each), noun)) for each in both)
        for name in {**theirs, **ours} if theirs and ours else ():
            if parts.form_of(theirs.get(name)) != parts.form_of(ours.get(name)):
                raise MisfitError(
                    f"Its {name} is {_text_of(theirs.get(name))}, but here that is "
                    f"{_text_of(ours.get(name))}. A task may differ in all but its shapes."
                )


def _text_of(leaf: Any) -> str:
    if isinstance(leaf, gym.spaces.Box):
        return f"{leaf.dtype} of the shape {leaf.shape}"
    return "missing" if leaf is None else str(leaf)


def _names_a_critic(path: str) -> bool:
    return "critic" in path or "value_network" in path


def _groups_in(arrays: Arrays) -> dict[str, list[np.ndarray]]:
    """Returns each holder's variables in their order, from paths such as `_critic.3`."""
    groups: dict[str, dict[int, np.ndarray]] = collections.defaultdict(dict)
    for path, array in arrays.items():
        if match := re.fullmatch(r"(.+)[./](\d+)", path):
            groups[match[1]][int(match[2])] = array
    return {name: [each[place] for place in sorted(each)] for name, each in groups.items()}
