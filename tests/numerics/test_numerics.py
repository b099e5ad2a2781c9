import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import follows, ridge
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ppl_bandits.numerics import argmax, gamma, random, roots, square_root
from ppl_bandits.numerics.batching import in_batches
from ppl_bandits.tracing.precision import in_float64

N = 50_000
_beta = jax.jit(lambda key, a, b: gamma.beta_at(key, jnp.arange(N), jnp.full(N, a), jnp.full(N, b)))
_gamma = jax.jit(lambda key, a: gamma.gamma_at(key, jnp.arange(N), jnp.full(N, a)))
_top = jax.jit(argmax.fair_top, static_argnums=3)


@in_float64
def run(function, seed, *args):
    return np.asarray(function(random.key_from_seed(seed), *args))


@given(st.floats(-1.5, 10), st.integers(0, 2**32))
def test_gamma_is_exact_for_every_shape(exponent, seed):
    assert follows(run(_gamma, seed, 10.0**exponent), stats.gamma(10.0**exponent))


@pytest.mark.verify
@given(st.floats(-0.5, 9), st.floats(-0.5, 3), st.integers(0, 2**32))
def test_beta_is_exact_for_every_shape(first, ratio, seed):
    a = 10.0**first
    b = max(a * 10.0**ratio, 0.5)
    assert follows(run(_beta, seed, a, b), stats.beta(a, b))


def test_the_check_rejects_a_slightly_wrong_shape():
    assert not follows(run(_gamma, 0, 2.0), stats.gamma(2.05))


def test_tiny_beta_shapes_keep_their_mean():
    draws = run(_beta, 0, 0.001, 0.003)
    assert abs(draws.mean() - 0.25) < 4 * stats.beta(0.001, 0.003).std() / N**0.5


def test_streams_are_normal_uniform_and_unrelated(float64):
    @jax.jit
    def streams(key):
        first, second = random.split(key)
        return random.normal(first, (N,)), random.normal(second, (N,)), random.uniform(second, (N,))

    a, b, u = map(np.asarray, streams(random.key_from_seed(3)))
    assert follows(np.asarray(a), stats.norm())
    assert follows(np.asarray(u), stats.uniform())
    for x, y in ((a, b), (a[1:], a[:-1]), (a[1:], b[:-1])):
        assert abs(np.corrcoef(x, y)[0, 1]) < 4 / N**0.5


def test_ties_are_broken_evenly_among_eligible_arms(float64):
    scores, eligible = jnp.array([1.0, 0, 1, 1, 1]), jnp.array([1, 1, 1, 0, 1], bool)
    keys = random.key_array(random.key_from_seed(0), 6000)
    counts = np.bincount(jax.jit(jax.vmap(lambda k: argmax.fair_top(k, scores, eligible)[0]))(keys))
    assert counts[[1, 3]].sum() == 0
    assert stats.chisquare(counts[[0, 2, 4]]).pvalue > 1e-4


@given(
    st.lists(st.floats(allow_nan=False, allow_subnormal=False), min_size=6, max_size=6),
    st.sampled_from([1, 3]),
)
def test_the_top_is_sorted_and_eligible(scores, count):
    scores, eligible = np.array(scores), np.arange(6) != 2
    top = run(_top, 0, scores, eligible, count)
    assert eligible[top].all()
    assert list(scores[top]) == sorted(scores[eligible], reverse=True)[:count]


def test_quantiles_match_scipy(float64):
    a, b = np.array([0.5, 1, 3, 400, 2e4]), np.array([0.5, 30, 2, 9000, 2e4])
    for level in map(jnp.asarray, (0.5, 0.9, 1 - 1e-6)):
        beta = jax.jit(roots.beta_quantile)(a, b, level)
        gamma = jax.jit(roots.gamma_quantile)(a, level)
        np.testing.assert_allclose(beta, stats.beta(a, b).ppf(level), 1e-5)
        np.testing.assert_allclose(gamma, stats.gamma(a).ppf(level), 1e-5)


_rows, _row = jax.jit(square_root.absorb_rows), jax.jit(square_root.absorb_row)


@given(st.integers(0, 2**32))
def test_rows_one_by_one_equal_one_batch_and_the_textbook(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(8, 3)) * 10 ** rng.uniform(-2, 2, 3), rng.normal(size=8)
    with jax.enable_x64(True):
        each = np.zeros(3), np.eye(3)
        together = _rows(*each, x, y)[:2]
        for row in zip(x, y, strict=True):
            each = _row(*each, *row)[:2]
    mean, covariance = ridge(x, y, 1.0, np.eye(3))
    for found, root in jax.device_get((each, together)):
        np.testing.assert_allclose(found, mean, 1e-7, 1e-11)
        np.testing.assert_allclose(root @ root.T, covariance, 1e-7, 1e-13)


@pytest.mark.parametrize("hoist", [False, True])
@pytest.mark.parametrize("at_once", [1, 3, 7])
def test_batches_that_do_not_divide_the_items_give_each_its_result(at_once, hoist):
    shared = np.arange(3.0)

    def function(item):
        return {"scaled": item[0] * jnp.exp(shared), "own": item[1]}

    items = np.arange(7.0), np.arange(14).reshape(7, 2)
    found = in_batches(function, items, 2**21 // at_once, hoist=hoist)
    jax.tree.map(np.testing.assert_allclose, found, jax.vmap(function)(items))
