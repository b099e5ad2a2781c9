"""Bayesian linear regression, with known noise or a conjugate unknown variance."""

import functools
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference import growth
from ppl_bandits.inference.base import OVERFLOW, Checks, Inference
from ppl_bandits.inference.gaussian import (
    IMPRECISE,
    BlockGaussian,
    GaussianInference,
    gaussian_prior,
)
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.derived.work import Work
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.proofs.conjugacy import Regression, may_hide_nan
from ppl_bandits.modeling.proofs.ownership import owned_by
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.modeling.reading.program import unpack
from ppl_bandits.modeling.reading.sites import SiteArrays
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import add_at, all_finite, in_batches, max_over_runs, unchunked
from ppl_bandits.numerics.gamma import gamma_at
from ppl_bandits.numerics.square_root import (
    absorb_row,
    absorb_rows,
    compress,
    compress_by_key,
    imprecise,
)
from ppl_bandits.rounds import Batch, Problems, Rows
from ppl_bandits.types import Key

_MANY_ROWS = 32  # from here on, one factorisation beats a rank-one update for each row
_SPREAD_ROWS = 256  # up to here, every block is given all the rows, with zeros for the others'


class State(NamedTuple):
    """The posterior of the weights at a noise factor of 1, and what the noise has learnt."""

    gaussian: BlockGaussian
    observations: Array
    squared_error: Array
    """Both for each block."""
    memory: tuple[BlockGaussian, Array] | None
    """With forgetting: the prior, and the faded rows of each block, compressed to a square."""


class _Design(NamedTuple):
    """Scalar observations `y ~ N(x @ block, 1)`, already multiplied by sqrt(weight)."""

    block: Array
    x: Array
    y: Array
    weight: Array


def proof(model: Model) -> Regression:
    """Return what was proved of a model that is an exact regression."""
    found = structure(model).conjugate
    assert isinstance(found, Regression)
    return found


def unit_noise(model: Model) -> Latents:
    """Return any unknown factor on the variances, set to 1."""
    noise = proof(model).noise
    return {} if noise is None else {noise: jnp.ones(model.shapes[noise])}


def _log_prior_of_weights(model: Model, weights: Array) -> Array:
    latents = unpack(weights, proof(model).blocks.shapes) | unit_noise(model)
    return model.log_prior(model.unconstrain(latents))


def design_of(model: Model, batch: Batch) -> _Design:
    """Return the rows as scalar observations of their blocks."""
    blocks = proof(model).blocks
    noise = model.given(unit_noise(model))
    sites = [model.outputs.sites[name] for name in model.observed]
    wanted = [site.residual for site in sites]
    jacobian = jax.jacfwd if may_hide_nan(model) else jax.jacrev

    def one(row: Batch) -> _Design:
        def residual(block: Array) -> Array:
            parts = model.on_row(wanted, blocks.given(block) | noise, row.rows, row.reward)
            return jnp.concatenate([part.ravel() for part in parts])

        def weights(site: SiteArrays) -> Array:
            own = model.on_row(site.weight, {}, row.rows, row.reward)
            shape = model.graph.shapes[site.residual]
            return jnp.broadcast_to(1.0 if own is None else own.T, shape[::-1]).T.ravel()

        zero = jnp.zeros(blocks.size)
        weight = jnp.concatenate([weights(site) for site in sites])
        weight = jnp.where(row.weight > 0, row.weight * weight, 0.0)
        x = -jacobian(residual)(zero)
        y = residual(zero)
        x, y = (jnp.where(weight != 0, jnp.sqrt(weight) * part.T, 0.0).T for part in (x, y))
        return _Design(jnp.full(y.shape, blocks.of(row.rows)), x, y, weight)

    tangents = blocks.size if jacobian is jax.jacfwd else 1
    found = in_batches(one, batch, blocks.size + tangents * Work.of(model, wanted).row)
    return unchunked(found)


def _init(model: Model, plan: Plan) -> State:
    blocks = proof(model).blocks
    prior = gaussian_prior(model, blocks, unit_noise(model))
    memory = prior, jnp.zeros((blocks.count, blocks.size + 1, blocks.size + 1))
    zeros = jnp.zeros(blocks.count)
    return State(prior, zeros, zeros, memory if plan.forgets else None)


