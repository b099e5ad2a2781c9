"""Turns NumPyro's record of a site into the terms that inference and proofs need."""

import contextlib
import copy
import dataclasses
import enum
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints
from numpyro.distributions.transforms import IdentityTransform, biject_to
from typing_extensions import TypeVar

from ppl_bandits.families import supports
from ppl_bandits.families.record import Family
from ppl_bandits.families.table import facts_of
from ppl_bandits.modeling.reading.signature import Message

NUMERIC = (Array, np.ndarray, np.generic, int, float)

Plates = tuple[tuple[str, int], ...]
"""The name of each plate around a site, with its axis counted from the end."""


class Altered(enum.StrEnum):
    """What makes a site's density differ from its distribution's, in the words of a message."""

    NO = ""
    MASK = "a mask"
    SCALE = "a scale"
    FACTOR = "a factor"
    PER_ROW = "a latent for each row"


class SiteInfo(NamedTuple):
    """What is known of a site without running anything."""

    family: type
    event_dim: int
    altered: Altered
    real: bool
    support: str
    """In the words of a message. A saved learnt prior holds them too."""
    plates: Plates
    written: str
    """The name of the distribution as its author knows it, which `family` may generalise."""
    discrete: bool
    signed: bool
    """Whether its elements are free to take either sign."""
    paired: bool = True
    """False if proofs are to make no use of the family's conjugate pair."""

    @property
    def facts(self) -> Family:
        """What is known of the family."""
        facts = facts_of(self.family)
        return facts if self.paired else dataclasses.replace(facts, pair=None)

    def without(self, pairs: Collection[str]) -> "SiteInfo":
        """Return the site as proofs see it if they know none of these pairs."""
        pair = self.facts.pair
        return self._replace(paired=False) if pair and pair.name in pairs else self

    @property
    def is_factor(self) -> bool:
        """Whether the site is a `numpyro.factor`, which has no distribution to draw from."""
        return self.family is dist.Unit

    @property
    def improper(self) -> bool:
        """Whether the site has an improper prior."""
        return self.family is dist.ImproperUniform

    @property
    def arm_axis(self) -> int | None:
        """The axis of the plate named "arm", counted from the end, if the site is in one."""
        return dict(self.plates).get("arm")


Slot = TypeVar("Slot", default=int)
"""An array while a model is traced, and afterwards the variable that holds it in the graph."""


class SiteArrays(NamedTuple, Generic[Slot]):
    """A site's arrays, or their variables in a graph."""

    value: Slot
    log_prob: Slot
    supported: Slot
    params: dict[str, Slot]
    """The distribution's arguments, broadcast to the site's shape where they are elementwise."""
    residual: Any
    """For a Gaussian family, the value standardised to independent N(0, 1)."""
    log_det: tuple[Slot, ...]
    """The terms that a Gaussian family's transforms add to the density of that residual."""
    weight: Slot | None
    """The product of any masks and scale, for each element or event; else None."""


def _layers(fn: Any) -> list[Any]:
    return [fn, *_layers(fn.base_dist)] if facts_of(type(fn)).wraps else [fn]


def unwrapped(fn: dist.Distribution) -> Any:
    """Return the distribution inside any wrappers that only expand, regroup or mask it."""
    return _layers(fn)[-1]


def unmasked(fn: Any) -> Any:
    """Return a distribution without the masks around it."""
    if type(fn) is dist.MaskedDistribution:
        return unmasked(fn.base_dist).expand(fn.batch_shape)
    if facts_of(type(fn)).wraps:
        fn = copy.copy(fn)
        fn.base_dist = unmasked(fn.base_dist)
    return fn


def _in_common_form(site: Message) -> Any:
    """Return a site's distribution, and write a prior that is a Beta or a Gamma as one."""
    base = unwrapped(site["fn"])
    facts = facts_of(type(base))
    rewrite = facts.as_likelihood if site["is_observed"] else facts.as_prior
    return rewrite(base) if rewrite else base


def site_shape(site: Message) -> tuple[int, ...]:
    """Return the shape of a draw from the site."""
    return tuple(site["fn"].shape(site["kwargs"].get("sample_shape", ())))


def placeholder(site: Message) -> Array:
    """Return some value in the site's support, without sampling."""
    support = site["fn"].support
    zeros = jnp.zeros(site_shape(site), int if support.is_discrete else float)
    return jnp.asarray(support.feasible_like(zeros), zeros.dtype)


def terms_shape(site: Message) -> tuple[int, ...]:
    """Return the shape of the site's log density."""
    shape = jnp.broadcast_shapes(jnp.shape(site["value"]), site["fn"].shape())
    return shape[: len(shape) - site["fn"].event_dim]


def typed(site: Message, value: ArrayLike) -> Array:
    """Return a value in the type that the site's distribution works with."""
    return jnp.asarray(value).astype(int if site["fn"].support.is_discrete else float)


