"""The `rollgrad` command: picks the sub-command, parses its flags and reports mistakes."""

import contextlib
import importlib
import os
import re
import signal
import sys
import textwrap
import threading
import types
import warnings
from collections.abc import Iterator, Sequence

from absl import flags

import rollgrad
from rollgrad._cli import own_modules, quiet
from rollgrad._runs import flag_files, settings_flags
from rollgrad._support.errors import NonFiniteError, WeightsError, WorkerError, message_of

COMMANDS = {
    "train": "Train a policy on a Gymnasium environment.",
    "evaluate": "Measure the return of a run's policy.",
    "record": "Make videos of a run's policy.",
    "export": "Write a run's policy as an ONNX file.",
    "study": "Train over many seeds and settings.",
    "compare": "Compare runs, with intervals.",
    "plot": "Draw the learning curves of runs.",
    "check": "Check a gradient estimator.",
    "landscape": "Plot the return around a policy.",
}

_HELP = {"--help", "-h"}
_USER_MISTAKES = (flags.Error, ValueError, OSError, ModuleNotFoundError, WeightsError, WorkerError)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, given without the program's name, and returns its exit status.

    Without one it runs the process's own, and then also takes charge of its standard error.
    """
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help", "--version"):
        print(rollgrad.__version__ if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        print(f"rollgrad: unknown command {name!r}.\n\n{_usage()}", file=sys.stderr)
        return 2
    if argv is None:
        os.environ["KERAS_BACKEND"] = "tensorflow"  # Whatever the user's other projects need.
        quiet.silence_tensorflow()
        warnings.formatwarning = lambda message, *_, **__: f"rollgrad {name}: warning: {message}\n"
    command = importlib.import_module(f"rollgrad._cli.{name}")
    try:
        with _termination_as_interrupt():
            return _run(command, [name, *arguments])
    except _USER_MISTAKES as error:
        # A worker's traceback would only show where rollgrad noticed the number.
        text, is_numeric = message_of(error), isinstance(error, NonFiniteError)
        _report(name, text.partition("\n\nIn worker")[0] if is_numeric else text, error)
        return 2
    except KeyboardInterrupt as error:
        _report(name, "interrupted.", error)
        return 130


def _flags_of(command: types.ModuleType) -> flags.FlagValues:
    flag_values = flags.FlagValues()
    flag_values.set_gnu_getopt()
    command.define_flags(flag_values)
    return flag_values


def _run(command: types.ModuleType, argv: list[str]) -> int:
    """Runs a command. It parses twice, since the learner decides which other flags there are."""
    flag_values, known, users_flags = (_flags_of(command) for _ in range(3))
    wants_help = not _HELP.isdisjoint(argv)
    expanded = flag_files.expand([each for each in argv if each not in _HELP])
    others = flag_files.parse(expanded, known, known_only=True)
    of_runs = set(filter(own_modules.is_of_run, {x for each in expanded for x in each.sources}))
    typed = [each for each in expanded if of_runs.isdisjoint(each.sources)]
    flag_files.parse(typed, users_flags, known_only=True)
    with own_modules.importable(known, users_flags, others, of_runs):
        # Their fields take TensorFlow to read, which a command that names none need not wait for.
        if hasattr(command, "own_learners") and (
            (own := command.own_learners(known)) or others or wants_help
        ):
            settings_flags.define_for_learners(flag_values, own)
        if wants_help:
            print(f"{command.__doc__}\n{_flags_help(flag_values)}")
            return 0
        return command.run(flag_values, flag_files.parse(expanded, flag_values)) or 0


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Makes a job scheduler's SIGTERM act as Ctrl-C within the block."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _report(name: str, message: str, error: BaseException) -> None:
    print(f"rollgrad {name}: {message}", *getattr(error, "__notes__", ()), file=sys.stderr)


def _flags_help(flag_values: flags.FlagValues) -> str:
    entries = {"--flagfile": "Read more flags from this file, one on each line."}
    for name in flag_values:
        flag = flag_values[name]
        default = "" if flag.default is None else f" (default: {flag.default})"
        text = re.sub(r"\.?;\s+repeat this option.*", ". It may be repeated.", flag.help)
        entries[f"--[no]{name}" if flag.boolean else f"--{name}"] = f"{text}{default}"
    return "\n".join(
        textwrap.fill(f"  {name}: {text}", 100, subsequent_indent=" " * 6)
        for name, text in entries.items()
    )


def _usage() -> str:
    lines = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: rollgrad COMMAND [--flags]\n\n{lines}\n\nrollgrad COMMAND --help lists its flags."
    )
