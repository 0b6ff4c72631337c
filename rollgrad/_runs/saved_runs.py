"""From a run's folder to its settings, its batch and its policy."""

import contextlib
import dataclasses
import functools
import pathlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rollgrad._files import array_files
from rollgrad._files.files import PathLike
from rollgrad._runs import blueprint, factory_settings, run_code, run_folder, settings_flags
from rollgrad._runs import settings as settings_module
from rollgrad._runs.blueprint import Blueprint, Layer
from rollgrad._runs.settings import Settings
from rollgrad._support import recipes
from rollgrad._support.recipes import Recipe
from rollgrad.batch_env import BatchEnv
from rollgrad.wrappers import FrameStack, Normalize, ScaleReward, stored_statistics


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """A run, ready to use. As a context manager, it closes its batch.

    Attributes:
        settings: The flags that it was trained with, and any changes.
        env: A new batch of its environment, with the run's wrappers, frozen. An outermost
            `Normalize` is left to the policy.
        policy: The saved policy. By hand, it takes what `env` gives. For a run with roles it is a
            dict, whose policies hold all their batch wrappers.
    """

    settings: Settings
    env: BatchEnv
    policy: Any

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.env.close()


def load_run(
    folder: PathLike,
    *,
    best: bool = False,
    snapshot: int | None = None,
    env: str | BatchEnv | None = None,
    n_envs: int | None = None,
    backend: str = "serial",
    n_workers: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[str] = (),
    custom_objects: dict[str, Any] | None = None,
) -> SavedRun:
    """Opens the folder of a run. It imports the modules that the run names.

    A module that lies in the folder itself is refused, unless it has been imported already.

    Args:
        folder: The `out` of a run.
        best: Take the policy with the best evaluation in place of the last.
        snapshot: Take the one that `snapshot_every` kept after this iteration.
        env: An id, in place of the saved one; or a batch, for environments that have none. The
            batch gets those of the run's batch wrappers that it lacks.
        n_envs: In place of the saved number.
        backend: As for `make_batch_env`, whichever the run was trained on.
        n_workers: As for `make_batch_env`.
        env_kwargs: Added to the saved ones, such as `{"render_mode": "rgb_array"}`.
        wrappers: Each as `--wrapper` takes it. It replaces the run's wrapper of that name, or is
            added.
        custom_objects: As for `load_policy`.
    """
    folder = pathlib.Path(folder)
    paths = {
        role: run_folder.policy_path(own, best=best, snapshot=snapshot)
        for role, own in (run_folder.find_roles(folder) or {"": folder}).items()
    }
    path = next(iter(paths.values()))
    stored, given = Blueprint.read(path), list(map(Recipe.parse, wrappers))
    saved, saved_kwargs = _saved_settings(folder, stored, env)
    named = run_code.modules_named(
        saved | {"learner": None} | ({} if env is None else {"env": None})
    )
    named += [] if stored is None else [layer.recipe.module for layer in stored.layers]
    asked = {"env": env if isinstance(env, str) else None, "wrapper": wrappers}
    run_code.check(folder, named, allowed=run_code.modules_named(asked))
    changes = {"n_envs": len(env) if isinstance(env, BatchEnv) else n_envs}
    changes |= {"env": env} if isinstance(env, str) else {}  # type: ignore[dict-item]
    saved |= {name: value for name, value in changes.items() if value is not None}
    try:
        settings = settings_module.as_given(saved | {"backend": backend, "n_workers": n_workers})
    except ValueError as error:
        raise ValueError(f"{folder / run_folder.SETTINGS}: {error}") from None
    of_batch = list(filter(settings_module.wraps_batch, given))
    of_one = [each for each in given if each not in of_batch]
    with contextlib.ExitStack() as on_error:
        if not isinstance(env, BatchEnv):
            kwargs = {**saved_kwargs, **(env_kwargs or {})}
            batch = _make_batch(settings, kwargs, of_one, is_named=env is not None)
            on_error.enter_context(batch)
        elif of_one or env_kwargs or n_envs or n_workers or backend != "serial":
            raise ValueError("env is a batch already: leave out the arguments that would make one.")
        else:
            batch = env
        policy = _read_policy(path, settings, stored, custom_objects)
        if stored is None:
            own = [each.batch_recipe for each in reversed(batch.batch_wrappers)]
            has = own if batch is env else _batch_wrappers_in(settings)
            stored, of_batch = _blueprint_of_version_1(folder, policy, [*has, *of_batch]), []
        if env is None:
            if not (folder / run_folder.SETTINGS).exists():  # The command has no factory.
                here: Any = {
                    "n_envs": factory_settings.N_COPIES,
                    "backend": "serial",
                    "n_workers": None,
                }
                held = {name: kwargs[name] if x is ... else x for name, x in saved_kwargs.items()}
                local = dataclasses.replace(settings, **here)
                copies = functools.partial(_make_batch, local, held, of_one, is_named=False)
                but = [*(env_kwargs or ()), *(each.name for each in of_one)]
                factory_settings.restore(stored, batch, copies, but)
            stored.set_attributes(batch, but=env_kwargs or ())
        if "" not in paths:
            if of_batch:
                raise ValueError("The policies of a run with roles hold their own batch wrappers.")
            others = list(paths.items())[1:]
            team = {x: _read_policy(y, settings, stored, custom_objects) for x, y in others}
            on_error.pop_all()
            return SavedRun(settings, batch, {next(iter(paths)): policy} | team)
        from rollgrad._agents import whole

        batch = stored.wrap(batch, of_batch, whole.n_outer_normalizers(policy))
        is_whole = whole.put_behind(policy, batch)
        on_error.pop_all()
    if stored.own_spec and not is_whole:
        warnings.warn(
            f"The run's policy acted through a {stored.own_spec}, which no file holds. It acts as "
            "it did only in Python, given that as env_spec.",
            stacklevel=2,
        )
    return SavedRun(settings, batch, policy)


