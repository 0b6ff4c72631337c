"""Many runs over seeds and settings, and honest intervals for what they show. No TensorFlow."""

from rollgrad.studies._comparison import Comparison, compare
from rollgrad.studies._estimates import Estimate
from rollgrad.studies._profiles import Profiles
from rollgrad.studies._study import Study, run

__all__ = ["Comparison", "Estimate", "Profiles", "Study", "compare", "run"]
