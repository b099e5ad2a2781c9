"""Coordinates in which a centred hierarchy has no funnel.

A latent with a prior location and scale is written as `mean + sd * u`, where the mean and the sd
are those that it would have given the latents above it, if its likelihood were Gaussian. With
little data that is the non-centred form, and with much data the centred one, element by element.
Any estimate of the likelihood gives the same posterior. A good one only makes it quick to sample.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.reading.program import pack, unpack

_STEP = 1e-3  # in prior sd, over which the curvature is measured
_ROUNDING = 1e-10  # a curvature, as a share of the prior's
_FURTHEST = 5.0  # the likelihood's peak is taken to lie within so many of its sd


class Frame:
    """A map between the unconstrained latents `z` of a model and coordinates `u`.

    The log likelihood of each element of the `centred` latents is taken to be
    `pull * z - precision * z ** 2 / 2`. The other latents are their own coordinates.
    """

    def __init__(
        self, model: Model, centred: tuple[str, ...], precision: Array, pull: Array
    ) -> None:
        self._model = model
        self._centred = centred
        self._precision = unpack(precision, model.free_shapes)
        self._pull = unpack(pull, model.free_shapes)

    @classmethod
    def around(
        cls, model: Model, centred: tuple[str, ...], log_density: Callable[[Array], Array], z: Array
    ) -> "Frame":
        """Return the frame that suits the posterior `log_density` near the point `z`."""
        zeros = np.zeros(model.dim)
        if not centred:
            return cls(model, centred, jnp.asarray(zeros), jnp.asarray(zeros))
        masks = jnp.stack([_marks(model, [name]) for name in centred])

        def measured(known: tuple[Array, Array], number: Array) -> tuple[tuple[Array, Array], None]:
            frame = cls(model, centred, *known)

            def likelihood(u: Array) -> Array:
                point, log_det = frame.placed(u)
                priors = jnp.stack([model.log_prior_of(name, point) for name in centred])
                return log_density(point) + log_det - priors[number]

            mask = masks[number]
            u = frame.of(z)
            scale = frame._all_moments(z)[1]
            here, beside = jax.lax.map(jax.grad(likelihood), jnp.stack([u, u + _STEP * mask]))
            bend = (here - beside) / _STEP
            usable = mask & (bend > _ROUNDING) & jnp.isfinite(bend)
            precision = bend / scale**2
            furthest = _FURTHEST * jnp.sqrt(precision)
            pull = precision * z + (here / scale).clip(-furthest, furthest)
            return (jnp.where(usable, precision, known[0]), jnp.where(usable, pull, known[1])), None

        # The lowest level comes first, since it passes on to the next what the rows say.
        start = jnp.asarray(zeros), jnp.asarray(zeros)
        found, _ = jax.lax.scan(measured, start, jnp.arange(len(centred)), reverse=True)
        return cls(model, centred, *found)

    def _moments(self, name: str, z: Array) -> tuple[Array, Array]:
        model = self._model
        placement = model.forms[name].facts.placement
        assert placement is not None
        given = model.given(model.constrain(z))
        loc, scale = placement(model.graph.run(model.outputs.sites[name].params, given))
        gain = 1 + self._precision[name] * scale**2
        return (loc + self._pull[name] * scale**2) / gain, scale / jnp.sqrt(gain)

    def _all_moments(self, z: Array) -> tuple[Array, Array]:
        shapes = self._model.free_shapes
        means = dict.fromkeys(shapes, jnp.zeros(()))
        sds = dict.fromkeys(shapes, jnp.ones(()))
        for name in self._centred:
            means[name], sds[name] = self._moments(name, z)
        return pack(means, shapes), pack(sds, shapes)

    def placed(self, u: Array) -> tuple[Array, Array]:
        """Return the latents at these coordinates, and the log of the map's Jacobian."""
        shapes = self._model.free_shapes
        z = u
        log_det = jnp.zeros(())
        for name in self._centred:
            named = unpack(z, shapes)
            mean, sd = self._moments(name, z)
            z = pack(named | {name: mean + sd * named[name]}, shapes)
            log_det += jnp.log(sd).sum()
        return z, log_det

    def latents(self, u: Array) -> Array:
        """Return the latents of coordinates `[..., dim]`."""
        return self._each(lambda one: self.placed(one)[0], u)

    def of(self, z: Array) -> Array:
        """Return the coordinates of latents `[..., dim]`."""

        def standardised(one: Array) -> Array:
            mean, sd = self._all_moments(one)
            return (one - mean) / sd

        return self._each(standardised, z)

    def _each(self, function: Callable[[Array], Array], points: Array) -> Array:
        if not self._centred:
            return points
        return jax.vmap(function)(points.reshape(-1, points.shape[-1])).reshape(points.shape)

    def density(self, log_density: Callable[[Array], Array]) -> Callable[[Array], Array]:
        """Turn a log density of the latents into one of the coordinates."""
        if not self._centred:
            return log_density

        def of_coordinates(u: Array) -> Array:
            z, log_det = self.placed(u)
            return log_density(z) + log_det

        return of_coordinates

    def typical(self) -> tuple[Array, Array]:
        """Return a rough centre and spread of the coordinates, as `Model.typical` does."""
        centre, spread = self._model.typical()
        if not self._centred:
            return centre, spread
        marks = _marks(self._model, self._centred)
        return jnp.where(marks, 0.0, centre), jnp.where(marks, 1.0, spread)


def _marks(model: Model, names: list[str] | tuple[str, ...]) -> Array:
    return pack({name: name in names for name in model.shapes}, model.free_shapes)