def _update(model: Model, state: State, batch: Batch, fade: Array | None) -> tuple[State, Problems]:
    design = design_of(model, batch)
    blocks = state.gaussian.blocks
    # A row that is not finite would spoil the posterior for good, so it is left out.
    usable = jnp.isfinite((design.x**2).sum(-1) + design.y**2)
    design = _Design(*(jnp.where(usable, part.T, 0).T for part in design))
    absorb = functools.partial(_absorb, model, design)
    if fade is not None:
        state = _refit_faded(state, design, fade)
        assert state.memory is not None
        each = jax.vmap(functools.partial(_blurred, model, state))
        blurred = each(jnp.arange(blocks.count), state.memory[1][..., :-1]).any()
    elif blocks.count == 1 and len(design.y) >= _MANY_ROWS:
        mean, root, error = absorb_rows(*state.gaussian.block(0), design.x, design.y)
        gaussian = state.gaussian.with_block(0, mean, root)
        state = State(
            gaussian=gaussian,
            observations=state.observations + design.weight.sum(),
            squared_error=state.squared_error + error,
            memory=None,
        )
        blurred = _blurred(model, state, 0, design.x)
    elif len(design.y) == 1:
        state, blurred = absorb(0, (state, jnp.array(False)))
    else:
        end = max_over_runs(jnp.where(design.weight > 0, jnp.arange(len(design.y)) + 1, 0))
        state, blurred = jax.lax.fori_loop(0, end, absorb, (state, jnp.array(False)))
    finite = all_finite((state.gaussian.mean[design.block], state.squared_error[design.block]))
    # With forgetting, each update starts again from the prior and judges all blocks afresh.
    lost = IMPRECISE if fade is None else IMPRECISE._replace(lasting=False)
    return state, {OVERFLOW: ~(usable.all() & finite), lost: blurred & finite}


def _blurred(
    model: Model, state: State, block: Array | int, x: Array, error: Array | None = None
) -> Array:
    """Judge a block's precision along rows `x`: absorbed ones, or a new one with its `error`."""
    unit: Array | float = 1.0
    if proof(model).noise is not None:
        shape, rate = (part[block % part.size] for part in noise_posterior(model, state))
        unit = jnp.sqrt((rate if error is None else rate + error / 2) / shape)
    precision = 0.0 if error is None else 1.0
    return imprecise(*state.gaussian.block(block), x, precision, state.observations[block], unit)


def _absorb(
    model: Model, design: _Design, row: Array | int, carry: tuple[State, Array]
) -> tuple[State, Array]:
    """Condition on one row, and note whether rounding has blurred it or any before it."""
    state, blurred = carry
    block = design.block[row] if state.gaussian.blocks.count > 1 else 0
    mean, root, error = absorb_row(*state.gaussian.block(block), design.x[row], design.y[row])
    after = State(
        gaussian=state.gaussian.with_block(block, mean, root),
        observations=state.observations.at[block].add(design.weight[row]),
        squared_error=state.squared_error.at[block].add(error),
        memory=None,
    )
    return after, blurred | _blurred(model, state, block, design.x[row][None], error)


def _refit_faded(state: State, design: _Design, fade: Array) -> State:
    """Start again from the prior, which never fades, so a rare arm returns to it."""
    assert state.memory is not None
    prior, old = state.memory
    new = jnp.column_stack([design.x, design.y])
    if len(new) > _SPREAD_ROWS:
        rows = compress_by_key(jnp.sqrt(fade) * old, design.block, new)
    else:
        own = design.block == jnp.arange(prior.blocks.count)[:, None]
        spread = jnp.where(own[..., None], new, 0.0)
        rows = compress(jnp.concatenate([jnp.sqrt(fade) * old, spread], axis=1))
    mean, root, error = jax.vmap(absorb_rows)(prior.mean, prior.root, rows[..., :-1], rows[..., -1])
    observations = add_at(fade * state.observations, design.block, design.weight)
    return State(BlockGaussian(mean, root, prior.blocks), observations, error, (prior, rows))


