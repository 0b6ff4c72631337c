"""`policy.keras`: a policy that takes raw observations."""

import contextlib
import inspect
import json
import math
import pathlib
import tempfile
import textwrap
import warnings
import zipfile
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollgrad._agents import agent as agents
from rollgrad._agents import statistics, whole
from rollgrad._agents.agent import Surroundings
from rollgrad._agents.matching import MisfitError
from rollgrad._files import array_files, files
from rollgrad._files.files import PathLike
from rollgrad._runs.blueprint import Blueprint
from rollgrad._support import global_random
from rollgrad._tracing import kept_traces, variables
from rollgrad._tracing.protocols import PolicyLike
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec, fitting_spec
from rollgrad.policies import image_network, own_classes
from rollgrad.policies.base import FORMAT_VERSION, Policy
from rollgrad.wrappers import Normalize

# What a damaged archive, or a config of the wrong form, leads to.
_MALFORMED = (*array_files.DAMAGE, LookupError, TypeError, AttributeError, OverflowError)
_UNSTORED_WEIGHTS = 2**20  # Room for those that Keras does not save, such as LoRA's.
# Holds the agent of a Keras model whose build config lacks it, as that of no `Policy` has.
_AGENT_MEMBER = "agent.json"


def save_policy(
    policy: keras.Model,
    path: PathLike,
    env: BatchEnv,
    env_spec: EnvSpec | None = None,
    *,
    part_of_env: Sequence[str] = (),
) -> None:
    """Writes a `.keras` file of a policy, with what `env`'s wrappers and its spec now do.

    If a wrapper that no file can hold changes the shape or the kind of what it gets, the file
    takes that wrapper's output, and a warning says so. Any other such wrapper is an error.

    Args:
        policy: A Keras policy. It is not changed.
        path: Ends in `.keras`.
        env: The batch that the policy acts on.
        env_spec: The spec that it acts through; by default the latest of its own, or a plain one.
        part_of_env: Wrappers, by their classes' names, that whoever uses the file will apply. It
            then holds only those outside them.
    """
    if not str(path).endswith(".keras"):
        raise ValueError(f"A policy's file name must end in .keras, got {path}.")
    if not isinstance(policy, keras.Model):
        raise TypeError(f"A .keras file needs a Keras policy, got {policy!r}. Use export_policy.")
    spec = spec_of(policy, env, env_spec)
    surroundings = agents.surroundings_on(policy, env, spec).declaring(part_of_env)
    check_takes_raw(Surroundings.from_config(surroundings.to_config()))
    write(policy, path, env, surroundings, Blueprint.of(env, spec))


def spec_of(policy: PolicyLike, env: BatchEnv, given: EnvSpec | None) -> EnvSpec:
    """Returns the given spec; or else any of the user's own that the policy has acted through."""
    if isinstance(policy, dict):
        raise TypeError("Each role has a file of its own: pass team[role] and env.of_role(role).")
    agent, own = agents.of(policy), kept_traces.of(policy).own_spec
    if given is None and own is not None and not (agent and agent.is_whole):
        fits = (own.observation_space, own.action_space) == (
            env.observation_space,
            env.action_space,
        )
        given = own if fits else None
    return fitting_spec(env, given)


def check_takes_raw(surroundings: Surroundings) -> tuple[int, ...]:
    """Returns the levels at which a file begins. It warns unless that is the raw environment."""
    try:
        levels = surroundings.raw_levels()
    except MisfitError as error:
        raise ValueError(f"{error} No file is written.") from None
    if text := surroundings.left_out():
        warnings.warn(f"The file {text}, since it cannot hold that wrapper.", stacklevel=3)
    return levels


def write(
    policy: keras.Model,
    path: PathLike,
    env: BatchEnv,
    surroundings: Surroundings,
    blueprint: Blueprint,
) -> Blueprint:
    """Saves the policy with all that it needs of `env`, and returns what `load_run` needs."""
    blueprint = blueprint.with_state_of(env)
    with files.atomic_path(path) as partial, whole.saving(policy, surroundings):
        policy.save(partial)
        blueprint.add_to(partial)
        if whole.KEY not in (policy.get_build_config() or {}):
            with zipfile.ZipFile(partial, "a") as archive:
                archive.writestr(_AGENT_MEMBER, json.dumps(whole.config_of(policy)))
    return blueprint


def check_can_be_read_back(policy: keras.Model) -> None:
    """Saves and loads a policy, so that a run does not find out at its end that it cannot."""
    with tempfile.TemporaryDirectory() as folder, global_random.left_as_found():
        path = pathlib.Path(folder, "policy.keras")
        functions = _own_functions(policy)
        try:
            policy.save(path)
            read(path, functions)
        except (NotImplementedError, *_MALFORMED) as error:
            cause = textwrap.shorten(str(error).rpartition("another kind: ")[2], 300)
            raise ValueError(
                f"The policy could not be loaded again once saved: {cause.replace(folder, '')} "
                'Give activations by their Keras names, such as "relu", and a class of your own '
                "plain arguments or a get_config; or train without out."
            ) from None
    if functions:
        warnings.warn(
            f"To load the saved policy, you will have to pass {', '.join(functions)} in "
            "custom_objects. Decorate it with @keras.saving.register_keras_serializable() instead.",
            stacklevel=2,
        )


