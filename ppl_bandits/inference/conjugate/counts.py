"""Beta, Gamma and Dirichlet posteriors, which only add up counts."""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import digamma, polygamma

from ppl_bandits.families.priors import CountPrior, ScalarPrior
from ppl_bandits.families.record import Pair
from ppl_bandits.families.statistics import exposed
from ppl_bandits.inference.base import OVERFLOW, Checks, Draws, Inference
from ppl_bandits.inference.nesting import carried
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.proofs.ownership import owned_by
from ppl_bandits.modeling.proofs.structure import structure
from ppl_bandits.modeling.reading.program import pack, packed_size, unpack
from ppl_bandits.numerics.batching import add_at
from ppl_bandits.numerics.gamma import log_gamma_at
from ppl_bandits.rounds import Batch, Problems, Rows, Score
from ppl_bandits.types import Key

State = tuple[Array, Array]
"""What the data has added to the two parameters of each element of the packed latents."""


class ExactCounts(Inference[State]):
    """The exact posterior of a model whose rewards each take one element of a latent."""

    _name: ClassVar[str] = "Conjugate"
    _checks: ClassVar[Checks] = Checks.NONE

    def init(self, model: Model, plan: Plan, key: Key) -> State:
        """Return empty counts."""
        return no_counts(model)

    def update(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Key
    ) -> tuple[State, Problems]:
        """Add each row's counts to the element that it observed."""
        return added(model, state, batch, fade)

    def sample(self, model: Model, state: State, key: Key) -> Latents:
        """Return one posterior draw."""
        return draw(model, parameters(model, state), key)

    def grown(
        self, model: Model, plan: Plan, old: Model, state: State, key: Key
    ) -> tuple[State, Problems]:
        """Keep the old counts, and start the new elements at 0."""
        return carried_over(model, old, state), {}

    def forget(self, model: Model, plan: Plan, state: State, arms: Array, key: Key) -> State:
        """Clear the arms' counts."""
        kept = ~owned_by(model, arms, model.shapes)
        return kept * state[0], kept * state[1]

    def examine(self, model: Model, state: State, key: Key, count: int) -> Draws:
        """Return draws made on the log scale, where a tiny parameter does not round to 0."""
        a, b, offset, is_ratio = _unconstrained(model, state)
        index = jnp.arange(2 * count * model.dim).reshape(2, 1, count, -1)
        above, below = log_gamma_at(
            key, index, jnp.broadcast_to(jnp.stack([a, b])[:, None, None], index.shape)
        )
        return Draws(offset + above - is_ratio * below)

    def moments(self, model: Model, state: State) -> tuple[Array, Array]:
        """Return the moments of the logarithms of Gamma variables."""
        a, b, offset, is_ratio = _unconstrained(model, state)
        variance = polygamma(1, a) + is_ratio * polygamma(1, b)
        return offset + digamma(a) - is_ratio * digamma(b), jnp.diag(jnp.sqrt(variance))

    def scorer(self, model: Model, state: State, key: Key, scale: Array | None) -> Score:
        """Draw once, with the parameters divided by `scale**2`."""
        active = structure(model).active
        prior = _only_prior(model)
        first, second = (x if scale is None else x / scale**2 for x in parameters(model, state))

        def score(rows: Rows) -> Array:
            if prior is None or not active.saves_work(len(rows.arm)):
                return model.value(draw(model, (first, second), key), rows)
            index = jax.vmap(active.positions)(rows)
            touched = prior.draw_at(key, index, first[index], second[index])
            return jax.vmap(lambda x, row: model.row_value(active.given(x), row))(touched, rows)

        return score

    def mean_value(self, model: Model, state: State, rows: Rows, key: Key) -> Array:
        """Return the posterior mean of each row's value, exactly where the value is affine."""
        if not model.labels[model.outputs.value].affine:
            return super().mean_value(model, state, rows, key)
        first, second = (unpack(x, model.shapes) for x in parameters(model, state))
        means = {n: prior_of(model, n).mean(first[n], second[n]) for n in model.shapes}
        return model.value(means, rows)

    def value_quantile(
        self, model: Model, state: State, rows: Rows, level: Array, key: Key
    ) -> Array:
        """Return the posterior quantile of each row's value, exactly where it is a latent."""
        prior = _only_prior(model)
        if prior is None or not model.labels[model.outputs.value].copy:
            return super().value_quantile(model, state, rows, level, key)
        a, b = (model.value(unpack(x, model.shapes), rows) for x in parameters(model, state))
        return prior.quantile(a, b, level)


def prior_of(model: Model, latent: str) -> CountPrior:
    """Return the formulas for a latent that is proved to have such a prior."""
    prior = model.forms[latent].facts.counts
    assert prior is not None
    return prior


def no_counts(model: Model) -> State:
    """Return the state of no rows."""
    size = packed_size(model.shapes)
    return jnp.zeros(size), jnp.zeros(size)


