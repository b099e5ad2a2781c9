"""Gaussian posteriors over the unconstrained latents, and the scoring that they allow."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from typing_extensions import TypeVar

from ppl_bandits.inference.base import Draws, Inference
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.proofs.blocks import Blocks
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.modeling.reading.program import pack, unpack
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import max_over_runs
from ppl_bandits.numerics.newton import FUSED, project, transform
from ppl_bandits.numerics.square_root import compress
from ppl_bandits.rounds import Problem, Rows, Score
from ppl_bandits.tracing.footprint import largest_latent
from ppl_bandits.tracing.graph import Known
from ppl_bandits.types import Key, Numbers

MAX_BLOCK = 4096
MAX_COVARIANCE = 2**27
"""The largest full covariance: so many latents in a block, and so many numbers in all."""

_FEW_ROWS = 32  # so many rows times a root cost about as much as the root times one draw

IMPRECISE = Problem(
    "Rounding errors have reached the size of the posterior's spread, so it has lost precision. "
    "Centre and scale huge inputs and rewards, such as timestamps, drop repeated columns, and "
    "learn the rows again.",
    code="gaussian.imprecise",
    lasting=True,
)


def fits_in_memory(blocks: Blocks) -> bool:
    """Tell whether a full covariance for each block is within the stated limits."""
    return blocks.size <= MAX_BLOCK and blocks.count * blocks.size**2 <= MAX_COVARIANCE


def check_size(blocks: Blocks, method: str) -> None:
    """Refuse at once a full covariance that is past the limits."""
    if not fits_in_memory(blocks):
        raise ValueError(
            f"{method} needs a full covariance for {blocks.count:,} block(s) of {blocks.size:,} "
            f"latents, past the limits of {MAX_BLOCK:,} a block and {MAX_COVARIANCE:,} numbers. "
            f"{largest_latent(blocks.shapes)} "
            "Use Laplace(covariance='diagonal', online=True) for a generalised linear model "
            "with Normal priors, or else SVI(guide='meanfield')."
        )


class Gaussian(eqx.Module):
    """A Gaussian over a model's unconstrained vector."""

    @abc.abstractmethod
    def draw(self, key: Key, scale: Array | float = 1.0) -> Array:
        """Return one vector, with the standard deviations multiplied by `scale`."""

    @abc.abstractmethod
    def marginals(self) -> tuple[Array, Array]:
        """Return each coordinate's mean and sd."""

    @abc.abstractmethod
    def dense(self) -> tuple[Array, Array]:
        """Return the mean `[dim]` and a matrix `root`; the covariance is `root @ root.T`."""

    @abc.abstractmethod
    def moments(self, model: Model, variable: int, rows: Rows) -> tuple[Array, Array]:
        """Return each row's mean and sd of one number in the graph, linearised at the mean."""

    def scorer(self, model: Model, key: Key, scale: Array | float) -> Score:
        """Value rows under `draw(key, scale)`."""
        return lambda rows: model.value(model.constrain(self.draw(key, scale)), rows)


def _linearise(
    model: Model, variable: int, row: Rows, given: Callable[[Array], Known], at: Array
) -> tuple[Array, Array]:
    value, gradient = jax.value_and_grad(lambda x: model.on_row(variable, given(x), row).sum())(at)
    return value, gradient


