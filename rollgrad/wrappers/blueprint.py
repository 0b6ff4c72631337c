"""What a saved policy remembers of the batch that it acted on, and that batch made again."""

import ast
import contextlib
import dataclasses
import functools
import io
import json
import pickle
import zipfile
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np

from rollgrad._core import array_files, recipes
from rollgrad._core.array_files import Arrays
from rollgrad._core.errors import message_of
from rollgrad._core.files import PathLike
from rollgrad._core.recipes import Recipe
from rollgrad.batch_env import BatchEnv, origin
from rollgrad.batch_env.backends import attributes
from rollgrad.batch_env.origin import Origin
from rollgrad.wrappers._batch_wrapper import BatchWrapper
from rollgrad.wrappers._episode_monitor import EpisodeMonitor
from rollgrad.wrappers._normalize import Normalize

FORMAT_VERSION = 2
MEMBER = "environment.npz"
# Where Gymnasium's NormalizeObservation keeps its statistics, without which a policy is lost.
GYM_STATISTICS = "obs_rms"
_MOST_COMPARED = 64
_MAX_DESCRIPTION_BYTES = 2**20
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError)
_UNREACHABLE = (*_MALFORMED, RuntimeError, OSError, pickle.PickleError)


@dataclasses.dataclass(frozen=True)
class Layer:
    """A batch wrapper: how it was made, and its `get_state()` if it is to get one."""

    recipe: Recipe
    state: Arrays | None = None
    normalizes: bool = False


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """Attributes:
    origin: Of the environments, if it is known.
    layers: The batch wrappers that the policy needs, innermost first.
    gym_statistics: Those of a `gym.wrappers.NormalizeObservation`, if there was one.
    max_steps: Where a run truncated its episodes.
    own_spec: The class of its `EnvSpec`, if that converted in a way of its own.
    """

    origin: Origin | None = None
    layers: tuple[Layer, ...] = ()
    gym_statistics: Arrays = dataclasses.field(default_factory=dict)
    max_steps: int | None = None
    own_spec: str | None = None

    @classmethod
    def of(cls, env: BatchEnv, **fields: Any) -> Self:
        """Asks the environments. `with_state_of` adds all that changes in training."""
        core = env.batch_core
        found = core.origin
        if found is None:
            slots = range(min(len(env), _MOST_COMPARED))
            with contextlib.suppress(
                *_UNREACHABLE
            ):  # A closed batch, or one that hides its members.
                first, *others = core.apply(slots, origin.of_environment)
                found = first if all(each == first for each in others) else None
        return cls(found, **fields)

    def with_state_of(self, env: BatchEnv, folded: Collection[BatchWrapper]) -> Self:
        """Takes the batch wrappers, but for those that the policy has `folded` in."""
        layers = tuple(
            Layer(each.batch_recipe, each.get_state(), isinstance(each, Normalize))
            for each in reversed(env.batch_wrappers)
            if each not in folded and not _only_serves_training(each)
        )
        statistics = self.gym_statistics
        with contextlib.suppress(*_UNREACHABLE):  # A run is also saved after its workers are lost.
            (statistics,) = env.batch_core.apply(0, _get_gym_statistics)
        return dataclasses.replace(self, layers=layers, gym_statistics=statistics)

    def wrap(self, env: BatchEnv, given: Sequence[Recipe] = ()) -> BatchEnv:
        """Adds the layers that `env` lacks, and gives all their state.

        Args:
            env: It may have the first few.
            given: Each replaces the layer of its name, or else goes inside the last normalisers.
        """
        waiting = self._with(given)
        for wrapper in reversed(env.batch_wrappers):
            if waiting and waiting[0].recipe.name == type(wrapper).__name__:
                _restore(wrapper, waiting.pop(0))
            elif not wrapper.keeps_observations:
                needed = ", ".join(each.recipe.name for each in self.layers) or "none"
                raise ValueError(
                    f"env has a {type(wrapper).__name__} where the saved policy needs these batch "
                    f"wrappers, innermost first: {needed}. Leave it out; the rest are added."
                )
        for layer in waiting:
            env = _restore(build(layer.recipe, env), layer)
        if self.gym_statistics:
            env.batch_core.apply(None, functools.partial(_set_gym_statistics, self.gym_statistics))
        return env

    def has_state_of(self, other: "Blueprint") -> bool:
        ours, theirs = self._arrays(), other._arrays()  # noqa: SLF001
        return ours.keys() == theirs.keys() and all(
            np.array_equal(ours[k], theirs[k]) for k in ours
        )

    def add_to(self, path: PathLike) -> None:
        """Adds itself to a `.keras` file, where Keras ignores it."""
        found = self.origin
        description = {
            "origin": found
            and {
                "id": found.env_id,
                "kwargs": recipes.literal(dict(found.env_kwargs)),
                "wrappers": list(map(str, found.wrappers)),
            },
            "batch_wrappers": [[str(each.recipe), each.normalizes] for each in self.layers],
            "max_steps": self.max_steps,
            "own_spec": self.own_spec,
        }
        arrays = {"description": np.frombuffer(json.dumps(description).encode(), np.uint8)}
        content = io.BytesIO()
        array_files.dump(content, path, "environment", FORMAT_VERSION, arrays | self._arrays())
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(MEMBER, content.getvalue())

    @classmethod
    def read(cls, path: PathLike) -> Self | None:
        """Returns what a `.keras` file holds. It imports and makes nothing."""
        try:
            with zipfile.ZipFile(path) as archive:
                array_files.check_size(archive)
                if MEMBER not in archive.namelist():
                    return None
                content = io.BytesIO(archive.read(MEMBER))
        except array_files.DAMAGE as error:
            raise ValueError(
                f"{path} cannot be read as a policy. It is cut short, damaged or of another kind: "
                f"{error}"
            ) from None
        arrays = array_files.load(content, f"{MEMBER} in {path}", "environment", FORMAT_VERSION)
        try:
            return cls._from_arrays(arrays)
        except _MALFORMED as error:
            raise ValueError(f"{MEMBER} in {path} is damaged: {error!r}") from None

    @classmethod
    def _from_arrays(cls, arrays: Arrays) -> Self:
        if arrays["description"].nbytes > _MAX_DESCRIPTION_BYTES:
            raise ValueError(f"its description is over {_MAX_DESCRIPTION_BYTES:,} bytes")
        stored = json.loads(arrays["description"].tobytes())
        if found := stored["origin"]:
            wrappers = tuple(map(Recipe.parse, found["wrappers"]))
            found = Origin(str(found["id"]), dict(ast.literal_eval(found["kwargs"])), wrappers)
        layers = tuple(
            Layer(Recipe.parse(text), array_files.under_prefix(str(index), arrays), normalizes)
            for index, (text, normalizes) in enumerate(stored["batch_wrappers"])
        )
        statistics = array_files.under_prefix(GYM_STATISTICS, arrays)
        return cls(found or None, layers, statistics, stored["max_steps"], stored["own_spec"])

    def _arrays(self) -> Arrays:
        arrays = array_files.with_prefix(GYM_STATISTICS, self.gym_statistics)
        for index, layer in enumerate(self.layers):
            arrays |= array_files.with_prefix(str(index), layer.state or {})
        return arrays

    def _with(self, given: Sequence[Recipe]) -> list[Layer]:
        layers = list(self.layers)
        places, added = matched([each.recipe for each in layers], given)
        for index, recipe in places.items():
            layers[index] = dataclasses.replace(layers[index], recipe=recipe)
        end = len(layers)
        while end and layers[end - 1].normalizes:
            end -= 1
        return [*layers[:end], *map(Layer, added), *layers[end:]]


