"""Keeps code that came with a run from running on the word of that run's files. No TensorFlow."""

import os
import pathlib
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from typing import Any

from rollgrad._files.files import PathLike
from rollgrad._runs import run_folder, study_folder


def modules_named(settings: Mapping[str, Any]) -> list[str]:
    """Returns the modules that these settings, or flags, would import."""

    def values(*names: str) -> Iterator[str]:
        for value in filter(None, map(settings.get, names)):
            yield from [value] if isinstance(value, str) else value

    recipes = values("policy", "learner", "wrapper", "loss")
    classes = (text.strip().partition(":")[0] for text in recipes)
    ids = (text.rpartition(":")[0] for text in values("env"))
    return list(filter(None, (*values("import", "imports"), *classes, *ids)))


def check(folder: PathLike, modules: Iterable[str], allowed: Collection[str] = ()) -> None:
    """Raises if one of the modules would be loaded from among a run's files. It imports nothing.

    Args:
        folder: Of the run.
        modules: Those that the run's files name.
        allowed: Those that the user has named.
    """
    root = root_of(folder)
    for module in modules:
        for name, path in sources_of(module):
            is_allowed = any(f"{each}.".startswith(f"{name}.") for each in allowed)
            if not is_allowed and is_inside(path, root):
                raise ValueError(
                    f"The run's files name the module {module}, but {path} came with the run, so "
                    f"it is not run on their word. If you trust it, pass --import={module}, or in "
                    "Python import it first."
                )


def holds_run(folder: pathlib.Path) -> bool:
    """Says whether the folder is that of a run or of a study."""
    marks = run_folder.CHECKPOINT, run_folder.POLICY, run_folder.METRICS, study_folder.PLAN
    return any(os.path.isfile(folder / name) for name in marks)


def root_of(folder: PathLike) -> pathlib.Path:
    """Returns the folder of all that came with a run: its own, or its study's."""
    run = pathlib.Path(os.path.abspath(folder))
    return run.parent.parent if (run.parent.parent / study_folder.PLAN).is_file() else run


def sources_of(module: str) -> Iterator[tuple[str, pathlib.Path]]:
    """Yields the name and the file of each module that importing this one would start with.

    The working directory is searched last, as it is by the command.
    """
    name, search = "", [*sys.path, os.getcwd()]
    for part in module.split("."):
        name = f"{name}.{part}" if name else part
        if name in sys.modules:
            search = list(getattr(sys.modules[name], "__path__", ()))
            continue
        # By its last part alone: a full name would need its package to be imported.
        if (spec := PathFinder.find_spec(part, search)) is None:
            return
        if spec.origin is None:  # A package of folders alone, which has no code of its own.
            search = [os.path.join(each, part) for each in search]
        else:
            yield name, pathlib.Path(spec.origin)
            search = list(spec.submodule_search_locations or ())


def is_inside(path: pathlib.Path, root: pathlib.Path) -> bool:
    """Says whether a file lies under `root`, and is no part of the Python that is running."""
    if path.is_relative_to(sys.prefix) and not root.is_relative_to(sys.prefix):
        return False
    # The file may be a link that leads out of the folder, and so may any folder above it.
    places = (each.resolve() for each in (path, *pathlib.Path(os.path.abspath(path)).parents))
    return any(each.is_relative_to(root.resolve()) for each in places)
