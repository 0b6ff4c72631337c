import keras
from absl.testing import absltest

from rollgrad import batch_env, gradient_checks, policies


def names_in_a_report(policy):
    report = gradient_checks.check_gradient_flow(policy, list(policy.trainable_variables))
    return [finding.subject for finding in report.findings]


class VariableNamesTest(absltest.TestCase):
    def test_a_built_in_policys_are_the_same_however_many_came_before(self):
        env = batch_env.make_batch_env("CartPole-v1", 1)
        layers = "hidden_layers[0]", "output_layer"
        expected = [f"{layer}.{kind}" for layer in layers for kind in ("kernel", "bias")]
        for _ in range(2):
            policy = policies.make_policy(env, hidden_sizes=(2,))
            self.assertEqual(names_in_a_report(policy), expected)

    def test_an_own_policys_follow_its_attributes(self):
        policy = policies.Policy()
        policy.body = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        policy.heads = {"arm": [keras.Variable(1.0)]}
        policy.same = [policy.body]
        self.assertCountEqual(
            names_in_a_report(policy), ["body.layers[0].kernel", "heads['arm'][0]"]
        )
