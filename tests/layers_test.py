"""Holds the BUILD file to the tree, and the imports to its layers."""

import ast
import collections
import pathlib
import re
import subprocess
import sys

import pytest
from absl.testing import absltest

import rollgrad

ROOT = pathlib.Path(__file__).parent.parent
LIGHT_LAYERS = (
    *("core", "batch_env", "wrappers", "adapters", "rollout"),
    *("datasets", "video", "trajectory_batch_stats"),
)
# Imports inside a function: for the few calls that need TensorFlow in a package that does not,
# and for the wrappers that make_batch_env puts on.
LAZY_UPWARD_IMPORTS = {
    "rollgrad/_core/records.py",
    "rollgrad/batch_env/_backend_choice.py",
    "rollgrad/batch_env/_factory.py",
    "rollgrad/datasets/__init__.py",
    "rollgrad/video/__init__.py",
    "rollgrad/wrappers/flatten_dict.py",
}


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
    """Yields each imported name, and whether the import stands at the top level."""
    tree = ast.parse((ROOT / source).read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names)):
                yield name, node in tree.body


class LayersTest(absltest.TestCase):
    targets = read_targets()

    def allowed(self, layer):
        below = (self.allowed(name[1:]) for name in self.targets[layer].get("deps", ()))
        return {layer}.union(*below)

    def test_each_source_is_in_exactly_one_target(self):
        listed = [source for target in self.targets.values() for source in target["srcs"]]
        on_disk = glob(["rollgrad/**/*.py", "tests/**/*.py"])
        self.assertEqual(collections.Counter(listed), collections.Counter(on_disk))

    @pytest.mark.slow
    def test_no_layer_imports_a_later_one(self):
        layers = {src: name for name, target in self.targets.items() for src in target["srcs"]}
        layers_by_module = {module_of(source): layer for source, layer in layers.items()}
        violations = [
            (source, name)
            for source, layer in layers.items()
            for name, is_top_level in imports_of(source)
            if layers_by_module.get(name, layer) not in self.allowed(layer)
            and (is_top_level or source not in LAZY_UPWARD_IMPORTS)
        ]
        self.assertEmpty(violations)

    @pytest.mark.slow
    def test_no_package_imports_the_private_names_of_another(self):
        violations = [
            (source, name)
            for source in glob(["rollgrad/**/*.py"])
            for name, _ in imports_of(source)
            if re.match(r"rollgrad\.\w+\b.*\._[a-z]", name)
            and name.split(".")[1] != module_of(source).split(".")[1]
        ]
        self.assertEmpty(violations)

    @pytest.mark.slow
    def test_what_workers_and_help_need_loads_without_tensorflow(self):
        modules = [module_of(src) for layer in LIGHT_LAYERS for src in self.targets[layer]["srcs"]]
        # Stable-Baselines3 itself imports TensorFlow, through TensorBoard.
        modules.remove("rollgrad.adapters._sb3")
        modules += ["rollgrad.testing", "rollgrad.training"]
        script = (
            f"import sys, {', '.join(modules)}; print({{'tensorflow', 'keras'}} & {{*sys.modules}})"
        )
        self.assertEqual(
            subprocess.check_output([sys.executable, "-c", script], text=True), "set()\n"
        )

    def test_public_modules_are_listed_and_name_what_they_export(self):
        public = [path.stem for path in (ROOT / "rollgrad").iterdir() if path.name[0].islower()]
        self.assertCountEqual(set(public) - {"py"}, rollgrad.__all__)
        reference = "".join(path.read_text() for path in (ROOT / "docs/reference").iterdir())
        for name in rollgrad.__all__:
            module = getattr(rollgrad, name)
            self.assertEmpty([each for each in module.__all__ if not hasattr(module, each)])
            self.assertIn(f"::: rollgrad.{name}\n", reference)
