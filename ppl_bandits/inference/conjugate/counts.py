"""Beta, Gamma and Dirichlet posteriors, which only add up counts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import digamma, polygamma

from ppl_bandits.inference.base import Draws, Inference
from ppl_bandits.inference.growth import carried
from ppl_bandits.inference.plan import Plan
from ppl_bandits.modeling.conjugacy import PAIRS
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.ownership import owned_by
from ppl_bandits.modeling.program import pack, unpack
from ppl_bandits.modeling.structure import structure
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import add_at
from ppl_bandits.numerics.gamma import beta_at, dirichlet_at, gamma_at, log_gamma_at
from ppl_bandits.numerics.roots import beta_quantile, gamma_quantile
from ppl_bandits.rounds import Batch, Problems, Rows, Score

_ARGUMENTS: dict[type, tuple[str, str]] = {
    dist.Beta: ("concentration1", "concentration0"),
    dist.Gamma: ("concentration", "rate"),
    dist.Dirichlet: ("concentration", "concentration"),  # the second is never read
}

State = tuple[Array, Array]
"""What the data has added to the two parameters of each element of the packed latents."""


class ExactCounts(Inference):
    """The exact posterior of a model whose rewards each take one element of a latent."""

    @property
    def name(self) -> str:
        """What results call this method."""
        return "Conjugate"

    def init(self, model: Model, plan: Plan, key: Array) -> State:
        """Return empty counts."""
        size = structure(model).cut.total
        return jnp.zeros(size), jnp.zeros(size)

    def update(
        self, model: Model, state: State, batch: Batch, fade: Array | None, key: Array
    ) -> tuple[State, Problems]:
        """Add each row's counts to the element that it observed."""
        first, second = state if fade is None else (fade * state[0], fade * state[1])
        for name in model.observed:
            index, *amounts = jax.vmap(functools.partial(_counts, model, name))(batch)
            first, second = add_at(first, index, amounts[0]), add_at(second, index, amounts[1])
        return (first, second), {}

    def sample(self, model: Model, state: State, key: Array) -> Latents:
        """Return one posterior draw."""
        return _draw(model, parameters(model, state), key)

    def grown(
        self, model: Model, plan: Plan, old: Model, state: State, key: Array
    ) -> tuple[State, Problems]:
        """Keep the old counts, and start the new elements at 0."""
        empty, kept = self.init(model, plan, key)[0], carried(old.shapes, model.shapes)
        return (empty.at[kept].set(state[0]), empty.at[kept].set(state[1])), {}

    def forget(self, model: Model, plan: Plan, state: State, arms: Array, key: Array) -> State:
        """Clear the arms' counts."""
        kept = ~owned_by(model, arms, model.shapes)
        return kept * state[0], kept * state[1]

    def examine(self, model: Model, state: State, key: Array, count: int) -> Draws:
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

    def scorer(self, model: Model, state: State, key: Array, scale: Array | None) -> Score:
        """Draw once, with the parameters divided by `scale**2`."""
        cut, family = structure(model).cut, _only_family(model)
        first, second = (x if scale is None else x / scale**2 for x in parameters(model, state))

        def score(rows: Rows) -> Array:
            if family is None or not cut.saves_work(len(rows.arm)):
                return model.value(_draw(model, (first, second), key), rows)
            index = jax.vmap(cut.positions)(rows)
            touched = _draw_at(family, key, index, first[index], second[index])
            return jax.vmap(lambda x, row: model.row_value(cut.given(x), row))(touched, rows)

        return score

    def mean_value(self, model: Model, state: State, rows: Rows, key: Array) -> Array:
        """Return the posterior mean of each row's value, exactly where the value is affine."""
        if not model.labels[model.outputs.value].affine:
            return super().mean_value(model, state, rows, key)
        first, second = (unpack(x, model.shapes) for x in parameters(model, state))
        means = {}
        for name, a in first.items():
            family = model.forms[name].family
            if family is dist.Dirichlet:
                means[name] = a / a.sum(-1, keepdims=True)
            else:
                means[name] = a / (a + second[name] if family is dist.Beta else second[name])
        return model.value(means, rows)

    def value_quantile(
        self, model: Model, state: State, rows: Rows, level: Array, key: Array
    ) -> Array:
        """Return the posterior quantile of each row's value, exactly where it is a latent."""
        family = _only_family(model)
        if family is None or not model.labels[model.outputs.value].copy:
            return super().value_quantile(model, state, rows, level, key)
        a, b = (model.value(unpack(x, model.shapes), rows) for x in parameters(model, state))
        return beta_quantile(a, b, level) if family is dist.Beta else gamma_quantile(a, level) / b