def _saved_settings(
    folder: pathlib.Path, stored: Blueprint | None, env: str | BatchEnv | None
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """Returns the flags of a run, or what stands for them; and more for its environment."""
    if (folder / run_folder.SETTINGS).exists():
        return settings_flags.read(folder), {}
    saved = {} if stored is None or stored.max_steps is None else {"max_steps": stored.max_steps}
    if stored is not None and (origin := stored.origin) is not None:
        wrappers = tuple(map(str, origin.wrappers))
        return {**saved, "env": origin.env_id, "wrapper": wrappers}, origin.env_kwargs
    if env is None:
        raise FileNotFoundError(
            f"{folder} has no {run_folder.SETTINGS}, and its policy knows no environment's id. "
            "Name one with --env (env=), or pass load_run a batch."
        )
    return {**saved, "env": env if isinstance(env, str) else "the given batch"}, {}


def _make_batch(
    settings: Settings, kwargs: dict[str, Any], given: list[Recipe], is_named: bool
) -> BatchEnv:
    """Returns the run's batch without its batch wrappers, which the blueprint adds."""
    own = list(map(Recipe.parse, settings.wrapper))
    places, added = blueprint.matched(own, given)
    own = [places.get(index, recipe) for index, recipe in enumerate(own)]
    lost = [str(each) for each in own if not each.is_whole]
    lost += [f"the argument {name}" for name, value in kwargs.items() if value is ...]
    if lost:
        problem = f"The run's environment had what no file can hold: {', '.join(lost)}."
        cure = "Give plain arguments with --wrapper (wrappers=), or pass load_run a batch as env=."
        if not is_named:
            raise ValueError(f"{problem} {cure} With --env (env=), it is left out.")
        warnings.warn(f"{problem} It is left out. {cure}", stacklevel=3)
    whole = dataclasses.replace(settings, wrapper=tuple(str(x) for x in own if x.is_whole))
    texts = tuple(map(str, [*settings_module.split_wrappers(whole)[0], *added]))
    return settings_module.make_raw_env(
        dataclasses.replace(settings, wrapper=texts, frame_stack=1, reward_scale=1.0),
        {name: value for name, value in kwargs.items() if value is not ...},
    )


def _read_policy(
    path: pathlib.Path, settings: Settings, stored: Blueprint | None, custom_objects: Any
) -> Any:
    from rollgrad._runs import policy_files

    named = [Recipe.parse(settings.policy).module] if settings.policy else []
    for module in (*settings.imports, *named):
        recipes.import_module(module)
    for layer in stored.layers if stored else ():
        with contextlib.suppress(ValueError):  # The caller may have given one in its place.
            recipes.import_module(layer.recipe.module)
    return policy_files.read(path, custom_objects)


def _batch_wrappers_in(settings: Settings) -> list[Recipe]:
    scaling = [Recipe.of(ScaleReward, [settings.reward_scale])] * (settings.reward_scale != 1)
    stacking = [Recipe.of(FrameStack, [settings.frame_stack])] * (settings.frame_stack > 1)
    return [*scaling, *settings_module.split_wrappers(settings)[1], *stacking]


def _blueprint_of_version_1(folder: pathlib.Path, policy: Any, known: list[Recipe]) -> Blueprint:
    """Returns one for a policy that holds none, with any normaliser in `statistics.npz`."""
    from rollgrad._agents import agent as agents

    layers, path = list(map(Layer, known)), folder / run_folder.STATISTICS
    needs_one = path.exists() and agents.of(policy) is None
    arrays = array_files.read(path, "statistics", stored_statistics.VERSION) if needs_one else {}
    if any("observations" in name for name in arrays):
        has_rewards = any(name.startswith("['returns']") for name in arrays)
        places = [index for index, each in enumerate(known) if each.name == Normalize.__name__]
        place = places[-1] if places else len(known)
        recipe = known[place] if places else Recipe.of(Normalize, (), {"rewards": has_rewards})
        layers[place : place + 1] = [Layer(recipe, arrays, normalizes=True)]
    return Blueprint(layers=tuple(layers))
