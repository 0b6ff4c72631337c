"""One graph of a whole update, in which independent networks take their passes side by side."""

import contextlib
import dataclasses
import re
from concurrent import futures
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
        # A run on no minibatch, so that none has taken a step if another fails to compile.
        # Compiling two at once would take twice the memory.
        for part in self.parts if self._is_for_xla else ():
            try:
                part(inputs._replace(count=np.int32(0)))
            except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
                raise NotForXla(one_line(error.message)) from None

    def __call__(self, inputs: PassInputs) -> np.ndarray:
        """Takes the steps, and returns their totals."""
        tensors = list(map(tf.constant, graphs.present(inputs)))
        if len(self.parts) == 1:
            return self.parts[0].flat(tensors)[0].numpy()
        own, twin = self._optimizers
        twin.iterations.assign(own.iterations)
        # Leaving the block waits for the thread, so no error or Ctrl-C leaves it stepping.
        with futures.ThreadPoolExecutor(1) as pool:
            other = pool.submit(self.parts[1].flat, tensors)
            of_policy = self.parts[0].flat(tensors)[0].numpy()
        of_critic = other.result()[0].numpy()
        loss = of_policy[:1] + of_critic[:1]
        return np.concatenate([loss, of_policy[1:4], of_critic[4:], of_policy[4:]])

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
