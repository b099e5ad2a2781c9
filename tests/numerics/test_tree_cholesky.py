"""Nested dissection and the factor along its tree, against dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from ppl_bandits.numerics.batching import take
from ppl_bandits.numerics.dissection import dissect
from ppl_bandits.numerics.tree_cholesky import Precision, Terms, factorise


def random_cliques(seed, size, extra):
    """A band, a hub and some links at random, with a clique of its own for every unknown."""
    rng = np.random.default_rng(seed)
    marks = np.eye(size, dtype=bool)
    band = marks | np.roll(marks, rng.integers(3), 1) & (rng.random((size, 1)) < 0.9)
    hub = marks[rng.random(size) < rng.random()] | marks[0]
    return np.vstack([marks, band, hub, rng.random((extra, size)) < 2 / size])


def tree_of(cliques, shared=()):
    size = cliques.shape[1]
    return dissect(sparse.csr_array(cliques), np.isin(np.arange(size), shared), size, size + 1)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(8, 60), st.integers(0, 12))
def test_every_clique_lies_on_the_path_to_its_deepest_unknown(seed, size, extra):
    cliques = random_cliques(seed, size, extra)
    tree = tree_of(cliques, shared=[size - 1])
    for clique, leaf in zip(cliques, tree.deepest(sparse.csr_array(cliques)), strict=True):
        assert set(np.flatnonzero(clique)) <= {*tree.paths[leaf], *tree.border}
    eliminated = tree.rounds[tree.rounds < size]
    assert sorted([*eliminated, *tree.border]) == list(range(size))
    assert (np.diff(tree.depth[eliminated]) <= 0).all()


def test_a_band_has_paths_of_logarithmic_length_and_a_hub_joins_the_border():
    size = 4096
    band = sparse.eye_array(size) + sparse.eye_array(size, k=1)
    cliques = sparse.hstack([band, np.ones((size, 1))], format="csr").astype(bool)
    tree = dissect(cliques, np.zeros(size + 1, bool), 8, 64)
    assert tree.border.tolist() == [size]
    assert tree.height <= 13
    assert tree.banded


def test_a_grid_that_no_few_unknowns_split_is_refused():
    side = sparse.eye_array(40) + sparse.eye_array(40, k=1)
    cliques = sparse.kron(side, side, format="csr").astype(bool)
    assert dissect(cliques, np.zeros(1600, bool), 8, 32) is None


@pytest.mark.both_stacks
@pytest.mark.parametrize("shared", [(), (5, 7)])
def test_the_factor_gives_the_dense_posterior_before_and_after_a_row(shared):
    rng = np.random.default_rng(0)
    cliques = random_cliques(1, 24, 6)
    cliques[:, list(shared)] = True
    tree = tree_of(cliques, shared)
    design = cliques * rng.normal(size=cliques.shape)
    constants = rng.normal(size=len(design))
    weight = rng.uniform(0.5, 2, len(design))
    vectors = design @ np.eye(tree.width)[tree.columns()]
    vectors[:, 0] = constants
    terms = Terms(tree.deepest(sparse.csr_array(cliques)), vectors)

    def moments(factor):
        zero = jnp.zeros(24)
        root = jax.jacfwd(lambda noise: factor.solve(tree, noise))(zero)
        return factor.solve(tree, zero), root @ root.T

    @jax.jit
    def worked_out(terms, noise):
        found = factorise(tree, Precision.zero(tree).added(tree, terms, weight))
        seen = found.factor.project(tree, terms)
        later = found.factor.observed(take(seen, -1), jnp.array(3.0), jnp.array(0.7))
        deviation = seen.deviation(noise[tree.border], noise[seen.paths])
        drawn = seen.mean + deviation, found.factor.solve(tree, noise[:-1])
        return found.log_integral, moments(found.factor), seen.variance, drawn, moments(later)

    with jax.enable_x64():
        found = jax.device_get(worked_out(terms, rng.normal(size=25)))
    log_integral, before, variance, (terms_drawn, draw), after = found
    precision = design.T @ (weight[:, None] * design)
    pull = -design.T @ (weight * constants)
    covariance = np.linalg.inv(precision)
    least = weight @ (design @ covariance @ pull + constants) ** 2
    assert log_integral == pytest.approx(-least / 2 - np.linalg.slogdet(precision)[1] / 2)
    np.testing.assert_allclose(before[0], covariance @ pull, atol=1e-9)
    np.testing.assert_allclose(before[1], covariance, atol=1e-9)
    np.testing.assert_allclose(variance, np.diag(design @ covariance @ design.T), atol=1e-9)
    np.testing.assert_allclose(terms_drawn, design @ draw + constants, atol=1e-9)
    covariance = np.linalg.inv(precision + 3 * np.outer(design[-1], design[-1]))
    pull += 3 * (0.7 - constants[-1]) * design[-1]
    np.testing.assert_allclose(after[0], covariance @ pull, atol=1e-9)
    np.testing.assert_allclose(after[1], covariance, atol=1e-9)
