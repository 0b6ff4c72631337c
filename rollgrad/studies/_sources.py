"""The statements of the user's own modules that some names lead to. It imports none of them."""

import ast
import contextlib
import dataclasses
import functools
import importlib.util
import os
import pathlib
import re
import sysconfig
from collections.abc import Iterable, Iterator

# As in "my_module:MyPolicy", or in an environment's id.
RECIPE = re.compile(r"\s*([A-Za-z_][\w.]*):\w")
_OURS = pathlib.Path(__file__).parents[1]
_ENDINGS = (".py", f"{os.sep}__init__.py")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclasses.dataclass(frozen=True)
class _Statement:
    """One at the top of a module.

    Attributes:
        text: Without comments, docstrings or a layout of its own.
        binds: The names that it defines; none if it matters whether or not anything names it.
        imports: The modules that it may load.
    """

    text: str
    binds: set[str]
    imports: set[str]


def is_own(file: str) -> bool:
    """Says whether code is the user's. An installed library may be upgraded within a study."""
    path = pathlib.Path(file)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    return not (is_installed or is_standard or path.is_relative_to(_OURS))


@functools.lru_cache(4096)
def words_in(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))


def reached(modules: Iterable[str], words: Iterable[str]) -> list[str]:
    """Returns each statement that runs for its effect, or defines a word that is in use."""
    waiting, in_use, tried = set(modules), set(words), {"__main__"}
    found: dict[str, list[_Statement]] = {}
    while True:
        for module in waiting - tried:
            found |= dict(_own_modules(module))
        tried |= waiting
        kept = [
            each
            for module, its in sorted(found.items())
            for each in its
            if not each.binds or each.binds & in_use or _is_searched(module, in_use)
        ]
        more = set().union(*(words_in(each.text) for each in kept))
        waiting = set().union(*(each.imports for each in kept))
        if more <= in_use and waiting <= tried:
            return [each.text for each in kept if each.text]
        in_use |= more


def _is_searched(module: str, in_use: set[str]) -> bool:
    """Says whether a setting may choose any of its definitions, as in `getattr(losses, name)`."""
    return "globals" in in_use or {"getattr", module.rpartition(".")[2]} <= in_use


def _own_modules(module: str) -> Iterator[tuple[str, list[_Statement]]]:
    """Yields the module and the packages above it, as far as they are files of the user's."""
    name, *inner = module.split(".")
    with contextlib.suppress(ImportError, ValueError, OSError, SyntaxError):  # A job will say so.
        if (spec := importlib.util.find_spec(name)) is None:
            return
        files, folders = {name: [spec.origin or ""]}, list(spec.submodule_search_locations or ())
        for part in inner:
            folders = [os.path.join(each, part) for each in folders]
            files[name := f"{name}.{part}"] = [x + end for x in folders for end in _ENDINGS]
        for name, candidates in files.items():
            for file in filter(os.path.isfile, candidates):
                if file.endswith(".py") and is_own(file):
                    package = name if file.endswith(_ENDINGS[1]) else name.rpartition(".")[0]
                    yield name, _statements(pathlib.Path(file).read_bytes(), package)


@functools.lru_cache(1024)
def _statements(source: bytes, package: str) -> list[_Statement]:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            del node.body[0]
    found = []
    for node in tree.body:
        text, imports = ast.unparse(node), set(_imports_in(node, package))
        if isinstance(node, ast.Import | ast.ImportFrom):
            found.append(_Statement("", set(), imports))  # It may register an environment.
            for alias in list(node.names):
                node.names = [alias]
                binds = set(words_in(alias.asname or alias.name))
                found.append(_Statement(ast.unparse(node), binds, set()))
        elif not text.startswith("if __name__ == '__main__':"):
            found.append(_Statement(text, _bound_by(node), imports))
    return found


def _bound_by(node: ast.stmt) -> set[str]:
    if isinstance(node, _DEFINITIONS) and not node.decorator_list:  # A decorator may register it.
        return {node.name}
    if isinstance(node, ast.Assign) and all(isinstance(each, ast.Name) for each in node.targets):
        return set(map(ast.unparse, node.targets))
    return set()


def _imports_in(statement: ast.stmt, package: str) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and (named := RECIPE.match(str(node.value))):
            yield named[1]