def added(model: Model, state: State, batch: Batch, fade: Array | None) -> tuple[State, Problems]:
    """Fade the counts, and add those of `batch`."""
    first, second = state if fade is None else (fade * state[0], fade * state[1])
    problems: Problems = {}
    for name in model.observed:
        site = model.outputs.sites[name]
        pair = model.forms[name].facts.counted
        assert pair is not None
        index, to_first, to_second = jax.vmap(functools.partial(_counts, model, name, pair))(batch)
        # No check of the rewards covers a weight or an exposure that the model computes.
        if site.weight is not None or not model.labels[site.params[pair.argument]].copy:
            usable = (to_first >= 0) & (to_second >= 0) & jnp.isfinite(to_first + to_second)
            problems[OVERFLOW] = problems.get(OVERFLOW, False) | ~usable.all()
            to_first = jnp.where(usable, to_first, 0.0)
            to_second = jnp.where(usable, to_second, 0.0)
        first = add_at(first, index, to_first)
        second = add_at(second, index, to_second)
    return (first, second), problems


def carried_over(model: Model, old: Model, state: State) -> State:
    """Put the counts of `old` among those of `model`, which has more arms."""
    empty = no_counts(model)[0]
    kept = carried(old.shapes, model.shapes)
    return empty.at[kept].set(state[0]), empty.at[kept].set(state[1])


def parameters(model: Model, state: State, others: Latents | None = None) -> State:
    """Return the posterior's two parameters for each element of the packed latents.

    `others` are any latents outside `model` that the priors read.
    """
    first, second = _prior(model, others or {})
    return first + state[0], second + state[1]


def log_marginal(model: Model, state: State, others: Latents) -> Array:
    """Return the log likelihood of the counts with the latents integrated out, up to a constant."""
    total = jnp.zeros(())
    first, second = (unpack(x, model.shapes) for x in _prior(model, others))
    to_first, to_second = (unpack(x, model.shapes) for x in state)
    for name, a in first.items():
        b = second[name]
        total += prior_of(model, name).log_marginal(a, b, to_first[name], to_second[name])
        total += jnp.where((a > 0) & (b > 0), 0.0, jnp.nan).sum()
    return total


def _prior(model: Model, others: Latents) -> State:
    def prior(which: int) -> Array:
        wanted = {
            name: model.outputs.sites[name].params[prior_of(model, name).arguments[which]]
            for name in model.shapes
        }
        return pack(model.graph.run(wanted, model.given(others)), model.shapes)

    return prior(0), prior(1)


def _unconstrained(model: Model, state: State) -> tuple[Array, ...]:
    """Return each field of the latents' `LogGammas`, packed."""
    first, second = (unpack(x, model.shapes) for x in parameters(model, state))
    parts = {n: prior_of(model, n).unconstrained(first[n], second[n]) for n in model.shapes}
    return tuple(pack({n: x[i] for n, x in parts.items()}, model.free_shapes) for i in range(4))


def _only_prior(model: Model) -> ScalarPrior | None:
    """Return the prior of every latent, if they have one and its elements are independent."""
    prior, *others = {prior_of(model, name) for name in model.shapes}
    return prior if isinstance(prior, ScalarPrior) and not others else None


def _numbered(model: Model) -> Latents:
    size = packed_size(model.shapes)
    return unpack(jnp.arange(size, dtype=float), model.shapes)


def draw(model: Model, posterior: State, key: Key) -> Latents:
    """Draw every latent, given its `parameters`."""
    first, second = (unpack(x, model.shapes) for x in posterior)
    return {
        name: prior_of(model, name).draw_at(key, index.astype(int), first[name], second[name])
        for name, index in _numbered(model).items()
    }


def _counts(model: Model, name: str, pair: Pair, row: Batch) -> tuple[Array, Array, Array]:
    """Return the elements that one row observed at a site, and what it adds to each."""
    assert pair.adds is not None
    site = model.outputs.sites[name]
    argument = pair.argument
    numbered = _numbered(model)
    wanted = site.params, site.value, site.weight
    params, y, weight = model.on_row(wanted, model.given(numbered), row.rows, row.reward)
    index = params[argument]
    if model.labels[site.params[argument]].copy:
        first, second = pair.adds(y, params | {argument: jnp.ones(())})
    else:  # it is an element times a known number
        ones = model.given(jax.tree.map(jnp.ones_like, numbered))
        exposure = model.on_row(site.params[argument], ones, row.rows, row.reward)
        index = jnp.rint(jnp.nan_to_num(index / exposure))
        first, second = pair.adds(y, params | {argument: exposure})
        first = exposed(first, exposure)  # no event can occur at a rate of 0
    index = index.astype(int)
    if model.forms[name].facts.categorical:  # the reward says which element it adds to
        y = jnp.broadcast_to(y, index.shape[:-1])
        index = jnp.take_along_axis(index, y[..., None], -1)[..., 0]
    weight = row.weight * (1.0 if weight is None else weight) * jnp.ones(index.shape)
    first, second = (jnp.where(weight != 0, weight * x, 0.0) for x in (first, second))
    return index, first, second
