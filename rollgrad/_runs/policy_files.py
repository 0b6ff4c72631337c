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
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rollgrad._acting import normalizing_once
from rollgrad._files import array_files, files
from rollgrad._files.files import PathLike
from rollgrad._runs.blueprint import Blueprint
from rollgrad._support import global_random
from rollgrad._tracing import dense, protocols, variables
from rollgrad._tracing.protocols import PolicyLike
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.policies import image_network, own_classes
from rollgrad.policies.base import FORMAT_VERSION, Policy
from rollgrad.policies.network_policy import EnvInterface, save_with
from rollgrad.wrappers import Normalize

# What a damaged archive, or a config of the wrong form, leads to.
_MALFORMED = (*array_files.DAMAGE, LookupError, TypeError, AttributeError, OverflowError)
_UNSTORED_WEIGHTS = 2**20  # Room for those that Keras does not save, such as LoRA's.
_UNFOLDED = (
    "takes normalised observations: only a built-in policy, with a plain EnvSpec and Normalize "
    "outside any FrameStack or the like, can hold the statistics itself. load_run gives a run's "
    "policy the batch that it needs; otherwise use Normalize.save_statistics and load_statistics."
)


def save_policy(
    policy: keras.Model, path: PathLike, env: BatchEnv, env_spec: EnvSpec | None = None
) -> None:
    """Writes a `.keras` file of a policy that normalises observations as `env` does now.

    It warns if that cannot be folded in: for a policy that is not built in, a custom `EnvSpec`,
    or a `Normalize` inside a wrapper that changes observations, such as `FrameStack`. The saved
    policy then needs the same wrappers.

    Args:
        policy: A Keras policy. It is not changed.
        path: Ends in `.keras`.
        env: The batch that the policy acts on.
        env_spec: The spec that it acts through, if not `EnvSpec(env)`.
    """
    if not str(path).endswith(".keras"):
        raise ValueError(f"A policy's file name must end in .keras, got {path}.")
    normalizing_once.check(policy, env)
    if _needs_normalizer(write(policy, path, env, env_spec, Blueprint.of(env, env_spec))):
        warnings.warn(f"The saved policy {_UNFOLDED}", UserWarning, stacklevel=2)


def write(
    policy: keras.Model, path: PathLike, env: BatchEnv, spec: EnvSpec | None, blueprint: Blueprint
) -> Blueprint:
    """Saves the policy with all that it needs of `env`, and returns that."""
    can_fold = _can_fold(policy, env, spec)
    folded = observation_normalizers(env) if can_fold else []
    blueprint = blueprint.with_state_of(env, folded)
    with files.atomic_path(path) as partial:
        if can_fold:
            save_with(policy, _interface(policy, env, folded), partial)
        else:
            policy.save(partial)
        blueprint.add_to(partial)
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


def load_policy(path: PathLike, custom_objects: dict[str, Any] | None = None) -> Any:
    """Reads a `.keras` policy, in Keras's safe mode. The file may unpack to at most 4 GiB.

    One whose layers claim more weights than it stores is refused before they are made.

    Args:
        path: The file.
        custom_objects: Classes and functions of your own, by name. A class that has been imported
            is found without, and so is a function that is registered with Keras.
    """
    policy = read(path, custom_objects)
    if _needs_normalizer(Blueprint.read(path)):
        warnings.warn(f"The policy in {path} {_UNFOLDED}", UserWarning, stacklevel=2)
    return policy


def read(path: PathLike, custom_objects: dict[str, Any] | None = None) -> Any:
    """Reads a policy as `load_policy` does, without its warning of a missing normaliser."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                array_files.check_size(archive)
                stored = json.loads(archive.read("config.json"))
                n_bytes = sum(m.file_size for m in archive.infolist() if "weights" in m.filename)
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


def _interface(policy: Any, env: BatchEnv, normalizers: list[Normalize]) -> EnvInterface:
    space = (normalizers[-1].env if normalizers else env).observation_space
    added, own = [], policy.env_interface
    for each in reversed(normalizers):
        added.append(dense.Normalization(*each.feature_normalization() or ()))
        if (offsets := each.feature_offsets()) is not None:
            ones = np.ones_like(offsets)
            added.append(dense.Normalization(-offsets, ones, ones * math.inf))
    return EnvInterface(space, env.action_space, (*added, *(own.normalizations if own else ())))


def _needs_normalizer(blueprint: Blueprint | None) -> bool:
    return blueprint is not None and any(layer.normalizes for layer in blueprint.layers)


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


def _can_fold(policy: PolicyLike, env: BatchEnv, spec: EnvSpec | None) -> bool:
    layers, normalizers = env.batch_wrappers, observation_normalizers(env)
    outside = layers[: layers.index(normalizers[-1])] if normalizers else ()
    return (
        hasattr(policy, "env_interface")
        and (protocols.capabilities_of(policy).in_numpy is not None or not normalizers)
        and (spec is None or spec.numpy_conversions().follow_from_spaces)
        and all(each.keeps_observations or each in normalizers for each in outside)
    )


def _unreadable(path: PathLike, error: Exception) -> ValueError:
    while isinstance(error.__context__, ValueError):  # Keras wraps it in pages of config.
        error = error.__context__
    cause = textwrap.shorten(str(error), 300)
    return ValueError(
        f"{path} cannot be read as a policy. It is cut short, damaged or of another kind: {cause}"
    )
