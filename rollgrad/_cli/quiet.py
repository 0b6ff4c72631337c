"""Keeps TensorFlow's logging from the command's user. `TF_CPP_MIN_LOG_LEVEL=0` shows it all.

Some of its C++ code ignores that variable, and writes to standard error at any time: when it is
imported, or when a graph first meets an operation that this processor runs another way.
"""

import functools
import logging
import os
import subprocess
import sys
import warnings

# A process and not a thread, so that the last words of a crash still get through.
_FILTER = r"""
import re, sys
is_log = re.compile(
    rb"[IWE]\d{4} [\d:.]+ +\d+ \S+:\d+\] |[\d-]{10} [\d:.]+: [IWE] |WARNING: All log messages bef"
).match
goes_on = re.compile(rb"(=== Source Location Trace: ===|\S+\.(cc|h):\d+)?\s*$").match
in_log = False
for line in sys.stdin.buffer:
    in_log = is_log(line) or (in_log and goes_on(line))
    if not in_log:
        sys.stdout.buffer.write(line)
        sys.stdout.flush()
"""


def silence_tensorflow() -> None:
    """Hides TensorFlow's logging, but for fatal errors, until the process ends."""
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") not in ("2", "3") or sys.stderr is None:
        return
    logging.getLogger("tensorflow").addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", module=r"(tensorflow|tensorflow_probability|tf_keras)\b")
    _filter_native_output()


@functools.cache
def _filter_native_output() -> "subprocess.Popen[bytes]":
    # Python's own output goes round the filter: a progress bar needs its terminal.
    sys.stderr.flush()
    sys.stderr = open(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace")  # noqa: SIM115
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _FILTER],
        stdin=subprocess.PIPE,
        stdout=sys.stderr,
        start_new_session=True,  # Out of Ctrl-C's reach. It ends when its input does.
    )
    assert process.stdin is not None
    with process.stdin:
        os.dup2(process.stdin.fileno(), 2)
    return process