class BlockGaussian(Gaussian):
    """Independent blocks, each with a mean `[size]` and a covariance `root @ root.T`."""

    mean: Array
    root: Array
    blocks: Blocks = eqx.field(static=True)

    def block(self, index: Numbers | int) -> tuple[Array, Array]:
        """Return one block's mean and root."""
        return self.mean[index], self.root[index]

    def marginals(self) -> tuple[Array, Array]:
        """Return each coordinate's mean and sd."""
        return self.blocks.join(self.mean), self.blocks.join(jnp.linalg.norm(self.root, axis=-1))

    def with_block(self, index: Numbers | int, mean: Array, root: Array) -> "BlockGaussian":
        """Replace one block."""
        if self.blocks.count == 1:
            return BlockGaussian(mean[None], root[None], self.blocks)
        new = self.mean.at[index].set(mean), self.root.at[index].set(root)
        return BlockGaussian(*new, self.blocks)

    def draw(self, key: Key, scale: Array | float = 1.0) -> Array:
        """Return one vector. `scale` may also be a column `[count, 1]`."""
        return self.blocks.join(self.mean + scale * transform(self.root, self._noise(key)))

    def _noise(self, key: Key) -> Array:
        """Return the standardised draw `[count, size]` of a key."""
        return random.normal(key, self.mean.shape)

    def _noise_of(self, key: Key, block: Numbers | int) -> Array:
        """Return one block of that."""
        return random.normal_at(key, block * self.blocks.size + jnp.arange(self.blocks.size))

    def _noise_along(self, key: Key, block: Numbers, direction: Array) -> Array:
        """Draw the noise `[rows]` of each row's block along the one direction that is read."""
        sd: Array = jnp.linalg.norm(direction, axis=-1)
        return sd * random.normal_at(key, block)

    def dense(self) -> tuple[Array, Array]:
        """Return the mean `[dim]` and a matrix `root`; the covariance is `root @ root.T`."""
        count, size = self.mean.shape
        columns = jnp.einsum("bij,bc->cjbi", self.root, jnp.eye(count)).reshape(-1, count, size)
        return self.blocks.join(self.mean), jax.vmap(self.blocks.join)(columns).T

    def scorer(self, model: Model, key: Key, scale: Array | float) -> Score:
        """Value a round's rows under one draw, of no more numbers than they depend on."""
        blocks = self.blocks
        everything = super().scorer(model, key, scale)
        variable = structure(model).value_predictor
        single = variable is not None and math.prod(model.graph.shapes[variable]) == 1
        # Without features or positions, a round reads each arm's block along one direction only.
        inputs = model.inputs.row
        one_way = min(blocks.count, blocks.size) > 1 and inputs.features is inputs.position is None

        def through_predictors(rows: Rows) -> Array:
            assert variable is not None
            mean, direction = self.directions(model, variable, rows)
            if one_way:
                noise = self._noise_along(key, rows.arm, direction)
            elif blocks.count == 1:
                noise = direction @ self._noise(key)[0]
            else:
                own = jax.vmap(functools.partial(self._noise_of, key))(rows.arm)
                noise = (direction * own).sum(-1)
            drawn = (mean + scale * noise).reshape(-1, *model.graph.shapes[variable])
            return jax.vmap(lambda x, row: model.row_value({variable: x}, row))(drawn, rows)

        def value(row: Rows) -> Array:
            mean, root = self.block(row.arm)
            drawn = mean + scale * transform(root, self._noise_of(key, row.arm))
            return model.row_value(blocks.given(drawn), row)

        def score(rows: Rows) -> Array:
            # The directions serve all the draws of a propensity, which then cost no matrix each.
            # One row may be a point of a convex set, whose proof reads the model as it is written.
            most = _FEW_ROWS if blocks.count == 1 else blocks.count
            saves = blocks.size > FUSED and 1 < len(rows.arm) <= most
            if single and (one_way or saves):
                return through_predictors(rows)
            few = model.real and len(rows.arm) < blocks.count
            return jax.vmap(value)(rows) if few else everything(rows)

        return score

    def directions(self, model: Model, variable: int, rows: Rows) -> tuple[Array, Array]:
        """Return each row's mean of one number, and its slope in the noise of the row's block."""
        mean, slope = jax.vmap(functools.partial(self._linearised, model, variable))(rows)
        if self.blocks.count == 1:
            return mean, slope @ self.root[0]
        if self.blocks.size <= FUSED:
            return mean, jax.vmap(jnp.matmul)(slope, self.root[rows.arm])

        # Looking up the roots of all the rows at once would copy them.
        def one_by_one() -> Array:
            found: Array = jax.lax.map(lambda x: x[0] @ self.root[x[1]], (slope, rows.arm))
            return found

        if 4 * len(slope) < self.blocks.count:
            return mean, one_by_one()
        by_block = jnp.zeros_like(self.mean).at[rows.arm].set(slope)
        differ = (by_block[rows.arm] != slope).any()  # as two rows of one arm may
        return mean, jax.lax.cond(
            max_over_runs(differ), one_by_one, lambda: project(by_block, self.root)[rows.arm]
        )

    def moments(self, model: Model, variable: int, rows: Rows) -> tuple[Array, Array]:
        """Return each row's mean and sd of one number in the graph, linearised at the mean."""
        mean, direction = self.directions(model, variable, rows)
        return mean, jnp.linalg.norm(direction, axis=-1)

    def _linearised(self, model: Model, variable: int, row: Rows) -> tuple[Array, Array]:
        index = self.blocks.of(row)

        def constrained(block: Array) -> Known:
            return model.given(model.constrain(self.blocks.join(self.mean.at[index].set(block))))

        given = self.blocks.given if model.real else constrained
        return _linearise(model, variable, row, given, self.mean[index])


