import gc
import os
import random
import sys

import pytest
from absl import flags
from hypothesis import settings

from tests import heavy_work

# The tensors are tiny, and PyTorch's threads spin for minutes when tests share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # A test may import it before rollgrad.
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

# Each full garbage collection would walk the millions of objects that the imports make.
gc.set_threshold(1_000_000)
sys.path.append(_CHILDREN := os.path.join(os.path.dirname(__file__), "children"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), _CHILDREN]))
# pytest's own workers are children too, but need the extras.
sys.meta_path[:] = [each for each in sys.meta_path if each.__module__ != "sitecustomize"]

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed_python():
    # Keras's initialisers, and batches without a seed, draw from here.
    random.seed(0)


@pytest.fixture(autouse=True)
def _mend_supersuit():
    # assertWarns reads this from every module, and SuperSuit answers with an ImportError.
    if "supersuit" in sys.modules:
        vars(sys.modules["supersuit"]).setdefault("__warningregistry__", {})


def pytest_configure():
    # absltest's temporary folders read flags, which only absltest.main would parse.
    flags.FLAGS.mark_as_parsed()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("slow"):
            item.add_marker("quick")


def pytest_collection_finish():
    heavy_work.watch()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    heavy_work.done.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if (
        call.when == "call"
        and report.passed
        and heavy_work.done
        and item.get_closest_marker("quick")
    ):
        report.outcome = "failed"
        report.longrepr = f"It {' and '.join(sorted(heavy_work.done))}: add @pytest.mark.slow."
    return report
