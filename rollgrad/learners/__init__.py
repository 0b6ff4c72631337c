"""The algorithms, and the parts that they are made of. A learner turns a collection into an update.

`Reinforce`, `A2C`, `PPO`, `GRPO` and `TRPO` each stand in one file that uses only public names.
Copy one to change it.
"""

from rollgrad._support.options import Schedule, option
from rollgrad.learners._critic import Critic, Estimates
from rollgrad.learners._critic_fit import CriticFit
from rollgrad.learners._minibatch_update import MinibatchUpdate
from rollgrad.learners._minibatches import Minibatch, minibatches
from rollgrad.learners._protocol import Context, Learner
from rollgrad.learners._sample_loss import Sample
from rollgrad.learners._settings import check_settings, scheduled
from rollgrad.learners.added_losses import penalties
from rollgrad.learners.descent import Descent
from rollgrad.learners.divergence import TrustRegion
from rollgrad.learners.loss import reinforce_loss

# isort: split
from rollgrad.learners.a2c import A2C
from rollgrad.learners.grpo import GRPO
from rollgrad.learners.ppo import PPO
from rollgrad.learners.reinforce import Reinforce
from rollgrad.learners.trpo import TRPO

__all__ = [
    "A2C",
    "GRPO",
    "PPO",
    "TRPO",
    "Context",
    "Critic",
    "CriticFit",
    "Descent",
    "Estimates",
    "Learner",
    "Minibatch",
    "MinibatchUpdate",
    "Reinforce",
    "Sample",
    "Schedule",
    "TrustRegion",
    "check_settings",
    "minibatches",
    "option",
    "penalties",
    "reinforce_loss",
    "scheduled",
]
