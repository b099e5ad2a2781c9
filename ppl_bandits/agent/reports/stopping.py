"""Tells whether an agent's posterior settles the experiment."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.agent.reports.values import compared_slots, drawn_values, population_of, report_key
from ppl_bandits.agent.serving.requests import Request
from ppl_bandits.modeling.model import Model
from ppl_bandits.policies.population import Population, Prior
from ppl_bandits.policies.stopping import PRIOR_DRAWS, Leader, StoppingRule, trimmed
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import Key, Numbers


def is_settled(request: Request, rule: StoppingRule, seed: int) -> bool:
    """Tell whether some arm meets a rule."""
    snapshot = request.snapshot
    learner = snapshot.bound.learner("A stopping rule")
    compared_slots(request)
    rule.check(learner)
    population = population_of(learner, request)
    prior = None
    if rule.error is not None:
        params = learner.inference._params(snapshot.serving.posterior)
        sampler = Prior.of(learner.model, learner.plan(snapshot.bound.task).example)
        prior = _prior_values(sampler, learner.model, params, population, report_key(seed))
    values = drawn_values(snapshot, population, seed)
    dropped = snapshot.setup.arms.active.count(False)
    limits = jax.tree.map(np.array, rule)
    return bool(_met(limits, values, population.eligible, prior, np.array(dropped)))


@compiled
def _prior_values(
    prior: Prior, model: Model, params: Array | None, population: Population, key: Key
) -> Array:
    return trimmed(prior.values(model, params, population, key, PRIOR_DRAWS))


@compiled
def _met(
    rule: StoppingRule, values: Array, eligible: Array, prior: Array | None, dropped: Numbers
) -> Array:
    leader = Leader.of(values, eligible)
    return rule.met(
        leader, leader.sums(values, eligible), eligible, prior, jnp.asarray(dropped)
    ).any()
