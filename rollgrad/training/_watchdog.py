"""Looks at each iteration for what would spoil a run in silence, and says so once."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from rollgrad._batches.backends import time_limits
from rollgrad._distributions import distributions
from rollgrad._records import remote_records
from rollgrad._records.records import EpisodeBatch
from rollgrad._runs.options import Options
from rollgrad._spaces import conversions, spaces
from rollgrad._support import trees
from rollgrad._tracing import variables
from rollgrad._tracing.view import PolicyView
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.policies import PolicyLike, SmallCNN
from rollgrad.wrappers import Normalize

_N_PROBES = 32
# Of the steps that stay in workers, it looks at this many.
_N_SAMPLES = 512
# A standard deviation above this that float32 loses has not collapsed: the actions are just large.
_COLLAPSED = 1e-3
# How far float32 may round a network's outputs, as a share of the largest.
_ROUNDING = 4e-6
_DARK = 1 / 16
_NEARLY_ALL, _ENOUGH_STEPS = 0.99, 50
_RANDOM_LAYERS = (
    keras.layers.AlphaDropout,
    keras.layers.Dropout,
    keras.layers.GaussianDropout,
    keras.layers.GaussianNoise,
)


def warn_of_idle_layers(models: Iterable[Any]) -> None:
    """Warns of layers that act only in training mode, in which no network is ever called."""
    layers = [layer for model in models for layer in variables.layers_in(model) if layer.trainable]
    why = "rollgrad calls networks with training=False, so that an action is scored as it was taken"
    if norms := [x.name for x in layers if isinstance(x, keras.layers.BatchNormalization)]:
        warnings.warn(
            f"The batch statistics of {', '.join(norms)} stay frozen: {why}. Use "
            "LayerNormalization or wrappers.Normalize, or set trainable=False if that is meant.",
            stacklevel=2,
        )
    if noisy := [
        x.name for x in layers if isinstance(x, _RANDOM_LAYERS) and getattr(x, "rate", True)
    ]:
        warnings.warn(
            f"{', '.join(noisy)} will do nothing: {why}. Leave it out, or set trainable=False.",
            stacklevel=2,
        )


class Watchdog:
    """Warns of collections that teach little, and tells an update that has diverged."""

    def __init__(self, env: BatchEnv, policy: PolicyLike, spec: EnvSpec, options: Options) -> None:
        self._normalizers = [each for each in env.batch_wrappers if isinstance(each, Normalize)]
        self._view, self._spec, self._options = PolicyView.through(policy, spec), spec, options
        tree = spaces.as_tree(spec.action_space)
        is_clipped = not spec.numpy_conversions().converts_actions
        self._boxes = {
            name: leaf
            for name, leaf in trees.named_leaves(tree, "action")
            if is_clipped and isinstance(leaf, gym_spaces.Box)
        }
        observed = trees.named_leaves(spaces.as_tree(spec.observation_space), "observation")
        has_cnn = any(isinstance(each, SmallCNN) for each in variables.layers_in(policy))
        self._unseen_images = {
            name: top for name, leaf in observed if has_cnn and (top := spaces.top_of_pixels(leaf))
        }
        self._warned: set[str] = set()
        self._awaits_infos = True

    def look_at(self, batch: EpisodeBatch) -> None:
        if not self._options.segment_steps:
            self._check_length(batch)
        if self._awaits_infos and not batch.cut.all():
            self._check_infos(batch)
        if batch.n_steps >= _ENOUGH_STEPS:
            while self._unseen_images:
                self._check_brightness(*self._unseen_images.popitem(), batch)
            taken = (
                remote_records.at_hand(batch.packed, "actions", _N_SAMPLES) if self._boxes else ()
            )
            actions = dict(trees.named_leaves(taken, "action"))
            for name, box in self._boxes.items():
                self._check_clipping(name, box, actions[name].reshape(len(actions[name]), -1))

    def fault_of_update(self, batch: EpisodeBatch, losses: Mapping[str, float]) -> str | None:
        """Says why the new weights cannot be used, or raises if the episodes are to blame."""
        if all(map(math.isfinite, losses.values())):
            fault = self._fault_of_policy(batch)
        else:
            fault = ", ".join(f"{name} is {value:.3g}" for name, value in losses.items())
        if fault is not None and not self._view.capabilities.normalizes:
            seen = remote_records.at_hand(batch.packed, "observations", _N_SAMPLES)
            conversions.check_not_to_blame("An observation", seen)
            conversions.check_not_to_blame("A reward", batch.packed.rewards)
        return fault

    def _fault_of_policy(self, batch: EpisodeBatch) -> str | None:
        """Lets it act on some of the observations that it has just seen."""
        seen = remote_records.at_hand(batch.packed, "observations", _N_PROBES)
        rows = np.linspace(0, len(trees.leaves(seen)[0]) - 1, _N_PROBES).astype(int)
        features = self._view.features(self._spec, trees.take(seen, rows))
        probe = self._view.learning_from(batch).function("watchdog", _probe, features)
        log_probs, means, stds = map(np.asarray, probe(features))
        for mean, std in zip(means.T, stds.T, strict=True):
            if np.isinf(std).any():
                return "the standard deviation became infinite"
            is_lost = (mean + std == mean).mean(axis=0) > 0.5
            is_swamped = std < np.minimum(_COLLAPSED, _ROUNDING * np.abs(mean).max(axis=0))
            if np.any(is_lost) or np.any(is_swamped):
                fault = (
                    f"the standard deviation, {std.min():.2g}, is lost in float32 beside actions "
                    f"of size {np.abs(mean).max():.2g}"
                )
                if std.min() < _COLLAPSED:
                    return fault
                cure = "Wrap the environments in gym.wrappers.RescaleAction."
                self._warn("rounding", f"The policy cannot explore: {fault}. {cure}")
        return (
            None if np.isfinite(log_probs).all() else "the policy's outputs became NaN or infinite"
        )

    def _check_length(self, batch: EpisodeBatch) -> None:
        length = batch.n_steps / len(batch)
        budget, total = self._options.steps_per_iteration, self._options.total_steps
        cut_at = self._options.max_steps or time_limits.FOR_RUNS
        if budget and length > budget:
            passed = f"steps_per_iteration={budget:,}"
        elif total and batch.n_steps > 2 * total and length == cut_at:
            passed = f"total_steps={total:,}"
        else:
            return
        self._warn(
            "length",
            f"Episodes last about {length:,.0f} steps and are never split, so an iteration takes "
            f"{batch.n_steps:,}, far past {passed}. Lower max_steps (--max_steps), give the "
            "environment a time limit, or use segment_steps (--segment_steps).",
        )

    def _check_brightness(self, name: str, top: float, batch: EpisodeBatch) -> None:
        seen = remote_records.at_hand(batch.packed, "observations", _N_SAMPLES)
        brightest = dict(trees.named_leaves(seen, "observation"))[name].max()
        is_mended = any(each.stretches_images for each in self._normalizers)
        if 0 < brightest < _DARK * top and not is_mended:
            self._warn(
                "dark",
                f"The {name} is an image of at most {brightest:g} so far, on a scale to {top:g}, "
                "so the CNN can hardly see it. If it holds codes, use --normalize_pixels, or "
                "wrappers.Normalize(env, pixels=True).",
            )

    def _check_infos(self, batch: EpisodeBatch) -> None:
        self._awaits_infos = False
        for name in [name for name, values in batch.final_infos.items() if np.isnan(values).all()]:
            self._warn(
                name,
                f"No episode so far has {name!r} in its last info, so that column stays empty "
                "until one does. Is it spelt as the environment spells it?",
            )

    def _check_clipping(self, name: str, box: Any, actions: np.ndarray) -> None:
        low, high = box.low.ravel(), box.high.ravel()
        for bounds, is_clipped in ((low, actions < low), (high, actions > high)):
            stuck = np.flatnonzero((is_clipped.mean(axis=0) >= _NEARLY_ALL) & (low < high))
            if len(stuck):
                self._warn(
                    "clipping",
                    f"Nearly all of the policy's {name} in dimension {stuck[0]} is clipped to the "
                    f"bound {bounds[stuck[0]]:g}, where the gradient says little. Use squash=True "
                    "(--squash), start the mean inside the bounds, or lower the learning rate.",
                )

    def _warn(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(message, stacklevel=2)


def _probe(view: PolicyView, features: tf.Tensor) -> tuple[tf.Tensor, ...]:
    n_rows = tf.shape(features)[0]
    dist, _ = view.step(features, None, view.first_state(features))
    log_probs = distributions.act(dist, False, seed=[0, 0])[1]
    return log_probs, *distributions.normal_moments(dist, n_rows)
