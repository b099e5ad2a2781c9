"""One chain of the No-U-Turn Sampler, with a warm-up whose length is decided at run time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer import hmc_util

from ppl_bandits.inference.nuts import tree
from ppl_bandits.inference.nuts.gibbs import Lattice
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import all_finite, rarely, select
from ppl_bandits.numerics.hamiltonian import Point
from ppl_bandits.types import Key, Numbers

_MIN_WINDOW = 10
_UNKNOWN = -1e300  # a log density that any finite one beats
_WHITENED_STEP = 0.5  # a fair step size once the metric fits
_BRIEF_DEPTH = 5
_LEAP_EVERY = 8  # transitions
_LEAP_STREAM = 2**40  # where the leaps' stretch of a key's stream starts


class Chain(NamedTuple):
    """A position, and the tuning that goes with it.

    `root` whitens the continuous latents: a matrix, or a vector for a diagonal metric. No energy or
    gradient is kept, since new data would make them stale and freeze the chain.
    """

    position: Array
    root: Array
    step_size: Array


class Stats(NamedTuple):
    """What each transition reports, under ArviZ's names."""

    diverging: Array
    acceptance_rate: Array
    n_steps: Array
    tree_depth: Array
    energy: Array
    lp: Array
    step_size: Array


Kept = tuple[Array, Stats]
"""The positions of draws, and their statistics."""

Jump = Callable[[Array, Array, Key], Array]
"""A further move that keeps the target, from a position and its log density."""


class Sampler(NamedTuple):
    """A target and the settings to sample it with."""

    log_density: Callable[[Array], Array]
    restart: Callable[[Array], Array]
    """Makes a position of standard normals, for a chain that stands where the density is zero."""
    target_accept: Numbers | float
    max_tree_depth: int
    lattice: Lattice
    jump: Jump | None = None
    brief: Array | bool = False
    """Whether trajectories end early, since steps in the density leave the work to the jumps."""
    leap: Array | None = None
    """The sd of a long Metropolis step in each coordinate, which is tried now and then."""


def _moved(sampler: Sampler, chain: Chain, u: Array) -> Array:
    change = chain.root * u if chain.root.ndim == 1 else (chain.root * u).sum(-1)
    if change.shape == chain.position.shape:
        return chain.position + change
    return chain.position.at[sampler.lattice.continuous].add(change)


class _Here(NamedTuple):
    """The log density and its whitened gradient at a chain's position, if they are `known`."""

    known: Array
    log_density: Array
    gradient: Array


