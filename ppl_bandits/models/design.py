"""Lays a regression's inputs out as a matrix."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ppl_bandits.system.arguments import check_choice

Inputs = Array | dict[str, Array]
Categories = Mapping[Any, int] | None
"""The number of levels of each unordered column."""

_MAX_LEVELS = 2**16
AS_INDICATORS = ("two levels", "are one indicator"), 0
"""Among the level counts of an agent that learnt its weights before each level had one."""


class _Indicators(dict[Any, int]):
    """The level counts of such an agent, as its model gets them."""


def categories_of(level_counts: Sequence[tuple[Hashable, int]]) -> dict[Any, int]:
    """Return the argument `categories` of a model."""
    kind = _Indicators if AS_INDICATORS in level_counts else dict
    return kind(entry for entry in level_counts if entry != AS_INDICATORS)


def blocks(
    name: str, inputs: Inputs, categories: Categories, intercept: bool
) -> list[tuple[Array, int]]:
    """Return each input `[rows, columns]`, in the order of their names, with its one-hot width.

    The width is 0 for numbers, and for two levels beside an `intercept`, which serves the first.
    """
    fewest = 3 if intercept or isinstance(categories, _Indicators) else 1
    columns = inputs if isinstance(inputs, dict) else {name: inputs}
    found = []
    for column in sorted(columns):
        levels = (categories or {}).get(column, 0)
        if levels > _MAX_LEVELS:
            raise ValueError(
                f"{column!r} has {levels:,} levels, past the limit of {_MAX_LEVELS:,} for one-hot "
                "coding. Group them, or use pb.hash_features with hashed_logistic."
            )
        found.append((jnp.column_stack([columns[column]]), levels if levels >= fewest else 0))
    return found


def one_hot(codes: Array, levels: int) -> Array:
    """Return `[rows, columns * levels]`. A code is looked up, so one out of range is refused."""
    checked = jnp.arange(levels)[codes.astype(int)]
    return jax.nn.one_hot(checked, levels).reshape(len(codes), -1)


def design_matrix(
    name: str, inputs: Inputs, categories: Categories = None, intercept: bool = False
) -> Array:
    """Return `[rows, weights]`: any intercept, and then the `blocks`."""
    check_choice("intercept", intercept, (False, True))
    found = blocks(name, inputs, categories, intercept)
    parts = [one_hot(x, levels) if levels else x for x, levels in found]
    if intercept:
        parts.insert(0, jnp.ones(len(parts[0])))
    return jnp.column_stack(parts)


def for_each_weight(
    option: ArrayLike, name: str, inputs: Inputs, categories: Categories, intercept: bool
) -> ArrayLike:
    """Repeat an option that has a number for each column over that column's levels."""
    widths = [1] if intercept else []
    for columns, levels in blocks(name, inputs, categories, intercept):
        widths += [levels or 1] * columns.shape[1]
    if np.shape(option)[-1:] != (len(widths),) or max(widths) == 1:
        return option
    return jnp.repeat(jnp.asarray(option), np.array(widths), -1)
