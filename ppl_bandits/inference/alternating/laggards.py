"""Finds the chains that are caught in a mode which fits the rows far worse than the others do."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.alternating.passes import Passes, Tables

_NEGLIGIBLE = 8.0  # a gap in log likelihood
_SWEEPS_FOR_A_DRAW = 4


class Fits(NamedTuple):
    """The mean log likelihood of each chain over some sweeps, and the squares about it."""

    sweeps: Array
    mean: Array
    squares: Array

    @classmethod
    def none(cls, chains: int) -> "Fits":
        """Return those of no sweeps."""
        return cls(jnp.zeros(()), jnp.zeros(chains), jnp.zeros(chains))

    def plus(self, new: Array) -> "Fits":
        """Add one sweep's log likelihoods."""
        sweeps = self.sweeps + 1
        mean = self.mean + (new - self.mean) / sweeps
        return Fits(sweeps, mean, self.squares + (new - self.mean) * (new - mean))

    def sources(self, margin: Array) -> Array:
        """Return the chain from which each is to go on: itself, unless it lags.

        A chain lags if it is far below a majority that agrees, or past the `margin` below any. To
        follow the best at a lesser gap would favour the draws that overfit.
        """
        mean = jnp.where(jnp.isfinite(self.mean), self.mean, -jnp.inf)
        middle = jnp.argsort(mean)[len(mean) // 2]
        draws = jnp.maximum(self.sweeps / _SWEEPS_FOR_A_DRAW, 1)
        error = jnp.sqrt(jnp.nanmean(self.squares) / self.sweeps / draws)
        chance = _NEGLIGIBLE + 3 * (mean.max() - mean[middle] + error)
        sources = jnp.where(mean[middle] - mean > chance, middle, jnp.arange(len(mean)))
        return jnp.where(mean.max() - mean[sources] > margin, jnp.argmax(mean), sources)


def margin_of(passes: Passes, seen: Tables) -> Array:
    """Return a gap between two draws' log likelihoods that is far beyond chance.

    Each direction that the rows inform adds 1/2 to the variance. Where the effects could fit the
    rows exactly, a learnt noise is loosely known, and changes every row's term at once.
    """
    proved = passes.effects.proved
    weight = passes.chunks.weight
    rows = jnp.sum(weight > 0)
    effects = sum(x.sum() * group.size for x, group in zip(seen, proved.groups, strict=True))
    loose = bool(proved.direct) & (rows < 2 * effects)
    informed = jnp.minimum(rows * passes.effects.num_predictors, effects)
    return 50 + 10 * jnp.sqrt(informed / 2) + jnp.where(loose, 5 * weight.sum(), 0.0)
