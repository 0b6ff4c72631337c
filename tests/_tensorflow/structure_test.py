import tensorflow as tf
from absl.testing import absltest

from rollgrad._tensorflow import structure
from rollgrad._tensorflow.structure import tfb, tfd


class Mirrored(tfd.Normal):
    def _sample_n(self, n, seed=None):
        return -super()._sample_n(n, seed)


class StructureTest(absltest.TestCase):
    def test_a_joint_distribution_is_walked_with_each_part_given_the_earlier(self):
        parts = {"b": lambda a: tfd.Normal(a + 1, 1.0), "a": tfd.Normal(2.0, 1.0)}
        joint = tfd.JointDistributionNamed(parts)
        means = structure.walk(joint, lambda part: part.mean())
        self.assertEqual({name: float(x) for name, x in means.items()}, {"a": 2, "b": 3})
        self.assertEqual(list(structure.in_walking_order(joint, {"b": 1, "a": 0})), [0, 1])

    def test_a_subclass_that_samples_otherwise_is_seen_inside_a_wrapper_too(self):
        wrapped = tfd.Independent(Mirrored([0.0], 1.0), 1)
        self.assertTrue(structure.is_a(wrapped, tfd.Independent))
        self.assertFalse(structure.is_plain(structure.innermost(wrapped), tfd.Normal))
        self.assertTrue(structure.is_plain(tfd.Normal(0.0, 1.0), tfd.Normal))

    def test_discrete_families_are_told_from_others(self):
        found = map(structure.is_discrete, (tfd.Poisson(1.0), tfd.Gamma(1.0, 1.0)))
        self.assertEqual(list(found), [True, False])

    def test_a_transformed_family_may_have_formulas_of_its_own(self):
        mapped = tfd.TransformedDistribution(tfd.Normal(0.0, 1.0), tfb.Exp())
        for declares in (structure.declares_its_mode, structure.declares_its_support):
            self.assertEqual([declares(tfd.LogNormal(0.0, 1.0)), declares(mapped)], [True, False])

    def test_a_distribution_is_copied_from_the_parameters_that_it_declares(self):
        dist = tfd.Normal(0.0, 1.0)
        structure.declare_parameters(dist, loc=5.0, scale=1.0)
        self.assertEqual(float(tf.convert_to_tensor(dist.copy().loc)), 5)
