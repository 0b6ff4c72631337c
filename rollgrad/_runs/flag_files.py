"""Flag files: one `--name=value` a line, with `#` comments.

absl reads them too, but trips over a byte-order mark and cannot say which line is wrong.
"""

import difflib
import pathlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from absl import flags

from rollgrad._files import files, text_files

FORMAT_VERSION = 1
MAX_BYTES = 2**20
MAX_FILES = 16

_HEADER = re.compile(r"#\s*rollgrad settings, version (\d{1,9})", re.IGNORECASE)
_END = "# end of settings"
_LINE = re.compile(r"--?(\w[\w-]*)(?:\s*=\s*(.*)|\s+(.*))?")


class Argument(NamedTuple):
    """One argument of a command.

    Attributes:
        text: As on a command line.
        sources: The flag files through which it came, outermost first.
        line: Where it stands in the last of them.
    """

    text: str
    sources: tuple[pathlib.Path, ...] = ()
    line: int = 0


def write(path: pathlib.Path, values: Mapping[str, Any]) -> None:
    lines = [f"# rollgrad settings, version {FORMAT_VERSION}"]
    for name, value in values.items():
        for each in value if isinstance(value, tuple) else (value,):
            text = str(each).lower() if isinstance(each, bool) else " ".join(str(each).splitlines())
            quote = "" if _unquote(text.strip()) == text else '"'
            lines.append(f"--{name}={quote}{text}{quote}")
    with files.atomic_path(path) as partial:
        partial.write_text("\n".join([*lines, _END, ""]), encoding="utf-8")


def expand(arguments: Sequence[str]) -> list[Argument]:
    """Replaces each `--flagfile` by the flags in it."""
    expanded: list[Argument] = []
    opened: list[pathlib.Path] = []
    remaining = iter(arguments)
    for argument in remaining:
        name, has_value, value = argument.partition("=")
        if argument == "--":
            expanded += map(Argument, [argument, *remaining])
        elif name in ("--flagfile", "-flagfile"):
            path = value if has_value else next(remaining, "")
            expanded += _read(pathlib.Path(path).expanduser(), opened)
        else:
            expanded.append(Argument(argument))
    return expanded


def parse(
    arguments: Sequence[Argument], flag_values: flags.FlagValues, *, known_only: bool = False
) -> list[str]:
    """Sets the flags, and returns the other arguments but for the first, the program's name.

    Args:
        arguments: From `expand`.
        flag_values: The flags that there are.
        known_only: Return any other flag too, in place of refusing it.
    """
    texts = []
    for text, sources, line in arguments:
        try:
            texts.append(_checked(text, flag_values, known_only) if sources else text)
        except ValueError as error:
            raise ValueError(f"{sources[-1]}, line {line}: {error}") from None
    return flag_values(texts, known_only=known_only)[1:]


def _read(path: pathlib.Path, opened: list[pathlib.Path]) -> Iterator[Argument]:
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
        name, value = (
            match[1].replace("-", "_"),
            _unquote(match[2] if match[3] is None else match[3]),
        )
        if name.lower() == "flagfile":
            for each in _read(path.parent / pathlib.Path(value or "").expanduser(), opened):
                yield each._replace(sources=(path, *each.sources))
        else:
            yield Argument(f"--{name}" + ("" if value is None else f"={value}"), (path,), number)


def _check_whole(path: pathlib.Path, lines: list[str]) -> None:
    """Raises if a file that rollgrad wrote is of a newer version, or is cut short."""
    for header in filter(None, map(_HEADER.fullmatch, lines)):
        files.check_version(path, int(header[1]), FORMAT_VERSION)
        if _END not in (" ".join(line.lower().split()) for line in lines):
            raise ValueError(f"{path} is cut short: it lacks its last line, {_END!r}.")


def _unquote(value: str | None) -> str | None:
    if value and len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1]
    return value


def _checked(text: str, flag_values: flags.FlagValues, known_only: bool) -> str:
    """Returns a flag file's line as absl takes it."""
    written, has_value, given = text.removeprefix("--").partition("=")
    name, value = (
        written if written in flag_values else written.lower(),
        given if has_value else None,
    )
    if value is None and name not in flag_values and name.removeprefix("no") in flag_values:
        name, value = name.removeprefix("no"), "false"
    if name not in flag_values and known_only:
        return text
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
