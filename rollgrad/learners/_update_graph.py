"""One graph of a whole update, in which independent networks take their passes side by side."""

import contextlib
import dataclasses
import re
from typing import Any

import cachetools
import numpy as np
import tensorflow as tf

from rollgrad._support.errors import one_line
from rollgrad._tensorflow import graphs, optimizers
from rollgrad._tracing import variables
from rollgrad.learners._passes import Passes, PassInputs
from rollgrad.learners._sample_loss import names_of

# The operations that draw from TensorFlow's own generator, whose seed XLA ignores.
_RANDOM = re.compile(
    r"Random(Uniform|StandardNormal|Shuffle|Gamma$|Poisson)|Multinomial|(Parameterized)?TruncatedN"
)
# The latest passes that XLA has compiled, for the next learner that takes the same steps.
_COMPILED = cachetools.LRUCache[Any, Any](16)
# The fields of a sample that the policy's loss, and the critic's, must not read to run alone.
_OF_THE_OTHER = {"values"}, {"log_probs", "entropies", "stds"}


class NotForXla(Exception):
    """Its message says why. No weight has changed."""


class UpdateGraph:
    """Traces the passes, and compiles them if they have `sizes`.

    Attributes:
        names: Of the metrics among its totals.
        parts: The graph of each network, the policy's first; or the one of both.

    Raises:
        NotForXla: If they cannot be compiled.
    """

    def __init__(self, passes: Passes, inputs: PassInputs) -> None:
        self._is_for_xla = passes.sizes is not None
        if self._is_for_xla and optimizers.has_python_rate(passes.descent.optimizer):
            raise NotForXla("its learning rate is Python code, and no Keras schedule")
        examples = inputs if self._is_for_xla else _of_any_size(inputs)
        apart = _apart(passes)
        self.parts = self._traced_apart(apart, examples)
        if self.parts:
            self._optimizers = [each.descent.optimizer for each in apart]
        else:
            self.parts = [self._trace(passes, examples)]
        self.names = names_of(passes.losses)
        self._whole = self.parts[0]
        if len(self.parts) > 1:
            self._whole = graphs.Graph(self._side_by_side, (examples,))
        if self._is_for_xla:
            try:  # Without a step, since one part might compile and the other not.
                self(inputs._replace(count=np.int32(0)))
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
                raise NotForXla(one_line(error.message)) from None

    def __call__(self, inputs: PassInputs) -> tf.Tensor:
        return self._whole(inputs)

    def _trace(self, passes: Passes, examples: PassInputs) -> graphs.Graph:
        graph = graphs.Graph(passes, (examples,), jit_compile=self._is_for_xla)
        if self._is_for_xla:
            if any(map(_RANDOM.match, graph.operations)):
                raise NotForXla("it makes random draws, whose seed XLA would ignore")
            graph.share_compilation(_COMPILED)
        return graph

    def _traced_apart(self, apart: list[Passes], examples: PassInputs) -> list[graphs.Graph]:
        """Returns a graph for each, or none if one of them needs the other."""
        parts = []
        for passes, others in zip(apart, _OF_THE_OTHER, strict=False):
            # A sample lacks the other's scores. Any other fault comes again with both networks.
            with contextlib.suppress(AttributeError):
                parts.append(self._trace(passes, examples))
            if any(loss.can_stop or loss.read & others for loss in passes.losses):
                return []
        if len(parts) < 2:
            return []
        first, second = (
            {*map(id, graph.concrete.variables), *map(_id_of, each.descent.trained)}
            for graph, each in zip(parts, apart, strict=True)
        )
        shared = first & second - {_id_of(apart[0].descent.optimizer.learning_rate)}
        return [] if shared else parts

    def _side_by_side(self, inputs: PassInputs) -> tf.Tensor:
        """TensorFlow gives each of the two calls a thread, since neither waits for the other."""
        own, twin = self._optimizers
        twin.iterations.assign(own.iterations)
        of_policy, of_critic = (part(inputs) for part in self.parts)
        loss = of_policy[:1] + of_critic[:1]
        return tf.concat([loss, of_policy[1:4], of_critic[4:], of_policy[4:]], 0)


def _apart(passes: Passes) -> list[Passes]:
    """Returns the policy's passes and the critic's, if each has a loss and an optimiser."""
    descents = passes.descent.apart() if len(passes.losses) == 2 else []
    setups = passes.setup._replace(critic=None), passes.setup._replace(policy=None)
    return [
        dataclasses.replace(passes, descent=descent, losses=[loss], setup=setup)
        for descent, loss, setup in zip(descents, passes.losses[::-1], setups, strict=False)
    ]


def _of_any_size(inputs: PassInputs) -> PassInputs:
    data, memories, sizes = graphs.any_rows((inputs.data, inputs.memories, inputs.sizes))
    rows = tf.TensorSpec((None, None), tf.int32)
    return inputs._replace(data=data, memories=memories, rows=rows, sizes=sizes)


def _id_of(variable: Any) -> int:
    return id(variables.as_tf(variable))
