"""Compares models by what they compute on probe rows, where their traces must differ.

That is so after a rename or an upgrade of JAX, and with more arms. Everywhere else, the traces
themselves are compared, by `tracing/sameness.py`.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.decomposition import reduction_of
from ppl_bandits.modeling.reading.integration import AT_PEAKS
from ppl_bandits.numerics import random
from ppl_bandits.numerics.batching import take
from ppl_bandits.rounds import Batch, Rows
from ppl_bandits.rounds.rows import beside_the_arm
from ppl_bandits.rounds.slates import with_next_arms
from ppl_bandits.tracing.compiling import compiled_quickly
from ppl_bandits.tracing.graph import Graph, Node, Variables
from ppl_bandits.tracing.primitives.rules import Cast, Choice, Move, Power, Sum
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import AnyArray, HostArray

_T = TypeVar("_T")
_FEWEST = 32
_MOST = 64
_SIZES = (0.125, 1.0, 8.0, 64.0)


def varied(row: _T, count: int) -> _T:
    """Return `count` copies of a row's arrays that differ in every number."""
    rng = np.random.default_rng(0)

    def spread(x: HostArray) -> HostArray:
        rows: HostArray = np.repeat(x, count, 0)
        noise = rng.random(rows.shape)
        if x.dtype == float:
            return np.asarray(rows + (1 + np.abs(rows)) * noise / 2)
        return np.where(noise < 0.5, np.abs(rows.astype(int) - 1), rows).astype(x.dtype)

    copies: _T = jax.tree.map(spread, row)
    return copies


def stretched(rows: Rows) -> Rows:
    """Give the fractional inputs of half of the rows either sign and several sizes.

    The others stay as they are, in case a model is defined only near them.
    """
    rng = np.random.default_rng(0)
    kept = rng.permutation(len(rows.arm))[::2]

    def stretch(x: HostArray) -> HostArray:
        if x.dtype != float:
            return x
        factors = rng.choice([-1, 1], x.shape) * rng.choice(_SIZES, x.shape)
        factors[kept] = 1
        return np.asarray(x * factors)

    found: Rows = jax.tree.map(stretch, rows)
    return found


def probes(example: Batch, num_arms: int) -> Batch:
    """Return rows that spread over the arms and differ in every input, also in sign and size."""
    count = max(_FEWEST, min(2 * num_arms, _MOST))
    arms = np.linspace(0, num_arms - 0.5, count).astype(int)
    rows = stretched(varied(example.rows, count))._replace(arm=arms)
    if rows.slate is not None:
        rows = rows._replace(slate=with_next_arms(arms, rows.slate.shape[1], num_arms))

    def on_and_off(x: HostArray) -> HostArray:
        factors = np.resize([1.0, 0.0], count).reshape(-1, *[1] * (x.ndim - 1))
        return np.asarray(x * factors)

    return Batch(rows, jax.tree.map(on_and_off, example.reward), np.ones(count))


@compiled_quickly
def log_densities(model: Model, batch: Batch) -> Array:
    """Return the log prior and each row's log likelihood, at three fixed points.

    The points are laid out by sorted site name, so the order of sampling does not matter.
    """

    def at(number: Array) -> Array:
        free = {}
        start = 0
        for name, shape in sorted(model.free_shapes.items()):
            size = int(np.prod(shape))
            place = start + 1 + jnp.arange(size)
            free[name] = number * ((place * number * 618_034 % 1_000_003) / 1_000_003 - 0.5)
            start = start + size
        z = jnp.concatenate([free[name] for name in model.free_shapes])
        given = model.given(model.constrain(z))
        each = jax.vmap(model.row_log_likelihood, (None, 0, 0))(given, batch.rows, batch.reward)
        return jnp.append(each, model.log_prior(z))

    found: Array = jax.lax.map(at, jnp.arange(1, 4))
    return found


def sites(model: Model) -> dict[str, object]:
    """Return the latents' names and shapes, in order, and the observed sites' names."""
    latents = [[name, list(shape)] for name, shape in model.shapes.items()]
    return {"latents": latents, "observed": sorted(model.observed)}


def check_same(
    model: Model, saved_sites: dict[str, object], batch: Batch, saved: HostArray, *, rough: bool
) -> None:
    """Raise unless `model` is the one that was saved. Formats 1 and 2 hold `rough` densities."""

    def densities_agree() -> bool:
        found = np.asarray(log_densities(model, batch))
        close = np.isclose(found, saved, 1e-7, 1e-7, equal_nan=True)
        if rough:
            close[:, :-1] |= _was_rough(model, found[:, :-1], saved[:, :-1])
        return bool(close.all())

    if sites(model) != saved_sites:
        fault = f"its sites were {saved_sites}, and are now {sites(model)}"
    elif not densities_agree():
        fault = "its sites are the same, but a prior or a likelihood has changed"
    else:
        return
    raise ValueError(
        f"The agent was saved with a different model: {fault}. Give it its own policy, and then "
        "switch. Agent.load can take a learnt prior from the file, with saved_prior=True."
    )


def _was_rough(model: Model, found: HostArray, saved: HostArray) -> HostArray:
    """Tell which rows' likelihoods can differ because the saved ones were off.

    They were integrated around one peak. And far in a tail, where only some of the rows lie,
    NumPyro's density of a truncated site is inexact, and then infinite.
    """
    if AT_PEAKS in model.integrals.values():
        return np.ones(saved.shape, bool)
    with np.errstate(invalid="ignore"):
        errors = np.where(saved == np.inf, 0.0, np.abs(found - saved))
    truncated = any(model.forms[name].facts.truncated for name in model.observed)
    allowed = 1.0 if truncated and (errors < 1e-7).any() else 0.0
    return np.asarray(errors <= allowed)


