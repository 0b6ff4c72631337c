"""A policy's step: the one function that every engine, and the graph executor, runs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from rollgrad._distributions import distributions, families, heads, reading
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._tensorflow import graphs
from rollgrad._tracing import layer_norms
from rollgrad._tracing.view import PolicyView, Snapshot


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """From features and the leaves of a state, to outputs and the leaves of the next state.

    With a `head`, the outputs are that head's parameters. Without one the step also takes masks and
    a seed and draws for itself, and the outputs are columns of the record.

    Attributes:
        space: Of the actions.
        state_form: A nest like the policy's state.
        deterministic: Take the most likely action.
        head: Samples the distribution from NumPy's noise, if its family is known.
        gives_modes: The parameters end with the most likely actions, which zero noise would miss.
        unknown_family: The distribution's name, if that is why there is no head.
    """

    space: spaces.Space
    state_form: Any
    deterministic: bool
    head: heads.Head | None = None
    gives_modes: bool = False
    unknown_family: str | None = None

    def __call__(
        self, view: PolicyView, features: Any, leaves: Sequence[Any], *masks_and_seed: Any
    ) -> tuple[Any, list[tf.Tensor]]:
        dist, leaves = self.dist_of(view, features, leaves)
        return self.outputs_of(view, dist, *masks_and_seed), leaves

    def dist_of(self, view: PolicyView, features: Any, leaves: Sequence[Any]) -> tuple[Any, Any]:
        dist, state = view.step(features, None, tf.nest.pack_sequence_as(self.state_form, leaves))
        return dist, tf.nest.flatten(state)

    def outputs_of(self, view: PolicyView, dist: Any, masks: Any = None, seed: Any = None) -> Any:
        if self.head is not None:
            return _read(view, dist, self.space, self.deterministic).parameters
        dist = distributions.with_action_masks(dist, masks)
        actions, unsquashed = distributions.choose(dist, self.deterministic, seed)
        log_probs = distributions.log_prob(dist, actions, unsquashed=unsquashed)
        return {"actions": actions, "unsquashed_actions": unsquashed, "log_probs": log_probs}

    def graph(self, policy: Snapshot, masks: Any = None) -> graphs.Graph:
        """Returns the step traced for any number of rows. It takes the policy's values first."""

        def trace() -> graphs.Graph:
            def step(view: PolicyView, *arguments: Any) -> Any:
                with layer_norms.in_form(layer_norms.for_onnx, view.policy):
                    return self(view, *arguments)

            features, state = policy.traced.probe_arguments
            examples = graphs.any_rows((features, tf.nest.flatten(state)))
            if self.head is None:
                examples += (graphs.any_rows(masks), tf.TensorSpec([2], tf.int32))
            return policy.traced.graph(policy.view, step, examples)

        return policy.derive((self, graphs.form_of(masks)), trace)


def drawing(policy: Snapshot, deterministic: bool) -> Step:
    """Returns a traced policy's step that draws for itself, whatever its distribution."""
    space, form = policy.spec.action_space, policy.traced.probe_arguments[1]
    return policy.derive(("drawing", deterministic), lambda: Step(space, form, deterministic))


def of(policy: Snapshot, deterministic: bool, *, eager: bool = False) -> Step:
    """Returns the step, with a head if the distribution has one.

    Args:
        policy: One that gives distributions.
        deterministic: Take the most likely action.
        eager: Look at the policy's own code. Otherwise it must have a trace.
    """
    view, space, found = policy.view, policy.spec.action_space, []

    def look(view: PolicyView, features: tf.Tensor, state: Any) -> list[Any]:
        step = Step(space, tf.nest.map_structure(lambda _: 0, state), deterministic)
        try:
            seen = _read(view, view.step(features, None, state)[0], space, deterministic)
        except reading.UnknownFamilyError as error:
            found.append(dataclasses.replace(step, unknown_family=str(error)))
        else:
            gives_modes = deterministic and not seen.has_plain_mode
            found.append(dataclasses.replace(step, head=seen.head, gives_modes=gives_modes))
        return []

    def from_trace() -> Step:
        policy.traced.graph(view, look, graphs.any_rows(policy.traced.probe_arguments))
        return found[-1]

    if not eager:
        names = tuple(name for name, _ in trees.named_leaves(spaces.as_tree(space)))
        return policy.derive(("step", names, deterministic), from_trace)
    features = view.features(policy.spec, spaces.example(policy.spec.observation_space, 1))
    with tf.init_scope():
        policy.eagerly(look)(features, policy.eagerly(PolicyView.initial_state)(1))
    return found[-1]


def _read(view: PolicyView, dist: Any, space: spaces.Space, deterministic: bool) -> reading.Reading:
    """Adds the modes to the parameters, where they are wanted and zero noise would miss them."""
    found = reading.read(dist, space, view.capabilities.choice_dtype)
    if not deterministic or found.has_plain_mode:
        return found
    tree = found.head.tree
    modes = trees.with_keys_of(tree, distributions.choose(dist, deterministic=True)[0])

    def flat(part: heads.Part, mode: tf.Tensor) -> tf.Tensor:
        mode = tf.cast(tf.reshape(mode, (-1, part.family.size)), tf.float32)
        is_choice = isinstance(part.family, families.Categorical) or part.dtype.kind != "f"
        return tf.cast(tf.round(mode), tf.int64) if is_choice else mode

    modes = trees.leaves(trees.map_leaves(flat, tree, modes))
    return found._replace(parameters=[*found.parameters, *modes])
