"""Everything that `rollgrad train` can be told, and the batch that it describes. No TensorFlow."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym

from rollgrad import batch_env, wrappers
from rollgrad._files.files import PathLike
from rollgrad._runs import blueprint, learner_choice
from rollgrad._runs import options as trainer_options
from rollgrad._support import extras, options, recipes
from rollgrad._support.errors import message_of
from rollgrad._support.options import option
from rollgrad._support.recipes import Recipe

_ATARI_ENV_KWARGS = {"frameskip": 1}  # The preprocessing skips frames itself.
_MAX_WIDTH = 2**14
# The first standard deviation, unless a learner wants another.
STD = 1.0
IMPORT_HELP = "A module to import first, for the ids or classes in it."

OF_BUILT_IN_POLICY = ("hidden_sizes", "activation", "recurrent", "init_std", "fixed_std", "squash")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(trainer_options.Options):
    """The flags of `rollgrad train`: the trainer's `Options`, the task, the policy and the learner.

    Attributes:
        learner_options: The learner's, by name. Each is also an attribute, as in
            `settings.discount`.
    """

    learner: str | None = option(
        None,
        "module:Class of a learner of your own, in place of --algorithm. The fields of a dataclass "
        "are flags too, and --help then lists them.",
    )
    env: str | None = option(
        None,
        "A Gymnasium id, such as CartPole-v1, or module:id; or module:parallel_env or "
        "module:env of PettingZoo, which gets a policy for each role.",
    )
    env_kwargs: str = option("{}", "For the environment's constructor, as JSON.")
    roles: str | None = option(
        None,
        "For agents of a PettingZoo environment, their roles, as JSON. By default that is an "
        "agent's name without a final underscore and digits.",
    )
    world_state: bool = option(False, "Give value networks such a world's state() too.")
    imports: tuple[str, ...] = option((), IMPORT_HELP, may_change=True)
    wrapper: tuple[str, ...] = option(
        (),
        "module:Class, or module:Class(arguments), of a Gymnasium wrapper or a batch wrapper. "
        "The innermost comes first.",
    )
    seed: int = option(0, "Decides the first weights and all the episodes.", at_least=0)
    n_envs: int = option(16, "Copies of the environment.", at_least=1, may_change=True)
    backend: str = option(
        "auto",
        "Where they run: serial, process, ray, envpool or tensorflow. auto takes process if the "
        "task and the cores suit it, and otherwise serial.",
        may_change=True,
    )
    n_workers: int | None = option(
        None,
        "Processes, Ray actors or EnvPool threads; by default one for each core.",
        may_change=True,
    )
    atari: bool = option(
        False, "Apply Gymnasium's Atari preprocessing: 84 x 84 grey frames, 4 frames a step."
    )
    frame_stack: int = option(1, "Observe this many of the latest frames.", at_least=1)
    normalize_observations: bool | None = option(
        None,
        "By running statistics, which the saved policy keeps. On for a2c, ppo and trpo.",
    )
    normalize_pixels: bool = option(
        False, "Normalise images like vectors, in place of only stretching the dark ones."
    )
    normalize_rewards: bool | None = option(
        None,
        "Divide by the spread of discounted returns. On for a2c, ppo and trpo. The metrics "
        "stay raw.",
    )
    reward_scale: float = option(1.0, "What rewards are multiplied by. The metrics stay raw.")
    monitor: bool = option(False, "Log every episode in Stable-Baselines3's monitor.csv format.")
    policy: str | None = option(
        None, "module:Class, or module:Class(arguments), of a policies.Policy of your own."
    )
    policy_inputs: tuple[str, ...] = option(
        (),
        "A key of a Dict observation that the policy sees; by default all, as the value network "
        "does. Repeat it, or use commas, for more.",
    )
    hidden_sizes: str = option(
        "64,64", "The widths of the policy's hidden layers, such as 64,64; empty for none."
    )
    activation: str = option("tanh", "Of the hidden layers, by its Keras name.")
    recurrent: str | None = option(
        None, "lstm or gru, for a policy with memory.", choices=("lstm", "gru")
    )
    init_std: float | None = option(
        None,
        "The standard deviation that continuous actions start from: 1. For ppo it is less, down "
        "to 0.45, if it is learned and an unsquashed action has three or more dimensions.",
        above=0,
    )
    fixed_std: bool = option(False, "Keep it at init_std, in place of learning it.")
    squash: bool = option(
        False, "Keep continuous actions in bounds with a tanh, in place of clipping."
    )
    learner_options: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["learner_options"][name]
        except KeyError:
            raise AttributeError(f"These settings have no {name}.") from None


TABLE = {name: each for name, each in options.of(Settings).items() if each.kind is not None}


def as_given(given: Mapping[str, Any]) -> Settings:
    """Returns checked settings, but for the learner's options and the defaults that it decides."""
    named = {name: value for name, value in given.items() if value is not None}
    own = options.check_all(TABLE, {name: named.pop(name) for name in TABLE if name in named})
    settings = Settings(**own, learner_options=named)
    if not settings.env:
        raise ValueError("Name an environment, as in --env=CartPole-v1.")
    # One spelling for each value, on one line, so that it reads back from a flag file.
    return dataclasses.replace(
        settings,
        hidden_sizes=",".join(map(str, hidden_sizes(settings))),
        env_kwargs=json.dumps(_parse_env_kwargs(settings)),
        roles=settings.roles and json.dumps(_parse_roles(settings)),
        imports=tuple(dict.fromkeys(settings.imports)),
        info_keywords=trainer_options.split_keywords(settings.info_keywords),
        policy_inputs=trainer_options.split_names(settings.policy_inputs),
        wrapper=tuple(str(Recipe.parse(each)) for each in settings.wrapper),
        policy=str(Recipe.parse(settings.policy)) if settings.policy else None,
        learner=str(Recipe.parse(settings.learner)) if settings.learner else None,
    )


