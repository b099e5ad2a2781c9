"""The compiled calls of a budget: for the price of decisions, and for what rows cost."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.agent.state.arm_table import CandidateBatch
from ppl_bandits.agent.state.compiled.choosing import offer_of, size_of_request, to_maximise
from ppl_bandits.agent.state.compiled.form import BUDGETS, Leaves, StateForm, stream_key
from ppl_bandits.agent.state.compiled.holdout import Holdout, Reserved
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches
from ppl_bandits.policies.budgets import pacing
from ppl_bandits.policies.budgets.pacing import FEWEST_TO_REPAY, PRICES, Demand, Survey
from ppl_bandits.policies.budgets.policy import BudgetedLearner
from ppl_bandits.rounds import Candidates, Choice, Rows, Score
from ppl_bandits.sets.whole import WholeSlates
from ppl_bandits.types import Key, Numbers

_SURVEY, _MEAN, _CHARGE, _HINDSIGHT = range(4)


class Surveyed(NamedTuple):
    """What a call of `price` is compiled for."""

    requests: int
    pick: int
    draws: int
    """For each request."""


class Standing(NamedTuple):
    """Where the budget stands, part of the way through a call."""

    overspent: Numbers | float
    spread_over: Numbers | float
    """What was overspent before the call, and the fewest decisions that are to share that."""
    mean_square: Numbers | float
    """That of what recent decisions came to."""
    done: Numbers | float
    spent: Numbers | float
    """How many decisions the call has made so far, and what they were charged."""
    coming: Numbers | float
    left: Numbers | float
    """How many get this price, and how many are yet to be made, those included."""


def _key(words: Array, use: int) -> Key:
    key: Key = random.fold_in(stream_key(words, BUDGETS, words[1]), use)
    return key


def price(
    form: StateForm,
    policy: BudgetedLearner,
    sizes: Surveyed,
    leaves: Leaves,
    words: Array,
    candidates: CandidateBatch,
    holdout: Holdout,
    demand: Array,
    standing: Array,
) -> tuple[Array, Numbers, Array]:
    """Return the price of some requests, the new demand, and if the limit is out of reach."""
    state = form.state(leaves)
    mean_cost = policy.mean_cost(state, _key(words, _MEAN))

    def of_request(request: Array) -> Survey:
        listed = offer_of(form.layout, words, candidates, request, sizes.pick)
        offer = to_maximise(form.layout, listed, None)
        reserved = Reserved.of(offer, holdout)

        def with_holdout(choice: Choice, cost: Score) -> Array:
            assert reserved is not None
            return reserved.mean(lambda at: cost(_rows_of(offer, at)).sum(), choice.position)

        key = random.fold_in(_key(words, _SURVEY), request)
        total = pacing.of_its_rows if reserved is None else with_holdout
        return pacing.survey(policy, state, offer, mean_cost, key, sizes.draws, total)

    of_a_draw = size_of_request(form.layout, words, candidates, sizes.pick, state)
    of_a_draw += PRICES + policy.model.dim
    each = in_batches(of_request, jnp.arange(sizes.requests), sizes.draws * of_a_draw)
    now = Standing(*standing)
    new = Demand.unpacked(demand).joined(jax.tree.map(lambda x: x.mean(0), each), now.coming)
    step = words[1] - now.done
    planned = new.allowance(policy.limit, now.overspent, step, now.spread_over, now.mean_square)
    # The rest of a batch makes up for the luck of its first part.
    allowance = planned - (now.spent - now.done * planned) / jnp.maximum(now.left, FEWEST_TO_REPAY)
    return new.price(allowance), new.packed(), new.is_out_of_reach(policy.limit)


def _rows_of(offer: Candidates, members: Array) -> Rows:
    if isinstance(offer, WholeSlates):
        return offer.rows_of(members[None])
    return offer._choice(members, False).rows


def expected_costs(form: StateForm, policy: BudgetedLearner, leaves: Leaves, words: Array) -> Array:
    """Return what each row is charged. The words of a `PackedBatch` follow the counters."""
    batch, _ = form.layout.taught(words[3:])
    return _by_member(form, policy.mean_cost(form.state(leaves), _key(words, _CHARGE))(batch.rows))


def costs_in_hindsight(
    form: StateForm, policy: BudgetedLearner, leaves: Leaves, words: Array
) -> Array:
    """Return what each row came to, given its reward and a state that has learnt it."""
    batch, _ = form.layout.taught(words[3:])
    key = random.fold_in(_key(words, _HINDSIGHT), words[2])
    return _by_member(form, policy.in_hindsight(policy.cost, form.state(leaves), batch, key))


def _by_member(form: StateForm, costs: Array) -> Array:
    """Share the cost of a whole slate out among its arms."""
    return jnp.asarray(form.layout.for_members(costs)) / (form.layout.slate_size or 1)
