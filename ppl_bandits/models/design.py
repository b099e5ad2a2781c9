"""Lays a regression's inputs out against its weights."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ppl_bandits.inputs.levels import MAX_LEVELS, each_level_apart
from ppl_bandits.system.arguments import check_choice

Inputs = Array | dict[str, Array]
Categories = Mapping[Any, int] | None
"""The number of levels of each unordered column."""

MOST_DENSE = 256
"""The most one-hot weights that a row is multiplied by. Past that, it looks its own up."""
_NARROW = 32  # levels; among many columns with no more, a product is quicker than a lookup for each
MOST_COPIED = 4096
"""The most weights of an arm that can have a full covariance, and so be a block of their own."""
AS_INDICATORS = ("two levels", "are one indicator"), 0
"""Among the level counts of an agent that learnt its weights before each level had one."""


class _Counts(dict[Any, int]):
    """Level counts as a model gets them, with what the ready-made ones have to know besides."""

    indicators = False
    """Whether they are those of such an agent, whose state also fits only dense one-hot rows."""
    apart: frozenset[Hashable] = frozenset()
    """The columns in which each level has a weight, however few there are so far."""


def categories_of(
    level_counts: Sequence[tuple[Hashable, int]], columns: set[Hashable] | None = None
) -> dict[Any, int]:
    """Return the argument `categories` of a model, which may take only some `columns`."""
    marks = {entry for entry in level_counts if isinstance(entry[0], tuple)}
    counts = dict(entry for entry in level_counts if entry not in marks)
    if columns is not None:
        counts = {column: count for column, count in counts.items() if column in columns}
    if not marks:
        return counts
    marked = _Counts(counts)
    marked.indicators = AS_INDICATORS in marks
    marked.apart = frozenset(column for column in counts if each_level_apart(column) in marks)
    return marked


class Block(NamedTuple):
    """One input `[rows, columns]`."""

    x: Array
    levels: int
    """Its one-hot width: 0 for numbers, and for two levels of which an intercept serves one."""
    coded: bool
    """Whether it holds codes, of which none is missing."""


def blocks(name: str, inputs: Inputs, categories: Categories, intercept: bool) -> list[Block]:
    """Return the inputs in the order of their names."""
    marked = categories if isinstance(categories, _Counts) else _Counts()
    fewest = 3 if intercept or marked.indicators else 1
    columns = inputs if isinstance(inputs, dict) else {name: inputs}
    found = []
    for column in sorted(columns):
        levels = (categories or {}).get(column, 0)
        if levels > MAX_LEVELS:
            raise ValueError(
                f"{column!r} has {levels:,} levels, past the limit of {MAX_LEVELS:,} for one-hot "
                "coding. Group them, or use pb.hash_features with hashed_logistic."
            )
        width = levels if levels >= fewest or column in marked.apart else 0
        found.append(Block(jnp.column_stack([columns[column]]), width, coded=levels > 0))
    return found


def one_hot(codes: Array, levels: int) -> Array:
    """Return `[rows, columns * levels]`. A code is looked up, so one out of range is refused."""
    checked = jnp.arange(levels)[codes.astype(int)]
    return jax.nn.one_hot(checked, levels).reshape(len(codes), -1)


class Design:
    """What rows multiply the weights by: any intercept, the `blocks`, and any marks of gaps."""

    def __init__(
        self,
        name: str,
        inputs: Inputs,
        categories: Categories = None,
        intercept: bool = False,
        missing: bool = False,
        *,
        most_dense: float = MOST_DENSE,
    ) -> None:
        check_choice("intercept", intercept, (False, True))
        check_choice("missing", missing, (False, True))
        found = blocks(name, inputs, categories, intercept)
        if intercept:
            found.insert(0, Block(jnp.ones((len(found[0].x), 1)), levels=0, coded=True))
        self._widths = [block.levels or 1 for block in found for _ in range(block.x.shape[1])]
        self._columns = list(range(len(self._widths)))
        """The column behind each run of weights, whose lengths are the `_widths`."""
        if missing:
            numeric = np.repeat([not x.coded for x in found], [x.x.shape[1] for x in found])
            self._columns += np.flatnonzero(numeric).tolist()
            self._widths += [1] * int(numeric.sum())
            found = _with_gaps_marked(found)
        self._blocks = found
        self.width = sum(self._widths)
        """The number of weights."""
        one_hot_width = sum(block.levels * block.x.shape[1] for block in found)
        always_dense = isinstance(categories, _Counts) and categories.indicators
        narrow = max(self._widths) <= _NARROW
        self.dense = always_dense or narrow or one_hot_width <= most_dense

    @property
    def x(self) -> Array:
        """The numbers `[rows, terms]` that multiply what `picked` gives."""
        if self.dense:
            return jnp.column_stack([one_hot(x, n) if n else x for x, n, _ in self._blocks])
        return jnp.column_stack([jnp.ones(x.shape) if n else x for x, n, _ in self._blocks])

    def picked(self, weights: Array, arm: Array | None = None) -> Array:
        """Return the weight of each term, from `[width]` or with an `arm` from `[arms, width]`."""
        if self.dense:
            return weights if arm is None else weights[arm]
        rows = jnp.arange(len(self._blocks[0].x))
        owner = () if arm is None else (arm,)
        if arm is not None and self.width <= MOST_COPIED:
            weights = weights[arm]  # which shows that the arms share nothing
            owner = (rows,)
        terms = []
        start = 0
        # Each column is looked up within its own weights, so that proofs see what it can reach.
        for x, levels, _ in self._blocks:
            for codes in x.T if levels else ():
                terms.append(weights[..., start : start + levels][(*owner, codes.astype(int))])
                start += levels
            if not levels:
                own = weights[..., start : start + x.shape[1]][owner]
                terms.append(jnp.broadcast_to(own, x.shape))
                start += x.shape[1]
        return jnp.column_stack(terms)

    def times(self, weights: Array, arm: Array | None = None) -> Array:
        """Return each row's product with the weights."""
        if self.dense and arm is None:
            return self.x @ weights
        x = self.x
        return (self.picked(weights, arm) * x).sum(-1)

    def for_each_weight(self, option: ArrayLike) -> ArrayLike:
        """Repeat an option that has a number for each column over that column's weights."""
        count = max(self._columns) + 1
        if np.shape(option)[-1:] != (count,) or count == self.width:
            return option
        return jnp.asarray(option)[..., np.repeat(self._columns, self._widths)]


def _with_gaps_marked(found: list[Block]) -> list[Block]:
    """Put 0 in each missing cell, and add a column that marks them for each column of numbers."""
    filled = []
    marks = []
    for block in found:
        if block.coded:
            filled.append(block)
            continue
        x = block.x.astype(float)
        filled.append(block._replace(x=jnp.where(jnp.isnan(x), 0.0, x)))
        marks.append(block._replace(x=jnp.isnan(x).astype(float)))
    return filled + marks


def design_matrix(name: str, inputs: Inputs, categories: Categories) -> Array:
    """Return the dense `[rows, weights]`, with no intercept."""
    return Design(name, inputs, categories, most_dense=math.inf).x
