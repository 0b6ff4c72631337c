"""The trainer's options, and each algorithm's defaults. No TensorFlow."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rollgrad._core import checks, hyperparameters

DEFAULT_ITERATIONS = 100
# The trainer's own columns of metrics.csv, which nothing else may be named as.
COLUMNS = (
    *("iteration", "env_steps", "wall_time", "mean_return", "stderr_return", "eval_return"),
    *("n_episodes", "mean_length", "format_version"),
)

# An option that an algorithm lists no default for, but another does, does not apply to it.
_COMMON: dict[str, Any] = {"optimizer": "adam", "learning_rate": 0.01, "max_gradient_norm": 1.0}
_RETURNS = {"discount": 0.99, "entropy_weight": 0.0, "final_entropy_weight": None}
_CRITIC = {**_RETURNS, "gae_lambda": 0.95, "whiten": True}
_PASSES = {"optimizer": "adam", "learning_rate": 0.001, "epochs": 10, "minibatch_size": 256}
DEFAULTS: dict[str, dict[str, Any]] = {
    "reinforce": {**_COMMON, **_RETURNS, "baseline": "leave_one_out"},
    "a2c": {**_COMMON, **_CRITIC, "value_weight": 0.5},
    "ppo": {
        **_CRITIC,
        **_PASSES,
        "value_weight": 0.5,
        "max_gradient_norm": 0.5,
        "clip": 0.2,
        "final_clip": None,
        "target_kl": None,
    },
    "trpo": {
        **_CRITIC,
        **_PASSES,
        "max_kl": 0.01,
        "cg_iterations": 10,
        "damping": 0.1,
        "line_search_steps": 10,
    },
}
_SIZES = ("n_trajectories", "steps_per_iteration", "segment_steps")
_STEPS_PER_ITERATION = {"ppo": 2048, "trpo": 2048}

# These may change on resuming: how long a run lasts, its files, its steps' size, and who scores.
FREE_ON_RESUME = frozenset(
    {"iterations", "total_steps", "stop_at_return", "checkpoint_every", "tensorboard"}
    | {"learning_rate", "max_gradient_norm", "scoring", "snapshot_every"}
)


def option(default: Any, description: str, choices: Sequence[str] = ()) -> Any:
    """Returns a dataclass field that has what its flag's help needs."""
    return dataclasses.field(default=default, metadata={"help": description, "choices": choices})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """What `train` takes as keywords, and `rollgrad train` as flags.

    An option left at `None` gets the algorithm's default.
    """

    algorithm: str | None = option(
        None, "reinforce (the default), a2c, ppo or trpo.", choices=tuple(DEFAULTS)
    )
    iterations: int | None = option(
        None, "Stop after this many collections; 100 unless total_steps is given."
    )
    total_steps: int | None = option(
        None, "Stop after the iteration that reaches this many environment steps."
    )
    stop_at_return: float | None = option(
        None,
        "Stop once the mean return is at least this: that of an evaluation if there are any, or "
        "else that of an iteration's own episodes.",
    )
    n_trajectories: int | None = option(
        None, "Episodes in each iteration; 16 for reinforce and a2c."
    )
    steps_per_iteration: int | None = option(
        None,
        "In place of n_trajectories, collect as many episodes as take about this many steps, "
        "judged by the last iteration's; 2048 for ppo and trpo.",
    )
    segment_steps: int | None = option(
        None,
        "In place of whole episodes, take this many steps in each environment, and carry the "
        "episodes on in the next iteration.",
    )
    max_steps: int = option(10_000, "Where an episode is truncated.")
    scoring: str | None = option(
        None,
        "parent (the default); or workers, which keeps the observations in the workers of the "
        "process or ray backend. That takes a learner with no value network.",
        choices=hyperparameters.SCORINGS,
    )
    optimizer: str | None = option(
        None, "adam, sgd or rmsprop.", choices=hyperparameters.OPTIMIZERS
    )
    learning_rate: float | None = option(None, "The optimiser's. For trpo, the value network's.")
    anneal: bool = option(
        True, "Lower the learning rate along a straight line, to 0 at the end of the run."
    )
    max_gradient_norm: float | None = option(
        None, "A longer gradient is scaled down to this norm; inf turns that off."
    )
    discount: float | None = option(None, "Of future rewards.")
    entropy_weight: float | None = option(None, "The bonus for each step's entropy.")
    final_entropy_weight: float | None = option(
        None, "Move entropy_weight along a straight line, to this at the end of the run."
    )
    baseline: str | None = option(
        None,
        "What REINFORCE subtracts from returns: leave_one_out, mean, none, or a learned value.",
        choices=hyperparameters.BASELINES,
    )
    gae_lambda: float | None = option(None, "Of generalised advantage estimation.")
    whiten: bool | None = option(None, "Bring advantages to mean 0 and variance 1.")
    value_weight: float | None = option(None, "What the value network's loss is multiplied by.")
    clip: float | None = option(None, "How far PPO lets a probability ratio move from 1.")
    final_clip: float | None = option(None, "Move clip in the same way.")
    target_kl: float | None = option(
        None, "End PPO's passes when the approximate KL divergence has gone above this."
    )
    max_kl: float | None = option(None, "The most KL divergence of one of TRPO's steps.")
    cg_iterations: int | None = option(None, "Of TRPO's conjugate gradients.")
    damping: float | None = option(None, "What TRPO adds to the Fisher matrix's diagonal.")
    line_search_steps: int | None = option(
        None, "The most step lengths that TRPO tries; 0 gives the plain natural gradient."
    )
    epochs: int | None = option(None, "Passes over each collection; for trpo, the value network's.")
    minibatch_size: int | None = option(
        None,
        "The most steps in each update of those passes. A recurrent policy gets whole episodes or "
        "fragments that add up to about this many.",
    )
    info_keywords: tuple[str, ...] = option(
        (),
        "An entry of each episode's last info, such as is_success, whose mean becomes a column. "
        "Repeat it, or use commas, for more.",
    )
    eval_every: int = option(
        0,
        "Evaluate after every this many iterations and after the last, and keep the best policy; "
        "0 never does.",
    )
    eval_episodes: int = option(20, "Episodes in each evaluation.")
    eval_deterministic: bool = option(
        True, "Evaluate with the most likely action in place of a sample."
    )
    checkpoint_every: int = option(
        10, "Save after every this many iterations, and always at the end."
    )
    snapshot_every: int = option(
        0, "Keep the first policy, and that after every this many iterations; 0 keeps none."
    )
    tensorboard: bool = option(
        False, "Also write the metrics for TensorBoard. It needs the tensorboard extra."
    )


