"""One call of the user's function, in a process that makes no other."""

import contextlib
import dataclasses
import math
import numbers
import os
import pathlib
import pickle
import pkgutil
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from typing import IO, Any, ClassVar

import cloudpickle

from rollgrad._runs import study_folder
from rollgrad._runs.study_folder import RunOutcome
from rollgrad._support.errors import summary_of

ONE_THREAD = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1")
_FOREIGN = re.compile(r"[\\/](tensorflow|tensorflow_probability|tf_keras)[\\/]")
# A function holds these after `from random import gauss`, say. A copy would miss the run's seed.
_OF_EACH_PROCESS = ("random:_inst", "numpy.random.mtrand:_rand", "os:environ")


class JobPickler(cloudpickle.Pickler):
    """Leaves out the objects of which a job has its own."""

    names: ClassVar = {id(pkgutil.resolve_name(name)): name for name in _OF_EACH_PROCESS}

    def reducer_override(self, value: Any) -> Any:
        if name := self.names.get(id(value)):
            return pkgutil.resolve_name, (name,)
        return super().reducer_override(value)


@dataclasses.dataclass(frozen=True)
class JobCall:
    """One call of a study's function, as it is sent to a job.

    Attributes:
        pickled: The function and its settings. To unpickle them may start TensorFlow's threads.
        seed: Of the run.
        folder: Of the run; `None` for a check of the settings.
    """

    pickled: bytes
    seed: int
    folder: pathlib.Path | None = None


@dataclasses.dataclass(frozen=True)
class Answer:
    """What a job sends back for one call.

    Attributes:
        outcome: Of the call.
        warnings: The texts of those that it gave.
        files: By their paths in the run's folder, if it was made on another machine.
    """

    outcome: RunOutcome
    warnings: tuple[str, ...] = ()
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)


def failure(cause: str) -> Answer:
    return Answer(RunOutcome(study_folder.FAILED, error=cause))


def load_libraries() -> None:
    """Imports what most runs need. It runs nothing in TensorFlow, so a fork of it is sound."""
    os.environ.update(ONE_THREAD)
    with open(os.devnull, "w") as nowhere, _descriptors_into(nowhere):
        import rollgrad._runs.checkpoints  # noqa: F401


def answer(call: JobCall) -> Answer:
    log = os.devnull if call.folder is None else call.folder / study_folder.LOG
    load_libraries()
    with _output_into(log):
        with warnings.catch_warnings(record=True) as caught:
            outcome = _outcome(call)
        ours = [each for each in caught if not _FOREIGN.search(each.filename)]
        texts = tuple(dict.fromkeys(str(each.message) for each in ours))
        for text in texts:
            print(f"Warning: {text}")
    return Answer(outcome, texts)


def answer_with_files(call: JobCall, files: dict[str, bytes], paths: list[str]) -> Answer:
    """Makes the run in a folder of this machine, which starts with `files`."""
    sys.path += [path for path in paths if path not in sys.path]
    if call.folder is None:
        return answer(call)
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
        found = answer(dataclasses.replace(call, folder=folder))
        return dataclasses.replace(found, files=files_in(folder))


def files_in(folder: pathlib.Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _outcome(call: JobCall) -> RunOutcome:
    import keras

    try:
        # The user's modules are imported in between, and may draw numbers or set seeds.
        keras.utils.set_random_seed(call.seed % 2**32)
        function, settings = pickle.loads(call.pickled)
        keras.utils.set_random_seed(call.seed % 2**32)
        if call.folder is None:
            function(**settings)
            return RunOutcome(study_folder.FINISHED)
        return RunOutcome(
            study_folder.FINISHED, _as_score(function(out=call.folder, seed=call.seed, **settings))
        )
    except (Exception, SystemExit) as error:
        traceback.print_exception(error)
        return failure(summary_of(error)).outcome


def _as_score(returned: Any) -> float | None:
    if not isinstance(returned, numbers.Real) and getattr(returned, "shape", None) != ():
        return None
    if not math.isfinite(score := float(returned)):
        raise ValueError(f"The function returned a score of {score}.")
    return score


@contextlib.contextmanager
def _output_into(path: Any) -> Iterator[None]:
    """Sends all output to a file, compiled code's too, away from the progress bar."""
    with (
        open(path, "a", 1, "utf-8", "backslashreplace") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
        _descriptors_into(log),
    ):
        yield


@contextlib.contextmanager
def _descriptors_into(file: IO[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for descriptor in (1, 2):
            stack.callback(os.close, before := os.dup(descriptor))
            stack.callback(os.dup2, before, descriptor)
            os.dup2(file.fileno(), descriptor)
        yield
