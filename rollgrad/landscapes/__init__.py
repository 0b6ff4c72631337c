"""The return around a policy: along a line, over a plane, and along random directions.

Each point runs the same seeded episodes, so differences between points carry little noise. The
policy's weights are put back afterwards, after an error too, and wrappers learn nothing. Returns
are raw: before any batch wrapper. A landscape has at most 100,000 points.

A policy may be given as its `.keras` file, such as a snapshot, or as its run's folder. After the
first, it may also be a flat vector of trainable weights, or a `.npy` file of one; what is not
trained, such as a fixed spread, is then the first policy's.

All three functions take these options:

- `weights=None`: a flat vector that stands in for the first policy's trainable weights.
- `names=None`: one for each policy, for the table and the plot.
- `n_episodes=32`: at each point.
- `max_steps=None`: as for the collector.
- `discount=1.0`: of the return.
- `entropy_weight=0.0`: how much of the policy's entropy is added to each reward.
- `deterministic=False`: take the most likely action in place of a sample.
- `env_spec=None`, `actor="auto"`, `use_action_masks=True`: as for the collector.
- `seed=None`: decides the episodes and the random directions.
- `progress=True`: show a progress bar.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollgrad._files.files import PathLike
from rollgrad._support import checks
from rollgrad.batch_env import BatchEnv
from rollgrad.landscapes._results import Directions, Landscape, Line, Plane
from rollgrad.landscapes._surveyor import Spot, Surveyor, check_n_points
from rollgrad.landscapes.ends import End
from rollgrad.policies import PolicyLike

__all__ = ["Directions", "Landscape", "Line", "Plane", "line", "plane", "random_directions"]


def line(
    env: BatchEnv,
    policy: PolicyLike | PathLike,
    other: End,
    *,
    n_points: int = 11,
    span: tuple[float, float] = (0.0, 1.0),
    **options: Any,
) -> Line:
    """Measures the return along the line from `policy`, at 0, to `other`, at 1.

    Args:
        env: Any batch.
        policy: Its weights move during the call.
        other: Of the same architecture. Untrained weights, such as a fixed spread, are
            interpolated too, but not past either end.
        n_points: Evenly spaced.
        span: The first and the last position.
        **options: See the module.
    """
    positions = _evenly_spaced(span, n_points, n_axes=1)
    surveyor = Surveyor(env, policy, [other], **options)
    returns, worlds = surveyor.measure((Spot([x]) for x in positions), n_points)
    return Line(returns, worlds, surveyor.label, positions, names=surveyor.names)


def plane(
    env: BatchEnv,
    policy: PolicyLike | PathLike,
    others: Sequence[End] = (),
    *,
    n_points: int = 9,
    span: tuple[float, float] | None = None,
    **options: Any,
) -> Plane:
    """Measures the return on a grid over a plane that has `policy` at `(0, 0)`.

    Args:
        env: Any batch.
        policy: Its weights move during the call.
        others: Two policies, which stand at `(1, 0)` and `(0, 1)`. Without them, the axes are
            random orthogonal unit vectors.
        n_points: Along each axis.
        span: Of each axis: -0.5 to 1.5 with `others`, and otherwise -1 to 1.
        **options: See the module.
    """
    if not isinstance(others, Sequence) or len(others) not in (0, 2):
        raise ValueError("others must be a list of two policies, or empty for a random plane.")
    default_span = (-0.5, 1.5) if others else (-1.0, 1.0)
    coordinates = _evenly_spaced(default_span if span is None else span, n_points, n_axes=2)
    surveyor = Surveyor(env, policy, others, **options)
    grid = [(x, y) for y in coordinates for x in coordinates]
    if others:
        points = (Spot(place) for place in grid)
    else:
        axes = np.linalg.qr(np.transpose([*itertools.islice(surveyor.random_directions(), 2)]))[0]
        if len(axes) < 2:
            raise ValueError("A plane needs two trainable parameters or more. Use line.")
        points = (Spot(shift=axes @ place) for place in grid)
    returns, worlds = surveyor.measure(points, len(grid))
    landmarks = ((0.0, 0.0), (1.0, 0.0), (0.0, 1.0))[: 1 + len(others)]
    returns = returns.reshape(n_points, n_points, -1)
    return Plane(returns, worlds, surveyor.label, coordinates, landmarks, names=surveyor.names)


def random_directions(
    env: BatchEnv,
    policy: PolicyLike | PathLike,
    *,
    n_directions: int = 50,
    radius: float = 0.1,
    **options: Any,
) -> Directions:
    """Measures the return a step forwards and a step backwards along random unit vectors.

    The scatter of the two changes shows the gradient, along its falling diagonal, and the
    curvature, across it (Ahmed et al., 2019, "Understanding the impact of entropy on policy
    optimization").

    Args:
        env: Any batch.
        policy: Its weights move during the call.
        n_directions: How many pairs of points.
        radius: The length of the step.
        **options: See the module.
    """
    n_points = check_n_points(1 + 2 * checks.check_count("n_directions", n_directions))
    radius = checks.check_positive("radius", radius)
    surveyor = Surveyor(env, policy, **options)
    directions = itertools.islice(surveyor.random_directions(), n_directions)
    pairs = (Spot(shift=step * each) for each in directions for step in (radius, -radius))
    returns, worlds = surveyor.measure(itertools.chain([Spot()], pairs), n_points)
    paired = returns[1:].reshape(n_directions, 2, -1)
    return Directions(paired, worlds, surveyor.label, returns[0], radius, names=surveyor.names)


def _evenly_spaced(span: Sequence[float], n_points: int, *, n_axes: int) -> np.ndarray:
    check_n_points(checks.check_count("n_points", n_points, minimum=2) ** n_axes)
    if np.shape(span) != (2,) or not -np.inf < span[0] < span[1] < np.inf:
        raise ValueError(f"span must be two finite numbers, the smaller first; got {span}.")
    return np.linspace(span[0], span[1], n_points)
