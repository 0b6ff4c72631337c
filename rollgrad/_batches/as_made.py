"""What a factory has set in environments that are otherwise made from an id.

Only a plain copy could tell that from what their constructor set, and a second copy may do harm
while a run is in progress. So their attributes are noted before they first move, and compared when
`load_run` makes plain copies anyway.
"""

import collections
import contextlib
import datetime
import functools
import json
import os
import re
import sys
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rollgrad._batches.backends import attributes, member_state
from rollgrad._batches.backends.member_state import Place
from rollgrad._batches.backends.protocol import Backend
from rollgrad._batches.changes import Setting
from rollgrad._spaces import json_values
from rollgrad._support import checks, state
from rollgrad._support.value_texts import text_of

# An environment's attributes as JSON. One that no file can hold is missing, with a text to compare.
Notes = dict[Place, str]

_MOST_CHARACTERS, _MOST_IN_ALL_SLOTS, _N_SAMPLED = 2**16, 2**20, 4096
_DAY = 86_400
_PLAYED = ("", "has been reset")
_NO_SETTINGS = re.compile(
    r"(^|[_.])render|^(spec|metadata|env)$|^_(cached_spec|ezpickle|np_random|saved_kwargs)"
    r"|(^|[_.])(fd|fileno|handle|host|hostname|pid|port)$"
    r"|(^|_)obs_buffer$"  # That of Atari's wrappers begins as whatever was in memory.
)
# Goes before a note that holds the present time. JSON skips it.
_STAMPED = "\t"
# A space stands for any separator, or none.
_TIMESTAMPS = ("(%Y|%y) %m %d", "%d %m %Y", "%m %d %Y", "%b %d|%b %e", "%d %b", r"%H:\d\d:\d\d")
# Slots mostly share a large table, and its fingerprint takes a fraction of the time of its JSON.
_too_long: dict[member_state.Fingerprint, str] = {}


def note(backend: Backend) -> dict[str, Any]:
    """Returns, for JSON, each value that an attribute has and the slots that have it."""
    n_slots = backend.layout.n_slots
    found: dict[Place, dict[str, list[int]]] = collections.defaultdict(dict)
    for slot, notes in enumerate(backend.apply(range(n_slots), read)):
        for place, text in notes.items():
            found[place].setdefault(text, []).append(slot)
    listed = []
    for place, slots_by_text in found.items():
        fits = sum(map(len, slots_by_text)) <= _MOST_IN_ALL_SLOTS
        values = [[x if fits else _checksum(x), slots] for x, slots in slots_by_text.items()]
        listed.append([*place, values])
    return {"n_slots": n_slots, "attributes": listed} if listed else {}


def read(env: Any) -> Notes:
    """Returns the notes on an environment that has an id. It runs where that lives."""
    if not isinstance(env, gym.Env) or getattr(env.unwrapped, "spec", None) is None:
        return {}
    has_played = any(vars(layer).get("_has_reset") for layer in attributes.layers(env))
    notes = {_PLAYED: "true"} if has_played or env.unwrapped._np_random is not None else {}  # noqa: SLF001
    package = sys.modules.get(type(env.unwrapped).__module__.partition(".")[0])
    installed = tuple(getattr(package, "__path__", ()))
    for name, layer in member_state.named_layers(env).items():
        inside = dict(member_state.attributes_of(layer)) | member_state.physics_of(layer)
        for path, value in (vars(layer) | inside).items():
            # An odd object, or one that is too large, must not keep the batch from moving.
            with contextlib.suppress(Exception):
                if not (_NO_SETTINGS.search(path) or _is_of_this_process(value, installed)):
                    text = _as_json(value, is_whole=path in inside)
                    notes[name, path] = _STAMPED * _has_timestamp(value) + text
    return notes


def play(env: Any) -> None:
    """Begins an episode, which shows the attributes that belong to it."""
    env.reset(seed=0)
    env.step(env.action_space.sample())


