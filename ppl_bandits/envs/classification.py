"""Labelled data played as a bandit."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from ppl_bandits.envs.base import Environment
from ppl_bandits.inputs.arrays import as_array
from ppl_bandits.inputs.columns import Categories, encode, level_counts
from ppl_bandits.inputs.containers import DataLike, Table, unwrapped
from ppl_bandits.inputs.labels import aligned
from ppl_bandits.inputs.names import Places, normal_form
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Candidates, LevelCounts, Offer, Rows
from ppl_bandits.system.lazy import pd
from ppl_bandits.types import Columns, HostArray, Key, Name, Numbers


class Classification(Environment[Array]):
    """Each round draws a row with replacement, and the policy guesses its label.

    Parameters
    ----------
    x
        The rows, which reach the model as `context`: an array `[rows, ...]`, or a table or
        dict, which arrives as a dict of columns.
    labels
        One label a row, of any type that sorts. The arms are the sorted labels, kept in `arms`.
    payoff
        `payoff[i, k]` is the reward for playing arm k when the label is arm i's. A DataFrame is
        matched by its index and columns. By default the right label pays 1 and others 0.

    Examples
    --------
    >>> import ppl_bandits as pb
    >>> pb.envs.Classification([[0.1], [0.9], [0.4]], ["ham", "spam", "ham"]).arms
    ('ham', 'spam')
    """

    x: Columns
    codes: Numbers
    payoff: Numbers | None
    arms: tuple[Name, ...] = eqx.field(static=True)
    num_arms: int
    _levels: LevelCounts = eqx.field(static=True)

    def __init__(self, x: DataLike, labels: npt.ArrayLike, payoff: DataLike | None = None) -> None:
        x, labels = aligned(x=x, labels=labels).values()
        categories: Categories = {}
        self.x = encode("context", x, categories)
        self._levels = level_counts(categories)
        lengths = {len(column) for column in jax.tree.leaves(self.x)}
        if np.ndim(labels) != 1 or lengths != {len(labels)} or not len(labels):
            raise ValueError(
                f"x and labels need the same length, one label for each row, but x has "
                f"{sorted(lengths)} rows and labels has shape {np.shape(labels)}."
            )
        composed = np.asarray(pd.Series(labels).map(normal_form))
        self.codes, arms = pd.factorize(composed, sort=True)
        if (self.codes < 0).any():
            raise ValueError(f"The label in row {self.codes.argmin()} is missing. Drop that row.")
        self.arms = tuple(np.asarray(arms).tolist())
        self.num_arms = len(arms)
        self.payoff = None if payoff is None else _payoff(payoff, list(self.arms))

    def _level_counts(self) -> LevelCounts:
        return self._levels

    def init(self, key: Key) -> Array:
        """Return a placeholder for the current row's label."""
        return jnp.zeros((), int)

    def offer(self, world: Array, step: Array, key: Key) -> tuple[Array, Offer]:
        """Draw a row; its label becomes the hidden state."""
        row = random.integer(key, len(self.codes))
        return self.codes[row], Candidates(jnp.arange(self.num_arms), take(self.x, row))

    def value(self, world: Array, rows: Rows) -> Array:
        """Return what each arm pays for the current label."""
        paid: Array = rows.arm == world if self.payoff is None else self.payoff[world, rows.arm]
        return paid.astype(float)

    def reward(self, world: Array, rows: Rows, key: Key) -> Array:
        """Return the payoff, which has no noise."""
        return self.value(world, rows)


def _payoff(payoff: object, arms: list[Name]) -> HostArray:
    payoff = unwrapped("payoff", payoff)
    table = as_array("payoff", payoff)
    named = True
    if table.shape == (len(arms), len(arms)) and isinstance(payoff, Table | pd.DataFrame):
        # The rows of a table without an index follow its columns.
        axes = payoff.axes if isinstance(payoff, pd.DataFrame) else [payoff, payoff]
        places = [Places.of(axis).find_written(arms) for axis in axes]
        table = table[np.ix_(*places)]
        named = np.min(places) >= 0
    if table.shape != (len(arms), len(arms)) or not named:
        raise ValueError(
            f"payoff needs a row for each true label and a column for each arm, both {arms}, "
            f"but has shape {table.shape} or other names."
        )
    return table
