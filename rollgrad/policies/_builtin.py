"""The built-in policies: one for each kind of action."""

import json
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._distributions import distributions, families, heads
from rollgrad._spaces import space_config, spaces
from rollgrad._support import checks, trees
from rollgrad.policies.network_policy import NetworkPolicy

LayerArguments = Mapping[str, Any] | None
NumpyHead = tuple[heads.Head, list[slice | np.ndarray], float]
_register = keras.saving.register_keras_serializable("rollgrad")


@_register
class CategoricalPolicy(NetworkPolicy, described=True):
    """A softmax over `action_space_size` choices.

    Args:
        action_space_size: The number of choices.
        layer_arguments: For the output `Dense` layer.
        softmax_temperature: What the logits are divided by.
        **network: `hidden_sizes`, `activation`, `network`, `recurrent` and `recurrent_size`.
    """

    DISCRETE = True

    def __init__(
        self,
        action_space_size: int,
        layer_arguments: LayerArguments = None,
        softmax_temperature: float = 1.0,
        **network: Any,
    ) -> None:
        super().__init__(action_space_size, layer_arguments, **network)
        self._temperature = _add_setting(self, "softmax_temperature", ())
        self.set_softmax_temperature(softmax_temperature)

    @property
    def softmax_temperature(self) -> float:
        """What the logits are divided by."""
        return float(self._temperature.numpy())

    def set_softmax_temperature(self, softmax_temperature: float) -> None:
        """Sets the temperature, from the next call or collection on."""
        self._temperature.assign(checks.check_positive("softmax_temperature", softmax_temperature))

    def get_config(self) -> dict[str, Any]:
        own = {
            "action_space_size": self.action_space_size,
            "softmax_temperature": self.softmax_temperature,
        }
        return {**super().get_config(), **own}

    def _distribution(self, outputs: tf.Tensor) -> Any:
        return distributions.categorical(outputs / tf.cast(self._temperature.value, tf.float32))

    def _numpy_head(self) -> NumpyHead:
        part = _choices((self.action_space_size,), ())
        return heads.Head(part), [slice(None)], self.softmax_temperature


class _NormalPolicy(NetworkPolicy):
    CONTINUOUS = True

    @property
    def std(self) -> tf.Tensor:
        raise NotImplementedError

    def _distribution(self, outputs: tf.Tensor) -> Any:
        return distributions.diagonal_normal(outputs, self.std)

    def _numpy_head(self) -> NumpyHead:
        size = self.action_space_size
        return heads.Head(_normal(size)), [slice(None), _row(self.std.numpy(), size)], 1.0


@_register
class NormalPolicyFixedStd(_NormalPolicy, described=True):
    """A diagonal Normal whose mean is learned and whose standard deviation is not.

    Args:
        action_space_size: The number of dimensions.
        std: One number, or one for each dimension.
        layer_arguments: For the output `Dense` layer.
        **network: `hidden_sizes`, `activation`, `network`, `recurrent` and `recurrent_size`.
    """

    def __init__(
        self,
        action_space_size: int,
        std: Any,
        layer_arguments: LayerArguments = None,
        **network: Any,
    ) -> None:
        super().__init__(action_space_size, layer_arguments, **network)
        self._std = _add_setting(self, "std", (action_space_size,) if np.ndim(std) else ())
        self.set_std(std)

    @property
    def std(self) -> tf.Tensor:
        """The standard deviation."""
        return tf.convert_to_tensor(self._std.value)

    def set_std(self, std: Any) -> None:
        """Sets the standard deviation, from the next call or collection on."""
        self._std.assign(_check_std(std, self._std.shape))

    def get_config(self) -> dict[str, Any]:
        own = {"action_space_size": self.action_space_size, "std": self.std.numpy().tolist()}
        return {**super().get_config(), **own}


@_register
class NormalPolicyLearnedStd(_NormalPolicy, described=True):
    """A diagonal Normal with a trainable log standard deviation, the same in every state.

    Args:
        action_space_size: The number of dimensions.
        init_std: The standard deviation to start from.
        layer_arguments: For the output `Dense` layer.
        per_dimension_std: Learn one for each dimension, in place of one for all.
        **network: `hidden_sizes`, `activation`, `network`, `recurrent` and `recurrent_size`.
    """

    def __init__(
        self,
        action_space_size: int,
        init_std: Any,
        layer_arguments: LayerArguments = None,
        *,
        per_dimension_std: bool = False,
        **network: Any,
    ) -> None:
        super().__init__(action_space_size, layer_arguments, **network)
        shape = (action_space_size,) if per_dimension_std or np.ndim(init_std) else ()
        self.log_std = self.add_weight(shape=shape, initializer="zeros", name="log_std")
        self.set_std(init_std)

    @property
    def std(self) -> tf.Tensor:
        """The standard deviation."""
        return tf.exp(self.log_std.value)

    def set_std(self, std: Any) -> None:
        """Sets the standard deviation, from which learning goes on."""
        self.log_std.assign(np.log(_check_std(std, self.log_std.shape)))

    def get_config(self) -> dict[str, Any]:
        own = {"action_space_size": self.action_space_size, "init_std": self.std.numpy().tolist()}
        return {**super().get_config(), **own}