def parameters(model: Model, state: State) -> State:
    """Return the posterior's two parameters for each element of the packed latents."""

    def prior(which: int) -> Array:
        wanted = {
            name: model.outputs.sites[name].params[_ARGUMENTS[model.forms[name].family][which]]
            for name in model.shapes
        }
        return pack(model.graph.run(wanted, {}), model.shapes)

    return prior(0) + state[0], prior(1) + state[1]


def _unconstrained(model: Model, state: State) -> tuple[Array, ...]:
    """Write each coordinate as `offset + log Gamma(a) - is_ratio * log Gamma(b)`."""
    first, second = (unpack(x, model.shapes) for x in parameters(model, state))
    parts: dict[str, tuple[Any, ...]] = {}
    for name, a in first.items():
        if model.forms[name].family is dist.Dirichlet:  # NumPyro's stick-breaking
            rest = jnp.cumsum(a[..., :0:-1], -1)[..., ::-1]
            parts[name] = a[..., :-1], rest, jnp.log(jnp.arange(a.shape[-1] - 1, 0, -1)), 1.0
        elif model.forms[name].family is dist.Beta:
            parts[name] = a, second[name], 0.0, 1.0
        else:
            parts[name] = a, 1.0, -jnp.log(second[name]), 0.0
    return tuple(pack({n: x[i] for n, x in parts.items()}, model.free_shapes) for i in range(4))


def _only_family(model: Model) -> type | None:
    """Return Beta or Gamma if every latent has that prior."""
    families = {model.forms[name].family for name in model.shapes}
    return families.pop() if len(families) == 1 and dist.Dirichlet not in families else None


def _numbered(model: Model) -> Latents:
    return unpack(jnp.arange(structure(model).cut.total, dtype=float), model.shapes)


def _draw_at(family: type, key: Array, index: Array, a: Array, b: Array) -> Array:
    key = random.fold_in(key, list(_ARGUMENTS).index(family))
    if family is dist.Beta:
        return beta_at(key, index, a, b)
    return gamma_at(key, index, a) / b if family is dist.Gamma else dirichlet_at(key, index, a)


def _draw(model: Model, posterior: State, key: Array) -> Latents:
    first, second = (unpack(x, model.shapes) for x in posterior)
    return {
        name: _draw_at(model.forms[name].family, key, index.astype(int), first[name], second[name])
        for name, index in _numbered(model).items()
    }


def _counts(model: Model, name: str, row: Batch) -> tuple[Array, Array, Array]:
    """Return the elements that one row observed at a site, and what it adds to each."""
    site, family = model.outputs.sites[name], model.forms[name].family
    params, y = model.on_row((site.params, site.value), model.given(_numbered(model)), *row[:2])
    index = params[PAIRS[family][0]].astype(int)
    first: Any = y
    second: Any = 1
    if family is dist.CategoricalProbs:
        y = jnp.broadcast_to(y, index.shape[:-1])
        index, first = jnp.take_along_axis(index, y[..., None], -1)[..., 0], 1
    elif family is dist.Exponential:
        first, second = 1, y
    elif family is not dist.Poisson:
        second = params.get("total_count", 1) - y
    ones = jnp.ones(index.shape)
    return index, row.weight * first * ones, row.weight * second * ones
