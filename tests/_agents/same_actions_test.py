"""The live policy, the loaded one and each export choose the same actions."""

import functools
import pathlib
import tempfile

import gymnasium as gym
import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from absl.testing import absltest
from gymnasium import spaces
from hypothesis import strategies as st

from rollgrad import batch_env, env_spec, policies, training, wrappers
from rollgrad._support import global_random, trees
from rollgrad.trajectory_collector import Collector
from tests import envs
from tests._exports import runtimes
from tests.tiny import tfd

G = gym.wrappers
OBSERVED = {
    "far": spaces.Box(100.0, 103.0, (3,)),
    "double": spaces.Box(-4.0, 9.0, (2, 2), np.float64),
    "image": spaces.Box(0, 255, (3, 3), np.uint8),
    "choice": envs.SPACES["discrete"],
    "tuple": envs.SPACES["tuple"],
    "nested": envs.MIXED_SPACE,
}
ACTED = {
    "box": spaces.Box(-2.0, 3.0, (2,)),
    "choice": spaces.Discrete(4),
    "tuple": envs.SPACES["tuple"],
}


class Noting(envs.AnySpaces):
    """Notes an episode of 5 steps. With masks, two choices are allowed at each."""

    def __init__(self, observed, acted, has_masks):
        super().__init__(observed, acted)
        self.has_masks = has_masks

    def reset(self, **arguments):
        observation, _ = super().reset(**arguments)
        self.steps_left, self.seen, self.done, self.masks = 5, [observation], [], []
        return observation, self.info()

    def step(self, action):
        observation, *rest, _ = super().step(action)
        self.seen.append(observation)
        self.done.append(action)
        return observation, *rest, self.info()

    def info(self):
        if not self.has_masks:
            return {}
        self.masks.append(self.np_random.permutation([True, True, False, False]))
        return {"action_mask": self.masks[-1]}


class Own(policies.Policy):
    def __init__(self, action_space):
        super().__init__()
        self.is_box = isinstance(action_space, spaces.Box)
        self.head = keras.layers.Dense(spaces.flatdim(action_space))

    def get_dist(self, features):
        outputs = self.head(tf.sin(keras.layers.Flatten()(features)))
        return tfd.Normal(outputs, 1.0) if self.is_box else tfd.Categorical(outputs)


class OwnRecurrent(Own):
    def initial_state(self, batch_size):
        return tf.ones((batch_size, 1))

    def get_dist_and_state(self, features, state):
        flat = keras.layers.Flatten()(features)
        return Own.get_dist(self, flat + state), state + flat[:, :1]


class Bending(wrappers.BatchWrapper):
    """A wrapper of a user's own, with a graph stage."""

    class Formulas(wrappers.GraphStage):
        def observe(self, values, state, observations):
            return observations * observations, state

    class Stage(wrappers.Stage):
        def reset(self, slots, seeds, options):
            observations, infos = self.inner.reset(slots, seeds, options)
            return observations**2, infos

        def step(self, slots, actions):
            outcome = self.inner.step(slots, actions)
            return outcome._replace(observations=outcome.observations**2)

    def stage_factory(self):
        return self.Stage

    def graph_stage(self):
        return self.Formulas()


def is_real(space):
    return isinstance(space, spaces.Box) and space.dtype.kind == "f"


def is_bounded(space):
    return is_real(space) and space.is_bounded()


def first_key(space):
    return [next(iter(space.spaces))] if isinstance(space, spaces.Dict) else [1]


# By name: whether it fits an environment, and what wraps that.
WRAPPERS = {
    "normalize": (lambda x: is_real(x.observation_space), G.NormalizeObservation),
    "rescale": (
        lambda x: is_bounded(x.observation_space),
        lambda x: G.RescaleObservation(x, -1.0, 2.0),
    ),
    "flatten": (lambda _: True, G.FlattenObservation),
    "filter": (
        lambda x: (
            isinstance(x.observation_space, spaces.Dict) or x.observation_space == OBSERVED["tuple"]
        ),
        lambda x: G.FilterObservation(x, first_key(x.observation_space)),
    ),
    "stack": (lambda _: True, lambda x: G.FrameStackObservation(x, 3)),
    "stack on zeros": (
        lambda _: True,
        lambda x: G.FrameStackObservation(x, 2, padding_type="zero"),
    ),
    "cast": (
        lambda x: isinstance(x.observation_space, spaces.Box),
        lambda x: G.DtypeObservation(x, np.float32),
    ),
    "rescale actions": (
        lambda x: is_bounded(x.action_space),
        lambda x: G.RescaleAction(x, 0.0, 1.0),
    ),
    "clip actions": (lambda x: is_real(x.action_space), G.ClipAction),
    "unknown": (
        lambda x: is_real(x.observation_space),
        lambda x: G.TransformObservation(x, np.negative, None),
    ),
}
BATCH_WRAPPERS = {
    "Normalize": (lambda _: True, functools.partial(wrappers.Normalize, clip_observations=1.5)),
    "FrameStack": (
        lambda x: isinstance(x.observation_space, spaces.Box),
        lambda x: wrappers.FrameStack(x, 2),
    ),
    "ScaleReward": (lambda _: True, lambda x: wrappers.ScaleReward(x, 2.0)),
    "Bending": (lambda x: is_real(x.observation_space), Bending),
}
POLICIES = {
    "built-in": lambda spec: policies.make_policy(spec, hidden_sizes=(4,), network=None),
    "recurrent": lambda spec: policies.make_policy(
        spec, recurrent="gru", recurrent_size=3, network=None
    ),
    "own": lambda spec: Own(spec.action_space),
    "own recurrent": lambda spec: OwnRecurrent(spec.action_space),
}