def load_policy(
    path: PathLike, custom_objects: dict[str, Any] | None = None, *, env: Any = None
) -> Any:
    """Reads a `.keras` policy, in Keras's safe mode. The file may unpack to at most 4 GiB.

    It takes raw observations and gives the environment's own actions, since it holds the wrappers
    that it was trained behind. One whose layers claim more weights than it stores is refused.

    Args:
        path: The file.
        custom_objects: Classes and functions of your own, by name. A class that has been imported
            is found without, and so is a function that is registered with Keras.
        env: An environment or a batch that has some of those wrappers, and that you will step by
            hand. The policy then leaves them out, and they get its statistics.
    """
    policy = read(path, custom_objects)
    if _lacks_normalizer(policy, path):
        warnings.warn(
            f"The policy in {path} takes normalised observations, since its file does not hold its "
            "wrappers. load_run gives it the batch that it needs; save_policy then makes it whole.",
            stacklevel=2,
        )
    if env is not None:
        batch = env if isinstance(env, BatchEnv) else BatchEnv([env])
        statistics.give_for_training(agents.of(policy), batch, EnvSpec(batch))
        whole.put_behind(policy, batch)
    return policy


def read(path: PathLike, custom_objects: dict[str, Any] | None = None) -> Any:
    """Reads a policy as `load_policy` does, without its warning of a missing normaliser."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                array_files.check_size(archive)
                stored = json.loads(archive.read("config.json"))
                n_bytes = sum(m.file_size for m in archive.infolist() if "weights" in m.filename)
                has_member = _AGENT_MEMBER in archive.namelist()
                beside = json.loads(archive.read(_AGENT_MEMBER)) if has_member else {}
            # A class of the user's own has only its build_config to say it in.
            configs = stored["config"], stored.get("build_config") or {}
            version = max(int(config.get("format_version", 1)) for config in configs)
            custom_objects, missing = own_classes.find(stored, custom_objects or {})
        except _MALFORMED as error:
            raise _unreadable(path, error) from None
    files.check_version(path, version, FORMAT_VERSION)
    if missing:
        raise _not_imported(path, *missing[0])
    # Version 1 took the channels of stacked frames to come last.
    is_old = version == 1 and "feature_shape" in configs[1]
    token = image_network.finding_stacked_channels.set(not is_old)
    try:
        with tf.variable_creator_scope(_WeightBudget(n_bytes)):
            policy = keras.saving.load_model(path, custom_objects, compile=False, safe_mode=True)
        if surroundings := whole.surroundings_in(beside):
            whole.attach(policy, surroundings)
    except _MALFORMED as error:
        raise _unreadable(path, error) from None
    finally:
        image_network.finding_stacked_channels.reset(token)
    if not isinstance(policy, Policy) and not hasattr(policy, "get_dist"):
        raise ValueError(f"{path} holds a Keras {type(policy).__name__}, which is not a policy.")
    for variable in policy.variables:
        if "float" in variable.dtype and np.isnan(variable.numpy()).any():
            raise ValueError(
                f"{path} holds NaN in {variable.path}: it is damaged, or had diverged."
            )
    return policy


class _WeightBudget:
    """Refuses to make more weights than a file could fill, before the memory for them is taken."""

    def __init__(self, n_bytes: int) -> None:
        self._n_bytes, self._n_weights = n_bytes, 0

    def __call__(self, make_variable: Any, **arguments: Any) -> Any:
        value = arguments["initial_value"]
        if callable(value):  # Tracing an initialiser gives its shape without running it.
            value = tf.function(value, autograph=False).get_concrete_function().structured_outputs
        self._n_weights += math.prod(np.shape(value))
        if self._n_weights > self._n_bytes + _UNSTORED_WEIGHTS:
            raise ValueError(
                f"its layers claim {self._n_weights:,} weights or more, but it stores only "
                f"{self._n_bytes:,} bytes of them."
            )
        return make_variable(**arguments)


def observation_normalizers(env: BatchEnv) -> list[Normalize]:
    """Returns the wrappers that normalise observations, outermost first."""
    normalizers = (each for each in env.batch_wrappers if isinstance(each, Normalize))
    return [each for each in normalizers if not each.keeps_observations]


def _lacks_normalizer(policy: Any, path: PathLike) -> bool:
    """Says whether a file of an earlier release holds a normaliser that its policy does not."""
    agent = agents.of(policy)
    if (agent and agent.surroundings.has_gym_parts) or not (stored := Blueprint.read(path)):
        return False
    return stored.has_gym_statistics or (not agent and any(x.normalizes for x in stored.layers))


def _own_functions(policy: keras.Model) -> dict[str, Any]:
    """Returns the user's activations that a file would name, and that Keras would not find."""
    used = (getattr(layer, "activation", None) for layer in variables.layers_in(policy))
    libraries = ("keras", "tensorflow", "tf_keras")
    own = {
        each.__name__: each
        for each in filter(inspect.isfunction, used)
        if each.__module__.partition(".")[0] not in libraries
    }
    if own:
        with contextlib.suppress(NotImplementedError, *_MALFORMED):  # Saving says why.
            missing = own_classes.find(keras.saving.serialize_keras_object(policy), {})[1]
            return {name: own[name] for _, name in missing if name in own}
    return {}


def _not_imported(path: PathLike, module: str, name: str) -> ValueError:
    if not module:
        return ValueError(
            f"{path} uses the function {name}, which Keras does not know. Register it with "
            "@keras.saving.register_keras_serializable() and import its module (--import=MODULE), "
            "or pass it in custom_objects."
        )
    where = "SCRIPT" if module == "__main__" else module
    return ValueError(
        f"{path} holds the class {name} of {module}, which is not imported. Import it first "
        f"(--import={where}), or pass it in custom_objects."
    )


def _unreadable(path: PathLike, error: Exception) -> ValueError:
    while isinstance(error.__context__, ValueError):  # Keras wraps it in pages of config.
        error = error.__context__
    cause = textwrap.shorten(str(error), 300)
    return ValueError(
        f"{path} cannot be read as a policy. It is cut short, damaged or of another kind: {cause}"
    )
