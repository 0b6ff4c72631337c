"""Flag files: one `--name=value` a line, with `#` comments.

absl reads them too, but trips over a byte-order mark and cannot say which line is wrong.
"""

import difflib
import pathlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from absl import flags

from rollgrad._core import files, text_files

FORMAT_VERSION = 1
MAX_BYTES = 2**20
MAX_FILES = 16

_HEADER = re.compile(r"#\s*rollgrad settings, version (\d{1,9})", re.IGNORECASE)
_END = "# end of settings"
_LINE = re.compile(r"--?([A-Za-z][\w-]*)(?:\s*=\s*(.*)|\s+(.*))?")


class Argument(NamedTuple):
    """One argument of a command, and the flag files through which it came, outermost first."""

    text: str
    sources: tuple[pathlib.Path, ...] = ()


def write(path: pathlib.Path, values: Mapping[str, Any]) -> None:
    lines = [f"# rollgrad settings, version {FORMAT_VERSION}"]
    for name, value in values.items():
        for each in value if isinstance(value, tuple) else (value,):
            text = str(each).lower() if isinstance(each, bool) else str(each)
            lines.append(f"--{name}={' '.join(text.splitlines())}")
    with files.atomic_path(path) as partial:
        partial.write_text("\n".join([*lines, _END, ""]), encoding="utf-8")


def expand(arguments: Sequence[str], flag_values: flags.FlagValues) -> list[Argument]:
    """Replaces each `--flagfile` by the flags in it, checked against `flag_values`."""
    expanded: list[Argument] = []
    opened: list[pathlib.Path] = []
    remaining = iter(arguments)
    for argument in remaining:
        name, has_value, value = argument.partition("=")
        if argument == "--":
            expanded += map(Argument, [argument, *remaining])
        elif name in ("--flagfile", "-flagfile"):
            path = value if has_value else next(remaining, "")
            expanded += _read(pathlib.Path(path).expanduser(), flag_values, opened)
        else:
            expanded.append(Argument(argument))
    return expanded


def _read(
    path: pathlib.Path, flag_values: flags.FlagValues, opened: list[pathlib.Path]
) -> Iterator[Argument]:
    opened.append(path)
    if len(opened) > MAX_FILES:
        raise ValueError(f"{path}: over {MAX_FILES} flag files are named. Does one name itself?")
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"The flag file {path} does not exist, or is a folder.")
    lines = [line.strip() for line in text_files.read(path, MAX_BYTES, "flag").split("\n")]
    _check_whole(path, lines)
    for number, line in enumerate(lines, 1):
        if not line or line.startswith(("#", "//")):
            continue
        match = _LINE.fullmatch(line)
        if match is None:
            raise ValueError(f"{path}, line {number}: expected --name=value, got {line[:60]!r}.")
        name = match[1].lower().replace("-", "_")
        value = _unquote(match[3] if match[2] is None else match[2])
        if name == "flagfile":
            inner = path.parent / pathlib.Path(value or "").expanduser()
            for text, sources in _read(inner, flag_values, opened):
                yield Argument(text, (path, *sources))
            continue
        try:
            yield Argument(_checked(name, value, flag_values), (path,))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None


def _check_whole(path: pathlib.Path, lines: list[str]) -> None:
    """A file that rollgrad wrote says its version, and where it ends."""
    for header in filter(None, map(_HEADER.fullmatch, lines)):
        files.check_version(path, int(header[1]), FORMAT_VERSION)
        if _END not in (" ".join(line.lower().split()) for line in lines):
            raise ValueError(f"{path} is cut short: it lacks its last line, {_END!r}.")


def _unquote(value: str | None) -> str | None:
    if value and len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1]
    return value


def _checked(name: str, value: str | None, flag_values: flags.FlagValues) -> str:
    if value is None and name not in flag_values and name.removeprefix("no") in flag_values:
        name, value = name.removeprefix("no"), "false"
    if name not in flag_values:
        close = difflib.get_close_matches(name, list(flag_values), n=1)
        raise ValueError(f"there is no flag --{name}." + "".join(f" Is it --{c}?" for c in close))
    if value is None:
        if not flag_values[name].boolean:
            raise ValueError(f"--{name} needs a value, as in --{name}=VALUE.")
        value = "true"
    try:
        flag_values[name].parser.parse(value)
    except (ValueError, TypeError) as error:
        raise ValueError(f"--{name} cannot be {value[:60]!r}: {error}.") from None
    return f"--{name}={value}"
