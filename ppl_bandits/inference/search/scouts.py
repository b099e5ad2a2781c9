"""Points away from the known modes, which tell when new rows may have raised another."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

ANCHORS = 16
_CHANCE = 3.0  # a gain in log density that a scout makes by luck at most one time in 20


class Scouts(NamedTuple):
    """Unconstrained points `[count, dim]`. The first few are anchors, from the known modes."""

    points: Array
    prior: Array
    rows: Array
    """Their log prior, and their log likelihood of the history."""
    alarm: Array
    """How near each may come to the anchors' log density before a search is due."""

    @classmethod
    def none(cls, count: int, dim: int) -> "Scouts":
        """Return scouts that have not been sent out."""
        zeros = jnp.zeros(count)
        return cls(jnp.zeros((count, dim)), zeros, zeros, jnp.full(count, -jnp.inf))

    def _gaps(self, summarised: Array) -> Array:
        heights = self.prior + self.rows + summarised
        return heights[:ANCHORS].max() - heights

    def armed(self, summarised: Array, trusted: Array) -> "Scouts":
        """Set each alarm halfway to the anchors, given the log likelihood of the summaries.

        A scout lies well below the top of its own mode, so it may never overtake them.
        """
        gaps = self._gaps(summarised)
        alarm = jnp.minimum(gaps / 2, gaps) - _CHANCE
        watches = trusted & (jnp.arange(len(gaps)) >= ANCHORS)
        return self._replace(alarm=jnp.where(watches, alarm, -jnp.inf))

    def alarmed(self, summarised: Array) -> Array:
        """Tell whether any scout has gained enough."""
        return (self._gaps(summarised) < self.alarm).any()
