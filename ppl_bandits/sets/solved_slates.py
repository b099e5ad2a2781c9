"""Offers whose slates a user's own solver picks, which compiled code calls back to."""

import functools
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ppl_bandits.numerics import random
from ppl_bandits.rounds import Candidates, Choice, Rows, Score
from ppl_bandits.rounds.slates import filled
from ppl_bandits.sets.solvers import Solver, solved, values_to_solve
from ppl_bandits.sets.whole import WholeSlates
from ppl_bandits.types import HostArray, Integers, Key

_PADDING = -1
_REMEMBERED = 512  # answers for true values, which most worlds repeat in every round

# A solver often writes its values into a graph or a model that all its calls share.
_SOLVING = threading.Lock()


class HostSolver:
    """The side of the callback that runs in Python, for one trace of an environment.

    An exception cannot cross compiled code whole. So the first one is kept, every later answer is
    empty, and whoever runs the program calls `raise_any_error`.
    """

    def __init__(self, solve: Solver, size: int | None) -> None:
        self.size = size
        self._solve = solve
        self._error: BaseException | None = None
        self._recalled = functools.lru_cache(_REMEMBERED)(self._of_bytes)

    def raise_any_error(self) -> None:
        """Raise what a call of the solver has raised."""
        if self._error is not None:
            raise self._error

    def __call__(self, *arguments: HostArray) -> NDArray[np.int32]:
        """Answer for any number of runs, which are the leading axes of each argument."""
        may_repeat, eligible, halves = map(np.asarray, arguments)
        values = np.ascontiguousarray(halves).view(np.float64)[..., 0]
        places = np.full((*may_repeat.shape, self.size or eligible.shape[-1]), _PADDING, np.int32)
        with _SOLVING:
            for run in np.ndindex(may_repeat.shape):
                (listed,) = eligible[run].nonzero()
                if self._error is not None or not len(listed):
                    continue
                answer_for = self._recalled if may_repeat[run] else self._of_bytes
                try:
                    answer = answer_for(values[run][listed].tobytes())
                except BaseException as error:
                    self._error = error
                else:
                    places[run][: len(answer)] = listed[answer]
        return places

    def _of_bytes(self, values: bytes) -> Integers:
        return solved(self._solve, np.frombuffer(values), self.size)


class SolvedSlates(Candidates):
    """Candidates of which a solver picks some, by their values in the first position.

    A choice always has `pick` rows. Where the solver picked fewer, the rest are padding, whose
    place among the candidates is -1.
    """

    solver: HostSolver = eqx.field(static=True)
    _usual: Array
    """The lowest and the highest value in the world, which suit the solver whatever it expects."""

    def __init__(self, offer: Candidates, solver: HostSolver, truth: Score) -> None:
        pick = solver.size or offer.arm.size
        super().__init__(offer.arm, offer.context, offer.features, offer.eligible, pick)
        self.solver = solver
        values = self._values(truth)
        counted = offer.eligible & jnp.isfinite(values)
        low = values.min(where=counted, initial=jnp.inf)
        high = values.max(where=counted, initial=-jnp.inf)
        self._usual = jnp.where(counted.any(), jnp.stack([low, high]), 0.0)

    @property
    def playable(self) -> Array:
        """Whether enough candidates are eligible."""
        return self.eligible.sum() >= (self.solver.size or 1)

    def _at(self, position: Array) -> Rows:
        """Return the rows that are scored, which are the same whatever the solver will pick."""
        return self.rows

    def _values(self, score: Score) -> Array:
        return jnp.asarray(score(self.rows), float)

    def _decision(self, places: Array, blind: Array | bool) -> Choice:
        is_real = places != _PADDING
        rows = self._choice(jnp.where(is_real, places, self.eligible.argmax()), blind).rows
        if rows.position is not None:
            rows = rows._replace(position=rows.position * is_real)
        return Choice(rows, places, blind)

    def _ask(self, values: Array, *, may_repeat: bool) -> Array:
        """Return the places of the solver's answer among the candidates, and then padding."""
        # The simulation reports these two faults of a world by itself.
        is_fit = self.playable & ~(jnp.isnan(values) & self.eligible).any()
        places: Array = jax.pure_callback(
            self.solver,
            jax.ShapeDtypeStruct((self.pick,), jnp.int32),
            jnp.array(may_repeat),
            self.eligible & is_fit,
            # A callback runs outside `jax.enable_x64`, where JAX would round 64-bit numbers.
            jax.lax.bitcast_convert_type(values, jnp.uint32),
            vmap_method="broadcast_all",
        )
        return places.astype(int)

    def _ranking(self, scores: Array, key: Key, explore: Array | bool) -> Array:
        """Replace scores that rank nothing, as `Uniform`'s do, by random ones like the world's."""
        is_open = self.eligible & (scores != -jnp.inf)
        are_equal = ((scores == scores[is_open.argmax()]) | ~is_open).all()
        are_tied = are_equal & (explore | (is_open.sum() > 1))
        rank_nothing = are_tied | ~(is_open & jnp.isfinite(scores)).any()
        low, high = self._usual
        low = jnp.where(low < high, low, high / 2)
        drawn = high + (low - high) * random.uniform(key, scores.shape)
        return jnp.where(rank_nothing & is_open, drawn, scores)

    def maximise(self, score: Score, key: Key, explore: Array | bool = False) -> Choice:
        """Play the solver's answer to the scores."""
        key_ties, key_order = random.split(key)
        scores = self._values(score)
        blind = (jnp.isnan(scores) & self.eligible).any()
        scores = self._ranking(scores, key_ties, explore)
        values, _ = values_to_solve(key_order, scores, self.eligible, explore)
        return self._decision(self._ask(values, may_repeat=False), blind)

    def worth(self, value: Score, choice: Choice) -> tuple[Array, Array]:
        """Compare with the solver's answer to the true values."""
        values = self._values(value)
        best = self._decision(self._ask(values, may_repeat=True), blind=False)

        def total(choice: Choice) -> Array:
            played = is_played(choice)
            worth = value(choice.rows).sum(where=played[: len(choice.rows.arm)])
            return jnp.where((self.eligible[choice.position] | ~played).all(), worth, -jnp.inf)

        is_nan = (jnp.isnan(values) & self.eligible).any()
        return total(choice), jnp.where(is_nan, jnp.nan, total(best))


class SolvedWholeSlates(SolvedSlates):
    """The same, where a slate is one row. An arm's value is its share of a slate that it fills."""

    def __init__(self, offer: Candidates, solver: HostSolver, truth: Score) -> None:
        super().__init__(offer, solver, truth)

    @property
    def rows(self) -> Rows:
        """For each candidate, the slate that has it in every place."""
        return filled(super().rows, self.pick)

    def _values(self, score: Score) -> Array:
        return super()._values(score) / self.pick

    def _choice(self, index: Array, blind: Array | bool) -> Choice:
        return Choice(WholeSlates(self).rows_of(index[None]), index, blind)


def is_played(choice: Choice) -> Array:
    """Tell which of a choice's places among the candidates are not padding."""
    return choice.position != _PADDING
