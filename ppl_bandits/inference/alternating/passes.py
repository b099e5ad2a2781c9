"""The passes over all the rows that a sweep is made of."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.alternating.quadratics import Quadratic, expanded
from ppl_bandits.inference.history import History
from ppl_bandits.modeling.alternation.effects import Effects
from ppl_bandits.modeling.alternation.proof import Step
from ppl_bandits.numerics.batching import max_over_runs
from ppl_bandits.rounds import Batch
from ppl_bandits.tracing.graph import Known

_T = TypeVar("_T")
_CHUNK = 256  # rows, whose products then stay in the processor's cache
_FADED = 1e-14  # the share of the heaviest weight below which old rows are passed over

_INSIDE = "promise_in_bounds"  # as the number of a block is
_barrier: Callable[[Any], Any] = jax.lax.optimization_barrier

Tables = tuple[Array, ...]
"""The effects `[count, size]` of each group."""


class Sums(NamedTuple):
    """The rows as a quadratic in one step's effects, around where those now are.

    The group has `k` effects in a block, and its companion `p`, which may be 0.
    """

    precision: Array
    """`[count, k, k]`"""
    coupling: Array
    """`[count, k, p]`"""
    gradient: Array
    """`[count, k]`"""
    shared_precision: Array
    """`[p, p]`"""
    shared_gradient: Array
    """`[p]`"""


class Slopes(NamedTuple):
    """The log likelihood of each block's rows, and its gradients as in `Sums`."""

    log_likelihood: Array
    gradient: Array
    shared_gradient: Array