def first_corner(
    arrays: dict[str, AnyArray], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, AnyArray]:
    """Return the part of each array that a model with fewer arms has."""
    return {name: arrays[name][tuple(map(slice, shape))] for name, shape in shapes.items()}


def telling_row(example: Batch) -> Batch:
    """Return the example's row with 1 for each 0, which would hide what it multiplies."""
    rows: Batch = jax.tree.map(lambda x: jnp.where(x == 0, 1, x).astype(x.dtype), example)
    return take(rows, 0)


def for_arm(row: Rows, arm: Array, model: Model) -> Rows:
    """Give a row to one of a model's arms. In a slate, the next arms follow it round the list."""
    if row.slate is None:
        return row._replace(arm=arm)
    return row._replace(arm=arm, slate=(arm + jnp.arange(len(row.slate))) % (model.num_arms or 1))


def _concealable(model: Model, wanted: Variables) -> list[tuple[str, int]]:
    """Return the numbers whose effect one row or one draw could hide, with what reads each.

    Those are what a row's inputs meet, and the operands of any step that is not smooth. Between
    them the model is analytic, so there agreement at a random point is agreement everywhere.
    """
    graph = model.graph
    varying = graph.reached((beside_the_arm(model.inputs.row), model.inputs.reward))
    return [
        (node.name, variable)
        for node in graph.needed(wanted)[0]
        if node.outputs[0] in varying or not _is_smooth(graph, node)
        for variable in node.inputs
        if variable not in varying and graph.dtypes[variable] == np.float64
    ]


def _is_smooth(graph: Graph, node: Node) -> bool:
    rule = rule_of(node)
    if isinstance(rule, Power):
        exponent = rule.exponent_of(graph, node)
        return exponent is not None and not exponent % 1
    if isinstance(rule, Cast):
        return bool(graph.dtypes[node.outputs[0]] == np.float64)
    return rule.spreads_nan or (isinstance(rule, Move | Sum) and not isinstance(rule, Choice))


def paired(
    small: Model, large: Model, wanted: Callable[[Model], Variables]
) -> list[tuple[int, int]] | None:
    """Pair what either model could conceal, or return None if their steps do not line up."""
    few = _concealable(small, wanted(small))
    many = _concealable(large, wanted(large))
    if [name for name, _ in few] != [name for name, _ in many]:
        return None
    pairs = [(a, b) for (_, a), (_, b) in zip(few, many, strict=True)]
    # An array that grows with the arms need not have the first ones in its first corner.
    return [(a, b) for a, b in pairs if small.graph.shapes[a] == large.graph.shapes[b]]


@compiled_quickly
def agree_on_first_arms(small: Model, large: Model, example: Batch, wholly: bool) -> Array:
    """Tell whether more arms leave the likelihood of the first ones as it is.

    `wholly` asks the same of their values and priors, and allows less for rounding.
    """

    def compared(model: Model) -> Variables:
        densities = [model.outputs.sites[name].log_prob for name in model.observed]
        return densities, model.outputs.value if wholly else None

    pairs = paired(small, large, compared)
    if pairs is None and wholly:
        return jnp.array(False)
    centre, spread = large.typical()
    noise = random.normal(random.key_from_seed(0), centre.shape)
    latents = large.constrain(centre + 0.3 * spread.clip(max=1.0) * noise)
    rows, reward, _ = telling_row(example)
    arms = jnp.arange(small.num_arms or 1)

    def seen(model: Model, inner: list[int]) -> list[Array]:
        known = model.given(first_corner(latents, model.shapes))

        def of_arm(arm: Array) -> list[Array]:
            row = for_arm(rows, arm, small)
            found = [model.row_log_likelihood(known, row, reward), *model.on_row(inner, known, row)]
            return [*found, model.row_value(known, row)] if wholly else found

        found = jax.vmap(of_arm)(arms)
        if wholly:
            priors = [x.params for n, x in model.outputs.sites.items() if n not in model.observed]
            found += jax.tree.leaves(model.graph.run(priors, known))
        return found

    of_small = seen(small, [variable for variable, _ in pairs or ()])
    of_large = seen(large, [variable for _, variable in pairs or ()])
    tolerances = (1e-9, 0.0) if wholly else (1e-5, 1e-8)
    same = [
        jnp.isclose(few, many[tuple(map(slice, few.shape))], *tolerances, equal_nan=True).all()
        for few, many in zip(of_small, of_large, strict=True)
    ]
    return jnp.array(same).all()


def summarise_alike(small: Model, large: Model, example: Batch) -> Array:
    """Tell, under a trace, whether a row's inputs meet the same numbers in two models' summaries.

    Equal statistics for one row could hide a difference, as that in `maximum(x - num_arms, 0)`.
    """

    def summed(model: Model) -> Variables:
        return [summary.summed for summary in reduction_of(model).summaries.values()]

    pairs = paired(small, large, summed) or []
    rows = telling_row(example).rows

    def agree(arm: Array) -> Array:
        row = for_arm(rows, arm, small)
        few = small.on_row([variable for variable, _ in pairs], {}, row)
        many = large.on_row([variable for _, variable in pairs], {}, row)
        same = [jnp.isclose(a, b, equal_nan=True).all() for a, b in zip(few, many, strict=True)]
        return jnp.array(same, bool).all()

    return jax.vmap(agree)(jnp.arange(small.num_arms or 1)).all()