class FactorGaussian(Gaussian):
    """A mean `[dim]` and the covariance `diag(sd**2) + factor @ factor.T`."""

    mean: Array
    sd: Array
    factor: Array

    @classmethod
    def diagonal(cls, mean: Array, sd: Array) -> "FactorGaussian":
        """Make one with independent coordinates."""
        return cls(mean, sd, jnp.zeros((mean.size, 0)))

    def marginals(self) -> tuple[Array, Array]:
        """Return each coordinate's mean and sd."""
        return self.mean, jnp.sqrt(self.sd**2 + (self.factor**2).sum(-1))

    def _draw_at(self, key: Key, index: Array | slice, scale: Array | float) -> Array:
        size, rank = self.factor.shape
        own = random.normal_at(key, jnp.arange(size) if isinstance(index, slice) else index)
        deviation = self.sd[index] * own
        if rank:
            deviation += self.factor[index] @ random.normal_at(key, size + jnp.arange(rank))
        return self.mean[index] + scale * deviation

    def draw(self, key: Key, scale: Array | float = 1.0) -> Array:
        """Return one vector, with the standard deviations multiplied by `scale`."""
        return self._draw_at(key, slice(None), scale)

    def dense(self) -> tuple[Array, Array]:
        """Return the mean `[dim]` and a matrix `root`; the covariance is `root @ root.T`."""
        return self.mean, compress(jnp.concatenate([jnp.diag(self.sd), self.factor.T])).T

    def scorer(self, model: Model, key: Key, scale: Array | float) -> Score:
        """Value rows under `draw(key, scale)`, drawing only what they touch if that is little."""
        active = structure(model).active
        everything = super().scorer(model, key, scale)

        def value(row: Rows) -> Array:
            return model.row_value(
                active.given(self._draw_at(key, active.positions(row), scale)), row
            )

        def score(rows: Rows) -> Array:
            few = model.real and active.saves_work(len(rows.arm))
            return jax.vmap(value)(rows) if few else everything(rows)

        return score

    def moments(self, model: Model, variable: int, rows: Rows) -> tuple[Array, Array]:
        """Return each row's mean and sd of one number in the graph, linearised at the mean."""
        return jax.vmap(functools.partial(self._moments_of_row, model, variable))(rows)

    def _moments_of_row(self, model: Model, variable: int, row: Rows) -> tuple[Array, Array]:
        active = structure(model).active
        index: Array | slice = slice(None)
        if model.real and active.saves_work(1):
            index = active.positions(row)
            value, gradient = _linearise(model, variable, row, active.given, self.mean[index])
            squares = gradient * merged(index, gradient)
        else:
            value, gradient = _linearise(
                model, variable, row, lambda z: model.given(model.constrain(z)), self.mean
            )
            squares = gradient**2
        shared = gradient @ self.factor[index]
        return value, jnp.sqrt((squares * self.sd[index] ** 2).sum() + (shared**2).sum())


def merged(index: Array, x: Array) -> Array:
    """Give each entry of a sparse vector the sum of all entries at its position."""
    if index.size <= 64:
        return jnp.where(index[:, None] == index, x, 0.0).sum(-1)
    group = jnp.searchsorted(jnp.sort(index), index)
    return jnp.zeros_like(x).at[group].add(x)[group]


