"""Proves that a likelihood reads the rewards of several occasions only through their total.

That holds where the log density is `a * reward + b + c(reward)`, with no latent in `c`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from ppl_bandits.families.table import facts_of
from ppl_bandits.modeling.derived.forwards import ForwardInputs, Params, forward_graph
from ppl_bandits.modeling.model import Latents, Model
from ppl_bandits.modeling.read import as_read
from ppl_bandits.modeling.reading.signature import Message
from ppl_bandits.modeling.reading.sites import placeholder, supplied, unwrapped
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.graph import Graph, Node
from ppl_bandits.tracing.primitives.rules import (
    Cast,
)
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import Columns, Key


class _Site(NamedTuple):
    """An observed site's arrays, or their variables in a graph."""

    log_prob: ArrayLike
    value: ArrayLike
    arguments: list[ArrayLike]
    known: dict[str, object]
    """What neither a latent nor a reward may reach, by its name in a message."""


def insufficient(cause: str) -> ValueError:
    """Return the error for `trials` where the total does not tell all."""
    return ValueError(
        f"trials= needs the total of a row's rewards to be sufficient, but {cause}. Pass a row "
        "for each reward instead, with weight= for how often it occurred."
    )


@functools.lru_cache(maxsize=64)
def prove_totals(model: Model) -> tuple[bool, ...]:
    """Tell for each array of the reward whether it is discrete; raise unless totals suffice."""
    for name in model.integrals:
        raise insufficient(f"each occasion has its own latent {name!r}")
    graph, bases = _trace(model)
    inputs = ForwardInputs(*graph.inputs)
    reward = inputs.reward
    latents = sorted((inputs.latents | inputs.params).items())
    discrete = dict.fromkeys(jax.tree.leaves(reward), False)
    for name, site in graph.outputs.items():
        if not graph.depends(site.log_prob, reward):
            continue
        family, whole = bases[name]
        if family is dist.Unit:
            raise insufficient(f"the factor {name!r} reads the reward")
        if facts_of(family).totals is None:
            raise insufficient(
                f"the site {name!r} is {family.__name__}, for which it is not. It is for "
                "Bernoulli, Binomial, Multinomial, Poisson, Geometric and Exponential, for Gamma "
                "and negative binomial of known shape, and for Normal of known scale"
            )
        for part, variable in (site.known | {"distribution": site.arguments}).items():
            if graph.depends(variable, reward):
                raise insufficient(f"the {part} of the site {name!r} depends on the reward")
        for part, variable in site.known.items():
            if reaching := [n for n, v in latents if graph.depends(variable, v)]:
                raise insufficient(
                    f"the {part} of the site {name!r} depends on the latent {reaching[0]!r}"
                )
        nodes, used = graph.needed(site.value)
        if not all(_keeps_numbers(graph, node, whole) for node in nodes):
            raise insufficient(f"the site {name!r} observes something other than the reward itself")
        for variable in used & discrete.keys():
            discrete[variable] |= whole
    return tuple(discrete.values())


def _keeps_numbers(graph: Graph, node: Node, whole: bool) -> bool:
    rule = rule_of(node)
    if not isinstance(rule, Cast):
        return rule.reshapes
    kind = np.dtype(graph.dtypes[node.outputs[0]])
    return kind.itemsize >= 4 and (whole or kind.kind == "f")


def _trace(model: Model) -> tuple[Graph, dict[str, tuple[type, bool]]]:
    """Return the graph of the observed sites, and each one's family and whether it is discrete.

    The model's own graph folds masks and scales into its densities, so it cannot show them.
    """
    caller, rows, reward = as_read(model)
    bases = {}

    def run(
        latents: Latents, params: Params, rows: Rows, reward: Columns, key: Key
    ) -> dict[str, _Site]:
        given = {}

        def supply(site: Message) -> Array:
            given[site["name"]] = site["value"]
            value = supplied(latents, site)
            return placeholder(site) if value is None else value

        records = caller(rows, reward, supply, params=params)
        found = {}
        for name in model.observed:
            base = unwrapped(records[name]["fn"])
            bases[name] = type(base), bool(base.support.is_discrete)
            found[name] = _site(records[name], given[name])
        return found

    with caller.reporting(rows, reward):
        return forward_graph(model, run), bases


def _site(site: Message, given: ArrayLike) -> _Site:
    layer = site["fn"]
    base = unwrapped(site["fn"])
    masks = []
    while layer is not base:
        if isinstance(layer, dist.MaskedDistribution):
            masks.append(layer._mask)
        layer = layer.base_dist
    scale = 1.0 if site["scale"] is None else site["scale"]
    totals = facts_of(type(base)).totals
    known = {name: getattr(base, name) for name in totals.known} if totals else {}
    known |= {"mask": masks, "handlers.scale": scale}
    arguments = jax.tree.leaves(base) if totals else []
    found = _Site(scale * site["fn"].log_prob(site["value"]), given, arguments, known)
    arrays: _Site = jax.tree.map(jnp.asarray, found)
    return arrays
