"""Online regressors, which `Thompson(predictor=...)` turns into bandit policies."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.models.basic import as_matrix
from ppl_bandits.numerics.arguments import integer_field, number_field
from ppl_bandits.numerics.square_root import absorb_row
from ppl_bandits.rounds import Rows

__all__ = ["Lasso", "Predictor", "Ridge"]


class Predictor(eqx.Module):
    """An online regressor: an immutable description with pure functions over its state.

    A `row` has `arm`, `context` and `features`, with no leading axis. The methods are traced by
    JAX in float64, which clamps an index out of range: size any state by all the arms to come.
    """

    @abc.abstractmethod
    def init(self, row: Rows) -> Any:
        """Return the state before any reward, a pytree of arrays; `row` gives the shapes."""

    @abc.abstractmethod
    def predict(self, state: Any, row: Rows) -> Array:
        """Forecast the row's reward."""

    @abc.abstractmethod
    def update(self, state: Any, row: Rows, reward: Array) -> Any:
        """Return the state after seeing the row's reward."""


def _vector(row: Rows) -> Array:
    if row.features is None:
        raise ValueError("Ridge and Lasso regress on `features`. Use a model that takes them.")
    return as_matrix(jax.tree.map(lambda x: x[None], row.features))[0].astype(float)


class Ridge(Predictor):
    """Least squares on `features`, plus `penalty` times the squared length of the weights."""

    penalty: float = number_field("penalty", 1.0, above=True)

    def init(self, row: Rows) -> tuple[Array, Array]:
        """Return zero weights, and a root of the inverse Gram matrix."""
        dim = len(_vector(row))
        return jnp.zeros(dim), jnp.eye(dim) / self.penalty**0.5

    def predict(self, state: tuple[Array, Array], row: Rows) -> Array:
        """Forecast the row's reward."""
        return (state[0] * _vector(row)).sum()

    def update(self, state: tuple[Array, Array], row: Rows, reward: Array) -> tuple[Array, Array]:
        """Take one step of recursive least squares."""
        return absorb_row(*state, _vector(row), reward)[:2]


class Lasso(Predictor):
    """Least squares on `features`, with an L1 penalty that keeps most weights at 0.

    Parameters
    ----------
    noise
        The sd of a reward. Weight j is penalised by `noise * sqrt(2 ln(dim) * sum(x_j ** 2))`,
        the most that noise alone is likely to support.
    penalty
        As for `Ridge`; it steadies the first forecasts.
    steps
        After each reward, so many times, the weight that most needs it moves to its best value.
    """

    noise: float = number_field("noise", 1.0)
    penalty: float = number_field("penalty", 0.1, above=True)
    steps: int = integer_field("steps", 10)

    def init(self, row: Rows) -> tuple[Array, Array, Array]:
        """Return zero weights, Gram matrix and correlations with the residuals."""
        dim = len(_vector(row))
        return jnp.zeros(dim), jnp.zeros((dim, dim)), jnp.zeros(dim)

    def predict(self, state: tuple[Array, Array, Array], row: Rows) -> Array:
        """Forecast the row's reward."""
        return (state[0] * _vector(row)).sum()

    def update(
        self, state: tuple[Array, Array, Array], row: Rows, reward: Array
    ) -> tuple[Array, Array, Array]:
        """Add the row, and descend one coordinate at a time from the last weights."""
        x = _vector(row)
        gram, pull = state[1] + jnp.outer(x, x), state[2] + x * (reward - self.predict(state, row))
        squares = jnp.diag(gram)
        threshold = self.noise * jnp.sqrt(2 * jnp.log(len(x)) * squares)

        def descend(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            weights, pull = carry
            free = pull + squares * weights
            best = jnp.sign(free) * (jnp.abs(free) - threshold).clip(0) / (squares + self.penalty)
            which = ((best - weights) ** 2 * (squares + self.penalty)).argmax()
            return weights.at[which].set(best[which]), pull - gram[which] * (best - weights)[which]

        weights, pull = jax.lax.fori_loop(0, self.steps, descend, (state[0], pull))
        return weights, gram, pull
