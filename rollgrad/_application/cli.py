"""The `rollgrad` command: picks the sub-command, parses its flags and reports mistakes."""

import importlib
import os
import sys
from collections.abc import Sequence

from absl import flags

import rollgrad
from rollgrad._basics.errors import WorkerError

COMMANDS = {
    "train": "Train a policy on a Gymnasium environment.",
    "evaluate": "Measure the return of a run's policy.",
    "record": "Make videos of a run's policy.",
    "plot": "Draw the learning curves of runs.",
    "check": "Check a gradient estimator.",
    "landscape": "Plot the return around a policy.",
}

_USER_MISTAKES = (flags.Error, ValueError, OSError, ModuleNotFoundError, WorkerError)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, given without the program's name, and returns its exit status."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help", "--version"):
        print(rollgrad.__version__ if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        print(f"rollgrad: unknown command {name!r}.\n\n{_usage()}", file=sys.stderr)
        return 2
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    command = importlib.import_module(f"rollgrad._application.commands.{name}")
    flag_values = flags.FlagValues()
    flag_values.set_gnu_getopt()
    command.define_flags(flag_values)
    if "--help" in arguments or "-h" in arguments:
        print(f"{command.__doc__}\n{flag_values.get_help(include_special_flags=False)}")
        return 0
    try:
        return command.run(flag_values, flag_values([name, *arguments])[1:]) or 0
    except _USER_MISTAKES as error:
        print(f"rollgrad {name}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"rollgrad {name}: interrupted.", file=sys.stderr)
        return 130


def _usage() -> str:
    lines = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: rollgrad COMMAND [--flags]\n\n{lines}\n\nrollgrad COMMAND --help lists its flags."
    )
