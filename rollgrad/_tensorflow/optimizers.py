"""Keras optimisers: rebuilding one for other variables, and taking its step inside a graph."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_RATE, _AVERAGES = "_learning_rate", "_model_variables_moving_average"
# What its constructor made, and the lists in which Keras and TensorFlow track all that it holds.
_NOT_BUILT = ("_iterations", _RATE, "_variables", "_trainable_variables", "_self_")
_retired = weakref.WeakValueDictionary[int, Any]()


def parts_of(optimizer: Any) -> list[Any]:
    """Returns the optimiser, and all those that it wraps."""
    inner = [getattr(optimizer, "inner_optimizer", None), *getattr(optimizer, "optimizers", ())]
    return [optimizer, *(part for each in inner if each is not None for part in parts_of(each))]


def rate_of(optimizer: Any) -> float:
    """Returns its present learning rate; of a `MultiOptimizer`, that of the default one."""
    rate = parts_of(optimizer)[-1].learning_rate
    return float(rate.numpy() if hasattr(rate, "numpy") else rate)


def built_for(optimizer: Any) -> list[Any]:
    """Returns the variables that it has a state for."""
    return list(optimizer._trainable_variables)


def build_again(optimizer: Any, variables: Sequence[Any]) -> None:
    """Gives it a state for just these variables. Those that it knew keep their momenta."""
    parts = parts_of(optimizer)
    before = list(map(_state_of, parts))
    for part, state in zip(parts, before, strict=True):
        part.built = False
        part._trainable_variables_indices.clear()
        for each in state.values():
            part._tracker.untrack(each)
            _retired[id(each)] = each
    optimizer.build(list(variables))
    for part, state in zip(parts, before, strict=True):
        # An average that began at 0 would pull a variable that joins late towards 0.
        for average, variable in zip(vars(part).get(_AVERAGES, ()), built_for(part), strict=False):
            if average is not None:
                average.assign(variable)
        for key, each in _state_of(part).items():
            if key in state:
                each.assign(state[key])


def retired() -> list[Any]:
    """Returns what `build_again` has replaced. An old list of variables may still have them."""
    return list(_retired.values())


def let_tapes_watch(variable: Any) -> None:
    """A weight that was made in a frozen layer stays off every tape when Keras thaws it."""
    if isinstance(variable, keras.Variable) and variable.trainable and not variable.value.trainable:
        variable.value._trainable = True


def _state_of(part: Any) -> dict[tuple[str, Any], Any]:
    """Returns the variables that its `build` made, by their attribute and their weight."""
    found: dict[tuple[str, Any], Any] = {}
    for name, value in vars(part).items():
        if name.startswith(_NOT_BUILT):
            continue
        if isinstance(value, list):
            value = dict(zip(map(id, built_for(part)), value, strict=False))
        held = value if isinstance(value, dict) else {None: value}
        found |= {(name, key): x for key, x in held.items() if isinstance(x, keras.Variable)}
    return found


def apply(optimizer: Any, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
    """Takes one step, which leaves alone each variable whose gradient is `None`."""
    pairs = list(zip(gradients, variables, strict=True))
    if not any(hasattr(part, "optimizers") for part in parts_of(optimizer)):
        optimizer.apply(*map(list, zip(*(x for x in pairs if x[0] is not None), strict=True)))
        return
    # A MultiOptimizer takes all of its variables or none.
    kept = [(variable, tf.identity(variable)) for gradient, variable in pairs if gradient is None]
    optimizer.apply([tf.zeros_like(v) if each is None else each for each, v in pairs], variables)
    for variable, value in kept:
        variable.assign(value)


def steps_each_variable_alone(optimizer: Any) -> bool:
    """Says whether one of Keras's plain optimisers needs no other variable for one's step."""
    ties = "global_clipnorm", "gradient_accumulation_steps", "use_ema"
    return not (
        any(getattr(optimizer, name) for name in ties) or callable(getattr(optimizer, _RATE))
    )


def twin_of(optimizer: Any) -> Any:
    """Returns an optimiser that shares all its state but the count of steps, `iterations`."""
    twin = object.__new__(type(optimizer))
    count = tf.Variable(optimizer.iterations.value, trainable=False)
    vars(twin).update(vars(optimizer), _iterations=count)
    return twin


def settings_of(optimizer: Any) -> tuple[Any, ...]:
    """Returns the Python values that a graph of its step holds as constants."""
    found: list[Any] = []
    for part in parts_of(optimizer):
        found += [x for x in vars(part).values() if isinstance(x, int | float | np.number | None)]
        rate: Any = getattr(part, _RATE, None)
        is_built_in = callable(rate) and not _asks_python(part)
        found.append(repr(rate.get_config()) if is_built_in else callable(rate))
    return tuple(found)


def has_python_rate(optimizer: Any) -> bool:
    """Says whether a function or a schedule of the user's gives a learning rate."""
    return any(map(_asks_python, parts_of(optimizer)))


@contextlib.contextmanager
def asking_python(optimizer: Any) -> Iterator[None]:
    """Makes a step that is traced in this block ask for such a rate each time that it runs."""
    parts = list(filter(_asks_python, parts_of(optimizer)))
    rates = list(map(_rate_from_python, parts))
    # A rate may read the count of steps, which this step raises.
    with contextlib.ExitStack() as stack, tf.control_dependencies(rates):
        for part, rate in zip(parts, rates, strict=True):
            stack.callback(setattr, part, _RATE, getattr(part, _RATE))
            setattr(part, _RATE, lambda rate=rate: rate)
        yield


def _rate_from_python(part: Any) -> tf.Tensor:
    rate = tf.py_function(lambda: tf.cast(part.learning_rate, tf.float32), [], tf.float32)
    return tf.reshape(rate, ())


def _asks_python(part: Any) -> bool:
    rate = getattr(part, _RATE, None)
    return callable(rate) and not type(rate).__module__.startswith("keras.")
