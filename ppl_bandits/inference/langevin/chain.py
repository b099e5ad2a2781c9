"""A chain of kinetic Langevin steps, each on its own minibatch.

A step renews part of the momentum, makes one leapfrog move, and keeps it by a Metropolis test on
the minibatch's density. The test removes the error of the leapfrog, so the only bias comes from
the change of minibatch. Its size is measured at every step, and bounded by the step size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_bandits.inference.langevin.anchor import Anchor, whitened
from ppl_bandits.inference.langevin.rows import Store
from ppl_bandits.modeling.model import Model
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, select
from ppl_bandits.numerics.hamiltonian import Point, leapfrog
from ppl_bandits.types import Key

PATH = 2.0
"""The standard deviations of travel after which draws of a Gaussian are nearly independent."""
_ACCEPTANCE = 0.9
_HEAT = 0.15  # the share that minibatch noise may add to the variance of any coordinate
_LONGEST = 1.0
_DIVERGENT = 100.0  # the energy error of a step that left the posterior
_LEVEL_DRIFT = 0.03
_TUNING_GAIN = 0.05
_GAIN = 0.004


class Chain(NamedTuple):
    """Where the chain is and how it is tuned. Arrays `[blocks, size]` are whitened."""

    u: Array
    momentum: Array
    level: Array
    """A uniform on (-1, 1) that drifts, so that rejections come together (Neal, 2020)."""
    stable: Array
    """The step size at which enough steps are accepted."""
    noise: Array
    """The recent variance of the minibatch gradient."""
    path: Array
    """The summed size of the steps between two draws, unless `max_steps` cuts that short."""

    @classmethod
    def at_anchor(cls, shape: tuple[int, ...], key: Key, path: Array | float = PATH) -> "Chain":
        """Return an untuned chain."""
        zeros = jnp.zeros(shape)
        half = jnp.array(0.5)
        return cls(
            u=zeros,
            momentum=random.normal(key, shape),
            level=half,
            stable=half,
            noise=zeros,
            path=jnp.asarray(path),
        )

    @property
    def step_size(self) -> Array:
        """The longest step that is both stable and quiet."""
        return jnp.minimum(self.stable, 2 * _HEAT / self.noise.max())


class Totals(NamedTuple):
    """Sums over the steps of a run."""

    steps: Array
    accepted: Array
    divergent: Array
    heat: Array
    """The share that minibatch noise adds to each coordinate's variance."""


class Run(NamedTuple):
    """The chain after a run, and its whitened draws and gradients `[draws, blocks, size]`."""

    chain: Chain
    u: Array
    gradient: Array
    totals: Totals


class Sampler(NamedTuple):
    """A target and the settings to sample it with."""

    model: Model
    store: Store
    anchor: Anchor
    batch_size: int
    max_steps: int

    def position(self, u: Array) -> Array:
        """Return the `z` of a whitened point."""
        return self.anchor.position(self.model, u)


class _Walk(NamedTuple):
    chain: Chain
    z: Array
    gradient: Array
    """The last minibatch's, at `z`."""
    totals: Totals


def _step(sampler: Sampler, walk: _Walk, gain: Array, key: Key) -> _Walk:
    model = sampler.model
    anchor = sampler.anchor
    chain, z, before, totals = walk
    key_rows, key_momentum = random.split(key)
    batch = sampler.store.minibatch(sampler.batch_size, key_rows)
    size = chain.step_size
    missing = anchor.gradient - jax.grad(model.log_likelihood)(anchor.point, batch)

    def log_density(x: Array) -> Array:
        return model.log_prior(x) + model.log_likelihood(x, batch) + jnp.dot(missing, x - z)

    def at(u: Array, x: Array) -> Point[Array]:
        value, gradient = jax.value_and_grad(log_density)(x)
        return Point(u, value, whitened(model, anchor.root, gradient))

    kept = jnp.exp(-size)
    fresh = random.normal(key_momentum, chain.u.shape)
    momentum = kept * chain.momentum + jnp.sqrt(1 - kept**2) * fresh
    _, value, gradient = at(chain.u, z)
    there, final = leapfrog(lambda u: at(u, sampler.position(u)), chain.u, gradient, momentum, size)
    error = value - there.log_density + (final**2 - momentum**2).sum() / 2
    error = jnp.where(jnp.isfinite(error), error, jnp.inf)
    level = (chain.level + _LEVEL_DRIFT + 1) % 2 - 1
    accepted = jnp.log(jnp.abs(level)) < -error
    u, z, momentum, level, last = select(
        accepted,
        (
            there.position,
            sampler.position(there.position),
            final,
            level * jnp.exp(error),
            there.gradient,
        ),
        (chain.u, z, -momentum, level, gradient),
    )
    # Two minibatches have now been read at one point, and their gap shows the noise.
    gap = (gradient - before) ** 2 / 2
    gap = jnp.where((totals.steps > 0) & all_finite(gap), gap, chain.noise)
    chance = jnp.exp(jnp.minimum(-error, 0.0))
    stable = jnp.minimum(chain.stable, 2 * size) * jnp.exp(4 * gain * (chance - _ACCEPTANCE))
    noise = chain.noise + gain * (gap - chain.noise)
    made = Totals(
        steps=jnp.ones(()), accepted=chance, divergent=error > _DIVERGENT, heat=size * gap / 2
    )
    chain = Chain(u, momentum, level, stable.clip(1e-12, _LONGEST), noise, chain.path)
    return _Walk(chain, z, last, jax.tree.map(jnp.add, totals, made))


def no_run(chain: Chain, room: int) -> Run:
    """Return a run that has made none of its draws."""
    zero = jnp.zeros(())
    empty = jnp.zeros((room, *chain.u.shape))
    return Run(chain, empty, empty, Totals(zero, zero, zero, empty[0]))


def run_chain(
    sampler: Sampler,
    chain: Chain,
    room: int,
    count: Array,
    burn_in: Array | int,
    tuning: Array | int,
    key: Key,
) -> Run:
    """Drop `burn_in` draws, and make the first `count` of `room`.

    The step size follows the chain quickly for the first `tuning` draws, and slowly after them.
    """
    first = no_run(chain, room)

    def draw(
        number: Array, carry: tuple[_Walk, tuple[Array, Array]]
    ) -> tuple[_Walk, tuple[Array, Array]]:
        walk, draws = carry
        walk = walk._replace(totals=select(number == tuning, first.totals, walk.totals))
        wanted = jnp.ceil(chain.path / walk.chain.step_size)
        steps = jnp.minimum(wanted, sampler.max_steps).astype(int)
        gain = jnp.where(number < tuning, _TUNING_GAIN, _GAIN)
        own = random.fold_in(key, number)
        walk = jax.lax.fori_loop(
            0, steps, lambda n, walk: _step(sampler, walk, gain, random.fold_in(own, n)), walk
        )
        place = jnp.maximum(number - burn_in, 0)
        return walk, (draws[0].at[place].set(walk.chain.u), draws[1].at[place].set(walk.gradient))

    walk = _Walk(chain, sampler.position(chain.u), first.gradient[0], first.totals)
    walk, (u, gradient) = jax.lax.fori_loop(
        0, burn_in + count, draw, (walk, (first.u, first.gradient))
    )
    return Run(walk.chain, u, gradient, walk.totals)
