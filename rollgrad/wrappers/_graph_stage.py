"""What a batch wrapper does, as pure TensorFlow functions."""

from typing import Any

import numpy as np

from rollgrad._support.trees import Tree


class GraphStage:
    """Does all that a wrapper's `Stage` does, for the `xla` actor, a saved policy and an export.

    It passes everything through; a subclass changes what it needs. Its functions are traced once
    for a wrapper, so any number that may change must be among its `values`.

    Attributes:
        values: A nest of arrays, which its functions get as tensors.
        first_state: What `observe` carries through an episode: a nest of one row of zeros.
        takes_arrays: Whether its functions work on NumPy arrays too.
        reports: Whether `report` needs what the stage has seen.
        is_frozen: Whether the wrapper would now ignore that report.
        on_nonfinite: What a NaN or an infinity among the observations and rewards that it takes
            leads to: `"ignore"`; `"raise"`; or `"warn"`, which makes the messages its report.
    """

    values: Tree = ()
    first_state: Tree = ()
    takes_arrays = False
    reports = False
    is_frozen = False
    on_nonfinite = "ignore"

    def observe(self, values: Tree, state: Tree, observations: Tree) -> tuple[Tree, Tree]:
        """Returns the observations of a reset or a step as it gives them, and the next state."""
        return observations, state

    def reward(self, values: Tree, totals: Any, rewards: Any) -> tuple[Any, Any]:
        """Returns a step's rewards as it gives them, and the next `totals`.

        Both are float64. `totals` is a number of its own for each episode, which starts at 0.
        """
        return rewards, totals

    def report(self, observations: Tree, totals: np.ndarray) -> Any:
        """Returns what the wrapper's `absorb` gets, in NumPy.

        Args:
            observations: All that `observe` took in a collection, in no order.
            totals: All that `reward` gave.
        """
        return None
