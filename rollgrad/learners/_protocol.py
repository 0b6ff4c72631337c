"""What the training loop asks of an algorithm, and what it tells it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

from rollgrad._records.records import EpisodeBatch
from rollgrad.trajectory_collector import PackedTrajectories


@dataclasses.dataclass(frozen=True)
class Context:
    """Where a run stands.

    Attributes:
        iteration: Its number, from 1.
        share_done: How much of the run came before this iteration, from 0 to below 1.
        generator: Seeded by the run's seed and the iteration, so that a resumed run draws the same.
        collected: The batch with its scores at the weights that acted, if they are at hand.
        tape: The tape that those scores are on, for a learner that says `needs_tape = True`.
    """

    iteration: int = 1
    share_done: float = 0.0
    generator: np.random.Generator = dataclasses.field(default_factory=np.random.default_rng)
    collected: PackedTrajectories | None = None
    tape: Any = None


@runtime_checkable
class Learner(Protocol):
    """What turns a collection into an update of the policy.

    The trainer also uses these, where a learner has them:

    - `build(spec, seed)` is called before the run, and `finish()` after a good end.
    - `get_state()` and `set_state(state)` say what a checkpoint holds of it. Without them, that
      is the variables, optimisers, numbers and arrays among its attributes, and any others that
      it lists as `variables`.
    - `value_network` is returned with the result.
    - `steps_per_iteration` is the size of a collection, unless the caller names one.
    - `wants_segments` divides those steps among the slots, wherever segments are allowed.
    - `wants_value_activation` replaces the last tanh of the default value network, in a new run.
    - `wants_normalizer` has `rollgrad train` normalise observations and rewards by default.
    - `wants_std(n_dimensions)` is where that command starts a learned standard deviation.
    - `step_infos` names the entries of each step's `info` that its batches get.
    - `group_size` is how many of its episodes share each start. As a field, it is the trainer's
      option of that name.
    - `wants_reference` has its attribute `reference` loaded, if that is a path or if there is an
      `init_from`. Such a policy can score `batch.unnormalized()`.
    - `needs_whole_episodes` rules `segment_steps` out.
    - `needs_tape` asks for `context.tape`, which saves scoring the batch again.
    - `needs_observations` rules `scoring="workers"` out. Without it, only `needs_tape` allows that.
    """

    def update(self, batch: EpisodeBatch, context: Context) -> Mapping[str, Any]:
        """Changes the policy's weights, and returns finite numbers: columns of `metrics.csv`."""