def supplied(latents: Mapping[str, ArrayLike], site: Message) -> Array | None:
    """Return a site's value among `latents`, or else what it observes; None if it has neither."""
    value = latents.get(site["name"], site["value"])
    return None if value is None else typed(site, value)


def as_observed(site: Message) -> Array:
    """Return an observed value in the type that the site's distribution works with."""
    return typed(site, site["value"])


def transform(site: Message) -> Any:
    """Return the map from unconstrained space to a latent. A discrete one is its own number."""
    support = site["fn"].support
    return IdentityTransform() if support.is_discrete else biject_to(support)


def plates_of(site: Message) -> Plates:
    """Return the plates around a site. A deterministic one shows its events only by its shape."""
    frames = site.get("cond_indep_stack", ())
    if site["type"] == "sample":
        return tuple((frame.name, frame.dim - site["fn"].event_dim) for frame in frames)
    sizes = dict(enumerate(jnp.shape(site["value"]), -jnp.ndim(site["value"])))
    for events in range(len(sizes)):
        if all(sizes.get(frame.dim - events) == frame.size for frame in frames):
            return tuple((frame.name, frame.dim - events) for frame in frames)
    return ()


def linked(latents: Mapping[str, Collection[str]]) -> list[set[str]]:
    """Group the sites that share any of their `latents`, with those. Skip a site with none."""
    groups: list[set[str]] = []
    for site, own in latents.items():
        if own:
            joined = [group for group in groups if not group.isdisjoint(own)]
            groups = [group for group in groups if group not in joined]
            groups.append({site}.union(own, *joined))
    return groups


def describe(site: Message) -> SiteInfo:
    """Return the static facts about a sample site."""
    layers = _layers(site["fn"])
    base = layers[-1]
    altered = Altered.NO
    if isinstance(base, dist.Unit):
        altered = Altered.FACTOR
    elif any(isinstance(layer, dist.MaskedDistribution) for layer in layers):
        altered = Altered.MASK
    elif site["scale"] is not None:
        altered = Altered.SCALE
    support = supports.of_element(base.support)
    return SiteInfo(
        family=type(_in_common_form(site)),
        event_dim=base.event_dim,
        altered=altered,
        real=type(support) is type(constraints.real),
        support=supports.in_words(support),
        plates=plates_of(site),
        written=type(base).__name__.removesuffix("Probs").removesuffix("Logits"),
        discrete=bool(support.is_discrete),
        signed=support.event_dim == 0 and supports.bounds(support)[0] < 0,
    )


def terms(site: Message, given: ArrayLike, switched: bool = False) -> SiteArrays[Array]:
    """Return the arrays of a sample site. `given` is its value before any cast to integers.

    It is `switched` if the model has a discrete latent, which may set a rate to exactly 0.
    """
    layers = _layers(site["fn"])
    base = _in_common_form(site)
    value = jnp.asarray(site["value"])
    log_prob = steadied(_off_the_kink(site["fn"], switched)).log_prob(value)
    supported = jnp.asarray(layers[-1].support(jnp.asarray(given, float)))
    if site["fn"].support.is_discrete and not site["is_observed"]:  # it may be tried anywhere
        events = range(base.event_dim - site["fn"].event_dim, 0)
        log_prob = jnp.where(supported.all(tuple(events)), log_prob, -jnp.inf)
    shape = jnp.broadcast_shapes(value.shape, site["fn"].shape())
    factors = []

    def weigh(factor: ArrayLike, layer: dist.Distribution) -> Array:
        ones = (1,) * (layer.event_dim - base.event_dim)
        factors.append(jnp.reshape(jnp.asarray(factor), jnp.shape(factor) + ones))
        return factors[-1]

    if site["scale"] is not None:
        log_prob = site["scale"] * log_prob
        weigh(site["scale"], site["fn"])
    for layer in layers:
        if isinstance(layer, dist.MaskedDistribution):
            supported |= ~weigh(layer._mask, layer)
    weight = None
    if factors:
        weight = math.prod(factors, start=jnp.ones(shape[: len(shape) - base.event_dim]))
    params = _arguments(base, shape)
    residual, log_det = _standardised(base, jnp.broadcast_to(value, shape))
    return SiteArrays(
        value=value,
        log_prob=jnp.asarray(log_prob, float),
        supported=supported.all(),
        params=params,
        residual=residual,
        log_det=log_det,
        weight=weight,
    )


