"""Everything that `rollgrad train` can be told, and the batch that it describes. No TensorFlow."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym

from rollgrad import batch_env, wrappers
from rollgrad._core import checks, extras, recipes
from rollgrad._core.errors import message_of
from rollgrad._core.files import PathLike
from rollgrad._core.recipes import Recipe
from rollgrad.training import options
from rollgrad.wrappers import blueprint

_ATARI_ENV_KWARGS = {"frameskip": 1}  # The preprocessing skips frames itself.
_MAX_WIDTH = 2**14
IMPORT_HELP = "A module to import first, for the ids or classes in it."

# These decide where environments run, and so may change when a run is resumed.
FREE_ON_RESUME = options.FREE_ON_RESUME | {"backend", "n_workers", "n_envs", "imports"}
_OF_BUILT_IN_POLICY = ("hidden_sizes", "activation", "recurrent", "init_std", "fixed_std", "squash")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(options.Options):
    """The flags of `rollgrad train`: the trainer's `Options`, the environment and the policy."""

    env: str | None = options.option(None, "A Gymnasium id, such as CartPole-v1, or module:id.")
    env_kwargs: str = options.option("{}", "For the environment's constructor, as JSON.")
    imports: tuple[str, ...] = options.option((), IMPORT_HELP)
    wrapper: tuple[str, ...] = options.option(
        (),
        "module:Class, or module:Class(arguments), of a Gymnasium wrapper or a batch wrapper. "
        "The innermost comes first.",
    )
    seed: int = options.option(0, "Decides the first weights and all the episodes.")
    n_envs: int = options.option(16, "Copies of the environment.")
    backend: str = options.option(
        "serial", "Where they run: serial, process, ray, envpool or tensorflow."
    )
    n_workers: int | None = options.option(
        None, "Processes, Ray actors or EnvPool threads; by default one for each core."
    )
    atari: bool = options.option(
        False, "Apply Gymnasium's Atari preprocessing: 84 x 84 grey frames, 4 frames a step."
    )
    frame_stack: int = options.option(1, "Observe this many of the latest frames.")
    normalize_observations: bool | None = options.option(
        None,
        "By running statistics, which the saved policy keeps. On for a2c, ppo and trpo.",
    )
    normalize_pixels: bool = options.option(
        False, "Normalise images like vectors, in place of only stretching the dark ones."
    )
    normalize_rewards: bool | None = options.option(
        None,
        "Divide by the spread of discounted returns. On for a2c, ppo and trpo. The metrics "
        "stay raw.",
    )
    reward_scale: float = options.option(
        1.0, "What rewards are multiplied by. The metrics stay raw."
    )
    monitor: bool = options.option(
        False, "Log every episode in Stable-Baselines3's monitor.csv format."
    )
    policy: str | None = options.option(
        None, "module:Class, or module:Class(arguments), of a policies.Policy of your own."
    )
    hidden_sizes: str = options.option(
        "64,64", "The widths of the policy's hidden layers, such as 64,64; empty for none."
    )
    activation: str = options.option("tanh", "Of the hidden layers, by its Keras name.")
    recurrent: str | None = options.option(
        None, "lstm or gru, for a policy with memory.", choices=("lstm", "gru")
    )
    init_std: float = options.option(
        1.0, "The standard deviation that continuous actions start from."
    )
    fixed_std: bool = options.option(False, "Keep it at init_std, in place of learning it.")
    squash: bool = options.option(
        False, "Keep continuous actions in bounds with a tanh, in place of clipping."
    )


def resolve(given: Mapping[str, Any]) -> Settings:
    """Returns checked settings, with every default filled in."""
    settings = Settings(**given)
    if not settings.env:
        raise ValueError("Name an environment, as in --env=CartPole-v1.")
    resolved = options.resolve(trainer_options(settings))
    for name in ("normalize_observations", "normalize_rewards"):
        if getattr(settings, name) is None:
            resolved[name] = resolved["algorithm"] != "reinforce"
    if settings.normalize_pixels:
        if settings.normalize_observations is False:
            raise ValueError("--normalize_pixels needs --normalize_observations.")
        resolved["normalize_observations"] = True
    checks.check_count("seed", settings.seed, minimum=0)
    checks.check_count("n_envs", settings.n_envs)
    checks.check_count("frame_stack", settings.frame_stack)
    checks.check_positive("init_std", settings.init_std)
    checks.check_choice("recurrent", settings.recurrent, (None, "lstm", "gru"))
    # One spelling for each value, on one line, so that it reads back from a flag file.
    resolved["hidden_sizes"] = ",".join(map(str, hidden_sizes(settings)))
    resolved["env_kwargs"] = json.dumps(_parse_env_kwargs(settings))
    resolved["imports"] = tuple(dict.fromkeys(settings.imports))
    resolved["wrapper"] = tuple(str(Recipe.parse(each)) for each in settings.wrapper)
    resolved["policy"] = str(Recipe.parse(settings.policy)) if settings.policy else None
    settings = dataclasses.replace(settings, **resolved)
    for name in _OF_BUILT_IN_POLICY if settings.policy else ():
        if getattr(settings, name) != getattr(Settings, name):
            raise ValueError(
                f"--{name} is for the built-in policy, which --policy replaces. Give your class "
                "its arguments, as in --policy='module:Class(width=32)'."
            )
    return settings


