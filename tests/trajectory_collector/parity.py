"""The parity matrix: each pair of ways to collect, held to serial, per-step taping."""

import functools
import itertools
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
import tensorflow as tf

from rollgrad import batch_env, param_utils, policies, training, wrappers
from rollgrad._support import global_random
from rollgrad.learners import _minibatch_update
from rollgrad.trajectory_collector import Collector
from tests.trajectory_collector import fragments, spread

N_SLOTS, MAX_STEPS = 3, 11
TASKS = {"choices": "CartPole-v1", "reals": "Pendulum-v1"}


class Case(NamedTuple):
    backend: str
    engine: str
    scoring: str
    unit: str
    memory: str
    wrapping: str
    task: str


VALUES = Case(
    backend=("serial", "process", "ray", "tensorflow"),
    engine=("numpy", "onnxruntime", "tensorflow", "xla"),
    scoring=("parent", "workers"),
    unit=("episodes", "segments"),
    memory=("dense", "recurrent"),
    wrapping=("bare", "wrapped"),
    task=tuple(TASKS),
)
CASES = [
    Case(*line.split())
    for line in """
    serial      numpy        parent   episodes  dense      bare     choices
    serial      onnxruntime  parent   segments  recurrent  wrapped  reals
    serial      tensorflow   parent   episodes  recurrent  wrapped  reals
    process     numpy        workers  segments  dense      wrapped  reals
    process     onnxruntime  workers  episodes  recurrent  wrapped  reals
    process     tensorflow   parent   segments  dense      bare     choices
    ray         numpy        parent   episodes  dense      wrapped  reals
    ray         onnxruntime  workers  segments  recurrent  bare     choices
    ray         tensorflow   parent   episodes  dense      bare     choices
    tensorflow  numpy        parent   segments  dense      bare     reals
    tensorflow  onnxruntime  parent   episodes  dense      wrapped  choices
    tensorflow  tensorflow   parent   segments  dense      bare     choices
    tensorflow  xla          parent   episodes  dense      bare     choices
    tensorflow  xla          parent   segments  recurrent  wrapped  reals
    """.strip().splitlines()
]


def named_cases(*backends):
    return [("_".join(case), *case) for case in CASES if case.backend in backends]


def is_possible(case):
    acts_in_workers = case.backend in ("process", "ray") and case.engine != "tensorflow"
    return (
        (case.engine != "xla" or case.backend == "tensorflow")
        and (case.engine != "numpy" or case.memory == "dense")
        and (case.scoring == "parent" or acts_in_workers)
    )


def pairs_in(cases):
    named = (case._asdict().items() for case in cases)
    return {pair for values in named for pair in itertools.combinations(values, 2)}


def unlisted(values):
    """Is a tanh that ONNX Runtime cannot run."""
    return tf.tanh(tf.math.nextafter(values, tf.stop_gradient(values)))


def wrapped(env, wrapping):
    if wrapping == "bare":
        return env
    inner = wrappers.Normalize(wrappers.ScaleReward(env, 0.5), clip_observations=2.0)
    return wrappers.FrameStack(inner, 2)


@functools.cache
def policy_for(task, memory, wrapping, activation):
    """They are shared, so that each is traced once."""
    global_random.seed(0)
    env = wrapped(batch_env.make_batch_env(TASKS[task]), wrapping)
    options = {"recurrent": "gru", "recurrent_size": 3} if memory == "recurrent" else {}
    options |= {"squash": True} if (task, memory) == ("reals", "recurrent") else {}
    return policies.make_policy(env, hidden_sizes=(4,), activation=activation, **options)


def collected(env, policy, unit, **options):
    """Returns two results and their gradient. The second needs all that the first has left.

    Of whole episodes, it is in groups.
    """
    results, state = [], {}
    with tf.GradientTape() as tape:
        collector = Collector(env, policy, seed=0, max_steps=MAX_STEPS, **options)
        for size in (4, 9):
            if unit == "segments":
                collector.set_state(state)
                results.append(collector.segments(size))
                state = collector.get_state()
            else:
                results.append(collector.episodes(size, group_size=3 if size == 9 else None))
        loss = sum(map(spread.loss_of, results))
    return results, tape.gradient(loss, policy.trainable_variables)


def check(case, make_batch):
    """Takes a function from a task's id to a batch of `N_SLOTS` on the case's backend."""
    activation = unlisted if case.engine == "tensorflow" else "tanh"
    policy = policy_for(case.task, case.memory, case.wrapping, activation)
    serial = batch_env.make_batch_env(TASKS[case.task], N_SLOTS)
    ours, theirs = (wrapped(each, case.wrapping) for each in (make_batch(TASKS[case.task]), serial))
    actor = case.engine if case.engine in ("numpy", "xla") else "graph"
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        warnings.filterwarnings("ignore", ".*ONNX Runtime cannot run it.*NextAfter")
        found, gradient = collected(ours, policy, case.unit, actor=actor, scoring=case.scoring)
    expected, reference = collected(theirs, policy, case.unit, actor="taped")

    engine = "tensorflow" if case.engine == "xla" else case.engine
    assert {(each.actor, each.engine) for each in found} == {(actor, engine)}
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4)
        fragments.assert_close(*map(_arrays_of, (result.batch, wanted.batch)), atol=1e-4)
    spread.assert_same_gradient(gradient, reference)
    states = ([each.get_state() for each in env.batch_wrappers] for env in (ours, theirs))
    fragments.assert_close(*map(tuple, states), atol=1e-4)


def trained(backend, algorithm, task, memory):
    """Returns the metrics, the weights and the statistics after three iterations on segments."""
    global_random.seed(0)
    env = wrappers.Normalize(batch_env.make_batch_env(TASKS[task], 4, backend=backend))
    options = {"recurrent": "gru", "recurrent_size": 3} if memory == "recurrent" else {}
    policy = policies.make_policy(env, hidden_sizes=(4,), **options)
    options = {"epochs": 8, "minibatch_size": 32} if algorithm == "ppo" else {}
    options |= {"segment_steps": 16, "max_steps": MAX_STEPS, "iterations": 3, "learning_rate": 1e-3}
    result = training.train(
        env, policy, algorithm=algorithm, seed=0, show_progress=False, **options
    )
    metrics = [{**row, "wall_time": None} for row in result.metrics]
    weights = [param_utils.get_flat_params(x).numpy() for x in (policy, result.value_network)]
    return metrics, (*weights, env.get_state())


def check_iterations(*case):
    """Holds compiled iterations to serial ones that take each step by itself, from Python."""
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        metrics, state = trained("tensorflow", *case)
    with mock.patch.object(_minibatch_update, "_MOST_BYTES_COPIED", 0):
        expected_metrics, expected_state = trained("serial", *case)
    for found, expected in zip(metrics, expected_metrics, strict=True):
        assert list(found) == list(expected)
        values = (np.array(list(row.values()), float) for row in (found, expected))
        np.testing.assert_allclose(*values, rtol=1e-3, atol=1e-5)
    fragments.assert_close(state, expected_state, atol=1e-4)


def _arrays_of(batch):
    names = ("observations", "actions", "log_probs", "raw_rewards", "final_observations", "lengths")
    names += ("terminated", "truncated", "cut", "first_steps", "first_states", "episode_returns")
    names += ("groups",)
    return tuple(getattr(batch, name) for name in names)
