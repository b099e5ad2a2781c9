"""The proofs know a primitive by its rule, and by nothing else."""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import ppl_bandits as pb
from ppl_bandits.modeling.labels import label_graph
from ppl_bandits.modeling.proofs.monotone import uphill
from ppl_bandits.rounds import Rows
from ppl_bandits.tracing.graph import Graph, assign
from ppl_bandits.tracing.primitives.indices import indexes_rightly
from ppl_bandits.tracing.primitives.rules import Power
from ppl_bandits.tracing.primitives.table import RULES

pytestmark = pytest.mark.both_stacks


def cube_roots(arm, context, num_arms, reward=None):
    w = numpyro.sample("w", dist.Normal().expand([num_arms]))
    numpyro.sample("reward", dist.Normal(jnp.cbrt(w[arm] * context)), obs=reward)


def test_one_rule_teaches_every_proof_a_primitive(monkeypatch, float64):
    def proved(num_arms):  # each number of arms gives another model, which is proved anew
        graph = Graph(jnp.cbrt, np.ones(()))
        power = label_graph(graph, {"x": graph.inputs[0]})[graph.outputs].power
        rows = Rows(np.zeros(1, int), features=np.ones((1, 1)))
        rises = uphill(lambda rows: jnp.cbrt(rows.features[:, 0]), rows) is not None
        plan = str(pb.explain(cube_roots, context=np.ones(1), num_arms=num_arms))
        return power, rises, "Summarised" in plan

    assert proved(num_arms=2) == (None, False, False)
    rule = Power(exponent=lambda graph, node: 1 / 3, slopes=(1,), spreads_nan=True, separable=True)
    monkeypatch.setitem(RULES, "cbrt", rule)
    assert proved(num_arms=3) == (1 / 3, True, True)


def test_only_tracing_reads_a_nodes_primitive():
    for path in pathlib.Path(pb.__file__).parent.glob("modeling/**/*.py"):
        assert not re.search(r"\.primitive\b|node\.params", path.read_text("utf-8")), path


def test_a_negative_amount_that_is_written_at_an_index_is_no_index():
    def spread_out(index, amount):
        return jnp.zeros(3).at[index].add(jnp.where(amount < 0, 2 * amount, amount))

    graph = Graph(spread_out, np.ones(2, int), np.ones(2))

    def refused(*row):
        known = assign(graph.inputs, row)
        return ~indexes_rightly(graph, graph.outputs, known, signed=graph.inputs)

    both = jax.jit(jax.vmap(refused))(np.array([[0, 1], [0, -1]]), np.array([[1, -1.0], [1, 1]]))
    assert both.tolist() == [False, True]
