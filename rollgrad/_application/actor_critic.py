"""The learner of A2C and PPO: a value network, advantages, and updates on minibatches."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from rollgrad import objectives, policies, rl_utils
from rollgrad._application.descent import Descent
from rollgrad._basics import spaces, trees
from rollgrad._basics.records import EpisodeBatch
from rollgrad._collection import scoring
from rollgrad._collection.policy_view import PolicyView
from rollgrad._collection.trajectories import Trajectories
from rollgrad.env_spec import EnvSpec

_METRICS = ("loss", "gradient_norm", "value_loss", "approximate_kl")
_LEAST_VALUE_WIDTH = 64


class _Samples(NamedTuple):
    """Steps to learn from, one row each."""

    rows: scoring.Rows
    old_log_probs: Any
    advantages: Any
    targets: Any


def make_value_network(spec: EnvSpec, policy: Any, seed: int) -> Any:
    """Returns two tanh layers as wide as the policy's, or for images a CNN, and one output."""
    shape = example_features(spec).shape[1:]
    width = max([_LEAST_VALUE_WIDTH, *(e.units for e in getattr(policy, "hidden_layers", ()))])
    with _seeded_initializers(seed):
        if len(shape) > 1:
            is_bytes = spec.observation_space.dtype == np.uint8
            body = [policies.SmallCNN(pixel_scale=1 / 255 if is_bytes else 1.0)]
        else:
            body = [keras.layers.Dense(width, "tanh") for _ in range(2)]
        return keras.Sequential([keras.Input(shape), *body, keras.layers.Dense(1)])


def build_value_network(network: Any, spec: EnvSpec) -> None:
    """Checks that a network gives one value for each row."""
    shape = tuple(network(example_features(spec), training=False).shape)
    if shape not in ((2,), (2, 1)):
        raise ValueError(
            f"For 2 observations, value_network gave shape {shape}, not one value for each. "
            "End it with keras.layers.Dense(1)."
        )


def example_features(spec: EnvSpec) -> tf.Tensor:
    return tf.cast(spec.convert_obs_gym_to_tf(spaces.example(spec.observation_space, 2)), "float32")


@contextlib.contextmanager
def _seeded_initializers(seed: int) -> Iterator[None]:
    # Keras draws each initializer's seed from Python's generator.
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)


