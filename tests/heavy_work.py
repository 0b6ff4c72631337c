"""Notes what a quick test may not do: start a process, or run what XLA compiles."""

import functools
import multiprocessing.process
import pathlib
import sys

_OURS = tuple(f"{pathlib.Path(__file__).parent.parent / name}/" for name in ("rollgrad", "tests"))

done = set()


def watch():
    """Is called once, when the tests have been imported."""
    sys.addaudithook(_note_process)
    process = multiprocessing.process.BaseProcess
    process.start = _noting("starts a process", process.start, lambda _: True)
    if "tensorflow" in sys.modules:
        from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

        # Each call counts, since an earlier test may have paid for the compilation.
        ConcreteFunction._call_flat = _noting(
            "compiles with XLA",
            ConcreteFunction._call_flat,
            lambda function: getattr(function._attrs.get("_XlaMustCompile"), "b", False),
        )


def _noting(work, method, applies):
    @functools.wraps(method)
    def noting(self, *args, **kwargs):
        if applies(self):
            done.add(work)
        return method(self, *args, **kwargs)

    return noting


def _note_process(event, _):
    if event in ("subprocess.Popen", "os.fork", "os.system"):
        caller = sys._getframe(1)
        while caller.f_globals["__name__"] == "subprocess":
            caller = caller.f_back
        # A library's own look-up, as of fonts, comes once and falls on any test.
        if caller.f_code.co_filename.startswith(_OURS):
            done.add("starts a process")
