"""Reading text as any editor may have saved it, and writing it so that it stays text."""

import json
import numbers
import re
from typing import Any

import webencodings

from rollgrad._files.files import PathLike


def read(path: PathLike, max_bytes: int, kind: str) -> str:
    """Returns a file's text without a byte-order mark, and with plain line ends."""
    with open(path, "rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"{path} is larger than {max_bytes:,} bytes, the limit for a {kind} file.")
    try:
        text, _ = webencodings.decode(content, "utf-8", errors="strict")  # Or as its mark says.
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not a {kind} file in UTF-8: byte {error.start} cannot be read. "
            "If it is the right file, save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} holds binary data, so it is not a {kind} file in UTF-8.")
    # DOS editors end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def read_json(path: PathLike, max_bytes: int, kind: str) -> dict[str, Any]:
    """Returns the object that a file holds."""
    text = read(path, max_bytes, kind)
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is cut short, or is not a {kind} file: {error}.") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} is not a {kind} file: it holds no JSON object.")
    return found


def as_cell(value: object) -> object:
    """Returns what to write into a CSV file, so that no spreadsheet runs it as a formula."""
    if value is None or isinstance(value, numbers.Number):
        return value
    text = str(value)
    is_number = not isinstance(value, str) and re.fullmatch(r"-(inf|[\d.]+(e[-+]?\d+)?)", text)
    is_formula = re.match(r"[\t\r]|\s*[-=+@]", text) and not is_number
    return f"'{text}" if is_formula else text