class ActorCriticLearner:
    """A2C takes one step on the whole collection; PPO takes `epochs` passes in minibatches."""

    needs_tape = False

    def __init__(
        self,
        policy: Any,
        value_network: Any,
        descent: Descent,
        options: dict[str, Any],
        *,
        may_use_xla: bool,
    ) -> None:
        self._view = PolicyView(policy)
        self.value_network, self.descent, self._options = value_network, descent, options
        self._is_ppo = options["algorithm"] == "ppo"
        self._graphs: dict[str, Any] = {}
        # XLA compiles once for each size, so it pays only where all minibatches have one.
        self._use_xla = (
            may_use_xla
            and self._is_ppo
            and self._view.is_builtin
            and policy._numpy_network() is not None
        )

    def learn(
        self, trajectories: Trajectories, tape: tf.GradientTape, generator: np.random.Generator
    ) -> dict[str, float]:
        batch = trajectories.batch
        samples = self._samples(batch)
        results = [self._update(each) for each in self._minibatches(batch, samples, generator)]
        return dict(zip(_METRICS, np.mean(results, axis=0, dtype=float).tolist(), strict=True))

    def _samples(self, batch: EpisodeBatch) -> _Samples:
        rows = scoring.rows_of(batch)
        values = self._values(rows.features).numpy()
        advantages = rl_utils.compute_generalized_advantages(
            batch.rewards,
            batch.pad(values),
            self._options["discount"],
            self._options["gae_lambda"],
            batch.masks,
            bootstrap_values=self._values(tf.cast(batch.final_features(), tf.float32)),
            terminated=batch.terminated,
        )
        advantages = batch.pack(advantages.numpy())
        arrays = scoring.Rows(*trees.map_leaves(np.asarray, tuple(rows)))
        return _Samples(arrays, batch.packed.log_probs, advantages, advantages + values)

    def _minibatches(
        self, batch: EpisodeBatch, samples: _Samples, generator: np.random.Generator
    ) -> Iterator[_Samples]:
        if not self._is_ppo:
            yield samples
            return
        size = self._options["minibatch_size"]
        count = math.ceil(batch.n_steps / size)
        for _ in range(self._options["epochs"]):
            if self._view.is_recurrent:
                order = generator.permutation(len(batch))
                for episodes in np.array_split(order, min(count, len(batch))):
                    yield _take_episodes(samples, np.sort(episodes))
            else:
                # The last minibatch is filled up from the start of the shuffle.
                for indices in np.resize(generator.permutation(batch.n_steps), (count, size)):
                    yield _take(samples, indices)

    def _update(self, samples: _Samples) -> np.ndarray:
        tensors = tf.nest.map_structure(lambda a: None if a is None else tf.constant(a), samples)
        if self._view.runs_user_code:
            return self._step(tensors, self.descent.apply_compiled).numpy()
        flat = [each for each in tf.nest.flatten(tensors) if each is not None]
        key = str([(each.dtype, each.shape[1:]) for each in flat])
        if key not in self._graphs:
            self._graphs[key] = self._compile(tensors, flat)
        return self._graphs[key](*flat).numpy()

    def _compile(self, example: _Samples, flat: list[tf.Tensor]) -> Any:
        def step(*tensors: tf.Tensor) -> tf.Tensor:
            given = iter(tensors)
            samples = tf.nest.map_structure(lambda t: None if t is None else next(given), example)
            return self._step(samples, self.descent.apply)

        n_rows = len(flat[0]) if self._use_xla else None
        signature = [tf.TensorSpec((n_rows, *each.shape[1:]), each.dtype) for each in flat]
        traced = tf.function(step, autograph=False, jit_compile=self._use_xla)
        return traced.get_concrete_function(*signature)

    def _step(self, samples: _Samples, apply: Any) -> tf.Tensor:
        options = self._options
        shared = {"whiten": True, "entropy_weight": options["entropy_weight"]}
        # The objectives take [T, N]: here, one column of steps.
        old_log_probs, advantages, targets = (each[:, None] for each in samples[1:])
        with tf.GradientTape() as tape:
            log_probs, entropies = (each[:, None] for each in self._score(samples.rows))
            values = self._values(samples.rows.features)[:, None]
            value_loss = objectives.value_loss(values, targets)
            if self._is_ppo:
                ppo = objectives.PPO(clip=options["clip"], **shared)
                loss = ppo(log_probs, old_log_probs, advantages, entropies=entropies)
                loss += options["value_weight"] * value_loss
            else:
                a2c = objectives.A2C(value_weight=options["value_weight"], **shared)
                loss = a2c(log_probs, values, targets, None, advantages, entropies=entropies)
        norm = apply(self.descent.gradients(tape, loss))
        log_ratios = log_probs - old_log_probs
        divergence = tf.reduce_mean(tf.math.expm1(log_ratios) - log_ratios)
        return tf.stack([loss, norm, value_loss, divergence])

    def _score(self, rows: scoring.Rows) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the log-probability and the entropy of each row."""
        if self._view.is_recurrent:
            shape = tf.reduce_max(rows.places, axis=0) + 1
            log_probs, entropies = scoring._score_padded(self._view, rows, shape)
            return tf.gather_nd(log_probs, rows.places), tf.gather_nd(entropies, rows.places)
        ((dist, _),) = scoring.distributions_of(self._view, rows)
        return scoring.score_rows(dist, rows.actions, rows.unsquashed_actions)

    def _values(self, features: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.reshape(self.value_network(features, training=False), [-1]), tf.float32)


def _take(samples: _Samples, indices: np.ndarray) -> _Samples:
    rows, *columns = trees.take(samples, indices)
    return _Samples(scoring.Rows(*rows), *columns)


def _take_episodes(samples: _Samples, episodes: np.ndarray) -> _Samples:
    """Selects whole episodes, given in ascending order, and numbers them from 0 again."""
    taken = _take(samples, np.flatnonzero(np.isin(samples.rows.places[:, 1], episodes)))
    taken.rows.places[:, 1] = np.searchsorted(episodes, taken.rows.places[:, 1])
    return taken