def resolve(given: Mapping[str, Any], action_space: Any = None) -> Settings:
    """Returns checked settings, with their defaults. It imports the learner."""
    settings = as_given(given)
    learner = learner_of(settings)
    resolved = dict(vars(trainer_options.resolve(vars(settings))))
    resolved["algorithm"] = None if settings.learner else learner.label
    flags = {name: each.default for name, each in learner.table.items() if each.kind is not None}
    resolved["learner_options"] = {
        name: value if isinstance(value, (*options.PLAIN, tuple)) else None
        for name, value in (flags | learner.check(settings.learner_options)).items()
    }
    for name in ("normalize_observations", "normalize_rewards"):
        if getattr(settings, name) is None:
            resolved[name] = getattr(learner.kind, "wants_normalizer", False)
    if settings.normalize_pixels:
        if settings.normalize_observations is False:
            raise ValueError("--normalize_pixels needs --normalize_observations.")
        resolved["normalize_observations"] = True
    named = _named_for_built_in(settings)
    if settings.policy and named:
        raise ValueError(
            f"--{named[0]} is for the built-in policy, which --policy replaces. Give your class "
            "its arguments, as in --policy='module:Class(width=32)'."
        )
    if settings.init_std is None and not settings.policy and (named or not settings.init_from):
        is_plain = not (settings.fixed_std or settings.squash)
        resolved["init_std"] = STD
        if is_plain and isinstance(action_space, gym.spaces.Box):
            wanted = getattr(learner.kind, "wants_std", lambda _: STD)
            resolved["init_std"] = float(wanted(action_space.low.size))
    return dataclasses.replace(settings, **resolved)


def names_a_policy(settings: Settings) -> bool:
    """Says whether any setting of the policy is other than its default."""
    return bool(settings.policy or _named_for_built_in(settings))


def _named_for_built_in(settings: Settings) -> list[str]:
    named = [x for x in OF_BUILT_IN_POLICY if getattr(settings, x) != getattr(Settings, x)]
    # Earlier runs have stored that one with any policy.
    return [name for name in named if (name, settings.init_std) != ("init_std", STD)]


def learner_of(settings: Settings) -> learner_choice.LearnerClass:
    for module in settings.imports if settings.learner else ():
        recipes.import_module(module)
    return learner_choice.find(settings.algorithm, settings.learner)


def differences(before: Settings, after: Settings) -> list[str]:
    """Returns the names of the trainer's own settings whose values differ."""

    def values(settings: Settings) -> dict[str, Any]:
        env_kwargs = json.loads(settings.env_kwargs, parse_constant=str)  # NaN equals itself.
        return vars(settings) | {"env_kwargs": env_kwargs}

    old, new = values(before), values(after)
    return [name for name in TABLE if old[name] != new[name]]


def keywords(settings: Settings) -> dict[str, Any]:
    """Returns the options of the trainer and of its learner, as `train` takes them."""
    own = {name: getattr(settings, name) for name in trainer_options.TABLE}
    return own | dict(settings.learner_options)


def hidden_sizes(settings: Settings) -> list[int]:
    parts = settings.hidden_sizes.strip("()[] ").replace(",", " ").split()
    if not all(part.isdecimal() and 0 < int(part) <= _MAX_WIDTH for part in parts):
        raise ValueError(
            f"hidden_sizes must be widths from 1 to {_MAX_WIDTH}, as in 64,64; "
            f"got {settings.hidden_sizes!r}."
        )
    return list(map(int, parts))


def make_raw_env(
    settings: Settings,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    monitor_dir: PathLike | None = None,
    initializer: Callable[[], object] | None = None,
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
            env_kwargs=for_atari | _parse_env_kwargs(settings) | dict(env_kwargs or {}),
            wrappers=[gym.wrappers.AtariPreprocessing] * settings.atari
            + list(map(_as_function, of_one)),
            monitor_dir=monitor_dir,
            initializer=initializer,
            reward_scale=settings.reward_scale,
            roles=_parse_roles(settings),
            world_state=settings.world_state,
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
    return wrappers.Normalize(
        env,
        observations=bool(settings.normalize_observations),
        pixels=settings.normalize_pixels or None,
        rewards=bool(settings.normalize_rewards),
        discount=settings.learner_options.get("discount"),
    )


def _as_function(recipe: Recipe) -> Callable[[Any], Any]:
    kind, args, kwargs = recipe.find(gym.Wrapper), recipe.args, recipe.kwargs
    return lambda env: kind(env, *args, **kwargs)


def _parse_env_kwargs(settings: Settings) -> dict[str, Any]:
    return _parse_object("env_kwargs", settings.env_kwargs, '{"g": 9.8}')


def _parse_roles(settings: Settings) -> dict[str, Any] | None:
    example = '{"player_0": "dealer"}'
    return None if settings.roles is None else _parse_object("roles", settings.roles, example)


def _parse_object(name: str, text: str, example: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError(
            f"{name} must be a JSON object, as in --{name}='{example}'; got {text[:100]!r}."
        )
    return parsed
