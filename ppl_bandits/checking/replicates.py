"""Draws what each observed site could have shown in place of what it did."""

import contextlib
import functools
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.checking.seen import Seen, joined
from ppl_bandits.families.samplers import from_moments
from ppl_bandits.modeling.derived.forwards import ForwardInputs, Forwards, Params, forward_graph
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.read import as_read
from ppl_bandits.modeling.reading import sites
from ppl_bandits.modeling.reading.signature import Message
from ppl_bandits.modeling.reading.sites import Altered
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.rounds.padding import padded
from ppl_bandits.rounds.rows import names_of, only
from ppl_bandits.tracing.compiling import compiled
from ppl_bandits.tracing.graph import Graph, Variables
from ppl_bandits.types import Columns, Floats, Integers, Key, Numbers

POOL = 64
"""A reward and its replicates together."""
CHUNK = 128
"""Rows in one compiled call."""


class _Site(NamedTuple):
    """A site's flat arrays for one row, or their variables in a graph."""

    value: Any
    active: Any
    """False where a mask hides the value."""
    drawn: Any = None
    moments: Any = None
    """The mean and the variance, in place of a draw where they fix the distribution."""


class Pool(NamedTuple):
    """The rows that a site shows, with `values` `[rows, POOL]` whose first is the observed one."""

    row: Integers
    values: Floats


class Replicator(Forwards):
    """Draws each site that can be checked, given the latents and the row's other rewards."""

    checked: tuple[tuple[str, _Site], ...] = eqx.field(static=True)
    unchecked: tuple[tuple[str, str], ...] = eqx.field(static=True)
    """The other observed sites, each with the reason."""

    @classmethod
    def _traced(cls, model: Model) -> Self:
        caller, _, _ = as_read(model)
        simple = [
            name
            for name in model.observed
            if model.forms[name].facts.totals and model.forms[name].altered != Altered.PER_ROW
        ]

        def draw(
            latents: Latents, params: Params, row: Rows, reward: Columns, key: Key
        ) -> dict[str, _Site]:
            key_own, *keys = random.split(key, 1 + len(model.observed))
            records = caller(
                row, reward, functools.partial(sites.supplied, latents), key_own, params
            )
            pairs = zip(model.observed, keys, strict=True)
            return {name: _site(records[name], key, name in simple) for name, key in pairs}

        try:
            graph = forward_graph(model, draw)
            reasons = _reasons(model, graph)
        except Exception as error:  # a model that can be fitted need not run forwards
            graph = model.graph
            reasons = dict.fromkeys(model.observed, f"running it forwards raised {error!r}")
        checked = tuple((n, graph.outputs[n]) for n in model.observed if n not in reasons)
        return cls(model, graph, graph.arrays, checked, tuple(reasons.items()))

    def pools(
        self, params: Array | None, latents: Latents, seen: Seen, rng: np.random.Generator
    ) -> dict[str, Pool]:
        """Return each site's pools. Rows take the draws in turn; a vector shows one element."""
        inputs = ForwardInputs(*self.graph.inputs)
        rows = only(seen.rows, names_of(inputs.row))
        rows, reward = jax.tree.map(
            lambda x, v: x.astype(self.graph.dtypes[v]),
            (rows, seen.reward),
            (inputs.row, inputs.reward),
        )
        batch = Batch(rows, reward, seen.weight)
        count = len(seen.weight)
        parts = []
        for first in range(0, count, CHUNK):
            chunk = padded(take(batch, slice(first, first + CHUNK)), CHUNK)
            seed = rng.integers(2**62, size=1)
            parts.append(_drawn(self, latents, params, (chunk.rows, chunk.reward), seed))
        found = {}
        for name, site in take(joined(parts), slice(count)).items():
            drawn = site.drawn
            if site.moments is not None:
                totals = self.model.forms[name].facts.totals
                assert totals is not None
                moments = site.moments * seen.trials[:, None]
                drawn = from_moments(totals.sampler, moments, POOL - 1, rng)
            values = np.column_stack([site.value, drawn])
            shown = np.flatnonzero(site.active & ~np.isnan(values).any(1))
            found[name] = Pool(shown, values[shown].clip(-1e100, 1e100))
        return found