class _Regression(Inference[State]):
    _name: ClassVar[str] = "Conjugate"
    _checks: ClassVar[Checks] = Checks.NONE

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return the prior."""
        return _init(model, plan)

    def update(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Condition each row's block on it."""
        return _update(model, state, batch, fade) if model.observed else (state, {})

    def grown(
        self, model: Model, plan: Plan, old: Model, state: State, key: Key
    ) -> tuple[State, Problems]:
        """Swap the old prior for the new, and move each block's sums along with its weights."""
        fresh = _init(model, plan)
        before = state.gaussian.blocks
        priors = (functools.partial(_log_prior_of_weights, m) for m in (old, model))
        gaussian, good = growth.widened_gaussian(state.gaussian, fresh.gaussian, *priors)
        source = growth.sources(before, gaussian.blocks)
        home = np.zeros(before.count, int)
        home[source[source >= 0] // before.size] = np.nonzero(source >= 0)[0]
        memory = fresh.memory
        if state.memory is not None and memory is not None:
            # The last column of a block's rows holds its rewards.
            block = source.max(-1, keepdims=True) // before.size
            rewards = np.where(block < 0, -1, (block + 1) * (before.size + 1) - 1)
            columns = np.where(source < 0, -1, source + source // before.size)
            memory = memory[0], growth.moved(state.memory[1], np.hstack([columns, rewards]))
        observations = fresh.observations.at[home].add(state.observations)
        squared_error = fresh.squared_error.at[home].add(state.squared_error)
        return State(gaussian, observations, squared_error, memory), {OVERFLOW: ~good}

    def forget(self, model: Model, plan: Plan, state: State, arms: Array, key: Key) -> State:
        """Draw the arms' weights afresh from the prior, and clear the sums of their own noise."""
        _, blocks, noise = proof(model)
        prior = _init(model, plan).gaussian
        gaussian = growth.renewed(state.gaussian, prior, owned_by(model, arms, blocks.shapes))
        memory = state.memory
        if memory is not None:
            if blocks.count == 1:
                raise ValueError(
                    "With a discount, Conjugate can restart a replaced arm only if the arms are "
                    "independent. Use Laplace()."
                )
            memory = memory[0], memory[1] * ~arms[:, None, None]
        state = state._replace(gaussian=gaussian, memory=memory)
        own_noise = noise is not None and math.prod(model.shapes[noise]) > 1
        if blocks.count == 1 or (memory is None and not own_noise):
            return state
        return state._replace(
            observations=state.observations * ~arms, squared_error=state.squared_error * ~arms
        )


class LinearGaussian(_Regression, GaussianInference[State]):
    """The exact posterior of Gaussian weights under known noise."""


class NormalInverseGamma(_Regression):
    """The exact posterior of Gaussian weights and a variance that scales their prior."""

    def sample(self, model: Model, state: State, key: Key) -> Latents:
        """Draw the variance, then the weights given it."""
        _, blocks, noise = proof(model)
        assert noise is not None
        key_noise, key_weights = random.split(key)
        shape, rate = noise_posterior(model, state)
        precision = gamma_at(key_noise, jnp.arange(shape.size), shape) / rate
        weights = state.gaussian.draw(key_weights, jax.lax.rsqrt(precision)[:, None])
        is_variance = model.forms[noise].facts.noise_power == 0.5
        drawn = 1 / precision if is_variance else precision
        return unpack(weights, blocks.shapes) | {noise: drawn.reshape(model.shapes[noise])}

    def mean_value(self, model: Model, state: State, rows: Rows, key: Key) -> Array:
        """Return the posterior mean of each row's value, exactly where it is affine in weights."""
        _, blocks, noise = proof(model)
        label = model.labels[model.outputs.value]
        if not label.affine or noise in label.sites:
            return super().mean_value(model, state, rows, key)
        return model.value(unpack(blocks.join(state.gaussian.mean), blocks.shapes), rows)


def noise_posterior(model: Model, state: State) -> tuple[Array, Array]:
    """Return the Gamma shape and rate of each noise precision."""
    noise = proof(model).noise
    assert noise is not None
    params = model.outputs.sites[noise].params
    shape, rate = model.graph.run((params["concentration"], params["rate"]), {})

    def updated(prior: Array, by_block: Array) -> Array:
        return prior.ravel() + by_block.reshape(prior.size, -1).sum(-1) / 2

    return updated(shape, state.observations), updated(rate, state.squared_error)
