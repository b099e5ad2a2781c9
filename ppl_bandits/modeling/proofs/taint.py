"""Proves that arms keep to their own latents, by following NaNs through arithmetic.

Arithmetic passes a NaN on whatever the other operand is, even 0. So where an arm's latents are
NaN and a result is not, no value of theirs can reach it. An operation that could swallow a NaN
counts as reading all of its operands.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_bandits.modeling.model import Model
from ppl_bandits.modeling.proofs.keys import find_keys
from ppl_bandits.tracing.compiling import program
from ppl_bandits.tracing.graph import Known, Node
from ppl_bandits.tracing.primitives.rules import (
    Move,
)
from ppl_bandits.tracing.primitives.table import rule_of
from ppl_bandits.types import HostArray, Numbers

_MAX_NUMBERS = 2**24  # evaluated in one proof


def keeps_arms_apart(
    model: Model,
    owners: Mapping[str, HostArray],
    of_priors: Mapping[int, Numbers],
    of_rows: Sequence[int],
) -> bool:
    """Prove that no arm reads another's elements of some latents, whose `owners` are given.

    `of_priors` maps variables that read no row to the owner of each element. The variables
    `of_rows` belong to the row's arm.
    """
    graph = model.graph
    count = model.num_arms or 1
    keys = find_keys(model, of_rows)
    tainted = graph.reached([model.inputs.latents[name] for name in owners])
    nodes = graph.needed([*of_rows, *of_priors])[0]
    varying = keys.varying(model)
    swallowing = [n.outputs for n in nodes if n.outputs[0] in tainted and not _passes_nan(model, n)]
    beyond = graph.reached(swallowing) | varying
    # All that a row sees of the latents passes through the last variables that keep their NaNs.
    crossing = {v for n in graph.needed(of_rows)[0] if n.outputs[0] in beyond for v in n.inputs}
    read = (crossing | set(of_rows)) & (tainted - beyond)
    size = keys.total * max(1, sum(graph.size(v) for v in read))
    if size > _MAX_NUMBERS or beyond & of_priors.keys() or (read and not keys.by_arm(model)):
        return False
    bits = max(count - 1, 1).bit_length()

    def leaks(test: Array) -> Array:
        """Taint the arms that have one value of one bit. Any two arms differ in some bit."""

        def marked(arm: Numbers) -> Array:
            bit = (jnp.asarray(arm) >> (test // 2)) & 1
            return bit == test % 2

        latents = {name: jnp.ones(shape) for name, shape in model.shapes.items()}
        latents |= model.constrain(model.typical()[0])
        latents |= {n: jnp.where(marked(x), jnp.nan, latents[n]) for n, x in owners.items()}
        known = model.given(latents)
        found = graph.run({v: v for v in of_priors}, known)
        each = [(jnp.isnan(found[v]) & ~marked(owner)).any() for v, owner in of_priors.items()]

        def spoilt(key: Known) -> Array:
            return jnp.array([jnp.isnan(x).any() for x in graph.run(list(read), known | key)]).any()

        numbers = np.arange(keys.total)
        of_keys = keys.each(model, spoilt, numbers) & ~marked(numbers * count // keys.total)
        return jnp.array([*each, of_keys.any()]).any()

    return not program(lambda: jax.lax.map(leaks, jnp.arange(2 * bits)).any())()


def _passes_nan(model: Model, node: Node) -> bool:
    rule = rule_of(node)
    controls = rule.controls(node.inputs)
    if isinstance(rule, Move):
        return not any(model.labels[v].sites for v in controls)
    # An exponent that is not written in the code may be 0, which swallows a NaN.
    written = all(model.graph.literal(v) for v in controls)
    return rule.spreads_nan and written and model.graph.dtypes[node.outputs[0]] == np.float64
