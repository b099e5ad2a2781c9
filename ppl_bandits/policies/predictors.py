"""Online regressors, which `Thompson(predictor=...)` turns into bandit policies."""

import abc
import dataclasses
from typing import Generic

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.models.design import categories_of, design_matrix
from ppl_bandits.numerics.square_root import absorb_row
from ppl_bandits.rounds import LevelCounts, Rows
from ppl_bandits.system.arguments import integer_field, number_field
from ppl_bandits.types import StateT


class Predictor(eqx.Module, Generic[StateT]):
    """An online regressor: an immutable description with pure functions over its state.

    A `row` has `arm`, `context` and `features`, with no leading axis. The methods are traced by
    JAX in float64, which clamps an index out of range: size any state by all the arms to come.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> class RunningMean(pb.predictors.Predictor):
    ...     def init(self, row):
    ...         return 0.0
    ...
    ...     def predict(self, state, row):
    ...         return state
    ...
    ...     def update(self, state, row, reward):
    ...         return 0.9 * state + 0.1 * reward
    >>> policy = pb.Thompson(pb.models.linear, predictor=RunningMean())
    """

    @abc.abstractmethod
    def init(self, row: Rows) -> StateT:
        """Return the state before any reward.

        Parameters
        ----------
        row
            An example row, which gives the shapes of the inputs.

        Returns
        -------
        state
            A pytree of arrays, whose shapes and types all later states keep.
        """

    @abc.abstractmethod
    def predict(self, state: StateT, row: Rows) -> Array:
        """Forecast the row's reward.

        Parameters
        ----------
        state
            What the predictor has learnt.
        row
            One row of `arm`, `context` and `features`, with no leading axis.

        Returns
        -------
        Array
            One number.
        """

    @abc.abstractmethod
    def update(self, state: StateT, row: Rows, reward: Array) -> StateT:
        """Return the state after seeing the row's reward.

        Parameters
        ----------
        state
            What the predictor has learnt so far.
        row
            One row of `arm`, `context` and `features`, with no leading axis.
        reward
            The row's reward, which is one number.

        Returns
        -------
        state
            The next state.
        """

    def _for_levels(self, level_counts: LevelCounts) -> "Predictor[StateT]":
        """Return the predictor to run on rows with these unordered columns."""
        return self


class _OnFeatures(Predictor[StateT]):
    """A regressor on `features`, laid out as for the ready-made regressions."""

    _level_counts: LevelCounts = eqx.field(default=(), static=True, kw_only=True, repr=False)

    def _for_levels(self, level_counts: LevelCounts) -> Predictor[StateT]:
        return dataclasses.replace(self, _level_counts=level_counts) if level_counts else self

    def _vector(self, row: Rows) -> Array:
        if row.features is None:
            raise ValueError("Ridge and Lasso regress on `features`. Use a model that takes them.")
        features = jax.tree.map(lambda x: x[None], row.features)
        design = design_matrix("features", features, categories_of(self._level_counts))
        return jnp.nan_to_num(design[0].astype(float))  # a missing number adds nothing


class Ridge(_OnFeatures[tuple[Array, Array]]):
    """Least squares on `features`, with a penalty on large weights.

    Parameters
    ----------
    penalty
        The squared length of the weights is multiplied by this and added to the squared errors.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Thompson(pb.models.linear, predictor=pb.predictors.Ridge(penalty=2.0))
    """

    penalty: float = number_field("penalty", 1.0, above=True)

    def init(self, row: Rows) -> tuple[Array, Array]:
        """Return zero weights, and a root of the inverse Gram matrix."""
        dim = len(self._vector(row))
        return jnp.zeros(dim), jnp.eye(dim) / self.penalty**0.5

    def predict(self, state: tuple[Array, Array], row: Rows) -> Array:
        """Forecast the row's reward."""
        return (state[0] * self._vector(row)).sum()

    def update(self, state: tuple[Array, Array], row: Rows, reward: Array) -> tuple[Array, Array]:
        """Take one step of recursive least squares."""
        return absorb_row(*state, self._vector(row), reward)[:2]


class Lasso(_OnFeatures[tuple[Array, Array, Array]]):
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

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> policy = pb.Thompson(pb.models.linear, predictor=pb.predictors.Lasso(noise=0.5))
    """

    noise: float = number_field("noise", 1.0)
    penalty: float = number_field("penalty", 0.1, above=True)
    steps: int = integer_field("steps", 10)

    def init(self, row: Rows) -> tuple[Array, Array, Array]:
        """Return zero weights, Gram matrix and correlations with the residuals."""
        dim = len(self._vector(row))
        return jnp.zeros(dim), jnp.zeros((dim, dim)), jnp.zeros(dim)

    def predict(self, state: tuple[Array, Array, Array], row: Rows) -> Array:
        """Forecast the row's reward."""
        return (state[0] * self._vector(row)).sum()

    def update(
        self, state: tuple[Array, Array, Array], row: Rows, reward: Array
    ) -> tuple[Array, Array, Array]:
        """Add the row, and descend one coordinate at a time from the last weights."""
        x = self._vector(row)
        gram = state[1] + jnp.outer(x, x)
        pull = state[2] + x * (reward - self.predict(state, row))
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
