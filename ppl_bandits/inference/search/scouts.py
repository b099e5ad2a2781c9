"""Points away from the known modes, which tell when new rows may have raised another."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

ANCHORS = 16
_CHANCE = 3.0  # a gain in log density that a scout makes by luck at most one time in 20
_NEAR = 8.0  # a gap in log density at which another mode starts to matter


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

    def armed(self, summarised: Array, trusted: Array, away: Array, new: Array) -> "Scouts":
        """Set the alarms, given the log likelihood of the summaries.

        Those of `new` scouts lie halfway to the anchors, since a scout is well below the top of its
        own mode and may never overtake them. One that is `away` from the swarm's modes stands for
        a mode that no draw holds, so each refit sets it to ring before that mode matters.
        """
        gaps = self._gaps(summarised)
        halfway = jnp.minimum(gaps / 2, gaps) - _CHANCE
        alarm = jnp.where(new, halfway, self.alarm)
        alarm = jnp.where(away, jnp.maximum(alarm, jnp.minimum(gaps - 1, _NEAR)), alarm)
        watches = trusted & (jnp.arange(len(gaps)) >= ANCHORS)
        return self._replace(alarm=jnp.where(watches, alarm, -jnp.inf))

    def alarmed(self, summarised: Array) -> Array:
        """Tell whether any scout has gained enough."""
        return (self._gaps(summarised) < self.alarm).any()