def _site(site: Message, key: Key, by_moments: bool) -> _Site:
    shape = sites.terms_shape(site)
    base = sites.unwrapped(site["fn"])
    weight = sites.terms(site, site["value"]).weight
    active = True if weight is None else (weight > 0)[(..., *[None] * base.event_dim)]

    def flat(x: Numbers | bool) -> Array:
        return jnp.broadcast_to(x, shape + site["fn"].event_shape).ravel()

    found = _Site(flat(site["value"]).astype(float), flat(active))
    if by_moments:
        return found._replace(moments=jnp.stack([flat(base.mean), flat(base.variance)], -1))
    fn = sites.steadied(site["fn"].expand(shape))
    for own in (random.quick_key(key), key):  # JAX draws a Poisson only with its own generator
        with contextlib.suppress(NotImplementedError):
            return found._replace(drawn=flat(fn.sample(own)).astype(float))
    return found


def _reasons(model: Model, graph: Graph) -> dict[str, str]:
    """Return why each site that cannot be checked cannot be."""
    traced: dict[str, _Site] = graph.outputs
    inputs = ForwardInputs(*graph.inputs)
    rewards = jax.tree.leaves(inputs.reward)

    def read(wanted: Variables) -> set[int]:
        return graph.needed(wanted)[1].intersection(rewards)

    plain = set[int]().union(*(read(s.value) for s in traced.values() if not read(s.active)))
    found = {}
    for name, site in traced.items():
        form = model.forms[name]
        if form.is_factor:
            found[name] = "a factor has no distribution to draw from"
        elif "Censored" in form.family.__name__:  # by name, to cover a user's own classes
            found[name] = "its rewards are censored"
        elif site.drawn is None and site.moments is None:
            found[name] = f"{form.written} cannot be drawn from"
        elif read(site.value) & (read((site.drawn, site.moments)) | (read(site.active) - plain)):
            found[name] = "its distribution or its mask depends on its own reward"
        elif form.altered == Altered.PER_ROW and read((site.active, site.drawn)):
            found[name] = "it depends both on another reward and on a latent of the row's own"

    def observes(name: str) -> set[int]:
        own = model.graph.needed(model.outputs.sites[name].log_prob)[1]
        pairs = zip(jax.tree.leaves(model.inputs.reward), rewards, strict=True)
        return {here for there, here in pairs if there in own}

    # Such a term may censor or truncate another site, whose rewards are then a biased selection.
    for other in list(found):
        for name in traced.keys() - found.keys():
            masked = graph.depends(traced[name].active, (inputs.row, inputs.reward))
            related = masked or observes(other) <= observes(name)
            if related and model.reads(name) & model.reads(other):
                found[name] = f"the term {other!r} may censor or truncate its rewards"
    return {name: found[name] for name in traced if name in found}


@compiled
def _drawn(
    replicator: Replicator,
    latents: Latents,
    params: Array | None,
    data: tuple[Rows, Columns],
    seed: Integers,
) -> dict[str, _Site]:

    def one(site: _Site, draw: Latents, data: tuple[Rows, Columns], key: Key) -> _Site:
        def run(wanted: Variables, key: Key) -> Any:
            with replicator.model.at(params):
                return replicator.run(wanted, draw, *data, key)

        keys = random.key_array(key, POOL - 1)
        drawn = jax.vmap(lambda key: run(site.drawn, key), out_axes=1)(keys)
        found: _Site = run(site._replace(drawn=None), key)._replace(drawn=drawn)
        size = len(found.value)
        return take(found, random.integer(random.fold_in(key, -1), size) if size > 1 else 0)

    keys = random.key_array(random.fold_in(random.key_from_seed(0), seed[0]), CHUNK)
    draws = len(next(iter(latents.values())))
    dealt = jax.tree.map(lambda x: x.reshape(-1, draws, *x.shape[1:]), (data, keys))
    found = {
        name: jax.vmap(jax.vmap(functools.partial(one, site)), (None, 0, 0))(latents, *dealt)
        for name, site in replicator.checked
    }
    flat: dict[str, _Site] = jax.tree.map(lambda x: x.reshape(CHUNK, *x.shape[2:]), found)
    return flat
