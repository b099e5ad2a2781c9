"""A model whose shared latents have the prior that an earlier posterior gave them.

What was learnt is plain arrays, so that a saved agent can hold it. `fitting/priors.py` fits them.
"""

import math
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints, transforms
from numpyro.primitives import Messenger

from ppl_bandits.families.table import FAMILIES
from ppl_bandits.inputs.levels import Categories
from ppl_bandits.modeling.reading import sites
from ppl_bandits.modeling.reading.signature import ContractError, Message
from ppl_bandits.rounds import InferenceWarning, Rows
from ppl_bandits.tracing import pickling
from ppl_bandits.types import Floats, HostArray, Integers, ModelFunction, Name, Numbers

_BY_NAME = {family.__name__: family for family in FAMILIES}
GAUSSIAN = "Gaussian"
WARPED = "warped Gaussian"


class LearntSite(NamedTuple):
    """One latent's new prior.

    A conjugate or discrete one keeps its family, with these `arguments`. Any other is Gaussian
    in some coordinates: its own, or a warp of its unconstrained ones, for which the `arguments`
    are the centre, spread and power of each element.
    """

    name: str
    shape: list[int]
    support: str
    family: str
    arguments: list[Floats]


class LearntGroup(NamedTuple):
    """Latents that depend on each other, in the order in which they are sampled."""

    sites: list[LearntSite]
    mean: Floats
    covariance: Floats
    """Both of the Gaussian coordinates. Independent ones have a vector of variances."""
    noise: tuple[str, float] | None
    """Any latent whose power multiplies their standard deviations, with that power."""


class Learnt(NamedTuple):
    """All that a posterior hands on."""

    groups: list[LearntGroup]
    params: dict[str, list[Floats]]
    """The arrays of each fitted `numpyro.param`, which become constants."""
    columns: list[Name]
    levels: list[tuple[Hashable, list[Name]]]
    """The columns of the inputs that it was learnt from, and the levels of those with text."""

    @classmethod
    def from_lists(cls, saved: list[Any]) -> "Learnt":
        """Rebuild one that has been through JSON."""
        saved_groups, params, columns, levels = saved
        groups = [
            LearntGroup([LearntSite(*site) for site in own], mean, covariance, noise)
            for own, mean, covariance, noise in saved_groups
        ]
        return cls(groups, dict(params), columns, levels)


class Warp(transforms.Transform[Array]):
    """Maps Gaussian coordinates to skewed ones, by the inverse of Yeo and Johnson's transform."""

    domain = codomain = constraints.real_vector

    def __init__(self, centre: Numbers, spread: Numbers, power: Numbers) -> None:
        self.centre = centre
        self.spread = spread
        self.power = power

    def _power(self, x: Array) -> tuple[Array, Array]:
        sign = jnp.where(x >= 0, 1.0, -1.0)
        return sign, 1 + sign * (self.power - 1)

    def __call__(self, x: Array) -> Any:
        """Return the skewed coordinates."""
        sign, power = self._power(x)
        return self.centre + self.spread * sign * jnp.expm1(jnp.log1p(sign * power * x) / power)

    def _inverse(self, y: Array) -> Array:
        plain = (y - self.centre) / self.spread
        sign, power = self._power(plain)
        return sign * jnp.expm1(power * jnp.log1p(sign * plain)) / power

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        """Return the logarithm of the slope."""
        sign, power = self._power(x)
        return (jnp.log(self.spread) + (1 / power - 1) * jnp.log1p(sign * power * x)).sum(-1)

    def tree_flatten(self) -> tuple[tuple[Numbers, ...], tuple[object, ...]]:
        """Return the arrays, as NumPyro's transforms do."""
        return (self.centre, self.spread, self.power), (("centre", "spread", "power"), {})


class Warped(dist.TransformedDistribution):
    """A transformed Gaussian that tells a sampler where to start."""

    @property
    def mean(self) -> Any:
        """The median, in place of the mean."""
        return transforms.ComposeTransform(self.transforms)(self.base_dist.mean)


