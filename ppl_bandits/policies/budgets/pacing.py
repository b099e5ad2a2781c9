"""Finds the price at which decisions meet their limit.

Each decision is surveyed before it is made: what would it cost at each price? The average over
recent decisions is the demand, and the price at which that equals the allowance solves the linear
programme of value within the limit. The allowance is the limit, less a part of what has been
overspent so far. So a batch is priced before any of it is played, and nothing depends on the units.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.policies.budgets.policy import BudgetedLearner, Price
from ppl_bandits.policies.learner import LearnerState
from ppl_bandits.rounds import Candidates, Choice, Offer, Problem, Score
from ppl_bandits.sets.whole import WholeSlates
from ppl_bandits.tracing.rewrites.loops import hoisting_loop
from ppl_bandits.types import Key, Numbers

Number = Numbers | float

_HALVINGS = 10
PRICES = 2**_HALVINGS
"""They are 0, and then rise by 7% each from 1e-15 to 1e15, where only the cost counts."""
_IN_A_DOUBLING = 10
_ROUNDING = 1e-12  # as a share of the highest cost
_PROHIBITIVE = 1e6  # a price's multiple of those that matter, at which only the cost counts

FEWEST_TO_REPAY = 24
"""The fewest decisions among which an overspending is shared out."""
LUMP = 1.5
"""What a batch has overspent is shared out among so many times as many decisions."""
_CALM = 8.0  # with which luck moves the allowance by about a quarter of the limit
_NOISE_MEMORY = 4000  # decisions

_POSTERIOR_SDS = 2.5
_SAMPLE_SDS = 3.0
_FEWEST_TO_JUDGE = 30
_FEWEST_IF_ALIKE = 10

EXCEEDED = Problem(
    "No arm is cheap enough to keep the mean cost within per_decision, so the cheapest is played. "
    "Raise the limit, offer a cheaper arm, or lower any floor or holdout.",
    code="budget.exceeded",
)
NOT_PRICED = (
    "Budgeted takes the price of each row's cost from its value, so it cannot serve a worth, a "
    "solver or a convex set. Choose single arms or plain slates, or use Thompson with a value "
    "that has the cost taken off."
)


def of_its_rows(choice: Choice, cost: Score) -> Array:
    """Return the cost of a decision that is played as it was chosen."""
    return cost(choice.rows).sum()


def check_priced(offer: Offer) -> None:
    """Raise unless an offer maximises the sum of its rows' scores."""
    if not (isinstance(offer, WholeSlates) or type(offer).maximise is Candidates.maximise):
        raise ValueError(NOT_PRICED)


