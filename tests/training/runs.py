"""Reading runs back, for the trainer's tests."""

import csv
import json
import pathlib
import zipfile

import numpy as np

from rollgrad import training


def metrics_of(folder):
    """Returns the rows of metrics.csv as text, without the wall time."""
    with pathlib.Path(folder, "metrics.csv").open() as file:
        return [{**row, "wall_time": None} for row in csv.DictReader(file)]


def arrays_of(path):
    with np.load(path) as archive:
        skipped = ("history", "random", "file_sizes", "best_policy", "env/settings")
        return {name: archive[name] for name in archive.files if not name.endswith(skipped)}


def assert_same_run(found, expected):
    np.testing.assert_equal(metrics_of(found), metrics_of(expected))
    for path in expected.glob("*.npz"):
        np.testing.assert_equal(arrays_of(found / path.name), arrays_of(path))
    for path in expected.glob("monitor/*"):
        logs = (each.read_text().splitlines()[1:] for each in (found / "monitor" / path.name, path))
        np.testing.assert_equal(*([row.split(",")[:2] for row in log] for log in logs))


def assert_same_files(found, expected):
    """Also compares which files there are, and the saved policies."""
    names, needed = (
        {path.name for path in folder.iterdir() if path.is_file()} for folder in (found, expected)
    )
    np.testing.assert_equal(names, needed)
    assert_same_run(found, expected)
    for path in expected.glob("*.keras"):
        np.testing.assert_equal(*(_policy_in(each) for each in (found / path.name, path)))


def _policy_in(path):
    with zipfile.ZipFile(path) as archive:
        statistics = json.loads(archive.read("config.json"))["build_config"]["agent"]
    return statistics, training.load_policy(path).get_weights()