class LearntPrior(Messenger):
    """Samples the learnt latents first, and then runs the model with them."""

    def __init__(self, function: ModelFunction, learnt: Learnt) -> None:
        super().__init__(function.fn if isinstance(function, LearntPrior) else function)
        self.learnt = learnt

    def __call__(self, *args: object, **named: object) -> object:
        """Run the model."""
        assert self.fn is not None
        with handlers.block():  # a first run, which nothing sees, shows the model's sites
            trial = handlers.substitute(handlers.seed(self.fn, 0), substitute_fn=_stand_in)
            own = handlers.trace(trial).get_trace(*args, **named)
        values: dict[str, Any] = {}
        for group in self.learnt.groups:
            _sample(group, own, values)
        for name, leaves in self.learnt.params.items():
            if name in own and own[name]["type"] == "param":
                like, structure = jax.tree.flatten(own[name]["value"])
                _check_shape(name, [x.shape for x in leaves], [jnp.shape(x) for x in like])
                values[name] = jax.tree.unflatten(structure, map(jnp.asarray, leaves))
        if not values:
            learnt = [site.name for group in self.learnt.groups for site in group.sites]
            raise ContractError(
                f"The model has none of the learnt latents {learnt} outside its 'arm' plate. Give "
                "the latents that it shares with the earlier model the same names."
            )
        with handlers.block(hide=list(values)), handlers.substitute(data=values):
            return self.fn(*args, **named)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return _unpickled, (pickling.dumps(self.fn), self.learnt)

    def __copy__(self) -> "LearntPrior":
        assert self.fn is not None
        return LearntPrior(self.fn, self.learnt)

    def __repr__(self) -> str:
        names = ", ".join(site.name for group in self.learnt.groups for site in group.sites)
        return f"<{getattr(self.fn, '__name__', 'A model')} with a learnt prior for {names}>"


def columns_of(rows: Rows) -> list[Name]:
    """Return the names of the columns of the context and the features."""
    return [
        name
        for table in (rows.context, rows.features)
        if isinstance(table, dict)
        for name in sorted(table)
    ]


def inherited_levels(function: object) -> dict[Hashable, list[Name]]:
    """Return the levels with which an open column starts, so that a learnt prior's codes hold."""
    return dict(function.learnt.levels) if isinstance(function, LearntPrior) else {}


def check_inputs(function: object, rows: Rows, categories: Categories) -> None:
    """Object to inputs under which the weights of a learnt prior would mean something else."""
    if not isinstance(function, LearntPrior):
        return
    learnt = function.learnt
    now = columns_of(rows)
    changed = [(learnt.columns, now)] if learnt.columns and now else []
    for column, levels in learnt.levels:
        given = categories.get(column, levels)
        if given != levels and set(given) == set(levels):
            raise ValueError(
                f"The prior was learnt with the levels of {column!r} in another order, so their "
                f"weights would be swapped. Pass categories={{{column!r}: {levels}}}."
            )
        changed.append((levels, given))
    for old, new in changed:
        if old != new[: len(old)]:
            warnings.warn(
                f"The prior was learnt from {old[:20]}, but the inputs now have {new[:20]}. Learnt "
                "weights go by position, so check that each still means the same.",
                InferenceWarning,
                stacklevel=2,
            )


def _unpickled(function: bytes, learnt: Learnt) -> LearntPrior:
    return LearntPrior(pickling.loads(function), learnt)


def _stand_in(site: Message) -> Array | None:
    return sites.placeholder(site) if site["type"] == "sample" and not site["is_observed"] else None


def _check_shape(name: str, learnt: object, now: object) -> None:
    if learnt != now:
        raise ContractError(
            f"{name!r} was learnt with shape {learnt}, but now has {now}. Give the model the same "
            'columns. If it belongs to the arms, put it in numpyro.plate("arm", num_arms).'
        )


