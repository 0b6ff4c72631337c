"""`--vary=NAME=A,B,...`: the values of one of `train`'s flags."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from rollgrad._cli import train
from rollgrad._runs import settings, settings_flags
from rollgrad._runs.learner_choice import LearnerClass

_CLOSING = {"(": ")", "[": "]", "{": "}", '"': '"', "'": "'"}


def own_learners(texts: Sequence[str], shared: Mapping[str, Any]) -> list[LearnerClass]:
    """Imports the classes that `--learner`, or its varied values, name."""
    named = dict(map(_flag_and_values, texts)).get("learner", [shared.get("learner")])
    return [found for each in named for found in train.learners_named({**shared, "learner": each})]


def parse(texts: Sequence[str], shared: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Returns each setting's values, spelt as a run's settings.flags would."""
    if not texts:
        return {}
    flag_values = flags.FlagValues()
    settings_flags.define(flag_values)
    settings_flags.define_for_learners(flag_values, own_learners(texts, shared))
    vary: dict[str, list[Any]] = {}
    for flag, listed in map(_flag_and_values, texts):
        flag = flag if flag in flag_values else flag.lower()
        if flag == "seed":
            raise ValueError("Give the number of seeds with --seeds, and the first with --seed.")
        parsed = [_parse_one(flag_values, flag, value) for value in listed]
        if (name := parsed[0][0]) in vary:
            raise ValueError(f"--vary names {flag} twice. Give all its values in one list.")
        vary[name] = [value for _, value in parsed]
    first_arm = {**shared, **{name: values[0] for name, values in vary.items()}}
    for name, values in vary.items():
        values[:] = [getattr(settings.resolve(first_arm | {name: v}), name) for v in values]
        if len(set(values)) < len(values):
            raise ValueError(
                f"--vary gives {name} a value twice: {values}. Put one that has commas in "
                "brackets or quotes, as in --vary='hidden_sizes=[64,64],[32]'."
            )
    return vary


def _flag_and_values(text: str) -> tuple[str, list[str]]:
    flag, has_values, listed = text.partition("=")
    if not has_values:
        raise ValueError(f"--vary={text} has no values. Write --vary=baseline=none,mean.")
    return flag.strip().lstrip("-").replace("-", "_"), _split(listed)


def _parse_one(flag_values: flags.FlagValues, flag: str, value: str) -> tuple[str, Any]:
    if flag not in flag_values:
        close = difflib.get_close_matches(flag, list(flag_values), n=1)
        raise ValueError(
            f"--vary: rollgrad train has no setting {flag!r}."
            + "".join(f" Is it {c}?" for c in close)
        )
    try:
        flag_values[flag].parse(value)
    except flags.Error as error:
        raise ValueError(f"--vary: {error}") from None
    ((name, parsed),) = settings_flags.given(flag_values).items()
    flag_values[flag].unparse()
    return name, () if parsed == ("",) else parsed


def _split(text: str) -> list[str]:
    """Splits at the commas that stand in no brackets or quotes."""
    parts, waiting = [""], list[str]()
    for sign in text:
        if sign == "," and not waiting:
            parts.append("")
            continue
        parts[-1] += sign
        if waiting and sign == waiting[-1]:
            waiting.pop()
        elif sign in _CLOSING and not (waiting and waiting[-1] in "\"'"):
            waiting.append(_CLOSING[sign])
    if waiting:
        raise ValueError(f"--vary: {text} lacks a closing {waiting[-1]}")
    stripped = (part.strip() for part in parts)
    return [x[1:-1] if len(x) > 1 and x[0] == x[-1] and x[0] in "\"'" else x for x in stripped]
