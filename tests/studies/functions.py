"""What the tests' studies run. Their jobs import this file."""

import os
import pathlib
import random
import signal
import time
import warnings


def product(out, seed, factor=1, broken=None):
    """Returns `factor * seed`. While the file `broken` exists, some runs go wrong."""
    print("pid", os.getpid(), "job", os.getppid())
    with (out / "tries").open("a") as file:
        file.write(f"{random.random()}\n")
    warnings.warn("The same in each run.", stacklevel=1)
    if broken and os.path.exists(broken):
        if (factor, seed) == (1, 1):
            raise KeyError("lava")
        if (factor, seed) == (1, 2):
            os.kill(os.getpid(), signal.SIGKILL)
    return factor * seed


def stuck_once(out, seed, marker, node):
    """The first run on a Ray node hangs. Each leaves a file, and returns its seed."""
    import ray

    if ray.get_runtime_context().get_node_id() == node:
        pathlib.Path(marker).touch()
        time.sleep(600)
    while not os.path.exists(marker):
        time.sleep(0.05)
    (out / "inner").mkdir()
    (out / "inner" / "seed").write_text(str(seed))
    return seed