def matched(
    stored: Sequence[Recipe], given: Sequence[Recipe]
) -> tuple[dict[int, Recipe], list[Recipe]]:
    """Returns the place among `stored` of each given wrapper of the same name; and the others."""
    places: dict[int, Recipe] = {}
    others = []
    for recipe in given:
        free = [i for i, each in enumerate(stored) if each.name == recipe.name and i not in places]
        if free:
            places[free[0]] = recipe
        else:
            others.append(recipe)
    return places, others


def build(recipe: Recipe, env: BatchEnv) -> BatchWrapper:
    if not recipe.is_whole:
        raise ValueError(
            f"The run's {recipe.name} took arguments that no file can hold. Give plain ones, as in "
            f"--wrapper='{recipe}', or pass load_run a batch that has it as env=."
        )
    kind = recipe.find(BatchWrapper)
    try:
        return kind(env, *recipe.args, **recipe.kwargs)
    except TypeError as error:
        raise ValueError(f"The wrapper {recipe} cannot be made: {message_of(error)}") from None


def _only_serves_training(wrapper: BatchWrapper) -> bool:
    is_idle = isinstance(wrapper, Normalize) and wrapper.keeps_observations
    return is_idle or isinstance(wrapper, EpisodeMonitor)


def _restore(wrapper: BatchWrapper, layer: Layer) -> BatchWrapper:
    if layer.state is not None:
        wrapper.set_state(layer.state)
    elif isinstance(wrapper, Normalize) and not wrapper.keeps_observations:
        raise ValueError("The saved policy holds or brings its normaliser. Leave Normalize out.")
    if isinstance(wrapper, Normalize):
        wrapper.freeze()
    return wrapper


def _get_gym_statistics(env: Any) -> Arrays:
    if not attributes.has_attr(env, GYM_STATISTICS):
        return {}
    found = attributes.get_attr(env, GYM_STATISTICS)
    return {name: np.array(getattr(found, name)) for name in ("mean", "var", "count")}


def _set_gym_statistics(statistics: Arrays, env: Any) -> None:
    if not attributes.has_attr(env, GYM_STATISTICS):
        raise ValueError("The saved policy needs gym.wrappers.NormalizeObservation. Add it to env.")
    found = attributes.get_attr(env, GYM_STATISTICS)
    found.mean, found.var, found.count = (statistics[name] for name in ("mean", "var", "count"))
    # NormalizeReward has a switch of the same name.
    owner = next(each for each in attributes.layers(env) if hasattr(each, GYM_STATISTICS))
    owner.update_running_mean = False
