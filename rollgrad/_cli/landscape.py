"""usage: rollgrad landscape RUN [RUN [RUN]] [--flags]

Plots the return around the policies of runs, in the first run's environment.

  rollgrad landscape runs/a                  along random directions, in pairs
  rollgrad landscape runs/a --plane          over a random plane
  rollgrad landscape runs/a runs/b           along the line between two
  rollgrad landscape runs/a runs/b runs/c    over the plane through three

A RUN may also be one of a run's .keras files, such as runs/a/snapshots/iteration-10.keras. After
the first, it may be any .keras file, or a .npy file of flat weights.
"""

import pathlib
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from absl import flags

from rollgrad._cli import run_flags
from rollgrad._runs import run_folder
from rollgrad._runs.blueprint import Blueprint

_SHAPE_FLAGS = {
    "random_directions": ("n_directions", "radius"),
    "line": ("n_points", "span"),
    "plane": ("n_points", "span"),
}


def define_flags(flag_values: flags.FlagValues) -> None:
    own: dict[str, Any] = {"flag_values": flag_values}
    run_flags.define(flag_values, n_episodes=32)
    flag_values.set_default("deterministic", False)
    flags.DEFINE_string("out", "landscape.png", "A .png, .svg, .pdf or .html file.", **own)
    flags.DEFINE_list("names", None, "Of the policies, for the table and the plot.", **own)
    flags.DEFINE_boolean("plane", False, "With one run: a random plane.", **own)
    flags.DEFINE_integer("n_points", None, "On a line (11), or each axis of a plane (9).", 2, **own)
    flags.DEFINE_list("span", None, "The ends of the line or of each axis, as in -0.5,1.5.", **own)
    flags.DEFINE_integer("n_directions", None, "How many random directions (50).", 1, **own)
    flags.DEFINE_float("radius", None, "The step along each of them (0.1).", **own)
    flags.DEFINE_float("discount", 1.0, "Of the return.", 0, 1, **own)
    flags.DEFINE_float("entropy_weight", 0.0, "Add this much entropy to each reward.", **own)


def run(flag_values: flags.FlagValues, arguments: Sequence[str]) -> None:
    if not 1 <= len(arguments) <= 3:
        raise ValueError(f"Give the folders of one, two or three runs; got {arguments}.")
    if flag_values.plane and len(arguments) == 2:
        raise ValueError("A plane needs one run, or three.")
    kind = "plane" if flag_values.plane else list(_SHAPE_FLAGS)[len(arguments) - 1]
    options = _shape_options(flag_values, kind)
    first, *others = (_policy_file(argument, flag_values) for argument in arguments)
    folder, choice = _run_of(first)
    from rollgrad._reports import reports

    reports.check_file_name(flag_values.out)
    with run_flags.load(flag_values, [folder], **choice) as saved:
        from rollgrad import landscapes
        from rollgrad.landscapes import ends

        _warn_of_other_statistics(
            first, [path for path in others if path.suffix != ".npy"], saved.policy
        )
        options["names"] = ends.names_of([first, *others], flag_values.names)
        if others:
            options.update({"other": others[0]} if kind == "line" else {"others": others})
        landscape = getattr(landscapes, kind)(
            saved.env,
            saved.policy,
            discount=flag_values.discount,
            entropy_weight=flag_values.entropy_weight,
            progress=sys.stderr.isatty(),
            **run_flags.episode_options(flag_values, saved),
            **options,
        )
    print(landscape)
    landscape.save(flag_values.out)
    print(flag_values.out)


def _warn_of_other_statistics(
    first: pathlib.Path, others: Sequence[pathlib.Path], policy: Any
) -> None:
    """A policy that holds its normalisers brings their statistics along."""
    from rollgrad._agents import agent as agents

    holds_them = bool((agent := agents.of(policy)) and agent.surroundings.has_gym_parts)
    ours, *theirs = (Blueprint.read(path) or Blueprint() for path in (first, *others))
    for path, blueprint in zip(others, theirs, strict=True):
        if not blueprint.has_state_of(ours, but_normalizers=holds_them):
            warnings.warn(
                f"{path} was trained under other wrappers' statistics than {first}, whose batch "
                "all act on here. So it may score less than it does in its own.",
                stacklevel=2,
            )


def _shape_options(flag_values: flags.FlagValues, kind: str) -> dict[str, Any]:
    names = [name for names in _SHAPE_FLAGS.values() for name in names]
    options: dict[str, Any] = {
        name: flag_values[name].value for name in names if flag_values[name].present
    }
    for name in options.keys() - _SHAPE_FLAGS[kind]:
        fitting = " and ".join(f"--{each}" for each in _SHAPE_FLAGS[kind])
        raise ValueError(f"--{name} does not apply here. For {kind}, there are {fitting}.")
    if "span" in options:
        try:
            options["span"] = tuple(map(float, options["span"]))
        except ValueError:
            raise ValueError("--span must be two numbers, as in --span=-0.5,1.5.") from None
    return options


def _policy_file(argument: str, flag_values: flags.FlagValues) -> pathlib.Path:
    path = pathlib.Path(argument)
    if path.is_file():
        return path
    return run_folder.policy_path(path, best=flag_values.best, snapshot=flag_values.snapshot)


def _run_of(path: pathlib.Path) -> tuple[str, dict[str, Any]]:
    """Returns the folder of the run that has this policy, and how `load_run` is asked for it."""
    if path.name in (run_folder.POLICY, run_folder.BEST_POLICY):
        return str(path.parent), {"best": path.name == run_folder.BEST_POLICY, "snapshot": None}
    folder = path.absolute().parent.parent
    for iteration, snapshot in run_folder.find_snapshots(folder).items():
        if snapshot.samefile(path):
            return str(folder), {"best": False, "snapshot": iteration}
    raise ValueError(f"{path} belongs to no run, so it has no environment. Name a run first.")
