"""What the trainer reads of any learner, to save it and to put it back."""

from collections.abc import Sequence
from typing import Any

import keras

from rollgrad.learners import Descent, MinibatchUpdate


def variables_by_owner(learner: Any, of_policy: Sequence[Any]) -> dict[str, Sequence[Any]]:
    """Returns all that a checkpoint holds."""
    declared = getattr(learner, "variables", None)
    if not isinstance(declared, list | tuple) or not all(hasattr(x, "assign") for x in declared):
        raise TypeError(
            "A learner's variables must be a list of all the variables that a checkpoint must "
            f"hold besides the policy's, or [] if there are none; got {declared!r}."
        )
    found = {
        name: list(getattr(getattr(learner, name, None), "variables", ()))
        for name in ("value_network", "optimizer")
    }
    # A list that was taken before a Keras optimiser's first step lacks most of its variables.
    held = getattr(learner, "__dict__", {}).values()
    others = [v for each in held if isinstance(each, keras.Optimizer) for v in each.variables]
    # So does one from before the policy's layers were built, of an optimiser inside a `Descent`.
    listed = set(map(id, declared))
    for each in held:
        if isinstance(each, Descent | MinibatchUpdate):
            now = each.optimizer.variables
            others += now if listed.intersection(map(id, now)) else []
    known = {id(each) for group in (of_policy, *found.values()) for each in group}
    own = {id(each): each for each in (*declared, *others) if id(each) not in known}
    return {"policy": of_policy, **found, "learner": list(own.values())}


def rate_of(learner: Any) -> Any:
    """Returns the variable of its optimiser's learning rate; `None` if a schedule sets that."""
    rate = getattr(getattr(learner, "optimizer", None), "learning_rate", None)
    return rate if isinstance(rate, keras.Variable) else None