def resolve(
    given: Mapping[str, Any], *, own_loss: bool = False, learner: Any = None
) -> dict[str, Any]:
    """Returns every option, checked, with defaults filled in; `None` where one does not apply."""
    names = [field.name for field in dataclasses.fields(Options)]
    if unknown := sorted(set(given) - set(names)):
        raise TypeError(f"Unknown options: {', '.join(unknown)}. There are: {', '.join(names)}.")
    chosen = {name: value for name, value in given.items() if value is not None}
    if learner is not None:
        subject, defaults = "learner=, which has its own settings", {}
    elif own_loss:
        subject, defaults = "your own loss_fn", dict(_COMMON)
    else:
        subject = chosen.get("algorithm", "reinforce")
        checks.check_choice("algorithm", subject, DEFAULTS)
        defaults = {"algorithm": subject, **DEFAULTS[subject]}
    for name in chosen:
        users = [algorithm for algorithm, its in DEFAULTS.items() if name in {*its, "algorithm"}]
        if (users and name not in defaults) or (name == "anneal" and learner is not None):
            others = f", only to {', '.join(users)}" if users else ""
            raise ValueError(f"{name} does not apply to {subject}{others}.")
    if len(sizes := [name for name in _SIZES if name in chosen]) > 1:
        raise ValueError(f"Give {sizes[0]} or {sizes[1]}, not both.")
    if not sizes:
        steps = getattr(learner, "steps_per_iteration", _STEPS_PER_ITERATION.get(subject))
        chosen |= {"steps_per_iteration": steps} if steps else {"n_trajectories": 16}
    if "total_steps" not in chosen:
        defaults["iterations"] = DEFAULT_ITERATIONS
    checked = {name: hyperparameters.check(name, value) for name, value in chosen.items()}
    checked["info_keywords"] = _check_keywords(chosen.get("info_keywords", ()))
    options = vars(Options(**(defaults | checked)))
    _check_together(options)
    return options


def as_stored(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns them as they come back from JSON. Of a function, only that it is one is kept."""
    return {
        name: "a function" if callable(value) else list(value) if type(value) is tuple else value
        for name, value in options.items()
    }


def with_later_ones(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Adds to a stored run's options those that came after it, as it behaved."""
    defaults = vars(Options()) | DEFAULTS.get(stored.get("algorithm") or "", _COMMON)
    return as_stored(defaults) | dict(stored)


def _check_keywords(given: Any) -> tuple[str, ...]:
    parts = (
        part for name in checks.check_names("info_keywords", given) for part in name.split(",")
    )
    keywords = tuple(dict.fromkeys(filter(None, map(str.strip, parts))))
    for keyword in keywords:
        if {keyword, f"eval_{keyword}"} & {
            *COLUMNS,
            "entropy",
            *map("eval_{}".format, {*keywords} - {keyword}),
        }:
            raise ValueError(
                f"info_keywords names {keyword!r}, whose column is taken. Rename that entry."
            )
    return keywords


def _check_together(options: Mapping[str, Any]) -> None:
    if options["segment_steps"] and options["baseline"] not in (None, "value"):
        raise ValueError(
            "segment_steps cuts episodes, whose returns then need a value network. Use "
            'algorithm="a2c", "ppo" or "trpo", or baseline="value".'
        )
    for name in hyperparameters.SCHEDULED:
        if callable(options[name]) and options[f"final_{name}"] is not None:
            raise ValueError(f"{name} is a schedule already, so leave out final_{name}.")
