"""The limits that an arm has to meet for an experiment to stop. `evidence` judges its `error`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl_bandits.system.arguments import check_number
from ppl_bandits.types import Numbers

_USUAL_ERROR = 0.05


class Sums(NamedTuple):
    """Sums over posterior draws of the arms' values. Those of several samples add up."""

    draws: Array
    wins: Array
    loss: Array
    """`[2, arms]`: of the value that each arm forgoes, and of its square."""

    @classmethod
    def of(cls, values: Array, eligible: Array) -> "Sums":
        """Sum draws `[draws, arms]`."""
        loss = jnp.where(eligible, values, -jnp.inf).max(-1, keepdims=True) - values
        best = eligible & (loss == 0)
        return cls(
            jnp.array(float(len(values))),
            (best / best.sum(-1, keepdims=True)).sum(0),
            jnp.stack([loss.sum(0), (loss**2).sum(0)]),
        )


class StoppingRule(NamedTuple):
    """The limits that one arm has to meet. Each that is None sets none."""

    expected_loss: float | Numbers | None
    prob_best: float | Numbers | None
    error: float | Numbers | None

    @classmethod
    def of(
        cls, expected_loss: object = None, prob_best: object = None, error: object = None
    ) -> "StoppingRule":
        """Check the limits that a user gave. With none, `error` is 0.05."""
        if expected_loss is None and prob_best is None and error is None:
            error = _USUAL_ERROR
        return cls(
            None if expected_loss is None else check_number("expected_loss", expected_loss),
            None if prob_best is None else check_number("prob_best", prob_best, 0, 1),
            None if error is None else check_number("error", error, 0, 0.5, above=True),
        )

    @property
    def reads_posterior(self) -> bool:
        """Whether it has a limit other than `error`."""
        return self.expected_loss is not None or self.prob_best is not None

    def allows(self, loss: Numbers, chance: Numbers) -> Numbers:
        """Tell which arms meet those limits, given their expected losses and chances to be best."""
        most = jnp.inf if self.expected_loss is None else self.expected_loss
        least = 0.0 if self.prob_best is None else self.prob_best
        return (loss <= most) & (chance >= least)

    def is_near(self, sums: Sums, slack: float) -> Numbers:
        """Tell which arms meet them, or are within `slack` standard errors of it."""
        margin = slack / jnp.sqrt(sums.draws)
        loss, square = sums.loss / sums.draws
        loss -= margin * jnp.sqrt(jnp.maximum(square - loss**2, 0))
        least = 0.0 if self.prob_best is None else self.prob_best
        chance = (sums.wins + slack) / sums.draws + margin * jnp.sqrt(least * (1 - least))
        return self.allows(loss, chance)