def gaussian_prior(model: Model, blocks: Blocks, others: Latents) -> BlockGaussian:
    """Return the prior of latents proved to be jointly Gaussian, given the `others`."""
    wanted = {name: model.outputs.sites[name].residual for name in blocks.shapes}

    def residual(point: Array) -> Array:
        latents = unpack(blocks.join(point), blocks.shapes) | others
        return blocks.split(pack(model.graph.run(wanted, model.given(latents)), blocks.shapes))

    # The residual is affine and N(0, I), so its slope is an inverse root of the covariance.
    zero = jnp.zeros((blocks.count, blocks.size))
    # In a scan, a Normal's mean may read the other elements of its own latent.
    arguments = [v for name in blocks.shapes for v in model.outputs.sites[name].params.values()]
    fixed = not any(model.labels[variable].sites for variable in arguments)
    if fixed and structure(model).independent_normal:  # so the slope is diagonal
        at_zero, slope = jax.jvp(residual, (zero,), (zero + 1,))
        return BlockGaussian(-at_zero / slope, jax.vmap(jnp.diag)(1 / slope), blocks)
    root = jnp.linalg.inv(jax.jacfwd(lambda u: residual(zero + u))(zero[0]))
    return BlockGaussian(-transform(root, residual(zero)), root, blocks)


class _HoldsGaussian(Protocol):
    """A state with a Gaussian posterior."""

    @property
    def gaussian(self) -> Gaussian: ...


GaussianT = TypeVar("GaussianT", bound=_HoldsGaussian, default=Any)


class GaussianInference(Inference[GaussianT]):
    """A method whose state holds a `Gaussian` in the field `gaussian`."""

    def sample(self, model: Model, state: GaussianT, key: Key) -> Latents:
        """Return one posterior draw."""
        return model.constrain(state.gaussian.draw(key))

    def examine(self, model: Model, state: GaussianT, key: Key, count: int) -> Draws:
        """Return draws with their log density."""
        mean, root = state.gaussian.dense()
        noise = random.normal(key, (1, count, model.dim))
        return Draws(mean + noise @ root.T, -(noise**2).sum(-1) / 2)

    def moments(self, model: Model, state: GaussianT) -> tuple[Array, Array]:
        """Return the Gaussian's own moments."""
        return state.gaussian.dense()

    def scorer(self, model: Model, state: GaussianT, key: Key, scale: Array | None) -> Score:
        """Draw once, with the standard deviations multiplied by `scale`."""
        return state.gaussian.scorer(model, key, 1.0 if scale is None else scale)

    def predictor(self, model: Model, state: GaussianT, rows: Rows) -> tuple[Array, Array]:
        """Return the mean and sd of each row's linear predictor.

        Where none is proved, these are the moments of the value, linearised at the mean.
        """
        variable = structure(model).value_predictor
        variable = model.outputs.value if variable is None else variable
        mean, sd = state.gaussian.moments(model, variable, rows)
        if variable == model.outputs.value:
            mean = jax.vmap(model.finite_or_nan)(mean, rows)
        return mean, sd

    def mean_value(self, model: Model, state: GaussianT, rows: Rows, key: Key) -> Array:
        """Return the posterior mean of each row's value, by quadrature where that applies."""
        variable = structure(model).value_predictor
        if variable is None:
            return super().mean_value(model, state, rows, key)
        mean, sd = self.predictor(model, state, rows)
        if variable == model.outputs.value:
            return mean
        if model.labels[model.outputs.value].link == "exp":
            return jax.vmap(model.finite_or_nan)(jnp.exp(mean + sd**2 / 2), rows)
        nodes, weights = np.polynomial.hermite_e.hermegauss(32)
        return jnp.average(jax.nn.sigmoid(mean[:, None] + sd[:, None] * nodes), 1, weights)

    def value_quantile(
        self, model: Model, state: GaussianT, rows: Rows, level: Array, key: Key
    ) -> Array:
        """Return the posterior quantile of each row's value, exactly where that is possible."""
        variable = structure(model).value_predictor
        if variable is None:
            return super().value_quantile(model, state, rows, level, key)
        mean, sd = self.predictor(model, state, rows)
        upper = (mean + sd * ndtri(level)).reshape(-1, *model.graph.shapes[variable])
        return jax.vmap(lambda x, row: model.row_value({variable: x}, row))(upper, rows)
