"""Holds the BUILD file to the tree, and the imports to its layers."""

import ast
import collections
import functools
import graphlib
import pathlib
import re
import subprocess
import sys

import pytest
from absl.testing import absltest

import rollgrad

ROOT = pathlib.Path(__file__).parent.parent
# What workers, a study's parent and the command's help start from.
LIGHT_MODULES = (
    *("_workers.service", "_workers.ray_transport", "_scoring.shelf", "_acting.teams.executor"),
    "_acting.teams.casting",
    *("_onnx.onnx_engine", "_tracing.dense", "_cli.cli", "adapters", "batch_env", "datasets"),
    *("studies", "testing", "training", "trajectory_batch_stats", "video", "wrappers"),
)
PRIVATE_PARTS = r"tensorflow(_probability)?\.python|keras\.src|tf\.__internal__|_flatten_layers"


def glob(patterns, exclude=()):
    found = (str(path.relative_to(ROOT)) for pattern in patterns for path in ROOT.glob(pattern))
    return [path for path in found if path not in exclude]


def read_targets():
    """The BUILD file keeps to the part of Starlark that is also Python."""
    targets = {}
    ignored = dict.fromkeys(("package", "licenses", "exports_files"), lambda *_, **__: None)
    rules = dict.fromkeys(
        ("py_library", "py_test"), lambda name, **rest: targets.update({name: rest})
    )
    exec((ROOT / "BUILD").read_text(), {"glob": glob, **ignored, **rules})
    return targets


def module_of(source):
    return source.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imports_of(source):
    """Yields each imported name, those inside functions too."""
    for node in ast.walk(ast.parse((ROOT / source).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


class LayersTest(absltest.TestCase):
    targets = read_targets()

    @classmethod
    @functools.cache
    def allowed(cls, layer):
        below = (cls.allowed(name[1:]) for name in cls.targets[layer].get("deps", ()))
        return {layer}.union(*below)

    def test_each_source_is_in_exactly_one_target(self):
        listed = [source for target in self.targets.values() for source in target["srcs"]]
        on_disk = glob(["rollgrad/**/*.py", "tests/**/*.py"])
        self.assertEqual(collections.Counter(listed), collections.Counter(on_disk))

    @pytest.mark.slow
    def test_no_layer_imports_a_later_one(self):
        graphlib.TopologicalSorter(
            {f":{name}": target.get("deps", ()) for name, target in self.targets.items()}
        ).prepare()
        layers = {src: name for name, target in self.targets.items() for src in target["srcs"]}
        layers_by_module = {module_of(source): layer for source, layer in layers.items()}
        violations = [
            (source, name)
            for source, layer in layers.items()
            for name in imports_of(source)
            if layers_by_module.get(name, layer) not in self.allowed(layer)
        ]
        self.assertEmpty(violations)

    @pytest.mark.slow
    def test_no_package_imports_the_private_names_of_another(self):
        violations = [
            (source, name)
            for source in glob(["rollgrad/**/*.py"])
            for name in imports_of(source)
            if re.match(r"rollgrad\.\w+\b.*\._[a-z]", name)
            and name.split(".")[1] != module_of(source).split(".")[1]
        ]
        self.assertEmpty(violations)

    @pytest.mark.slow
    def test_what_workers_and_help_need_loads_without_tensorflow(self):
        modules = [f"rollgrad.{name}" for name in LIGHT_MODULES]
        script = (
            f"import sys, {', '.join(modules)}; print({{'tensorflow', 'keras'}} & {{*sys.modules}})"
        )
        self.assertEqual(
            subprocess.check_output([sys.executable, "-c", script], text=True), "set()\n"
        )

    def test_private_parts_of_tensorflow_are_reached_from_one_package_alone(self):
        sources = glob(["rollgrad/**/*.py"])
        users = {
            x.split("/")[1] for x in sources if re.search(PRIVATE_PARTS, (ROOT / x).read_text())
        }
        self.assertEqual(users, {"_tensorflow"})

    def test_no_two_classes_share_a_name(self):
        texts = ((ROOT / source).read_text() for source in glob(["rollgrad/**/*.py"]))
        names = [name for text in texts for name in re.findall(r"^class _?(\w+)", text, re.M)]
        self.assertEqual({name for name in names if names.count(name) > 1}, {"A2C", "PPO"})

    def test_public_modules_are_listed_and_name_what_they_export(self):
        public = [path.stem for path in (ROOT / "rollgrad").iterdir() if path.name[0].islower()]
        self.assertCountEqual(set(public) - {"py"}, rollgrad.__all__)
        reference = "".join(path.read_text() for path in (ROOT / "docs/reference").iterdir())
        for name in rollgrad.__all__:
            module = getattr(rollgrad, name)
            self.assertEmpty([each for each in module.__all__ if not hasattr(module, each)])
            self.assertIn(f"::: rollgrad.{name}\n", reference)