def _is_taken(learnt: LearntSite, site: Message | None) -> bool:
    """Tell whether a model's site is to have a learnt prior, or raise if that does not fit."""
    if site is None or site["type"] != "sample" or site["is_observed"]:
        return False
    form = sites.describe(site)
    if form.arm_axis:
        return False
    _check_shape(learnt.name, tuple(learnt.shape), sites.site_shape(site))
    if form.support != learnt.support:
        raise ContractError(
            f"{learnt.name!r} was learnt as {learnt.support}, but is now {form.support}. Give it "
            "the same support, or another name."
        )
    return True


def _sample(group: LearntGroup, own: dict[str, Message], values: dict[str, Any]) -> None:
    """Sample those of a group's latents that the model has, each given the ones before it."""
    start = 0
    known = list[int]()
    offsets = list[Numbers]()
    for site in group.sites:
        if site.family in _BY_NAME:
            if _is_taken(site, own.get(site.name)):
                prior = _BY_NAME[site.family](*site.arguments)
                values[site.name] = numpyro.sample(
                    site.name, prior.to_event(len(prior.batch_shape))
                )
            continue
        size = site.arguments[0].size if site.family == WARPED else math.prod(site.shape)
        index = np.arange(start, start + size)
        start = start + size
        if not _is_taken(site, own.get(site.name)):
            continue
        mean, root = _conditional(group, index, known, offsets)
        if group.noise is not None:
            noise, power = group.noise
            if noise not in values:
                raise ContractError(
                    f"{site.name!r} was learnt in units of {noise!r}. Add that latent."
                )
            root = root * values[noise].reshape(()) ** power
        steps = _steps(site, own[site.name])
        value = jnp.asarray(numpyro.sample(site.name, _prior(site, mean, root, steps)))
        values[site.name] = value
        known += index.tolist()
        offsets.append(transforms.ComposeTransform(steps).inv(value) - group.mean[index])


def _conditional(
    group: LearntGroup, index: Integers, known: list[int], offsets: list[Numbers]
) -> tuple[Numbers, HostArray]:
    """Return the mean of some coordinates given the `known` ones, and a root of the covariance."""
    mean: Numbers = group.mean[index]
    covariance = group.covariance
    if covariance.ndim == 1:
        return mean, np.sqrt(covariance[index])
    own = covariance[index][:, index]
    cross = covariance[known][:, index]
    if known:
        slope = np.linalg.solve(covariance[known][:, known], cross).T
        mean = mean + jnp.asarray(slope) @ jnp.concatenate(offsets)
        own = own - slope @ cross
    return mean, np.sqrt(own[0]) if len(index) == 1 else np.linalg.cholesky(own)


def _steps(learnt: LearntSite, site: Message) -> list[transforms.Transform[Any]]:
    """Return the maps from a latent's Gaussian coordinates to the latent."""
    size = math.prod(learnt.shape)
    shape = tuple(learnt.shape)
    if learnt.family == GAUSSIAN:
        return [transforms.ReshapeTransform(shape, (size,))]
    bijection = sites.transform(site)
    size = learnt.arguments[0].size
    reshape = transforms.ReshapeTransform(bijection.inverse_shape(shape), (size,))
    return [Warp(*learnt.arguments), reshape, bijection]


def _prior(
    site: LearntSite, mean: Any, root: Any, steps: list[transforms.Transform[Any]]
) -> dist.Distribution:
    shape = tuple(site.shape)
    if site.family == GAUSSIAN and root.ndim == 1:  # in the forms that proofs know
        return dist.Normal(mean.reshape(shape), root.reshape(shape)).to_event(len(shape))
    base: dist.Distribution
    if root.ndim == 1:
        base = dist.Normal(mean, root).to_event(1)
    else:
        base = dist.MultivariateNormal(mean, scale_tril=root)
    if site.family == WARPED:
        return Warped(base, steps)
    return base if len(shape) == 1 else dist.TransformedDistribution(base, steps)
