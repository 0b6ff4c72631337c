"""What a release had, and the manual still shows, takes the calls that it took."""

import itertools
import json
import pathlib
import re

from absl.testing import parameterized

from tests import surface

RELEASES = sorted((pathlib.Path(__file__).parent / "data").glob("surface-*.json"))
ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# The changelog has an upgrade step for each.
MEANT = {f"wrappers.Normalize: {name} has another default" for name in ("discount", "clip_rewards")}
MEANT |= {"training.train: seed has another default"}
MEANT |= {
    f"{name}: max_steps has another default"
    for name in (
        *("datasets.collect", "evaluation.evaluate_policy", "video.record_episodes"),
        "gradient_checks.measure_signal_to_noise",
        "trajectory_collector.collect_trajectories",
        "trajectory_collector.repeat_collect_trajectories",
    )
}
# An algorithm's fields have moved to its learner. The flags, which are held below, still give them.
TABLES_OF_OPTIONS = ("training.Options", "training.Settings")


def breaks_of(released, present):
    """Yields each way in which a call that fits `released` could fail, or change, now."""
    by_name = {name: (kind, default) for name, kind, default in present}
    kinds = {kind for _, kind, _ in present}
    places = [name for name, kind, _ in present if kind in POSITIONAL]
    for (name, kind, default), place in zip(released, itertools.count()):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"*{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        elif kind in POSITIONAL and name not in places[place : place + 1]:
            yield f"{name} has moved"
        elif by_name[name][0] == "POSITIONAL_ONLY" != kind:
            yield f"{name} is no longer a keyword"
        elif default not in (None, by_name[name][1]):
            yield f"{name} has another default"
    known = {name for name, _, _ in released}
    for name, kind, default in present:
        if name not in known and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def words_shown():
    """Returns the words of the manual's code, but for its list of upgrade steps."""
    text = "".join(page.read_text() for page in PAGES if page.stem.lower() != "changelog")
    return set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))))


def is_shown(path, words):
    return (
        not path.startswith(TABLES_OF_OPTIONS)
        and set(re.findall(r"\.([A-Za-z]\w*)", path)) <= words
    )


class SurfaceTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.present = surface.describe()

    @parameterized.named_parameters((path.stem, path) for path in RELEASES)
    def test_every_name_that_is_shown_takes_the_calls_that_it_took(self, path):
        words, present = words_shown(), self.present["names"]
        names = json.loads(path.read_text())["names"]
        released = {name: each for name, each in names.items() if is_shown(name, words)}
        self.assertIn("batch_env.BatchEnv.set_attr", released)
        self.assertEmpty(released.keys() - present.keys())
        self.assertEmpty(
            [
                f"{name}: {problem}"
                for name, parameters in released.items()
                for problem in breaks_of(parameters or [], present[name] or [])
                if f"{name}: {problem}" not in MEANT
                and (problem.split()[0] in words or not problem.endswith(" is gone"))
            ]
        )

    @parameterized.named_parameters((path.stem, path) for path in RELEASES)
    def test_every_released_flag_keeps_its_choices_and_its_default(self, path):
        for command, flags in json.loads(path.read_text())["flags"].items():
            for name, released in flags.items():
                present = self.present["flags"][command][name]
                self.assertContainsSubset(released["choices"], present["choices"], name)
                # The changelog says how these defaults now follow from the task.
                if name not in ("--max_steps", "--backend", "--init_std"):
                    self.assertEqual(present["default"], released["default"], name)

    @parameterized.parameters(
        (lambda a, b=1, c=0, *, d=2, **rest: None, []),
        (lambda a=0, b=1, *, d=2, e=3, **rest: None, []),
        (lambda a, *, d=2, **rest: None, ["b is gone"]),
        (lambda a, c=0, b=1, *, d=2, **rest: None, ["b has moved"]),
        (lambda a, *, b=1, d=2, **rest: None, ["b has moved"]),
        (lambda a, /, b=1, *, d=2, **rest: None, ["a is no longer a keyword"]),
        (lambda a, b=1, *, d=3, **rest: None, ["d has another default"]),
        (lambda a, b=1, *, d=2, e, **rest: None, ["e is new and required"]),
        (lambda a, b=1, *, d=2: None, ["*rest is gone"]),
    )
    def test_only_an_addition_is_no_break(self, changed, expected):
        released = surface.parameters_of(lambda a, b=1, *, d=2, **rest: None)
        self.assertEqual(list(breaks_of(released, surface.parameters_of(changed))), expected)
