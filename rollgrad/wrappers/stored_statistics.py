"""The statistics of `Normalize` as named arrays, those of earlier formats too."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollgrad._files import array_files
from rollgrad._support import trees
from rollgrad._support.trees import Arrays
from rollgrad.wrappers._moments import Moments
from rollgrad.wrappers._statistics import Rules, Statistics, Summary

VERSION = 3
_RULES, _IF_TRUE = "rules", "passes_observations"
_SUMS = "['returns']"
_OF_REWARDS = (_SUMS, "rules/discount", "rules/reward_limit", "rules/sizes_equal_sums")
_OF_VERSION_2 = Rules(reward_limit=10.0, stretches_dark_images=False, sizes_equal_sums=False)
_OF_VERSION_1 = dataclasses.replace(_OF_VERSION_2, covers_images=False, shrinks_epsilon=False)


def to_arrays(statistics: Statistics) -> Arrays:
    return _summaries_of(statistics) | _arrays_of(statistics.rules)


def from_arrays(arrays: Arrays, like: Statistics, given: Mapping[str, Any]) -> Statistics:
    """Returns the stored statistics of a normaliser like this one, but for the `given` rules."""
    arrays = _migrated(arrays)
    model = like.emptied(dataclasses.replace(_rules_in(arrays), **given))
    ignored = (_RULES,) if model.rules.stretches_dark_images else (_RULES, "['ranges']")
    arrays = {name: values for name, values in arrays.items() if not name.startswith(ignored)}
    found, needed = ({k: v.shape for k, v in s.items()} for s in (arrays, _summaries_of(model)))
    if found != needed:
        raise ValueError(
            f"These statistics are for another normaliser: they hold {found}, where {needed} "
            "is needed. Use the environment and the settings that they were made with."
        )
    for name, values in arrays.items():
        if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
            raise _damaged(f"{name} is not all finite numbers")
        if not name.endswith("/mean") and (values < 0).any():
            raise _damaged(f"{name} cannot be {values}")
    names = (_plain(name) for name, _ in trees.named_leaves(model.summaries))

    def stored(empty: Summary) -> Summary:
        fields = array_files.under_prefix(next(names), arrays)
        if isinstance(empty, Moments):
            return Moments(int(fields["count"]), fields["mean"], fields["variance"])
        low, high = (
            np.minimum(fields[x], empty.top).astype(empty.low.dtype) for x in ("low", "high")
        )
        return dataclasses.replace(empty, low=low, high=high)

    return dataclasses.replace(model, **trees.map_leaves(stored, model.summaries))


def taken_over(own: Arrays, other: Arrays, of_observations: bool) -> Arrays:
    """Returns the other's statistics. Those of rewards come only if both have the same discount."""
    other = _migrated(other)
    source = other if of_observations else own
    found = {name: each for name, each in source.items() if not name.startswith(_OF_REWARDS)}
    found |= {name: each for name, each in own.items() if name.startswith(_OF_REWARDS)}
    if _rules_in(own).discount == _rules_in(other).discount:
        found |= {name: x for name, x in other.items() if name.startswith(_SUMS) and name in own}
    return found


def _summaries_of(statistics: Statistics) -> Arrays:
    return {
        f"{_plain(name)}/{field}": np.array(getattr(each, field))
        for name, each in trees.named_leaves(statistics.summaries)
        for field in (vars(each) if isinstance(each, Moments) else ("low", "high"))
    }


def _arrays_of(rules: Rules) -> Arrays:
    listed = {name: np.array(x) for name, x in vars(rules).items() if x or name != _IF_TRUE}
    return array_files.with_prefix(_RULES, listed)


def _migrated(arrays: Arrays) -> Arrays:
    """Fills in the rules, where version 2 has only its number and version 1 nothing."""
    arrays = {_plain(name): each for name, each in arrays.items()}
    if array_files.under_prefix(_RULES, arrays):
        return arrays
    if _RULES in arrays and not np.array_equal(arrays[_RULES], 2):
        raise _damaged(f"{_RULES} cannot be {arrays[_RULES]}")
    return arrays | _arrays_of(_OF_VERSION_2 if _RULES in arrays else _OF_VERSION_1)


def _plain(name: str) -> str:
    """Writes a key such as NumPy's or an enum's 3 as the 3 that a stored space has."""
    return re.sub(r"np\.\w+\(([^()]*)\)|<\w+\.\w+: ([^<>]*)>", r"\1\2", name)


def _rules_in(arrays: Arrays) -> Rules:
    stored = {_IF_TRUE: np.array(False)} | array_files.under_prefix(_RULES, arrays)
    for name, default in vars(Rules()).items():
        value = stored.get(name)
        if value is None or value.shape or value.dtype != np.array(default).dtype:
            raise _damaged(f"{_RULES}/{name} cannot be {value}")
    rules = Rules(**{name: stored[name].item() for name in vars(Rules())})
    if not (0 <= rules.discount <= 1 and rules.reward_limit > 0):
        raise _damaged(f"there can be no {rules}")
    return rules


def _damaged(cause: str) -> ValueError:
    return ValueError(f"These statistics are damaged: {cause}.")
