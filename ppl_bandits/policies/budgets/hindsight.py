"""What a quantity of the model, such as a cost, turned out to be once a row's reward is known.

A coupon that is paid on a sale has the expected cost `coupon * rate`, and turns out to cost
`coupon * sale`. The general form is the quantity under a posterior draw, plus its slope in each
observed site's mean times the amount by which the reward missed that mean. Where the quantity is
linear in those means, the draw drops out, and so a wrong prior or a world that drifts does no harm.
"""

import contextlib
import functools
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from ppl_bandits.families.table import facts_of
from ppl_bandits.modeling.derived.forwards import Forwards, Params, forward_graph
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.read import as_read
from ppl_bandits.modeling.reading import sites
from ppl_bandits.modeling.reading.means import expectation
from ppl_bandits.modeling.reading.signature import Message
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Rows
from ppl_bandits.types import Columns, Key

_COINS = dist.BernoulliProbs, dist.BernoulliLogits


class Misses(Forwards):
    """Knows the mean of each observed site, and by how much a reward misses it."""

    wanted: tuple[tuple[str, tuple[int, int]], ...] = eqx.field(static=True)
    """Each site that has a mean, with the variables of that and of the miss."""

    @classmethod
    def _traced(cls, model: Model) -> Self:
        caller, _, _ = as_read(model)

        def run(
            latents: Latents, params: Params, row: Rows, reward: Columns, key: Key
        ) -> dict[str, tuple[Array, Array]]:
            records = caller(row, reward, functools.partial(sites.supplied, latents), key, params)
            return {name: _mean_and_miss(model, records, name) for name in _with_means(model)}

        if not model.unknowns.per_row:  # their sites have no distribution given the other latents
            # A model that can be fitted need not run forwards.
            with contextlib.suppress(Exception):
                graph = forward_graph(model, run)
                return cls(model, graph, graph.arrays, tuple(graph.outputs.items()))
        return cls(model, model.graph, {}, ())


def _with_means(model: Model) -> list[str]:
    """Return the observed sites whose values are draws from their distributions."""
    forms = {name: model.forms[name] for name in model.observed}
    return [n for n, x in forms.items() if not x.is_factor and "Censored" not in x.family.__name__]


def _mean_and_miss(model: Model, records: dict[str, Message], name: str) -> tuple[Array, Array]:
    site = records[name]
    base = sites.unwrapped(site["fn"])
    if facts_of(type(base)).categorical:
        mean = base.probs
        miss = jax.nn.one_hot(site["value"], mean.shape[-1]) - mean
        events = 1
    else:
        mean = expectation(site["fn"]).value
        miss = site["value"] - mean
        events = base.event_dim
    if (weight := sites.terms(site, site["value"]).weight) is not None:
        # A site behind a hurdle is seen only in some rows, each of which stands for the others too.
        hurdles = [records[coin] for coin in _hurdles(model, name)]
        log_chance = sum(coin["fn"].log_prob(coin["value"]).sum() for coin in hurdles)
        seen = weight.reshape(weight.shape + (1,) * events) > 0
        miss = jnp.where(seen, miss * jnp.exp(-log_chance), 0.0)
    return jnp.broadcast_to(mean, miss.shape).astype(float).ravel(), miss.astype(float).ravel()


def _hurdles(model: Model, name: str) -> list[str]:
    """Return the coins whose outcome decides whether a site is seen."""
    graph = model.graph
    terms = model.outputs.sites
    rewards = jax.tree.leaves(model.inputs.reward)
    deciding = [variable for variable in rewards if graph.depends(terms[name].weight, variable)]
    coins = [n for n in model.observed if n != name and model.forms[n].family in _COINS]
    return [coin for coin in coins if graph.depends(terms[coin].value, deciding)]


class Hindsight(eqx.Module):
    """A quantity that a model expects of each row, and the observed sites that bear on it."""

    measure: Model = eqx.field(static=True)
    """A model whose value is the quantity."""
    misses: Misses | None

    @classmethod
    def of(cls, model: Model, measure: Model) -> "Hindsight":
        """Trace what is needed; not under a trace."""
        read = latents_behind(measure)
        if not read:
            return cls(measure, None)
        misses = Misses.of(model)
        wanted = tuple(entry for entry in misses.wanted if model.reads(entry[0]) & read)
        found = cls(measure, Misses(model, misses.graph, misses.arrays, wanted))
        return found if wanted and found._has_slopes(model) else cls(measure, None)

    def _has_slopes(self, model: Model) -> bool:
        _, row, reward = as_read(model)
        latents = {name: jax.ShapeDtypeStruct(shape, float) for name, shape in model.shapes.items()}
        try:
            jax.eval_shape(self.of_row, latents, *take((row, reward), 0))
        except (NotImplementedError, ValueError):  # as for a loop that JAX cannot run backwards
            return False
        return True

    def of_row(self, latents: Latents, row: Rows, reward: Columns) -> Array:
        """Return what one row's quantity came to, as judged from one posterior draw."""

        def quantity(latents: Latents) -> Array:
            return self.measure.row_value(self.measure.given(latents), row)

        if (misses := self.misses) is None:
            return quantity(latents)

        def means(latents: Latents) -> tuple[Array, Array]:
            wanted = [variables for _, variables in misses.wanted]
            no_key = random.key_from_seed(0)
            found = misses.run(wanted, latents, row, misses.model.cast(reward), no_key)
            mean, miss = map(jnp.concatenate, zip(*found, strict=True))
            return mean, miss

        latents = {name: jnp.asarray(x, float) for name, x in latents.items()}
        expected, gradient = jax.value_and_grad(quantity)(latents)
        jacobian, miss = jax.jacrev(means, has_aux=True)(latents)
        of_means = jnp.hstack([x.reshape(len(miss), -1) for x in jax.tree.leaves(jacobian)])
        of_quantity = jnp.concatenate([x.ravel() for x in jax.tree.leaves(gradient)])
        change = _slopes(of_means, of_quantity) @ miss
        return jnp.where(jnp.isfinite(change), expected + change, expected)


def _slopes(of_means: Array, of_quantity: Array) -> Array:
    """Return the combination of the means' gradients that is nearest to the quantity's."""
    size = jnp.abs(of_means).max(-1)
    size = jnp.where(size > 0, size, 1.0)
    scaled = of_means / size[:, None]  # since a rate and an amount differ by many digits
    gram = scaled @ scaled.T
    # The chances of a site's classes add up to 1, so the matrix may be singular.
    gram += 1e-10 * jnp.eye(len(gram))
    along = scaled @ of_quantity
    return jnp.asarray(along / gram[0] if len(gram) == 1 else jnp.linalg.solve(gram, along)) / size


def latents_behind(measure: Model) -> frozenset[str]:
    """Return the latents that a model's value depends on."""
    value: int = measure.outputs.value
    return measure.labels[value].sites
