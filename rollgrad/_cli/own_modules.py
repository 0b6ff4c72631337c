"""Lets a command import from the working directory, unless that came with a run."""

import contextlib
import os
import pathlib
import sys
from collections.abc import Collection, Iterator, Sequence

from absl import flags

from rollgrad._runs import run_code, run_folder


def is_of_run(flag_file: pathlib.Path) -> bool:
    """Says whether a flag file is a run's own, and so not the user's word."""
    return flag_file.name == run_folder.SETTINGS and run_code.holds_run(flag_file.parent)


@contextlib.contextmanager
def importable(
    all_flags: flags.FlagValues,
    users_flags: flags.FlagValues,
    paths: Sequence[str],
    settings_files: Collection[pathlib.Path],
) -> Iterator[None]:
    """Lets a flag name a module of the working directory; but none hides an installed package.

    Args:
        all_flags: The command's.
        users_flags: The same, without what runs' own files gave.
        paths: The command's arguments, which may be runs or their files.
        settings_files: The runs' own files that gave flags.
    """
    named, allowed = (
        run_code.modules_named(each.flag_values_dict()) for each in (all_flags, users_flags)
    )
    for path in settings_files:
        run_code.check(path.parent, named, allowed)
    here = pathlib.Path.cwd()
    opened = [*paths, *map(str, settings_files)]
    opened += [all_flags.out] if "resume" in all_flags and all_flags.out else []
    # Libraries try to import modules that may be missing, and would find a run's in their place.
    is_withheld = "import" not in all_flags or (
        any(run_code.is_inside(here, root) for root in _roots_of(opened))
        and not any(_comes_from(here, module) for module in allowed)
    )
    with contextlib.ExitStack() as stack:
        if not is_withheld:
            sys.path.append(str(here))
            stack.callback(_remove_last, str(here))
        yield


def _roots_of(paths: Sequence[str]) -> Iterator[pathlib.Path]:
    for each in paths:
        path = pathlib.Path(os.path.abspath(os.path.expanduser(each)))
        folders = (path.parent, path.parent.parent) if os.path.isfile(path) else (path,)
        yield from map(run_code.root_of, filter(run_code.holds_run, folders))


def _comes_from(folder: pathlib.Path, module: str) -> bool:
    return any(run_code.is_inside(path, folder) for _, path in run_code.sources_of(module))


def _remove_last(folder: str) -> None:
    del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
