"""Where a distribution's support ends, and the refusal of a score whose weights move that.

The score function differentiates a density at a fixed action, and so misses the probability that
crosses a moving edge.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import keras
import tensorflow as tf

from rollgrad._tensorflow import structure, tapes
from rollgrad._tensorflow.structure import is_a, tfb, tfd

# The families whose edges their default bijector does not tell, and the parameters that set them.
_EDGES = (
    (tfd.Deterministic, ("loc",)),
    (tfd.VectorDeterministic, ("loc",)),
    (tfd.FiniteDiscrete, ("outcomes",)),
    (tfd.Empirical, ("samples",)),
    (tfd.QuantizedDistribution, ("low", "high")),
    (tfd.GeneralizedExtremeValue, ("loc", "scale", "concentration")),
)
_NORMALS = tfd.Normal, tfd.MultivariateNormalLinearOperator
_LINEAR = tfb.Scale, tfb.ScaleMatvecDiag, tfb.Identity, tfb.Reshape, tfb.Permute
_TO_HALF_LINE = tfb.Exp, tfb.Softplus, tfb.Square, tfb.AbsoluteValue
_TO_INTERVAL = tfb.Tanh, tfb.Sigmoid, tfb.SoftClip, tfb.Softsign, tfb.NormalCDF, tfb.SoftmaxCentered
# Whatever their parameters, they map their interval onto itself.
_WITHIN = tfb.KumaraswamyCDF, tfb.RationalQuadraticSpline, tfb.Reciprocal


class _Support(NamedTuple):
    """Where a distribution has any density.

    Attributes:
        ends: `"nowhere"`; `"at 0"`, which no scale moves; or `"elsewhere"`.
        is_light: It has a Normal's tails, so after a tanh or a sigmoid no edge has any density.
        movers: What its edges follow.
    """

    ends: str = "nowhere"
    is_light: bool = False
    movers: tuple[Any, ...] = ()

    def bounded_by(self, *movers: Any) -> "_Support":
        return _Support("elsewhere", False, (*self.movers, *movers))


def movers_of(dist: Any) -> list[tf.Tensor]:
    """Returns the tensors that decide where the distribution's support ends."""
    found = [x for x in _support(dist).movers if tf.is_tensor(x) or isinstance(x, keras.Variable)]
    return [each for each in map(tf.convert_to_tensor, found) if each.dtype.is_floating]


def guarded(log_probs: tf.Tensor, dist: Any) -> tf.Tensor:
    """Returns the log-probabilities, which an open tape cannot differentiate by the support."""
    # What no tape watches stays as it is.
    if not tapes.any_is_open():
        return log_probs
    movers = [each for each in movers_of(dist) if tapes.any_watches(each)]
    return refusing(log_probs, movers)


def refusing(scores: tf.Tensor, movers: Sequence[tf.Tensor], names: str = "") -> tf.Tensor:
    """Returns the scores, whose gradient raises on a tape that watches one of `movers`."""

    def refuse(*_: Any) -> NoReturn:
        raise ValueError(
            f"The support of the policy's distribution depends on its weights{names}. The score "
            "function misses a bound that moves, so this gradient would be wrong. Fix the bounds "
            "and learn a shape inside them, as a Beta or a squashed Normal does; or put "
            "tf.stop_gradient around a bound that is not to be learned."
        )

    if not movers:
        return scores
    wires = tapes.with_gradient(movers, lambda each: list(map(tf.identity, each)), refuse)
    return tapes.with_gradient(
        [scores, *wires],
        lambda inputs: [tf.raw_ops.Identity(input=inputs[0])],
        lambda inputs, upstream: [upstream[0], *map(tf.zeros_like, inputs[1:])],
    )[0]


def _support(dist: Any) -> _Support:
    for kind, names in _EDGES:
        if is_a(dist, kind):
            inner = _together(list(map(_support, structure.held_by(dist))))
            return inner.bounded_by(*(getattr(dist, name) for name in names))
    if structure.is_plain(dist, *_NORMALS):
        return _Support(is_light=True)
    if isinstance(dist, tfd.GeneralizedPareto):
        return _of_generalized_pareto(dist)
    if isinstance(dist, tfd.JointDistribution):
        return _of_joint(dist)
    is_mapped = is_a(dist, tfd.TransformedDistribution)
    if is_mapped and not structure.declares_its_support(dist):
        return _through(dist.bijector, _support(dist.distribution), dist.distribution)
    if not is_mapped and (held := structure.held_by(dist)):
        return _together(list(map(_support, held)))
    if structure.is_discrete(dist):
        return _Support("elsewhere")
    try:
        onto = dist.experimental_default_event_space_bijector()
    except NotImplementedError:
        onto = None
    except TypeError:  # That of a simplex or a sphere cannot be made with the latest NumPy.
        return _Support("elsewhere")
    return _Support() if onto is None else _through(onto, _Support(), None)


def _of_generalized_pareto(dist: Any) -> _Support:
    """A negative concentration gives it an upper bound too."""
    fixed = tf.get_static_value(tf.convert_to_tensor(dist.concentration))
    has_top = fixed is None or (fixed < 0).any()
    return _Support().bounded_by(dist.loc, *(dist.scale, dist.concentration) * bool(has_top))


def _of_joint(dist: Any) -> _Support:
    found = []

    def any_value(part: Any) -> Any:
        found.append(_support(part))
        return tf.nest.map_structure(tf.stop_gradient, part.sample(seed=[0, 0]))

    if structure.is_plain(dist, tfd.JointDistribution) and _are_independent(dist):
        return _together(list(map(_support, tf.nest.flatten(dist.model))))
    structure.walk(dist, any_value)
    return _together(found)


def _are_independent(joint: Any) -> bool:
    parts = tf.nest.flatten(getattr(joint, "model", None))
    return all(isinstance(each, tfd.Distribution) for each in parts)


def _together(parts: Sequence[_Support]) -> _Support:
    ends = {each.ends for each in parts}
    return _Support(
        next((each for each in ("elsewhere", "at 0") if each in ends), "nowhere"),
        all(each.is_light for each in parts),
        tuple(mover for each in parts for mover in each.movers),
    )


def _through(bijector: Any, support: _Support, source: Any) -> _Support:
    """Returns the support's image. `source` is the distribution that it is of, if there is one."""
    for step in structure.steps(bijector):
        is_bounded = support.ends != "nowhere"
        bounds = [getattr(step, name, None) for name in ("low", "high")]
        bounds = [each for each in bounds if each is not None]
        if isinstance(step, tfb.Tanh | tfb.Sigmoid) and support.is_light:
            continue
        if isinstance(step, tfb.Shift):
            support = support.bounded_by(step.shift) if is_bounded else support
        elif isinstance(step, _LINEAR):
            if support.ends == "elsewhere":
                support = support.bounded_by(*step.parameters.values())
        elif isinstance(step, _TO_HALF_LINE) and not is_bounded and not bounds:
            support = _Support("at 0")
        elif isinstance(step, _TO_HALF_LINE + _TO_INTERVAL):
            support = support.bounded_by(*bounds)
        elif isinstance(step, _WITHIN) or isinstance(getattr(step, "bijector", None), _WITHIN):
            support = support._replace(is_light=False)
        elif is_bounded and source is not None:
            # A flow hides its weights, but they show in what it makes of any value.
            value = tf.stop_gradient(source.sample(seed=[0, 0]))
            support = support.bounded_by(bijector.forward(value))
        else:
            support = support._replace(is_light=False)
    return support
