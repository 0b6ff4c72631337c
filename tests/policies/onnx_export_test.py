"""An exported policy, on ONNX Runtime and raw environments, takes the live policy's actions."""

import functools

import numpy as np
import onnxruntime
import pytest
from absl.testing import parameterized

from rollgrad import batch_env, policies, training, trajectory_collector, wrappers
from rollgrad._support import trees
from rollgrad.wrappers.flatten_dict import FlattenDict
from tests import custom_policies, envs, own_policies
from tests.own_policies import VECTOR, FromOutputs, tfd
from tests.training.remembering_test import stack
from tests.wrappers import helpers

Normalize, MIXED = wrappers.Normalize, envs.MIXED_SPACE


class Noting(envs.AnySpaces):
    def reset(self, **arguments):
        observation, info = super().reset(**arguments)
        self.steps_left, self.seen, self.done = 5, [observation], []
        return observation, info

    def step(self, action):
        observation, *rest = super().step(action)
        self.seen.append(observation)
        self.done.append(action)
        return observation, *rest


def built_in(**options):
    return lambda env: policies.make_policy(env, **options)


def replay(path, observations, **others):
    """Yields the leaves of each step's action, as the file's documentation says to."""
    session = onnxruntime.InferenceSession(path)
    inputs, outputs = session.get_inputs(), [each.name for each in session.get_outputs()]
    seen = [each.name for each in inputs if each.name.startswith("observation")]
    state = {
        each.name: np.zeros((1, *each.shape[1:]), each.type[7:-1].replace("float", "float32"))
        for each in inputs
        if each.name.startswith("state_")
    }
    for observation in observations:
        parts = dict(zip(seen, (np.asarray([x]) for x in trees.leaves(observation)), strict=True))
        found = dict(zip(outputs, session.run(None, parts | state | others), strict=True))
        state = {name: found[f"next_{name}"] for name in state}
        yield [found[name][0] for name in outputs if name.startswith("action")]


class ExportTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = f"{self.create_tempdir().full_path}/policy.onnx"

    @parameterized.named_parameters(
        ("nested", MIXED, MIXED, built_in(), [Normalize]),
        (
            "flattened",
            MIXED,
            VECTOR,
            built_in(squash=True),
            [FlattenDict, stack],
        ),
        ("lstm", VECTOR, VECTOR, built_in(recurrent="lstm"), [Normalize, stack, Normalize]),
        ("images", envs.IMAGE_SPACE, VECTOR, built_in(), [stack, wrappers.EpisodeMonitor]),
        ("image_in_dict", own_policies.IMAGE_AND_VECTOR, VECTOR, built_in(), [Normalize]),
        (
            "learned_start",
            VECTOR,
            envs.SPACES["discrete"],
            lambda _: custom_policies.RunningSum(),
            [],
        ),
        ("beta", VECTOR, own_policies.UNIT, lambda _: own_policies.BetaHead(), [Normalize]),
    )
    @pytest.mark.slow
    def test_it_acts_as_the_live_policy(self, observed, acted, make, layers):
        raw = Noting(observed, acted)
        env = functools.reduce(lambda inner, wrap: wrap(inner), layers, batch_env.BatchEnv([raw]))
        policy = make(env)
        trajectory_collector.Collector(env, policy).act(3, seed=0)  # For the statistics.
        trajectory_collector.Collector(env, policy, deterministic=True, learn=False).act(seed=1)
        training.export_policy(policy, self.path, env)
        for found, action in zip(replay(self.path, raw.seen[:-1]), raw.done, strict=True):
            for ours, theirs in zip(found, trees.leaves(action), strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)

    @parameterized.parameters("observation", "info")
    def test_it_obeys_a_mask(self, where):
        raw = envs.OneAllowed(where)
        env = batch_env.BatchEnv([raw])
        training.export_policy(
            policies.make_policy(env), self.path, env, action_masks=where == "info"
        )
        for seed in range(4):
            observation = dict(sorted(raw.reset(seed=seed)[0].items()))
            given = {"action_mask": raw.mask[None] > 0} if where == "info" else {}
            self.assertEqual(next(replay(self.path, [observation], **given)), [raw.mask.argmax()])

    @pytest.mark.slow
    def test_what_cannot_go_into_the_file_is_named(self):
        env = batch_env.BatchEnv([envs.AnySpaces()])
        with self.assertRaisesRegex(ValueError, "Scaled.*graph_stage"):
            training.export_policy(policies.make_policy(env), self.path, helpers.Scaled(env, 2.0))
        odd = FromOutputs(lambda x: tfd.Categorical(tfd.Gamma(1 + x**2, 1.0).entropy()), 3)
        with self.assertRaisesRegex(ValueError, "Lgamma"):
            training.export_policy(odd, self.path, env)
