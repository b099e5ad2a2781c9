"""Worlds to choose arms in. Subclass `ppl_bandits.Environment` for one of your own."""

from ppl_bandits.envs.bernoulli import Bernoulli
from ppl_bandits.envs.classification import Classification
from ppl_bandits.envs.from_model import FromModel
from ppl_bandits.envs.linear import LinearGaussian, Logistic

__all__ = ["Bernoulli", "Classification", "FromModel", "LinearGaussian", "Logistic"]