def _price_at(place: Array) -> Array:
    return jnp.where(place > 0, jnp.exp2((place - PRICES // 2) / _IN_A_DOUBLING), 0.0)


class Survey(NamedTuple):
    """What a decision would cost, or the average of that over decisions."""

    curve: Numbers
    """Its expected cost at each of the `PRICES`."""
    least: Numbers
    """The least that the cheapest decision could well cost."""
    least_squared: Numbers
    spread: Numbers
    """How far the values of its arms lie apart."""


def survey(
    learner: BudgetedLearner,
    state: LearnerState,
    offer: Offer,
    mean_cost: Score,
    key: Key,
    draws: int,
    total: Callable[[Choice, Score], Array] = of_its_rows,
) -> Survey:
    """Estimate an offer's curve, from one step of it under each of some draws.

    Under one draw the cost falls in steps as the price rises. Each draw answers for one band of
    that fall, and bisection finds the step that passes a random level in it. This needs only
    `maximise` of an offer. `total` gives the expected cost of what a choice will play.
    """
    check_priced(offer)

    def of_draw(key: Key, number: Array) -> tuple[Array, Array, Array, Array, Array]:
        key_draw, key_ties, key_level = random.split(key, 3)
        drawn = learner.drawn(state, key_draw)

        def choice_at(place: Array) -> Choice:
            return offer.maximise(drawn.at(_price_at(place)), key_ties)

        def with_floor(priced: Array, cost: Score) -> Array:
            if not learner.explore:
                return priced
            at_random = offer.maximise(drawn.value, key_ties, True)
            return priced + learner.explore * (total(at_random, cost) - priced)

        ends = jax.vmap(choice_at)(jnp.array([0, PRICES - 1]))
        free, cheapest = jax.vmap(lambda choice: total(choice, mean_cost))(ends)
        low, high = _band(free - cheapest, learner.limit - cheapest, number, draws)
        level = low + (high - low) * random.uniform(key_level)

        def halve(halving: Array, below: Array) -> Array:
            middle = below + (PRICES // 2 >> halving)
            left = (total(choice_at(middle), mean_cost) - cheapest) / (free - cheapest)
            return jnp.where(left > level, middle, below)

        step = hoisting_loop(jnp.array(0), jnp.array(_HALVINGS), halve, jnp.array(0))
        fall = (1 - learner.explore) * (high - low) * (free - cheapest)
        least = with_floor(total(take(ends, 1), drawn.cost), drawn.cost)
        return step, fall, with_floor(cheapest, mean_cost), least, _spread(drawn.value(offer.rows))

    each = jax.vmap(of_draw)(random.key_array(key, draws), jnp.arange(draws))
    steps, falls, cheapest, leasts, spreads = each
    above = jnp.where(jnp.arange(PRICES) <= steps[:, None], falls[:, None], 0.0).sum(0)
    curve = cheapest.mean() + above
    least = leasts.mean() - _POSTERIOR_SDS * leasts.std()
    least = jnp.where(jnp.isfinite(least**2), least, 0.0)
    return Survey(curve, least, least**2, spreads.mean())


def _band(fall: Array, room: Array, number: Array, bands: int) -> tuple[Array, Array]:
    """Return the ends of one band of a fall in cost, as shares of it.

    The bands widen geometrically from the `room` that the limit leaves. Even ones would miss the
    cheap steps, which are all that a tight budget can buy.
    """
    ratio = jnp.nan_to_num(jnp.abs(fall / room), nan=1.0).clip(1e-3, 1 / _ROUNDING)
    ends = jnp.expm1(jnp.log1p(ratio) * (number + jnp.arange(2)) / bands) / ratio
    return ends[0], ends[1]


def _spread(values: Array) -> Array:
    finite = jnp.isfinite(values)
    highest = values.max(where=finite, initial=-np.inf)
    return (highest - values.min(where=finite, initial=np.inf)).clip(0)


class Demand(NamedTuple):
    """The average survey of recent decisions."""

    recent: Survey
    decisions: Numbers
    """How many have been surveyed."""

    @classmethod
    def empty(cls) -> "Demand":
        """Return the demand of no decisions."""
        zero = np.zeros(())
        return cls(Survey(np.zeros(PRICES), zero, zero, zero), zero)

    def packed(self) -> Numbers:
        """Return it as one vector, in which form an agent stores it."""
        join = jnp.hstack if isinstance(self.decisions, Array) else np.hstack
        return join([*self.recent, self.decisions])

    @classmethod
    def unpacked(cls, vector: Numbers) -> "Demand":
        """Undo `packed`."""
        return cls(Survey(vector[:PRICES], *vector[PRICES:-1]), vector[-1])

    @property
    def _memory(self) -> Array:
        """About how many decisions it reflects: few at first, while the posterior moves quickly."""
        return jnp.minimum(self.decisions / 4, 2 * jnp.sqrt(self.decisions))

    def joined(self, new: Survey, count: Number) -> "Demand":
        """Return the demand with the average survey of so many more decisions."""
        weight = count / (count + self._memory)
        recent = jax.tree.map(lambda old, x: old + weight * (x - old), self.recent, new)
        return Demand(recent, self.decisions + count)

    def price(self, allowance: Numbers) -> Array:
        """Return the `Price` at which a decision is expected to cost `allowance`, as an array."""
        curve = jnp.asarray(self.recent.curve)
        size = jnp.abs(curve).max()
        rounding = _ROUNDING * size
        last = PRICES - 1

        def first_within(cost: Numbers) -> Array:
            return jnp.where(curve <= cost + rounding, jnp.arange(PRICES), last).min()

        high = first_within(allowance)
        low = jnp.maximum(high - 1, 0)
        chance = jnp.where(high > 0, (curve[low] - allowance) / (curve[low] - curve[high]), 0.0)
        mixed = jnp.stack(Price(_price_at(low), _price_at(high), chance))

        # With nothing to spare, even an offer unlike the recent ones has to get its cheapest arm.
        # At the last price, rounding would lose the values that decide among equally cheap ones.
        usual = jnp.maximum(self.recent.spread / size, _price_at(first_within(curve[last])))
        top = jnp.where(usual > 0, _PROHIBITIVE * usual, np.inf).clip(
            max=_price_at(jnp.array(last))
        )
        prohibitive = jnp.stack(Price(top, top, jnp.ones(())))
        return jnp.where(allowance <= curve[last] + rounding, prohibitive, mixed)

    def is_out_of_reach(self, limit: Numbers) -> Array:
        """Tell whether even the cheapest decisions surely cost more than a limit."""
        _, least, least_squared, _ = self.recent
        variance = jnp.abs(least_squared - least**2)
        fewest = jnp.where(variance <= _ROUNDING * least**2, _FEWEST_IF_ALIKE, _FEWEST_TO_JUDGE)
        doubt = _SAMPLE_SDS * jnp.sqrt(variance / (1 + self._memory)) + _ROUNDING * jnp.abs(least)
        return jnp.logical_and(self.decisions >= fewest, least - doubt > limit)

    def allowance(
        self,
        limit: Numbers,
        overspent: Number,
        step: Numbers,
        spread_over: Number,
        mean_square: Number,
    ) -> Array:
        """Return what decision number `step` may cost, if it repays its part of what was overspent.

        That is `spread_over` at least so many decisions. Their number grows as the root of the
        step, so that both the error of the mean cost and the swings of the price fade. Rare, large
        payments need more: a price that chased each one would buy dear arms and then starve.
        """
        scale = jnp.maximum(jnp.abs(limit), limit - self.recent.curve[-1])
        calm = _CALM * mean_square / jnp.where(scale > 0, scale**2, np.inf)
        decisions = [
            FEWEST_TO_REPAY,
            jnp.sqrt(step * 1.0),
            jnp.minimum(calm, step / 4),
            spread_over,
        ]
        return jnp.asarray(limit - overspent / jnp.array(decisions).max())


class Noise(NamedTuple):
    """The size of what recent decisions of an uncertain cost came to."""

    mean_square: Any = 0.0
    decisions: Any = 0.0
    """Both are floats in an agent, and arrays in a compiled loop."""

    def joined(self, squares: Number, count: Number) -> "Noise":
        """Return the noise with so many more decisions, given the sum of their squared costs."""
        decisions = self.decisions / (1 + count / _NOISE_MEMORY) + count
        change = (squares - count * self.mean_square) / (decisions + (decisions == 0))
        return Noise(self.mean_square + change, decisions)
