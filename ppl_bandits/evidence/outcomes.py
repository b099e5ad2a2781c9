"""What a reward is worth: the line of it whose mean is an arm's value.

For most models that is the reward itself. For a value of price * rate it is price * reward. The
line is found by regressing posterior draws of the value on those of the rewards' means.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.evidence import moments
from ppl_bandits.evidence.moments import MOST_PARTS, Either, divided
from ppl_bandits.inference.base import Inference
from ppl_bandits.modeling.derived.placing import Runs, old_part
from ppl_bandits.modeling.derived.reward_moments import (
    Classes,
    RewardMoments,
    binary_parts,
    classes_of,
)
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import in_batches, size_of
from ppl_bandits.policies.learner import InferenceState
from ppl_bandits.policies.population import Population
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.types import Columns, Key

DRAWS = 32
_EXACT = 1e-10  # of the value's variance, which rounding may leave unexplained
_NEARLY = 0.1  # the same, for a line that serves as a tangent
_ROUNDING = 1e-10


class Predicted(NamedTuple):
    """Draws `[draws, arms]` of the value, and `[draws, arms, parts]` of the rewards' moments."""

    value: Either
    mean: Either
    variance: Either


@compiled
def predicted(
    known: RewardMoments,
    inference: Inference,
    state: InferenceState,
    population: Population,
    key: Key,
    valued: Model,
    runs: dict[str, Runs] | None = None,
) -> Predicted:
    """Return posterior draws of each arm's averages. The value is that of the model `valued`.

    With fewer levels than the fitted one, that has its latents at `runs`.
    """
    model = known.model
    rows = population.rows
    each_part = jax.vmap(population.average, 1, 1)

    def of_draw(key: Key) -> Predicted:
        latents = inference.sample(model, state, key)
        with valued.at(inference._params(state)):
            value = valued.value(old_part(latents, valued.shapes, runs or {}), rows)
        with model.at(inference._params(state)):
            mean, variance = jax.vmap(lambda row: known.of_row(latents, row))(rows)
        kept: list[Array] = [each_part(x[:, :MOST_PARTS]) for x in (mean, variance)]
        return Predicted(population.average(value), *kept)

    return in_batches(of_draw, random.key_array(key, DRAWS), size_of(rows) + model.dim)