class Passes(NamedTuple):
    """The rows, with the range of their chunks that is in use."""

    effects: Effects
    chunks: Batch
    first: Array
    last: Array
    power: Array | float = 1.0
    """What tempering multiplies every weight by."""
    reference: Quadratic | None = None
    """Each row's quadratic, where the likelihood is not one itself. It only shapes proposals."""

    @classmethod
    def over(cls, effects: Effects, history: History) -> "Passes":
        """Return the passes over a history."""
        chunks = history.chunks
        capacity = chunks.weight.size
        if capacity > 8 * _CHUNK and capacity % _CHUNK == 0:
            chunks = jax.tree.map(lambda x: x.reshape(-1, _CHUNK, *x.shape[2:]), chunks)
        heaviest = jnp.max(chunks.weight, 1)
        first = -max_over_runs(-jnp.argmax(heaviest > _FADED * heaviest.max()))
        last = -(-max_over_runs(history.used) // chunks.weight.shape[1])
        return cls(effects, chunks, first, last)

    def fold(self, add: Callable[[_T, Batch, Array], _T], start: _T) -> _T:
        """Run `add(total, chunk, number)` over the chunks in use."""

        def step(number: Array, total: _T) -> _T:
            chunk: Batch = chunk_of(self.chunks, number)
            return add(total, chunk._replace(weight=self.power * chunk.weight), number)

        found: _T = jax.lax.fori_loop(self.first, self.last, step, start)
        return found

    def for_each_row(self, function: Callable[[Batch, Array], _T], start: _T) -> _T:
        """Replace each chunk in use of arrays `[chunks, size, ...]` by the function's result."""

        def put(found: _T, chunk: Batch, number: Array) -> _T:
            new: _T = jax.tree.map(
                lambda whole, part: jax.lax.dynamic_update_index_in_dim(whole, part, number, 0),
                found,
                function(chunk, number),
            )
            return new

        return self.fold(put, start)

    def no_predictors(self) -> Array:
        """Return zeros in the shape of all the rows' predictors."""
        return jnp.zeros((*self.chunks.weight.shape, self.effects.num_predictors))

    def seen(self) -> Tables:
        """Tell, for each group, which of its blocks have a row."""

        def add(found: Tables, chunk: Batch, _: Array) -> Tables:
            blocks = jax.vmap(self.effects.blocks_of)(chunk.rows)
            return tuple(x.at[b].max(chunk.weight > 0) for x, b in zip(found, blocks, strict=True))

        return self.fold(add, tuple(jnp.zeros(x.count, bool) for x in self.effects.groups))

    def _read(self, tables: Sequence[Array], chunk: Batch) -> tuple[list[Array], list[Array]]:
        """Return the block of each group that each row reads, by its number and by its effects."""
        # Without the barrier, XLA would work the number out again for each effect.
        numbers = _barrier(
            [x.astype(jnp.int32) for x in jax.vmap(self.effects.blocks_of)(chunk.rows)]
        )
        return numbers, picked(tables, numbers)

    @property
    def _by_row(self) -> list[int | None]:
        """The axis of rows in what is read of each group. One block serves all the rows."""
        return [None if group.count == 1 else 0 for group in self.effects.groups]

    def predictors(self, tables: Sequence[Array], hypers: Known, chunk: Batch) -> Array:
        """Return the predictors of a chunk's rows."""
        blocks = self._read(tables, chunk)[1]
        return jax.vmap(self.effects.predictors, (self._by_row, None, 0))(blocks, hypers, chunk)

    def log_likelihood(self, hypers: Known, predictors: Callable[[Batch, Array], Array]) -> Array:
        """Return the log likelihood of all the rows, given `predictors(chunk, number)`."""

        def add(total: Array, chunk: Batch, number: Array) -> Array:
            of_rows = jax.vmap(self.effects.log_likelihood, (0, None, 0))
            each = of_rows(predictors(chunk, number), hypers, chunk)
            return total + jnp.where(chunk.weight > 0, chunk.weight * each, 0.0).sum()

        return self.fold(add, jnp.zeros(()))

    def log_likelihood_at(self, tables: Sequence[Array], hypers: Known) -> Array:
        """Return the log likelihood of all the rows under some effects."""
        return self.log_likelihood(hypers, lambda chunk, _: self.predictors(tables, hypers, chunk))

    def _linearised(
        self, step: Step, tables: Sequence[Array], hypers: Known, chunk: Batch
    ) -> tuple[Array, Array, Array, Array]:
        """Return each row's block, its predictors, and their slopes in the group and companion."""
        effects = self.effects

        def of_row(blocks: list[Array], row: Batch) -> tuple[Array, Array, Array]:
            shared = jnp.zeros((effects.num_predictors, 0))
            if step.companion is not None:
                shared = effects.slopes(step.companion, blocks, hypers, row)
            own = effects.slopes(step.group, blocks, hypers, row)
            return effects.predictors(blocks, hypers, row), own, shared

        numbers, blocks = self._read(tables, chunk)
        return numbers[step.group], *jax.vmap(of_row, (self._by_row, 0))(blocks, chunk)

    def _sizes(self, step: Step) -> tuple[int, int, int]:
        groups = self.effects.groups
        shared = 0 if step.companion is None else groups[step.companion].size
        return groups[step.group].count, groups[step.group].size, shared

    def sums(self, step: Step, tables: Sequence[Array], hypers: Known) -> Sums:
        """Add up the rows' quadratics in a step's effects."""
        count, k, p = self._sizes(step)
        # Adding to a block's sums is most of a sweep's cost, so only one triangle is added.
        left, right = np.triu_indices(k, m=k + p + 1)
        places = np.zeros((k, k + p + 1), int)
        places[left, right] = np.arange(len(left))
        places[:, :k] = np.maximum(places[:, :k], places[:, :k].T)

        def terms(predictors: Array, row: Batch, known: Quadratic | None) -> tuple[Array, Array]:
            quadratic = (known or expanded(self.effects, predictors, hypers, row)).times(row.weight)
            return quadratic.curvature[:, None], quadratic.slope(predictors)[:, None]

        def add(total: tuple[Array, Array], chunk: Batch, number: Array) -> tuple[Array, Array]:
            block, predictors, own, shared = self._linearised(step, tables, hypers, chunk)
            found = jax.vmap(terms)(predictors, chunk, chunk_of(self.reference, number))
            own, (curvature, slope) = _barrier((own, found))
            weighed = _barrier(jnp.concatenate([curvature * own, curvature * shared, slope], -1))
            of_shared = total[1] + jnp.einsum("rmi,rmj->ij", shared, weighed[..., k:])
            if count == 1:
                return total[0] + jnp.einsum("rmi,rmj->ij", own, weighed)[left, right], of_shared
            products = [own[..., j : j + 1] * weighed[..., j:] for j in range(k)]
            return _added(total[0], block, jnp.concatenate(products, -1).sum(1)), of_shared

        packed, of_shared = self.fold(add, (jnp.zeros((count, len(left))), jnp.zeros((p, p + 1))))
        return Sums(
            precision=packed[:, places[:, :k]],
            coupling=packed[:, places[:, k:-1]],
            gradient=packed[:, places[:, -1]],
            shared_precision=of_shared[:, :-1],
            shared_gradient=of_shared[:, -1],
        )

    def slopes(self, step: Step, tables: Sequence[Array], hypers: Known) -> Slopes:
        """Add up the rows' true log likelihoods and gradients, block by block."""
        count, k, p = self._sizes(step)

        def terms(predictors: Array, row: Batch) -> list[Array]:
            found = jax.value_and_grad(self.effects.log_likelihood)(predictors, hypers, row)
            return [jnp.where(row.weight > 0, row.weight * x, 0.0) for x in found]

        def add(total: tuple[Array, Array], chunk: Batch, _: Array) -> tuple[Array, Array]:
            block, predictors, own, shared = self._linearised(step, tables, hypers, chunk)
            value, slope = _barrier(jax.vmap(terms)(predictors, chunk))
            of_blocks = jnp.column_stack([(slope[..., None] * own).sum(1), value])
            of_shared = (slope[..., None] * shared).sum((0, 1))
            return _added(total[0], block, of_blocks), total[1] + of_shared

        of_blocks, of_shared = self.fold(add, (jnp.zeros((count, k + 1)), jnp.zeros(p)))
        return Slopes(of_blocks[:, -1], of_blocks[:, :-1], of_shared)


def chunk_of(arrays: _T, number: Array) -> _T:
    """Return one chunk of each array."""
    found: _T = jax.tree.map(
        lambda x: jax.lax.dynamic_index_in_dim(x, number, keepdims=False), arrays
    )
    return found


def picked(tables: Sequence[Array], numbers: Sequence[Array]) -> list[Array]:
    """Return the blocks of each group that have these numbers, or its only block."""
    return [
        x[0] if len(x) == 1 else x.at[number].get(mode=_INSIDE, wrap_negative_indices=False)
        for x, number in zip(tables, numbers, strict=True)
    ]


def _added(total: Array, blocks: Array, terms: Array) -> Array:
    return total.at[blocks].add(terms, mode=_INSIDE, wrap_negative_indices=False)
