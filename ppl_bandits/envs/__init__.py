"""Worlds to choose arms in. Subclass `ppl_bandits.Environment` for one of your own."""

import ppl_bandits.system.frameworks  # noqa: F401
from ppl_bandits.envs.adversary import Adversary
from ppl_bandits.envs.advertising import Advertising
from ppl_bandits.envs.bernoulli import Bernoulli
from ppl_bandits.envs.cascade import Cascade
from ppl_bandits.envs.changing import ChangingItems
from ppl_bandits.envs.classification import Classification
from ppl_bandits.envs.from_model import FromModel
from ppl_bandits.envs.linear import LinearGaussian, Logistic
from ppl_bandits.envs.slates import Slates
from ppl_bandits.envs.wrappers import SideObservations

__all__ = [
    "Adversary",
    "Advertising",
    "Bernoulli",
    "Cascade",
    "ChangingItems",
    "Classification",
    "FromModel",
    "LinearGaussian",
    "Logistic",
    "SideObservations",
    "Slates",
]