def wrapped(env, table, names):
    used = []
    for name in names:
        fits, wrap = table[name]
        if fits(env):
            env, used = wrap(env), [*used, name]
    return env, used


def some_of(table):
    return st.lists(st.sampled_from(list(table)), min_size=1, max_size=3, unique=True)


@pytest.mark.slow
class SameActionsTest(absltest.TestCase):
    def assert_same(self, found, expected):
        found, expected = list(found), [runtimes.by_name(each, "action") for each in expected]
        self.assertEqual([each.keys() for each in found], [each.keys() for each in expected])
        for ours, theirs in zip(found, expected, strict=True):
            for name, value in theirs.items():
                np.testing.assert_allclose(ours[name], value, atol=1e-3, strict=True)

    @hypothesis.settings(max_examples=12, phases=["explicit", "generate"])
    @hypothesis.given(
        observed=st.sampled_from(list(OBSERVED)),
        acted=st.sampled_from(list(ACTED)),
        has_masks=st.booleans(),
        of_one=some_of(WRAPPERS),
        of_batch=some_of(BATCH_WRAPPERS),
        kind=st.sampled_from(list(POLICIES)),
        is_fourier=st.booleans(),
    )
    @hypothesis.example(
        "far", "box", False, ["normalize", "rescale actions", "clip actions"], [], "own", False
    )
    @hypothesis.example(
        "nested", "choice", True, ["stack", "filter"], ["Normalize"], "own recurrent", False
    )
    @hypothesis.example(
        "double",
        "box",
        False,
        ["rescale", "rescale actions"],
        ["Bending", "FrameStack"],
        "built-in",
        True,
    )
    @hypothesis.example(
        "image", "tuple", False, ["stack on zeros", "cast"], ["Normalize"], "recurrent", False
    )
    @hypothesis.example("far", "choice", False, ["unknown"], ["Normalize"], "built-in", False)
    def test_through_any_wrappers(
        self, observed, acted, has_masks, of_one, of_batch, kind, is_fourier
    ):
        global_random.seed(0)
        raw = Noting(OBSERVED[observed], ACTED[acted], has_masks and acted == "choice")
        single, used = wrapped(raw, WRAPPERS, of_one)
        env, _ = wrapped(batch_env.BatchEnv([single]), BATCH_WRAPPERS, of_batch)
        spec = env_spec.RBFEnvSpec(env, 7, bandwidth=50) if is_fourier else env_spec.EnvSpec(env)
        policy = POLICIES["built-in" if acted == "tuple" and "own" in kind else kind](spec)
        Collector(env, policy, spec, actor="taped").act(3, seed=0)  # For the statistics.
        if "normalize" in used:
            env.set_attr("update_running_mean", False)
        options = {"deterministic": True, "learn": False, "actor": "taped"}
        Collector(env, policy, spec, **options).act(seed=1)
        seen, done, masks = raw.seen[:-1], raw.done, raw.masks
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

        if "unknown" in used:
            for save, name in (
                (training.save_policy, "policy.keras"),
                (training.export_policy, "policy.onnx"),
            ):
                with self.assertRaisesRegex(ValueError, "TransformObservation.*No file is written"):
                    save(policy, folder / name, env)
            self.assertEmpty(list(folder.iterdir()))
            return
        training.save_policy(policy, folder / "policy.keras", env)
        loaded = training.load_policy(folder / "policy.keras")
        self.assert_same(self.by_hand(loaded, seen, masks), done)
        for batch in (batch_env.BatchEnv([raw]), env):
            Collector(batch, loaded, **options).act(seed=1)
            self.assert_same((runtimes.by_name(each, "action") for each in raw.done), done)
        for name in runtimes.FILES:
            training.export_policy(policy, folder / name, env)
            self.assert_same(runtimes.replay(folder / name, seen, masks), done)

    def by_hand(self, policy, observations, masks):
        state = policy.initial_state(1)
        for tick, observation in enumerate(observations):
            with policy.evaluation_mode():
                actions, state = policy.act(
                    [observation], [masks[tick]] if masks else None, state=state
                )
            yield runtimes.by_name(trees.take(actions, 0), "action")
