"""The density of a reduced part's sampled latents, and exact draws of the others given them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.inference.conjugate import counts
from ppl_bandits.inference.laplace.predictor import at_many_points
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.proofs.blocks import Blocks
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.proofs.ownership import owners_along
from ppl_bandits.modeling.reading.program import unpack
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import rarely
from ppl_bandits.numerics.newton import transform
from ppl_bandits.numerics.square_root import quick_inverse_root
from ppl_bandits.types import Key

_ONE_AT_A_TIME = 2**12  # numbers in a draw's matrices; above it, many draws are made in turn


def _simplex(size: int) -> Array:
    """Return `size + 1` points with a mean of 0 and a covariance of the identity."""
    corners = np.eye(size + 1, size) - 1 / (size + 1 + np.sqrt(size + 1))
    corners[-1] = -1 / np.sqrt(size + 1)
    return jnp.asarray(np.sqrt(size + 1) * corners)


@jax.custom_jvp
def _only_its_slope(x: Array) -> Array:
    """Return 0, with the derivative of `x`. Where none is taken, `x` is never computed."""
    return jnp.zeros_like(x)


_only_its_slope.defjvp(lambda x, tangent: (jnp.zeros_like(x[0]), tangent[0]))


def size_of_a_draw(model: Model) -> int:
    """Return about how many numbers it takes to weigh or to complete one draw."""
    reduction = reduction_of(model)
    tangents = reduction.gaussian.size if reduction.gaussian else 1
    cells = sum(x.numbers // x.shape[-1] for x in reduction.summaries.values())
    return int(8 * tangents * (model.dim + cells))


class Collapsed:
    """A reduced part with its evidence. `z` holds the sampled latents, unconstrained."""

    def __init__(self, model: Model, evidence: Evidence) -> None:
        self._model = model
        self._evidence = evidence
        self._reduction = reduction_of(model)
        self._likelihoods = [
            summary.likelihood(evidence.tables[site])
            for site, summary in self._reduction.summaries.items()
        ]

    def log_posterior(self, z: Array) -> Array:
        """Return the log density, up to a constant. It can be differentiated once."""
        sampled = self._reduction.sampled
        history = self._evidence.history
        rest = sampled.log_prior(z) if history is None else history.log_posterior(sampled, z)
        return rest + self.summarised(z)

    def at_many_points(self, z: Array) -> Array:
        """Return `log_posterior`, in the form that is quickest when mapped over many `z`."""
        sampled = self._reduction.sampled
        history = self._evidence.history
        if history is None:
            return self.log_posterior(z)
        rows = history.differentiable_total(at_many_points(self._model, sampled), z)
        return sampled.log_prior(z) + rows + self.summarised(z)

    def terms(self, z: Array) -> tuple[Array, Array, Array]:
        """Return the log prior, and the log likelihoods of the history and of the summaries."""
        sampled = self._reduction.sampled
        history = self._evidence.history
        rows = jnp.zeros(()) if history is None else history.log_likelihood(sampled, z)
        return sampled.log_prior(z), rows, self.summarised(z)

    def height(self, z: Array) -> Array:
        """Return `log_posterior` without the work for its gradient."""
        return sum(self.terms(z), jnp.zeros(()))

    def summarised(self, z: Array) -> Array:
        """Return the log likelihood of all but the history, without the collapsed latents."""
        counted = self._reduction.counted
        gaussian = self._reduction.gaussian
        latents = self._reduction.sampled.constrain(z)
        total = jnp.zeros(())
        if counted and self._evidence.counts:
            total += counts.log_marginal(counted, self._evidence.counts, latents)
        if gaussian is None:
            return total + self._tabled(latents)
        joint = self._joint(gaussian, latents)
        mean, root = jax.lax.stop_gradient(self.conditional(jax.lax.stop_gradient(latents)))
        value = jax.lax.stop_gradient(joint(mean)) + jnp.log(jnp.diagonal(root, 0, -2, -1)).sum()
        # The marginal's gradient is the mean of the joint's under the conditional. The joint is
        # quadratic, so a few points give that exactly, and no factorisation is differentiated.
        points = mean + transform(root, _simplex(gaussian.size)[:, None])
        return total + value + _only_its_slope(jax.vmap(joint)(points).mean())

    def _tabled(self, latents: Latents) -> Array:
        return sum((likelihood(latents) for likelihood in self._likelihoods), jnp.zeros(()))

    def _joint(self, blocks: Blocks, others: Latents) -> Callable[[Array], Array]:
        def joint(weights: Array) -> Array:
            latents = others | unpack(blocks.join(weights), blocks.shapes)
            return self._model.log_density(blocks.shapes, latents) + self._tabled(latents)

        return joint

    def conditional(self, others: Latents) -> tuple[Array, Array]:
        """Return each block's mean and root for the Gaussian latents, given the others."""
        blocks = self._reduction.gaussian
        assert blocks is not None
        zero = jnp.zeros((blocks.count, blocks.size))
        slope = jax.grad(self._joint(blocks, others))
        # The log density is quadratic. Blocks do not interact, so one tangent serves all of them.
        at_zero, bend = jax.vmap(
            lambda unit: jax.jvp(slope, (zero,), (zero + unit,)), out_axes=(None, -1)
        )(jnp.eye(blocks.size))
        root = quick_inverse_root(-bend)
        return transform(root, transform(root.mT, at_zero)), root

    def completed(self, z: Array, key: Key) -> Latents:
        """Return all the latents, with fresh draws of those that are known exactly given `z`."""
        counted = self._reduction.counted
        gaussian = self._reduction.gaussian
        key_untouched, key_counts, key_weights = random.split(key, 3)
        latents = self._reduction.sampled.constrain(z)
        latents |= self._untouched(latents, key_untouched)
        if gaussian:
            solve = self.conditional
            if gaussian.count * gaussian.size**2 > _ONE_AT_A_TIME:
                solve = jax.custom_batching.sequential_vmap(solve)
            mean, root = solve(latents)
            weights = mean + transform(root, random.normal(key_weights, mean.shape))
            latents |= unpack(gaussian.join(weights), gaussian.shapes)
        if counted and self._evidence.counts:
            posterior = counts.parameters(counted, self._evidence.counts, latents)
            latents |= counts.draw(counted, posterior, key_counts)
        return latents

    def _untouched(self, latents: Latents, key: Key) -> Latents:
        """Draw from the prior for each arm with no rows, whose tails no pool would hold."""
        model = self._model
        axes = self._reduction.untouched
        played = self._evidence.played
        if played is None:
            return {}

        def redrawn() -> Latents:
            found = {}
            for (name, axis), own in zip(axes.items(), random.split(key, len(axes)), strict=True):
                params = model.graph.run(model.outputs.sites[name].params, model.given(latents))
                fresh = model.forms[name].family(**params, validate_args=False).sample(own)
                found[name] = jnp.where(
                    played[owners_along(fresh.shape, axis)], latents[name], fresh
                )
            return found

        return rarely(~played.all(), redrawn, {name: latents[name] for name in axes})