class NotedBatch:
    """What `note` gave, for a batch of any size. In a larger one the slots repeat.

    Attributes:
        has_played: Whether the environments had been reset before they were noted.
    """

    def __init__(self, noted: Any, n_slots: int) -> None:
        self._n_stored = checks.check_count("n_slots", noted["n_slots"])
        self._n_slots = n_slots
        self._found = {
            (str(layer), str(name)): {str(text): list(map(int, slots)) for text, slots in values}
            for layer, name, values in noted["attributes"]
        }
        self.has_played = bool(self._found.pop(_PLAYED, None))

    def differs_from(self, plain: Notes) -> bool:
        found = self._found.items()
        return not all(_are_alike(x, plain.get(place)) for place, texts in found for x in texts)

    def settings(self, plain: Sequence[Notes], played: Sequence[Notes]) -> Iterator[Setting]:
        """Yields what the factory had set. A value that no file can hold is `...`.

        Args:
            plain: Of several new copies, which live in one process at one time.
            played: Of the same ones after `play`, if the stored ones had played.
        """
        for place, values in self._found.items():
            new = [each.get(place) for each in plain]
            if played and new != [each.get(place) for each in played]:
                continue
            # Where new copies differ it is drawn at random, or is a handle: unless the factory
            # gave all one value. Workers of their own would give all one handle too.
            is_drawn = len(set(new)) > 1
            if is_drawn and (len(values) > 1 or self._n_stored == 1):
                continue
            for text, slots in values.items():
                value = json_values.load(json.loads(text))
                is_handle = is_drawn and (value is ... or isinstance(value, int | str))
                is_window = self.has_played and value is ... and new[0] in (None, "null")
                here = np.flatnonzero(np.isin(np.arange(self._n_slots) % self._n_stored, slots))
                is_plain = all(_are_alike(text, each) for each in new)
                if len(here) and not (is_plain or is_handle or is_window):
                    yield Setting(place[1], tuple(here.tolist()), place[0], value)


def _is_of_this_process(value: Any, installed: tuple[str, ...]) -> bool:
    """Says whether all copies here would agree on it, and those made elsewhere or later not."""
    if isinstance(value, int | float):
        # A small process id, as in a container, may well be a setting's value too.
        is_id = value > 1000 and value in (os.getpid(), threading.get_ident())
        return is_id or any(abs(value / unit - time.time()) < _DAY for unit in (1, 1000))
    return isinstance(value, str | os.PathLike) and os.fspath(value).startswith(installed)


def _are_alike(stored: str, new: str | None) -> bool:
    """Two timestamps are: a constructor that notes the time gives each copy another."""
    if new is None:
        return False
    return stored[:1] == new[:1] == _STAMPED or stored.lstrip() == new.lstrip()


def _has_timestamp(value: Any) -> bool:
    is_text = isinstance(value, str | os.PathLike | datetime.date)
    return is_text and bool(_timestamps(int(time.time()) // 60).search(str(value)))


@functools.lru_cache(1)
def _timestamps(minute: int) -> re.Pattern[str]:
    """Finds the present time in a text, such as the name of a folder for logs."""
    moments = (60 * minute, 60 * minute - 3600)
    clocks = [clock(each) for each in moments for clock in (time.localtime, time.gmtime)]
    forms = {time.strftime(x, each).replace(" ", r"\D?") for x in _TIMESTAMPS for each in clocks}
    forms |= {rf"{each // 10**4}\d{{4}}" for each in moments}
    return re.compile(rf"(?<!\d)({'|'.join(forms)})")


def _as_json(value: Any, is_whole: bool) -> str:
    if value is None or type(value) in (bool, int, float):
        return json.dumps(value)
    if isinstance(value, np.ndarray) and value.nbytes > _MOST_CHARACTERS:
        return _missing(text_of([value.shape, value.flat[:: value.size // _N_SAMPLED + 1]]))
    if callable(value) and not state.is_variable(value):
        # Without its code, which another release of Python compiles otherwise.
        text = re.sub("<code .*?>", "", text_of(value))
        return _missing(f"{getattr(value, '__qualname__', '')} {text}")
    if state.is_variable(value):
        return _missing(text_of(np.asarray(value)))
    if not (is_whole or isinstance(value, gym.Space)):  # Its attributes have notes of their own.
        return _missing(type(value).__name__)
    if (found := member_state.fingerprint(value)) is not None and not found.is_whole:
        return _missing(f"a large {type(value).__name__}")
    if found and found in _too_long:
        return _too_long[found]
    text = json.dumps(json_values.dump(value))
    if text.startswith('{"missing"'):
        return _missing(text_of(value, levels=3))
    if len(text) > _MOST_CHARACTERS:
        text = _checksum(text)
        _too_long.update({found: text} if found else {})
    return text


def _checksum(text: str) -> str:
    return _missing(f"{zlib.crc32(text.encode()):08x}")


def _missing(text: str) -> str:
    return json.dumps({"missing": text})
