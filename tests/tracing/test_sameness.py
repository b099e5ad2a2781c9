"""A program's fingerprint follows all that it computes, and a graph loses none of that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

from ppl_bandits.tracing.graph import Graph
from ppl_bandits.tracing.sameness import fingerprint

pytestmark = [pytest.mark.both_stacks, pytest.mark.usefixtures("float64")]
X = np.ones(2)


def through_a_ref(factor):
    def function(x):
        held = jax.new_ref(x)
        jax.lax.fori_loop(0, 2, lambda i, _: jax.ref.set(held, i, factor * x[i]), None)
        return held[...]

    return function


def through_a_sparse_matrix(factor):
    def function(x):
        return sparse.BCOO((factor * x, jnp.array([[0, 0], [1, 1]])), shape=(2, 2)) @ x

    return function


@pytest.mark.parametrize("make", [through_a_ref, through_a_sparse_matrix])
def test_a_fingerprint_is_equal_only_for_equal_programs(make):
    first, same, other = (fingerprint(make(factor), X) for factor in (2.0, 2.0, -2.0))
    assert first is not None
    assert first == same != other


def test_a_graph_refuses_the_writes_that_it_would_lose():
    with pytest.raises(ValueError, match="new_ref"):
        Graph(through_a_ref(2.0), X)