@_register
class SquashedNormalPolicy(NormalPolicyLearnedStd, described=True):
    """A Normal pushed through a tanh, so that actions lie in `low .. high` without clipping.

    Its entropy is estimated from the action taken. Its deterministic action is the squashed mean.

    Args:
        action_space_size: The number of dimensions.
        init_std: The standard deviation to start from, before the tanh.
        layer_arguments: For the output `Dense` layer.
        low: The lower bound: one number, or one for each dimension.
        high: The upper bound.
        **options: As for `NormalPolicyLearnedStd`.
    """

    def __init__(
        self,
        action_space_size: int,
        init_std: Any = 1.0,
        layer_arguments: LayerArguments = None,
        *,
        low: Any = -1.0,
        high: Any = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(action_space_size, init_std, layer_arguments, **options)
        self.low, self.high = (
            np.full(action_space_size, np.ravel(bound), np.float32) for bound in (low, high)
        )
        if not (np.isfinite(self.high - self.low) & (self.low < self.high)).all():
            raise ValueError(
                f"Squashing needs finite bounds with low < high, got {low} and {high}. "
                "Use a plain Normal policy for unbounded actions."
            )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "low": self.low.tolist(), "high": self.high.tolist()}

    def _distribution(self, outputs: tf.Tensor) -> Any:
        return distributions.SquashedNormal(super()._distribution(outputs), self.low, self.high)

    def _numpy_head(self) -> NumpyHead:
        size = self.action_space_size
        part = heads.Part(families.Normal(size), 4, (size,), np.float32, ("tanh",))
        rows = self.std.numpy(), (self.high + self.low) / 2, (self.high - self.low) / 2
        return heads.Head(part), [slice(None), *(_row(each, size) for each in rows)], 1.0


@_register
class FactoredPolicy(NetworkPolicy, described=True):
    """Independent parts, for MultiDiscrete, MultiBinary, Dict and Tuple actions.

    Choices get a softmax, bits a Bernoulli, and each Box dimension a Normal with a learned
    standard deviation. Actions have the space's structure, with each leaf flat.

    Args:
        action_space: The space of one environment.
        layer_arguments: For the output `Dense` layer.
        init_std: The standard deviation that Box parts start from.
        **network: `hidden_sizes`, `activation`, `network`, `recurrent` and `recurrent_size`.
    """

    def __init__(
        self,
        action_space: Any,
        layer_arguments: LayerArguments = None,
        *,
        init_std: float = 1.0,
        **network: Any,
    ) -> None:
        spaces.check_supported(action_space, "action_space")
        super().__init__(spaces.flat_size(action_space), layer_arguments, **network)
        self._set_untracked("_action_space", action_space)
        self._set_untracked("_action_tree", spaces.as_tree(action_space))
        leaves = trees.leaves(self._action_tree)
        boxes = [leaf for leaf in leaves if isinstance(leaf, gym_spaces.Box)]
        self.CONTINUOUS, self.DISCRETE = bool(boxes), len(boxes) < len(leaves)
        initializer = keras.initializers.Constant(
            np.log(checks.check_positive("init_std", init_std))
        )
        self.log_stds = [
            self.add_weight((spaces.flat_size(box),), initializer, name=f"log_std_{index}")
            for index, box in enumerate(boxes)
        ]

    def get_config(self) -> dict[str, Any]:
        action_space = json.dumps(space_config.to_config(self._action_space))
        return {**super().get_config(), "action_space": action_space}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        action_space = space_config.from_config(json.loads(config["action_space"]))
        return super().from_config({**config, "action_space": action_space}, custom_objects)

    def _distribution(self, outputs: tf.Tensor) -> Any:
        tree = self._action_tree
        columns = iter(tf.split(outputs, list(map(spaces.flat_size, trees.leaves(tree))), axis=-1))
        log_stds = iter(self.log_stds)

        def part(leaf: Any) -> Any:
            values = next(columns)
            if isinstance(leaf, gym_spaces.Box):
                return distributions.diagonal_normal(values, tf.exp(next(log_stds).value))
            if isinstance(leaf, gym_spaces.MultiBinary):
                return distributions.bits(values)
            if isinstance(leaf, gym_spaces.Discrete):
                return distributions.categorical(values)
            return distributions.MultiCategorical(values, spaces.choice_sizes(leaf))

        return distributions.join(trees.map_leaves(part, tree))

    def _numpy_head(self) -> NumpyHead:
        log_stds, parameters, start = iter(self.log_stds), list[slice | np.ndarray](), 0

        def part(leaf: Any) -> heads.Part:
            nonlocal start
            size = spaces.flat_size(leaf)
            parameters.append(slice(start, start := start + size))
            if isinstance(leaf, gym_spaces.Box):
                parameters.append(_row(np.exp(next(log_stds).numpy()), size))
                return _normal(size)
            if isinstance(leaf, gym_spaces.MultiBinary):
                return heads.Part(families.Bernoulli(size), 1, (size,), np.int64)
            sizes = spaces.choice_sizes(leaf)
            return _choices(sizes, () if isinstance(leaf, gym_spaces.Discrete) else (len(sizes),))

        return heads.Head(trees.map_leaves(part, self._action_tree)), parameters, 1.0


def _normal(size: int) -> heads.Part:
    return heads.Part(families.Normal(size), 2, (size,), np.float32)


def _choices(sizes: tuple[int, ...], shape: tuple[int, ...]) -> heads.Part:
    return heads.Part(families.Categorical(len(sizes), sizes), 1, shape, np.int64)


def _row(values: Any, size: int) -> np.ndarray:
    return np.full((1, size), values, np.float32)


def _add_setting(policy: NetworkPolicy, name: str, shape: tuple[int, ...]) -> Any:
    # A variable and not a Python number, which compiled code would freeze.
    return policy.add_weight(shape=shape, initializer="ones", trainable=False, name=name)


def _check_std(std: Any, shape: Any) -> np.ndarray:
    values = np.asarray(std, np.float32)
    if values.shape not in ((), tuple(shape)):
        raise ValueError(
            f"std has shape {values.shape}, but this policy's has shape {tuple(shape)}. Give one "
            "number, or build the policy with one for each dimension."
        )
    if not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"std must be finite and above 0, got {std}.")
    return np.full(shape, values)
