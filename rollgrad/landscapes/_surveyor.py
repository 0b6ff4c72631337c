"""Measures a policy's return at other weights, on the same random numbers."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tqdm

from rollgrad import param_utils
from rollgrad._records import worlds
from rollgrad._records.records import EpisodeBatch
from rollgrad._support import checks, seeding
from rollgrad._support.seeding import Seed
from rollgrad._tracing import protocols, variables
from rollgrad._tracing.view import PolicyView
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.landscapes import ends
from rollgrad.landscapes._blending import Blender
from rollgrad.trajectory_collector import Collector, score_trajectories

MAX_POINTS = 100_000


@dataclasses.dataclass(frozen=True)
class Spot:
    """`policy + sum_k shares[k] * (others[k] - policy) + shift`."""

    shares: Sequence[float] = ()
    shift: np.ndarray | float = 0.0


class Surveyor:
    """Runs the same seeded episodes at each point. The options are in `rollgrad.landscapes`."""

    def __init__(
        self,
        env: BatchEnv,
        policy: Any,
        others: Sequence[Any] = (),
        *,
        weights: Any = None,
        names: Sequence[str] | None = None,
        n_episodes: int = 32,
        max_steps: int | None = None,
        discount: float = 1.0,
        entropy_weight: float = 0.0,
        deterministic: bool = False,
        env_spec: EnvSpec | None = None,
        seed: Seed | None = None,
        progress: bool = True,
        actor: str = "auto",
        use_action_masks: bool = True,
    ) -> None:
        self.names = ends.names_of([policy if weights is None else weights, *others], names)
        policy, others = ends.load(policy), list(map(ends.load, others))
        first = policy if weights is None else ends.load(weights)
        if isinstance(policy, np.ndarray) or not (first is policy or isinstance(first, np.ndarray)):
            raise ValueError("policy must be a policy or its file, and weights a flat vector.")
        self._collector = Collector(
            env,
            policy,
            env_spec,
            max_steps=max_steps,
            actor=actor,
            use_action_masks=use_action_masks,
            deterministic=deterministic,
            learn=False,
        )
        checks.check_count("n_episodes", n_episodes, minimum=2)
        self._n_episodes = worlds.whole(n_episodes, env.batch_layout.world_size, fewest_worlds=2)
        self._discount = checks.check_fraction("discount", discount)
        if not math.isfinite(entropy_weight):
            raise ValueError(f"entropy_weight must be finite, got {entropy_weight}.")
        for each in others:
            if not getattr(each, "built", isinstance(each, np.ndarray)):
                PolicyView(each).prepare(self._collector.spec)
        self._blender = Blender(policy, [first, *others], self._collector.spec)
        self._policy, self._seed = policy, env.batch_core.seeds.resolve(seed)
        self._entropy_weight, self._progress = entropy_weight, progress
        self.label = "return" + (f" + {entropy_weight:g} x entropy" if entropy_weight else "")

    def random_directions(self) -> Iterator[np.ndarray]:
        """Yields unit vectors, uniform over the sphere. The seed decides them."""
        size = len(param_utils.get_flat_params(variables.trainable(self._policy)))
        generator = seeding.collection_generator((*self._seed, 0))
        while True:
            direction = generator.standard_normal(size)
            yield direction / np.linalg.norm(direction)

    def measure(self, points: Iterable[Spot], n_points: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `[n_points, n_episodes]` returns, and each episode's world."""
        returns = []
        bar = tqdm.tqdm(total=n_points, unit="point", disable=not self._progress)
        with bar, self._blender.moving() as move_to:
            for point in points:
                move_to(point.shares, point.shift)
                batch, gains = self._collect()
                returns.append(self._discount ** np.arange(len(gains)) @ gains)
                bar.update()
        return np.array(returns), batch.worlds

    def _collect(self) -> tuple[EpisodeBatch, np.ndarray]:
        """Returns the episodes, and the `[T, N]` gains of their steps."""
        if not self._entropy_weight:
            batch = self._collector.act(self._n_episodes, seed=self._seed, keep_observations=False)
            return batch, batch.raw_rewards.numpy()
        if protocols.capabilities_of(self._policy).has_dist:  # No gradient, so no drift check.
            batch = self._collector.act(self._n_episodes, seed=self._seed)
            result = score_trajectories(self._policy, batch)
        else:
            result = self._collector.episodes(self._n_episodes, seed=self._seed)
        bonus = self._entropy_weight * result.entropies.numpy()
        return result.batch, result.batch.raw_rewards.numpy() + bonus


def check_n_points(n_points: int) -> int:
    if n_points > MAX_POINTS:
        raise ValueError(f"{n_points:,} points are more than the limit of {MAX_POINTS:,}.")
    return n_points
