"""Finds a model's latents and rewards by tracing it at two numbers of rows."""

import collections
import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.distributions.transforms import biject_to

from ppl_bandits.modeling import sites
from ppl_bandits.modeling.graph import trace
from ppl_bandits.modeling.signature import Caller, ContractError, Message
from ppl_bandits.rounds import Rows


class Latent(NamedTuple):
    """A latent's shape, as sampled and in unconstrained space."""

    shape: tuple[int, ...]
    free_shape: tuple[int, ...]


class _Seen(NamedTuple):
    shape: tuple[int, ...]
    free_shape: tuple[int, ...] | None
    """None for a discrete site."""
    observed: bool


def shaped(tree: Any, count: int) -> Any:
    """Return the shapes and types of `tree`, had it `count` rows."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), tree)


def _survey(caller: Caller, rows: Rows, reward: Any, count: int) -> dict[str, _Seen]:
    found: dict[str, _Seen] = {}
    blank = not jax.tree.leaves(reward)

    def supply(site: Message) -> Any:
        shape, support = sites.site_shape(site), site["fn"].support
        continuous = not (site["is_observed"] or support.is_discrete)
        free = tuple(biject_to(support).inverse_shape(shape)) if continuous else None
        found[site["name"]] = _Seen(shape, free, site["is_observed"])
        return sites.as_observed(site) if site["is_observed"] else sites.placeholder(site)

    def run(rows: Rows, given: Any) -> None:
        for name, site in caller(rows, reward if blank else given, supply).items():
            if site["type"] in ("param", "mutable"):
                raise ContractError(
                    f"The model has the parameter {name!r}, which no posterior would cover. "
                    "Give it a prior with numpyro.sample, or make it a constant."
                )

    with caller.reporting(rows, None if blank else reward):
        trace(run, shaped(rows, count), None if blank else shaped(reward, count))
    return found


def find_latents(caller: Caller, rows: Rows, reward: Any, count: int) -> dict[str, Latent]:
    """Return the latent sites in order, refusing those that inference cannot carry."""
    many, one = (_survey(caller, rows, reward, n) for n in (count, 1))
    if one.keys() != many.keys():
        raise ContractError(
            "The model's sites change with the number of rows. Replace the Python loop over "
            "rows by one vectorised numpyro.sample."
        )
    latents = {}
    for name, site in one.items():
        if site.observed:
            continue
        if name == "reward" or (isinstance(reward, dict) and name in reward):
            raise ContractError(
                f"The site {name!r} is never observed. Pass it the reward, as in "
                f"numpyro.sample({name!r}, ..., obs=reward)."
            )
        if site.shape != many[name].shape:
            if isinstance(reward, dict):
                raise ContractError(
                    f"The site {name!r} grows with the rows but is not observed: reward has only "
                    f"{list(reward)}. Add that key, or integrate the site out."
                )
            raise ContractError(
                f"The site {name!r} has a latent for every row, but rows must be independent "
                "given a fixed set of latents. Observe it with obs=, or integrate it out "
                "(BetaBinomial, GammaPoisson and StudentT do that for common cases)."
            )
        if site.free_shape is None:
            raise ContractError(
                f"The latent {name!r} is discrete, and inference here needs gradients. Sum it "
                "out, for example with dist.MixtureSameFamily, or observe it with obs=."
            )
        latents[name] = Latent(site.shape, site.free_shape)
    if not latents:
        raise ContractError("The model has no latent to learn. Add a prior with numpyro.sample.")
    return latents


def find_reward(caller: Caller, rows: Rows, count: int) -> Any:
    """Work out the form of the reward before any has arrived, and return a stand-in for it."""
    blank: Any = None
    try:
        many = _survey(caller, rows, blank, count)
    except ContractError as error:
        if not isinstance(error.__cause__, TypeError | AttributeError):
            raise
        blank = collections.defaultdict(lambda: None)
        try:
            many = _survey(caller, rows, blank, count)
        except ContractError:
            raise error from error.__cause__
    one = _survey(caller, rows, blank, 1)
    rewards = {}
    for name, site in many.items():
        grows = name in one and site.shape != one[name].shape
        if not site.observed and (grows or name == "reward" or name in (blank or ())):
            shape = (len(rows.arm), *site.shape[grows:])
            rewards[name] = np.ones(shape, int if site.free_shape is None else float)
    if not rewards:
        raise ContractError(
            "The model has no site that grows with the rows. End it with "
            "numpyro.sample('reward', ..., obs=reward), and run that line when reward is None too."
        )
    if blank is None:
        single = rewards.get("reward", rewards[next(reversed(rewards))])
        with contextlib.suppress(ContractError):
            _survey(caller, rows, single, 1)
            return single
    return rewards
