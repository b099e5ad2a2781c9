"""Tells which policies can decide in NumPy."""

from typing import NamedTuple

from ppl_bandits.agent.state.compiled.form import StateForm
from ppl_bandits.agent.state.host.learners import RandomShare, plain_learner
from ppl_bandits.agent.state.host.predictors import Predictors
from ppl_bandits.agent.state.host.rates import Rates
from ppl_bandits.policies.base import Policy

_MOST_ARMS = 512  # with more, compiled code is as quick


class IndependentArms(NamedTuple):
    """Plain Thompson sampling among arms whose posteriors are proved to be independent."""

    places: int
    """The number of arms that the model has places for."""
    posterior: Rates | Predictors
    random_share: RandomShare

    @classmethod
    def of(cls, policy: Policy, form: StateForm) -> "IndependentArms | None":
        """Return a policy's arms, or None if only compiled code can choose among them."""
        learner = plain_learner(policy, form)
        if learner is None or not learner.rule.plays_one_draw:
            return None
        count = learner.model.num_arms or 1
        if not 1 < count <= _MOST_ARMS:
            return None
        posterior = Rates.of(learner, form) or Predictors.of(learner, form)
        return None if posterior is None else cls(count, posterior, RandomShare(learner, form))