class Outcome(NamedTuple):
    """What each arm's rewards are worth. Every array starts `[arms]`."""

    line: Either
    """`[arms, 1 + parts]`: the worth of the reward at the origin, and the slope in each part."""
    variance: Either
    """`[arms, parts]`: each part's variance under the model, or NaN."""
    binary: Either
    """`[arms, parts]`: whether the part is 0 or 1, so that a total hides nothing."""
    exact: Either
    """Whether the value is the line's mean under every draw."""
    nearly: Either
    """Whether the line is at least a good tangent."""
    excluded: Either
    """Whether the model rules the arm out, by a value of minus infinity."""
    rounding: Either
    """A difference in value that is too small to mean anything."""

    @classmethod
    def fitted(cls, draws: Predicted, origin: Either, binary: Either) -> "Outcome":
        """Regress each arm's values on its rewards' means, which are measured from `origin`."""
        xp = moments.namespace(draws.value)
        known = xp.isfinite(draws.mean).all(0)
        finite = xp.isfinite(draws.value).all(0)
        columns = xp.concatenate(
            [xp.where(known, draws.mean, 0), xp.where(finite, draws.value, 0)[..., None]], -1
        )
        centre = columns.mean(0)
        slopes, left, whole = _regression(columns - centre)
        # Draws tell nothing of an arm that the model pins, but its rewards count like the others'.
        moving = (columns.std(0) > _ROUNDING * xp.abs(centre)).any(-1)[:, None]
        usual = xp.where(moving.any(), divided((slopes * moving).sum(0), moving.sum()), known[0])
        slopes = xp.where(moving, slopes, usual)
        left *= moving[:, 0]
        at_origin = centre[:, -1] - (slopes * (centre[:, :-1] - origin)).sum(-1)
        usable = finite & known.any(-1)
        return cls(
            line=xp.concatenate([at_origin[:, None], slopes], -1),
            variance=draws.variance.mean(0),
            binary=xp.broadcast_to(xp.asarray(binary), known.shape),
            exact=usable & (left <= _EXACT * whole),
            nearly=usable & (left <= xp.where(known.all(-1), _NEARLY, _EXACT) * whole),
            excluded=(draws.value == -np.inf).all(0),
            rounding=_ROUNDING * (xp.abs(centre[:, -1]) + xp.sqrt(whole)),
        )

    @classmethod
    def blank(cls, num_arms: int, binary: Either) -> "Outcome":
        """Return outcomes of which no model has been asked, for `of_part`."""
        parts = len(binary)
        no = np.zeros(num_arms, bool)
        return cls(
            line=np.zeros((num_arms, 1 + parts)),
            variance=np.full((num_arms, parts), np.nan),
            binary=np.broadcast_to(binary, (num_arms, parts)),
            exact=no,
            nearly=no,
            excluded=no,
            rounding=np.zeros(num_arms),
        )

    def of(self, arm: Either) -> "Outcome":
        """Return the outcome of one arm, or of some."""
        return Outcome._make(x[arm] for x in self)

    def of_part(self, part: int) -> "Outcome":
        """Return the outcome that is just one number of the reward."""
        line = 0 * self.line + (np.arange(self.line.shape[-1]) == 1 + part)
        return self._replace(line=line, rounding=0 * self.rounding)

    @property
    def noise(self) -> Either:
        """The outcome's variance under the model, or NaN."""
        return self._variance_of(True)

    @property
    def hidden(self) -> Either:
        """The share of that which a total does not show."""
        return self._variance_of(~self.binary)

    def _variance_of(self, parts: Either) -> Either:
        xp = moments.namespace(self.line)
        slopes = self.line[..., 1:]
        return xp.where(parts & (slopes != 0), slopes**2 * self.variance, 0).sum(-1)


def _regression(columns: Either) -> tuple[Either, Either, Either]:
    """Regress the last of centred columns `[draws, arms, columns]` on the others.

    Returns the slopes, the variance that they leave, and the whole variance. Gram-Schmidt passes
    over a column that the earlier ones explain, and for so few it is quicker than LAPACK.
    """
    xp = moments.namespace(columns)
    count = columns.shape[-1]
    variances = (columns**2).mean(0)
    recipes = xp.broadcast_to(xp.eye(count), (columns.shape[1], count, count))
    for place in range(count - 1):
        column = columns[..., place, None]
        left = (column**2).mean(0)
        left = xp.where(left > _EXACT * variances[:, place, None], left, 0)
        shares = divided((column * columns).mean(0), left) * (np.arange(count) > place)
        columns = columns - column * shares
        recipes = recipes - shares[..., None] * recipes[:, None, place]
    return -recipes[:, -1, :-1], (columns[..., -1] ** 2).mean(0), variances[:, -1]


class Parts(NamedTuple):
    """The numbers that are kept of a reward: its own, and then an indicator for each class."""

    classes: Classes
    binary: tuple[bool, ...]
    """Whether each is 0 or 1."""

    @classmethod
    def of(cls, example: Columns, model: Model | None) -> "Parts":
        """Return the parts of rewards like the one row of `example`; not under a trace."""
        if model is None:
            return cls((), (False,) * min(size_of(example), MOST_PARTS))
        classes = classes_of(model)
        return cls(classes, tuple(binary_parts(model, classes)[:MOST_PARTS].tolist()))

    def flat(self, reward: object) -> Either:
        """Return those numbers `[rows, parts]`."""
        leaves = jax.tree.leaves(reward)
        xp = jnp if any(isinstance(x, Array) for x in leaves) else np
        numbers = xp.concatenate([x.reshape(len(x), math.prod(x.shape[1:])) for x in leaves], -1)
        indicators = [numbers[:, [place]] == code for place, code in self.classes[:MOST_PARTS]]
        return xp.concatenate([numbers, *indicators], -1)[:, :MOST_PARTS].astype(float)