def differences(before: Settings, after: Settings) -> list[str]:
    """Returns the names whose values differ, in two resolved settings."""

    def values(settings: Settings) -> dict[str, Any]:
        env_kwargs = json.loads(settings.env_kwargs, parse_constant=str)  # NaN equals itself.
        return dataclasses.asdict(settings) | {"env_kwargs": env_kwargs}

    old, new = values(before), values(after)
    return [name for name in old if old[name] != new[name]]


def trainer_options(settings: Settings) -> dict[str, Any]:
    return {each.name: getattr(settings, each.name) for each in dataclasses.fields(options.Options)}


def hidden_sizes(settings: Settings) -> list[int]:
    parts = settings.hidden_sizes.strip("()[] ").replace(",", " ").split()
    if not all(part.isdecimal() and 0 < int(part) <= _MAX_WIDTH for part in parts):
        raise ValueError(
            f"hidden_sizes must be widths from 1 to {_MAX_WIDTH}, as in 64,64; "
            f"got {settings.hidden_sizes!r}."
        )
    return list(map(int, parts))


def make_raw_env(
    settings: Settings, *, monitor_dir: PathLike | None = None, **env_kwargs: Any
) -> batch_env.BatchEnv:
    """Returns the batch that the saved policy acts on: without the normaliser."""
    if settings.atari:
        extras.import_extra("cv2", "atari")
    of_one, of_batch = split_wrappers(settings)
    for_atari = _ATARI_ENV_KWARGS if settings.atari else {}
    try:
        env = batch_env.make_batch_env(
            settings.env,
            settings.n_envs,
            seed=settings.seed,
            backend=settings.backend,
            n_workers=settings.n_workers,
            env_kwargs=for_atari | _parse_env_kwargs(settings) | env_kwargs,
            wrappers=[gym.wrappers.AtariPreprocessing] * settings.atari
            + list(map(_as_function, of_one)),
            monitor_dir=monitor_dir,
            reward_scale=settings.reward_scale,
        )
    except gym.error.DependencyNotInstalled as error:
        cure = ' In your clone of rollgrad, run: pip install ".[mujoco]"' * ("MuJoCo" in str(error))
        raise ModuleNotFoundError(f"{settings.env} needs a package: {error}{cure}") from None
    except (TypeError, AttributeError, AssertionError, gym.error.Error) as error:
        cause = message_of(error)
        raise ValueError(f"{settings.env} cannot be made with these settings: {cause}") from None
    with contextlib.ExitStack() as on_error:
        on_error.callback(env.close)
        for recipe in of_batch:
            env = blueprint.build(recipe, env)
        if settings.frame_stack > 1:
            env = wrappers.FrameStack(env, settings.frame_stack)
        on_error.pop_all()
    return env


def split_wrappers(settings: Settings) -> tuple[list[Recipe], list[Recipe]]:
    """Imports what the settings name. Returns the wrappers of one environment, and of the batch."""
    for module in settings.imports:
        recipes.import_module(module)
    of_one: list[Recipe] = []
    of_batch: list[Recipe] = []
    for recipe in map(Recipe.parse, settings.wrapper):
        if wraps_batch(recipe):
            of_batch.append(recipe)
        elif of_batch:
            raise ValueError(
                f"{recipe.name} wraps one environment, so it cannot go around the batch wrapper "
                f"{of_batch[-1].name}. Name it first."
            )
        else:
            of_one.append(recipe)
    return of_one, of_batch


def wraps_batch(recipe: Recipe) -> bool:
    return issubclass(recipe.find(gym.Wrapper, wrappers.BatchWrapper), wrappers.BatchWrapper)


def add_normalizer(env: batch_env.BatchEnv, settings: Settings) -> batch_env.BatchEnv:
    if not (settings.normalize_observations or settings.normalize_rewards):
        return env
    assert settings.discount is not None
    return wrappers.Normalize(
        env,
        observations=bool(settings.normalize_observations),
        pixels=settings.normalize_pixels or None,
        rewards=bool(settings.normalize_rewards),
        discount=settings.discount,
    )


def _as_function(recipe: Recipe) -> Callable[[Any], Any]:
    kind, args, kwargs = recipe.find(gym.Wrapper), recipe.args, recipe.kwargs
    return lambda env: kind(env, *args, **kwargs)


def _parse_env_kwargs(settings: Settings) -> dict[str, Any]:
    try:
        parsed = json.loads(settings.env_kwargs)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError(
            "env_kwargs must be a JSON object, as in --env_kwargs='{\"g\": 9.8}'; "
            f"got {settings.env_kwargs[:100]!r}."
        )
    return parsed
