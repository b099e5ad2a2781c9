"""The sufficient statistics of exponential families."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from numpyro.distributions.util import clamp_probs

from ppl_bandits.tracing.rewrites.special import log_beta

Params = dict[str, Array]
OfRow = Callable[[Array, Params], Sequence[ArrayLike]]
"""Gives some numbers from a reward and the arguments that are known."""


class Statistics(NamedTuple):
    """A log density of the form `sum(of_row(y, known) * natural(learnt))`, plus a constant.

    A `rate` may be the product of a known factor and a learnt one.
    """

    learnt: tuple[str, ...]
    of_row: OfRow
    natural: Callable[[Params], Sequence[ArrayLike]]
    by_class: bool = False
    """The last axis of the arguments runs over classes, and `y` holds a count for each."""


def _log_chances(params: Params) -> list[Array]:
    if "logits" in params:
        return [-jax.nn.softplus(-params["logits"]), -jax.nn.softplus(params["logits"])]
    chance = clamp_probs(params["probs"])
    return [jnp.log(chance), jnp.log1p(-chance)]


def _log_shares(params: Params) -> list[Array]:
    if "logits" in params:
        return [jax.nn.log_softmax(params["logits"])]
    return [jnp.log(clamp_probs(params["probs"]))]


def _log_rate(params: Params) -> list[Array]:
    return [jnp.log(params["rate"].clip(1e-300)), -params["rate"]]


def _of_gamma(params: Params) -> list[Array]:
    shape = params["concentration"]
    rate = params["rate"]
    return [shape, -rate, shape * jnp.log(rate) - gammaln(shape)]


def _of_beta(params: Params) -> list[Array]:
    a = params["concentration1"]
    b = params["concentration0"]
    return [a, b, -log_beta(a, b)]


def exposed(count: ArrayLike, exposure: Array) -> Array:
    """Return a count of events, or NaN for one that its exposure rules out."""
    return jnp.where((exposure > 0) | (count == 0), count, jnp.nan)


def _hurdle_statistics(y: Array, known: Params) -> list[Array]:
    log = jnp.log(jnp.where(y > 0, y, 1.0))
    return [y == 0, y > 0, log, log**2]


def _of_hurdle(params: Params) -> list[Array]:
    closed, passed = _log_chances({"probs": params["gate"]})
    loc = params["loc"]
    precision = params["scale"] ** -2
    base = (jnp.log(precision) - precision * loc**2) / 2
    return [closed, passed + base, precision * loc, -precision / 2]


_CHANCE = ("probs", "logits")
TRIALS = Statistics(_CHANCE, lambda y, known: [y, known.get("total_count", 1) - y], _log_chances)
FAILURES = Statistics(_CHANCE, lambda y, known: [1, y], _log_chances)
CLASSES = Statistics(_CHANCE, lambda y, known: [y], _log_shares, by_class=True)
EVENTS = Statistics(
    ("rate",), lambda y, known: [exposed(y, known["rate"]), known["rate"]], _log_rate
)
WAITS = Statistics(("rate",), lambda y, known: [1, y * known["rate"]], _log_rate)
AMOUNTS = Statistics(
    ("concentration", "rate"),
    lambda y, known: [jnp.log(y * known["rate"]), y * known["rate"], 1],
    _of_gamma,
)
SHARES = Statistics(
    ("concentration1", "concentration0"), lambda y, known: [jnp.log(y), jnp.log1p(-y), 1], _of_beta
)
HURDLE = Statistics(("gate", "loc", "scale"), _hurdle_statistics, _of_hurdle)