def _arguments(fn: dist.Distribution, shape: tuple[int, ...]) -> dict[str, Array]:
    """Return a distribution's numeric arguments, broadcast to a site's shape where they fit."""
    batch = shape[: len(shape) - fn.event_dim]
    params = {}
    for name, argument in fn.get_args().items():
        rule = fn.arg_constraints[name]
        if constraints.is_dependent(rule) and not fn.event_dim:
            rule = constraints.real  # as a Uniform's bounds, which only depend on each other
        if isinstance(argument, NUMERIC) and not constraints.is_dependent(rule):
            array = jnp.asarray(argument, float)
            own = array.shape[array.ndim - rule.event_dim :]
            fits = array.ndim - len(own) <= len(batch) and fn.event_dim <= 1
            params[name] = _broadcast(array, batch + own) if fits else array
    return params


def _broadcast(array: Array, shape: tuple[int, ...]) -> Array:
    fits = all(a in (1, b) for a, b in zip(array.shape[::-1], shape[::-1], strict=False))
    return jnp.broadcast_to(array, shape) if fits else array


def _rebuilt(
    fn: dist.Distribution, change: Callable[[dist.Distribution], dist.Distribution]
) -> dist.Distribution:
    """Change a copy of a distribution, and first of each one that it is made of."""
    fn = copy.copy(fn)
    for name, part in list(vars(fn).items()):
        if isinstance(part, dist.Distribution):
            setattr(fn, name, _rebuilt(part, change))
        elif isinstance(part, list | tuple) and part and isinstance(part[0], dist.Distribution):
            setattr(fn, name, [_rebuilt(each, change) for each in part])
    return change(fn)


def steadied(fn: dist.Distribution) -> Any:
    """Return an equal distribution that holds further into its tails than NumPyro's."""

    def steady(part: dist.Distribution) -> dist.Distribution:
        rule = facts_of(type(part)).steady
        return rule(part) if rule else part

    return _rebuilt(fn, steady)


def _off_the_kink(fn: dist.Distribution, switched: bool) -> dist.Distribution:
    """Move logits and Poisson rates of exactly 0, where NumPyro's gradient is wrong or NaN."""

    def moved(part: dist.Distribution) -> dist.Distribution:
        for name, argument in list(vars(part).items()):
            if name.endswith("logits") and isinstance(argument, Array):
                setattr(part, name, argument + 1e-30)
            elif switched and name == "rate" and type(part) is dist.Poisson:
                setattr(part, name, argument + 1e-100)
        return part

    return _rebuilt(fn, moved)


def _standardised(fn: Any, value: Array) -> tuple[Array | None, tuple[Array, ...]]:
    """Undo a Gaussian family's transforms; return its residual and their log determinants."""
    shape = value.shape
    log_det = []
    while facts_of(type(fn)).transforms:
        for transform in reversed(getattr(fn, "transforms", ())):
            after = value
            value = transform.inv(after)
            log_det.append(jnp.asarray(transform.log_abs_det_jacobian(value, after, None)))
        fn = fn.base_dist
    standardise = facts_of(type(fn)).residual
    residual = standardise(fn, value) if standardise else None
    if residual is None or residual.size != math.prod(shape):
        return None, ()
    return residual.reshape(shape), tuple(log_det)


def _typical_count(site: Message) -> tuple[Array, Array]:
    base = unwrapped(site["fn"])
    lowest = placeholder(site).astype(float)
    centre = lowest
    spread = jnp.asarray(getattr(base.support, "upper_bound", 2) / 2, float)
    with contextlib.suppress(NotImplementedError):  # a Categorical gives NaN for both
        known = jnp.isfinite(base.mean + base.variance)
        centre = jnp.where(known, base.mean, lowest + spread)
        spread = jnp.where(known, jnp.sqrt(base.variance), spread)
    return jnp.rint(centre), jnp.broadcast_to(spread.clip(0.5), lowest.shape)


def typical(site: Message) -> tuple[Array, Array]:
    """Return a rough centre and spread of a latent's prior, in unconstrained space."""
    base = unwrapped(site["fn"])
    shape = site_shape(site)
    if site["fn"].support.is_discrete:
        return _typical_count(site)
    transform = biject_to(site["fn"].support)
    centre = jnp.zeros(())
    spread = jnp.ones(())
    real = describe(site).real
    with contextlib.suppress(NotImplementedError):
        if type(base) is dist.LogNormal:
            centre = base.loc
            spread = base.scale
        else:
            centre = transform.inv(jnp.broadcast_to(base.mean, shape))
            if real:
                spread = jnp.sqrt(base.variance)
    # A family with no mean, such as a Cauchy, may still have a location and a scale.
    centre = jnp.where(jnp.isfinite(centre), centre, getattr(base, "loc", 0.0) * real)
    spread = jnp.where(jnp.isfinite(spread), spread, getattr(base, "scale", 1.0) if real else 1.0)
    free = transform.inverse_shape(shape)
    centre = jnp.broadcast_to(centre, free).astype(float)
    spread = jnp.broadcast_to(spread, free).astype(float)
    return centre, spread
