"""Spends a budget where it earns most, given the value and the cost of every candidate."""

from typing import NamedTuple

import numpy as np

from ppl_bandits.types import Booleans, Floats, Integers

_ROUNDING = 1e-12


class Plan(NamedTuple):
    """One candidate for each row, with their mean value and cost."""

    chosen: Integers
    value: float
    cost: float


class Menu(NamedTuple):
    """What some rows offer, as arrays `[rows, candidates]`."""

    value: Floats
    cost: Floats
    eligible: Booleans

    def _plan(self, score: Floats, tie: Floats | None = None) -> Plan:
        score = np.where(self.eligible, score, -np.inf)
        if tie is not None:
            score = np.where(self.eligible & (score == score.max(-1, keepdims=True)), tie, -np.inf)
        chosen = score.argmax(-1)
        rows = np.arange(len(chosen))
        return Plan(chosen, self.value[rows, chosen].mean(), self.cost[rows, chosen].mean())

    def cheapest(self) -> Plan:
        """Return the plan of the least cost."""
        return self._plan(-self.cost, tie=self.value)

    def best(self) -> Plan:
        """Return the plan of the highest value."""
        return self._plan(self.value, tie=-self.cost)

    def within(self, budget: float) -> tuple[Floats, float]:
        """Return the chances that earn most at a mean cost within the budget, and their price.

        Value against cost is a concave broken line. Each step finds the corner that is furthest
        above the chord between two others, until the chord is an edge.
        """
        under = self.cheapest()
        over = self.best()
        if over.cost <= budget or over.cost <= under.cost:
            return self._chances(over), 0.0
        while True:
            price = (over.value - under.value) / (over.cost - under.cost)
            corner = self._plan(self.value - price * self.cost)
            above = corner.value - under.value - price * (corner.cost - under.cost)
            between = under.cost < corner.cost < over.cost
            if not between or above <= _ROUNDING * (over.value - under.value):
                break
            if corner.cost <= budget:
                under = corner
            else:
                over = corner
        share = max(budget - under.cost, 0.0) / (over.cost - under.cost)
        return (1 - share) * self._chances(under) + share * self._chances(over), price

    def _chances(self, plan: Plan) -> Floats:
        return np.asarray(np.arange(self.value.shape[1]) == plan.chosen[:, None], float)
