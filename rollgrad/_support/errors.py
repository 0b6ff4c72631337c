"""Errors that come from environments and workers, and the text of any error."""

import contextlib
import traceback
from collections.abc import Iterator


def message_of(error: BaseException) -> str:
    """Returns its message; or, if it has none, as after a bare `assert`, its type and place."""
    if (text := str(error)).strip():
        return text
    frames = traceback.extract_tb(error.__traceback__)
    place = f" in {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}"


def one_line(message: str) -> str:
    """Returns the start of a library's long message, to quote as a cause."""
    return " ".join(message.split())[:300]


def summary_of(error: BaseException) -> str:
    """Returns the error's type and its message."""
    return f"{type(error).__name__}: {error}" if str(error).strip() else message_of(error)


@contextlib.contextmanager
def naming_role(role: str, *others: type[Exception]) -> Iterator[None]:
    """Puts the role, if there is one, before an error about its arguments, or one of `others`."""
    named: tuple[type[Exception], ...] = (ValueError, TypeError, *others)
    try:
        yield
    except named as error:
        if not role:
            raise
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"The role {role!r}: {error}") from error


class WorkerError(RuntimeError):
    """An environment failed in a worker. The message holds the worker's traceback."""


class WorkerDiedError(WorkerError):
    """A worker exited or was killed, and its episodes could not be recovered."""


class WorkerTimeoutError(WorkerError, TimeoutError):
    """A worker did not answer within the batch's `timeout`."""


class AgentsWaitError(Exception):
    """An agent has yet to join its world, so the collection must be made as a team's is."""


class NonFiniteError(ValueError):
    """An environment or a policy gave a NaN or an infinity."""


class WeightsError(Exception):
    """Marks an error that the policy's weights caused, so that a trainer can go back."""


class PolicyNotFiniteError(NonFiniteError, WeightsError):
    """A policy gave a NaN or an infinity for ordinary observations."""