def _transition(
    sampler: Sampler, chain: Chain, here: _Here, key: Key, number: Array, leaps: Array | bool
) -> tuple[Array, Array, _Here, Stats]:
    """Return the next position, the whitened move, what is known there, and the statistics.

    Where nothing is known yet, the transition is one step of size 0 that finds it out. The
    model's gradient is then compiled once, in place of twice. A leap is such a step too, which
    lands elsewhere and is accepted as any point of a trajectory is.
    """
    # Each transition has its own stretch of the key's stream. New keys would take more kernels.
    dim = len(chain.position)
    first = (number + leaps * _LEAP_STREAM) * (dim + 1)
    noise = random.normal_at(key, first + jnp.arange(dim))
    if not len(chain.root):
        return _standing(sampler, chain, noise)
    start = chain
    glides = here.known
    if sampler.leap is not None:
        chosen = leaps & (jnp.arange(dim) == number // _LEAP_EVERY % dim)
        start = chain._replace(position=chain.position + chosen * sampler.leap * noise)
        glides &= ~leaps
    longest = 2**sampler.max_tree_depth - 1
    path = tree.trajectory(
        log_density=lambda u: sampler.log_density(_moved(sampler, start, u)),
        here=Point(
            position=jnp.zeros(len(chain.root)),
            log_density=jnp.where(here.known, here.log_density, _UNKNOWN),
            gradient=jnp.where(here.known, here.gradient, 0.0),
        ),
        momentum=noise[: len(chain.root)],
        step_size=jnp.where(glides, chain.step_size, 0.0),
        max_steps=jnp.where(glides, jnp.where(sampler.brief, 2**_BRIEF_DEPTH - 1, longest), 1),
        max_depth=sampler.max_tree_depth,
        word=random.bits_at(key, first + dim),
    )
    move, log_density, gradient = path.picked
    moved = _moved(sampler, start, move)
    if sampler.leap is not None:
        moved = jnp.where(leaps & (log_density == here.log_density), chain.position, moved)
    # A chain that has run off to infinity starts over too.
    finite = jnp.isfinite(jnp.concatenate([gradient, moved])).all()
    valid = finite & (jnp.abs(log_density) < -_UNKNOWN)
    stats = Stats(
        diverging=path.diverging,
        acceptance_rate=jnp.where(valid, path.acceptance, 0.0),
        n_steps=path.steps,
        tree_depth=tree.doublings(path.steps),
        energy=path.energy,
        lp=log_density,
        step_size=chain.step_size,
    )
    position = jnp.where(valid, moved, sampler.restart(noise))
    there = _Here(valid, log_density, jnp.where(valid, gradient, 0.0))
    return position, move, there, stats


def _standing(sampler: Sampler, chain: Chain, noise: Array) -> tuple[Array, Array, _Here, Stats]:
    """Do the work of `_transition` where every latent is discrete, so that nothing moves."""
    density = sampler.log_density(chain.position)
    nothing = jnp.zeros(0)
    zero = jnp.array(0)
    valid = jnp.isfinite(density)
    acceptance = valid * sampler.target_accept
    stats = Stats(jnp.array(False), acceptance, zero, zero, -density, density, chain.step_size)
    position = jnp.where(valid, chain.position, sampler.restart(noise))
    return position, nothing, _Here(valid, density, nothing), stats


class _Window(NamedTuple):
    """Running moments of whitened positions and gradients, stacked on a first axis of 2."""

    here: Array
    size: Array
    mean: Array
    squares: Array

    @classmethod
    def empty(cls, root: Array) -> "_Window":
        vector = jnp.zeros(len(root))
        return cls(vector, jnp.zeros(()), jnp.stack([vector] * 2), jnp.zeros((2, *root.shape)))

    def add(self, move: Array, gradient: Array) -> "_Window":
        size = self.size + 1
        here = self.here + move
        change = jnp.stack([here, gradient]) - self.mean
        square = change**2 if self.squares.ndim == 2 else change[:, :, None] * change[:, None, :]
        return _Window(
            here, size, self.mean + change / size, self.squares + square * (1 - 1 / size)
        )

    def whitening(self, root: Array) -> Array:
        """Return the root under which positions and gradients have equal covariances.

        For a Gaussian that is its true root, from however few and however correlated draws.
        """
        dense = root.ndim == 2
        # Masks fuse with their neighbours, where `jnp.diagonal` and `jnp.diag` are kernels.
        diagonal = jnp.eye(len(root) if dense else 1, dtype=bool)
        variances = jnp.where(diagonal, self.squares, 0).sum(-1) if dense else self.squares
        scale = (variances[0] / variances[1]) ** 0.25
        scale = jnp.where(jnp.isfinite(scale) & (scale > 0), scale, 1.0).clip(1e-6, 1e6)
        if not dense:
            return root * scale
        outer = jnp.outer(scale, scale)
        spread = self.squares[0] / outer
        steepness = self.squares[1] * outer
        # A ridge keeps directions that the window has not seen as they are.
        ridge = jnp.where(diagonal, spread, 0) * jnp.minimum(1.0, (len(root) / self.size) ** 2)
        lower = jax.lax.linalg.cholesky(spread + ridge, symmetrize_input=False)
        vectors, values = jax.lax.linalg.eigh(
            lower.T @ (steepness + ridge) @ lower, symmetrize_input=False
        )
        turn = lower @ (vectors * values**-0.25)
        return (root * scale) @ jnp.where(all_finite(turn), turn, diagonal)


_Average = tuple[Array, ...]  # the state of NumPyro's dual averaging


class _Progress(NamedTuple):
    """A run so far."""

    number: Array
    """Of the transitions made."""
    leaps: Array | None
    """Whether a leap comes next."""
    here: _Here
    chain: Chain
    average: _Average
    window: _Window
    draws: Kept


def _ends_window(step: Array, warmup: Array) -> Array:
    """Windows double in length, and the last quarter of warm-up tunes the step size alone."""
    ends = (3 * warmup // 4) >> jnp.arange(12)
    return ((step + 1 == ends) & (ends >= _MIN_WINDOW)).any()


def run_chain(
    sampler: Sampler,
    chain: Chain,
    warmup: Array,
    burn_in: Array | int,
    draws: Kept,
    key: Key,
    count: Array | int,
    thinning: Numbers | int = 1,
) -> tuple[Chain, Kept]:
    """Tune for `warmup` transitions, which may be none, drop `burn_in`, and overwrite `draws`.

    `draws` is a pair of positions and `Stats`, each with a first axis of the draws to keep.
    The first `count` of them are made, each after `thinning` transitions.
    """
    start_average, update_average = hmc_util.dual_averaging()

    def step(carry: _Progress) -> _Progress:
        number, leap_is_due, here, chain, average, window, draws = carry
        leaps = False if leap_is_due is None else leap_is_due & here.known
        position, move, there, stats = _transition(sampler, chain, here, key, number, leaps)
        # Finding out where it stands is no transition, unless that makes the chain restart.
        counts = here.known | ~there.known
        if leap_is_due is not None:
            counts &= ~leaps
            leap_is_due = counts & (number % _LEAP_EVERY == 0)
        key_sweep = random.fold_in(key, -1 - number)
        slope = there.gradient
        unjumped = position  # which the statistics describe
        if sampler.jump is not None:
            # Only changes within a transition tell the metric about the shape of a mode.
            window = window._replace(here=jnp.zeros_like(move))
            slope = there.gradient - here.gradient
            key_jump = random.fold_in(key_sweep, -1)
            jump = functools.partial(sampler.jump, unjumped, there.log_density, key_jump)
            position = rarely(here.known & there.known, jump, unjumped)
            there = there._replace(known=there.known & (position == unjumped).all())
        if len(chain.root) < len(position):
            before = position
            sweep = functools.partial(sampler.lattice.swept, sampler.log_density, before, key_sweep)
            position = rarely(counts, sweep, before)
            there = there._replace(known=there.known & (position == before).all())
        tuning = counts & (number < warmup)
        shortfall = sampler.target_accept - stats.acceptance_rate
        average = select(tuning, update_average(shortfall, average), average)
        # Tuning follows the latest log step size, and ends on the average of them all.
        latest, averaged, *_ = average
        tuned = jnp.exp(jnp.where(number + 1 == warmup, averaged, latest)).clip(1e-12, 1e6)
        chain = Chain(position, chain.root, jnp.where(tuning, tuned, chain.step_size))

        def new_metric() -> tuple[Chain, _Average, _Window]:
            size = jnp.where(window.here.any(), _WHITENED_STEP, chain.step_size)
            fitted = Chain(position, window.whitening(chain.root), size)
            return fitted, start_average(jnp.log(size)), _Window.empty(chain.root)

        window = rarely(tuning, lambda: window.add(move, slope), window)
        ends = counts & _ends_window(number, warmup)
        chain, average, window = rarely(ends, new_metric, (chain, average, window))
        place = jnp.maximum(number - warmup - burn_in, 0) // thinning
        drawn = position if sampler.jump is None else unjumped
        draws = jax.tree.map(lambda all_, one: all_.at[place].set(one), draws, (drawn, stats))
        return _Progress(
            number + counts,
            leap_is_due,
            there._replace(known=there.known & ~ends),
            chain,
            average,
            window,
            draws,
        )

    end = warmup + burn_in + count * thinning
    unknown = _Here(jnp.array(False), jnp.zeros(()), jnp.zeros(len(chain.root)))
    average = start_average(jnp.log(chain.step_size))
    leaps = None if sampler.leap is None else jnp.array(False)
    window = _Window.empty(chain.root)
    first = _Progress(jnp.zeros((), int), leaps, unknown, chain, average, window, draws)
    last = jax.lax.while_loop(lambda progress: progress.number < end, step, first)
    return last.chain, last.draws
