"""The mean and the variance that a model gives to each number of its reward."""

import contextlib
import functools
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ppl_bandits.families.table import facts_of
from ppl_bandits.modeling.derived.forwards import ForwardInputs, Forwards, Params, forward_graph
from ppl_bandits.modeling.derived.generation import observers_of
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.read import as_read
from ppl_bandits.modeling.reading import sites
from ppl_bandits.modeling.reading.means import expectation
from ppl_bandits.modeling.reading.sites import Altered
from ppl_bandits.numerics import random
from ppl_bandits.rounds import Rows
from ppl_bandits.types import Booleans, Columns, Key

Classes = tuple[tuple[int, int], ...]
"""Pairs of a place among the reward's numbers, and a code that it may hold."""


class RewardMoments(Forwards):
    """Knows the moments of each array of the reward that a site observes as it is, on every row."""

    wanted: tuple[tuple[int, int, int] | None, ...] = eqx.field(static=True)
    """For each array, the variables of its mean, its variance and the chances of any classes."""

    @classmethod
    def _traced(cls, model: Model) -> Self:
        caller, _, _ = as_read(model)
        names = _observers(model)

        def run(
            latents: Latents, params: Params, row: Rows, reward: Columns, key: Key
        ) -> dict[str, tuple[Array, Array, Array]]:
            records = caller(row, reward, functools.partial(sites.supplied, latents), key, params)
            return {name: _moments(records[name]["fn"]) for name in names if name}

        try:
            graph = forward_graph(model, run)
        except Exception:  # a model that can be fitted need not run forwards
            return cls(model, model.graph, {}, (None,) * len(names))
        inputs = ForwardInputs(*graph.inputs)
        unknown = inputs.reward, inputs.key
        found = {n: x for n, x in graph.outputs.items() if not graph.depends(x, unknown)}
        return cls(model, graph, graph.arrays, tuple(map(found.get, names)))

    def of_row(self, latents: Latents, row: Rows) -> tuple[Array, Array]:
        """Return one row's means and variances, with NaN where unknown.

        They are those of the reward's numbers, and then of its `classes_of`.
        """
        numbers = []
        classes = []
        for variables, size in zip(self.wanted, _sizes(self.model), strict=True):
            if variables is None:
                numbers.append(jnp.full((2, size), jnp.nan))
                continue
            *pair, chance = self.run(variables, latents, row, None, random.key_from_seed(0))
            numbers.append(jnp.stack([jnp.broadcast_to(x, size) for x in pair]))
            classes.append(jnp.stack([chance, chance * (1 - chance)]))
        mean, variance = jnp.concatenate(numbers + classes, -1)
        return mean, variance


def classes_of(model: Model) -> Classes:
    """Return each class but the first of the rewards that are categories; not under a trace.

    A value may be any table of them, and so is a line of their indicators.
    """
    if not any(name and model.forms[name].facts.categorical for name in _observers(model)):
        return ()
    known = RewardMoments.of(model)
    starts = np.cumsum([0, *_sizes(model)]).tolist()
    return tuple(
        (start, 1 + code)
        for start, variables in zip(starts, known.wanted, strict=False)
        if variables is not None
        for code in range(known.graph.size(variables[2]))
    )


def binary_parts(model: Model, classes: Classes) -> Booleans:
    """Tell for each number of the reward, and each class, whether the model allows only 0 and 1."""
    coins = dist.BernoulliProbs, dist.BernoulliLogits
    binary = [bool(name) and model.forms[name].family in coins for name in _observers(model)]
    return np.append(np.repeat(binary, _sizes(model)), np.ones(len(classes), bool))


def _sizes(model: Model) -> list[int]:
    return [model.graph.size(variable) for variable in jax.tree.leaves(model.inputs.reward)]


def _observers(model: Model) -> list[str]:
    """Name the site whose distribution each array of the reward has, or give "" if none does."""

    def is_whole(name: str) -> bool:
        form = model.forms[name]
        return (
            form.altered in (Altered.NO, Altered.SCALE) and "Censored" not in form.family.__name__
        )

    whole = {variable: name for variable, name in observers_of(model).items() if is_whole(name)}
    return [whole.get(variable, "") for variable in jax.tree.leaves(model.inputs.reward)]


def _moments(fn: dist.Distribution) -> tuple[Array, Array, Array]:
    mean = jnp.asarray(expectation(fn).value, float)
    variance = jnp.full_like(mean, jnp.nan)
    with contextlib.suppress(NotImplementedError):
        variance = jnp.broadcast_to(sites.steadied(fn).variance, mean.shape).astype(float)
    base = sites.unwrapped(fn)
    chances = jnp.zeros(0)
    if facts_of(type(base)).categorical and mean.size == 1:
        chances = jnp.ravel(base.probs)[1:].astype(float)
    return mean.ravel(), variance.ravel(), chances
