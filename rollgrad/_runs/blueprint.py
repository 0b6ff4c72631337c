"""What a saved policy remembers of the batch that it acted on, and that batch made again."""

import ast
import contextlib
import dataclasses
import io
import pickle
import zipfile
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rollgrad._batches import batch_state
from rollgrad._batches.backends import attributes
from rollgrad._batches.changes import Setting
from rollgrad._batches.description import Origin
from rollgrad._files import array_files
from rollgrad._files.files import PathLike
from rollgrad._support import recipes, state
from rollgrad._support.errors import message_of
from rollgrad._support.recipes import Recipe
from rollgrad._support.state import State
from rollgrad._support.trees import Arrays
from rollgrad.batch_env import BatchEnv
from rollgrad.wrappers import BatchWrapper, EpisodeMonitor, Normalize

if TYPE_CHECKING:
    from rollgrad.env_spec import EnvSpec

FORMAT_VERSION = 3
MEMBER = "environment.npz"
# Where Gymnasium's NormalizeObservation keeps its statistics, without which a policy is lost.
_GYM_STATISTICS = "obs_rms"
_MAX_DESCRIPTION_BYTES = 2**20
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError)
_UNREACHABLE = (*_MALFORMED, RuntimeError, OSError, pickle.PickleError)


@dataclasses.dataclass(frozen=True)
class Layer:
    """A batch wrapper: how it was made, and its `get_state()` if it is to get one."""

    recipe: Recipe
    state: State = None
    normalizes: bool = False


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A batch's description, and the part of its state that a policy needs.

    Attributes:
        origin: Of the environments, if it is known.
        layers: The batch wrappers that the policy needs, innermost first.
        environments: The branches `settings` and `statistics` of `batch_state`, where it has them;
            and `as_made`, with the attributes that a factory may have set.
        max_steps: Where a run truncated its episodes.
        own_spec: The class of its `EnvSpec`, if that converted in a way of its own.
    """

    origin: Origin | None = None
    layers: tuple[Layer, ...] = ()
    environments: State = dataclasses.field(default_factory=dict)
    max_steps: int | None = None
    own_spec: str | None = None

    @classmethod
    def of(cls, env: BatchEnv, spec: "EnvSpec | None", max_steps: int | None = None) -> Self:
        """Returns the part that stays the same in training. `with_state_of` adds the rest."""
        origin, environments = None, {}
        with contextlib.suppress(*_UNREACHABLE):  # A closed batch, or one that hides its members.
            core = env.batch_core.whole or env.batch_core
            origin = core.origin()
            if origin and (noted := core.as_made()):
                environments["as_made"] = state.as_leaf(noted)
        is_plain = spec is None or spec.numpy_conversions().follow_from_spaces
        return cls(origin, (), environments, max_steps, None if is_plain else type(spec).__name__)

    @property
    def has_gym_statistics(self) -> bool:
        """Whether the environments had Gymnasium's `NormalizeObservation`."""
        return f"{_GYM_STATISTICS}/0/mean" in self.environments.get("statistics", {})

    def with_state_of(self, env: BatchEnv) -> Self:
        """Returns a copy with the batch's present state."""
        layers = tuple(
            Layer(each.batch_recipe, state.of(each), isinstance(each, Normalize))
            for each in reversed(env.batch_wrappers)
            if not _only_serves_training(each)
        )
        core, environments = env.batch_core.whole or env.batch_core, dict(self.environments)
        with contextlib.suppress(*_UNREACHABLE):  # A run is also saved after its workers are lost.
            environments |= batch_state.settings_as_state(
                core.changes().settings, core.layout.n_slots
            )
            environments["statistics"] = batch_state.read_statistics(core, 0)
        return dataclasses.replace(self, layers=layers, environments=environments)

    def set_attributes(self, env: BatchEnv, but: Collection[str] = ()) -> None:
        """Sets in a new batch what had been set in the described one, `but` for some names."""
        with reading(MEMBER):
            settings = batch_state.settings_in(self.environments, len(env))
        kept = [each for each in settings if each.name not in but]
        check_are_held(kept)
        batch_state.restore(BatchEnv(env.batch_core), batch_state.settings_as_state(kept, len(env)))

    def wrap(self, env: BatchEnv, given: Sequence[Recipe] = (), n_held: int = 0) -> BatchEnv:
        """Adds the layers that `env` lacks, and gives all their state.

        Args:
            env: It may have the first few.
            given: Each replaces the layer of its name, or else goes inside the last normalisers.
            n_held: How many of those normalisers the policy applies by itself. They are not added.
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
        held = [each for each in reversed(waiting) if each.normalizes][:n_held]
        for layer in waiting:
            if all(layer is not each for each in held):
                env = _restore(build(layer.recipe, env), layer)
        if self.has_gym_statistics:
            env.batch_core.apply(None, _freeze_gym_statistics)
        batch_state.write_statistics(env.batch_core, self.environments.get("statistics", {}))
        return env

    def has_state_of(self, other: "Blueprint", *, but_normalizers: bool) -> bool:
        """Says whether the wrappers of both have the same state."""
        ours, theirs = self._arrays(), other._arrays()  # noqa: SLF001
        names = (ours.keys() | theirs.keys()) - {"settings", "as_made"}
        if but_normalizers:
            places = (f"wrappers/{i}/" for i, each in enumerate(self.layers) if each.normalizes)
            names -= {x for start in ("statistics/", *places) for x in names if x.startswith(start)}
        return all(np.array_equal(ours.get(name, ()), theirs.get(name, ())) for name in names)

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
        arrays = {"description": state.as_leaf(description), **self._arrays()}
        content = io.BytesIO()
        array_files.dump(content, path, "environment", FORMAT_VERSION, arrays)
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
        where = f"{MEMBER} in {path}"
        arrays = array_files.load(content, where, "environment", FORMAT_VERSION)
        with reading(where):
            return cls._from_arrays(_migrated(arrays))

    @classmethod
    def _from_arrays(cls, arrays: Arrays) -> Self:
        if arrays["description"].nbytes > _MAX_DESCRIPTION_BYTES:
            raise ValueError(f"its description is over {_MAX_DESCRIPTION_BYTES:,} bytes")
        stored = state.from_leaf(arrays["description"])
        if found := stored["origin"]:
            wrappers = tuple(map(Recipe.parse, found["wrappers"]))
            found = Origin(str(found["id"]), dict(ast.literal_eval(found["kwargs"])), wrappers)
        tree = state.unflatten(arrays)
        layers = tuple(
            Layer(Recipe.parse(text), tree.get("wrappers", {}).get(str(index), {}), normalizes)
            for index, (text, normalizes) in enumerate(stored["batch_wrappers"])
        )
        environments = {x: tree[x] for x in ("as_made", "settings", "statistics") if x in tree}
        return cls(found or None, layers, environments, stored["max_steps"], stored["own_spec"])

    def _arrays(self) -> Arrays:
        wrappers = {str(index): layer.state for index, layer in enumerate(self.layers)}
        return state.flatten({"wrappers": wrappers, **self.environments})

    def _with(self, given: Sequence[Recipe]) -> list[Layer]:
        layers = list(self.layers)
        places, added = matched([each.recipe for each in layers], given)
        for index, recipe in places.items():
            # The default state holds the old arguments, which would undo the new ones.
            has_own = recipe.find(BatchWrapper).get_state is not BatchWrapper.get_state
            kept = layers[index].state if has_own else None
            layers[index] = Layer(recipe, kept, layers[index].normalizes)
        end = len(layers)
        while end and layers[end - 1].normalizes:
            end -= 1
        return [*layers[:end], *map(Layer, added), *layers[end:]]


def check_are_held(settings: Sequence[Setting]) -> None:
    if missing := [each.name for each in settings if each.value is ...]:
        raise ValueError(
            f"The environments' {missing[0]} was set to a value that no file can hold. Pass "
            "load_run a batch that has it, as env=. With --env, all settings are left out."
        )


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
    is_idle = isinstance(wrapper, Normalize) and wrapper.n_observations_seen is None
    return is_idle or isinstance(wrapper, EpisodeMonitor)


def _restore(wrapper: BatchWrapper, layer: Layer) -> BatchWrapper:
    if layer.state is not None:
        try:
            state.restore(wrapper, layer.state)
        except ValueError as error:
            raise ValueError(
                f"{error} Name the batch wrappers that the run had with --wrapper (wrappers=), "
                "Normalize included, innermost first."
            ) from None
    elif isinstance(wrapper, Normalize) and not wrapper.keeps_observations:
        raise ValueError("The saved policy holds or brings its normaliser. Leave Normalize out.")
    if isinstance(wrapper, Normalize):
        wrapper.freeze()
    return wrapper


def _freeze_gym_statistics(env: Any) -> None:
    # Not by set_attr, since NormalizeReward has a switch of the same name.
    owners = [each for each in attributes.layers(env) if hasattr(each, _GYM_STATISTICS)]
    if not owners:
        raise ValueError("The saved policy needs gym.wrappers.NormalizeObservation. Add it to env.")
    for owner in owners:
        owner.update_running_mean = False


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise ValueError(f"{what} is damaged: {error!r}") from None


def _migrated(arrays: Arrays) -> Arrays:
    """Returns the arrays by today's paths. Version 2 had `0/...` and `obs_rms/...`."""
    moved: Arrays = {}
    for path, array in arrays.items():
        first, _, rest = path.partition("/")
        if first.isdigit():
            moved |= state.flatten({"wrappers": {first: {rest: array}}})
        elif first == _GYM_STATISTICS:
            moved |= state.flatten({"statistics": {f"{first}/0/{rest}": array[None]}})
        else:
            moved[path] = array
    return moved
