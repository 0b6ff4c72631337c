"""A forked child has its parent's objects, but none of the threads or workers behind them."""

import os

_CURE = 'Start the child with multiprocessing.get_context("spawn"), or use backend="process".'


class Owner:
    """The first process to use something."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._pid: int | None = None

    def claim(self) -> "Owner":
        self._pid = self._pid or os.getpid()
        return self

    def check(self) -> None:
        """Raises in a fork of the owner, where going on would hang or garble its messages."""
        self.claim()
        if self._pid != os.getpid():
            raise RuntimeError(
                f"This process is a fork of one that had started {self._what}, which does not "
                f"survive a fork. {_CURE}"
            )


TENSORFLOW = Owner("TensorFlow")
