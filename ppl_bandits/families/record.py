"""The facts that can be known of a family of distributions. `table.py` states them for each."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jax import Array
from numpyro.distributions import Distribution

from ppl_bandits.families.means import MeanRule
from ppl_bandits.families.priors import CountPrior
from ppl_bandits.families.samplers import Sampler
from ppl_bandits.families.statistics import OfRow, Statistics
from ppl_bandits.types import Floats


class Pair(NamedTuple):
    """A likelihood's conjugate prior."""

    name: str
    """What `explain` calls the pair."""
    argument: str
    """The argument of the likelihood that must be a latent with that prior."""
    prior: CountPrior
    adds: OfRow | None
    """What a reward adds to the prior's two parameters. Among the arguments that it is given,
    `argument` is the known number that multiplies the latent. Without this, the pair serves only
    to integrate out a row's own latent."""


class Concave(NamedTuple):
    """The density is log-concave in an affine term, if `argument` is this `link` of the term."""

    argument: str
    link: Literal["logistic", "exp"] | None = None


class Totals(NamedTuple):
    """The total of several rewards is sufficient, and stays within the family."""

    sampler: Sampler
    """Draws a reward or a total from its mean and variance."""
    known: tuple[str, ...] = ()
    """The arguments that no latent may reach for that."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """What is known of one class of distributions. Each default claims nothing."""

    # As a likelihood.
    pair: Pair | None = None
    statistics: Statistics | None = None
    """The sums that can stand for its rows."""
    concave: Concave | None = None
    totals: Totals | None = None
    mean: MeanRule | None = None
    """Gives its mean from those of its parts, where NumPyro has no formula or a wrong one."""
    steady: Callable[[Any], Distribution] | None = None
    """Gives an equal distribution, whose density and draws hold where NumPyro's underflow."""
    categorical: bool = False
    """Its values number categories, to which NumPyro gives no mean. Holds for subclasses."""
    truncated: bool = False
    """It is its `base_dist` between two bounds."""
    mixture: bool = False
    """Its density may have several peaks."""

    # As a prior.
    counts: CountPrior | None = None
    """Its posterior, where rows only add to its parameters."""
    noise_power: float | None = None
    """As the conjugate prior of a Gaussian's noise, the power that is a standard deviation."""
    redrawn: bool = False
    """It is drawn element by element, from nothing but its arguments."""
    matched: Callable[[Floats], list[Floats]] | None = None
    """Gives the arguments that match the moments of draws, for a learnt prior."""
    log_concave: bool = False
    """Its density, times the Jacobian of its support, is log-concave in its value and any `loc`."""
    placement: Callable[[dict[str, Array]], tuple[Array, Array]] | None = None
    """Gives the location and the scale of each unconstrained element, from the arguments."""

    # As a Gaussian.
    residual: Callable[[Any, Array], Array] | None = None
    """Standardises a value to independent N(0, 1)."""
    transforms: bool = False
    """It is its `base_dist` under any `transforms`, so it has a residual if that has one."""
    scale: str | None = None
    """The argument that scales the whole residual, beside a `loc`."""
    gram: bool = False
    """Each element has a `scale` of its own, so a Gram matrix can stand for its rows."""
    correlated: bool = False
    """One draw ties its elements together. Holds for subclasses."""

    # As another family.
    wraps: bool = False
    """It only expands, regroups or masks its `base_dist`."""
    as_prior: Callable[[Any], Distribution] | None = None
    """Writes it in the family that proofs know, where it is a latent's prior."""
    as_likelihood: Callable[[Any], Distribution] | None = None
    """The same, where it is observed."""

    @property
    def counted(self) -> Pair | None:
        """The pair, if rows can add their counts to a latent that they share."""
        return self.pair if self.pair and self.pair.adds else None
