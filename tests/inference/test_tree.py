"""The trajectories of NUTS and the collapsed density, against independent references."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.infer import hmc_util
from scipy import stats

from ppl_bandits.inference.lazy.collapsed import Collapsed
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.inference.nuts import tree
from ppl_bandits.inference.usage import Plan
from ppl_bandits.modeling.read import read_model
from ppl_bandits.numerics.hamiltonian import evaluator
from ppl_bandits.numerics.square_root import quick_inverse_root
from ppl_bandits.rounds import Batch, Rows

pytestmark = pytest.mark.usefixtures("float64")
SHAPES, DEPTH, COUNT = np.array([0.7, 3.0, 20.0]), 6, 20_000


def potential(z):
    """That of the logarithms of Gamma variables, which are skewed and differ in scale."""
    return (jnp.exp(z) - SHAPES * z).sum()


def ours(z, momentum, seed):
    def log_density(u):
        return -potential(z + u)

    here = evaluator(log_density)(jnp.zeros(3))
    word = jax.random.bits(jax.random.key(seed), (), jnp.uint64)
    path = tree.trajectory(log_density, here, momentum, 0.3, 2**DEPTH - 1, DEPTH, word)
    return z + path.picked.position, path.steps, path.acceptance


def numpyros(z, momentum, seed):
    kinetic = hmc_util.euclidean_kinetic_energy
    start, advance = hmc_util.velocity_verlet(potential, kinetic)
    path = hmc_util.build_tree(
        advance, kinetic, start(z, momentum), jnp.ones(3), 0.3, jax.random.key(seed), 1000.0, DEPTH
    )
    return path.z_proposal, path.num_proposals, path.sum_accept_probs / path.num_proposals


@pytest.mark.both_stacks
def test_a_transition_keeps_its_target_and_goes_as_far_as_numpyros():
    rng = np.random.default_rng(0)
    starts = np.log(rng.gamma(SHAPES, size=(COUNT, 3)))
    arguments = starts, rng.normal(size=(COUNT, 3)), np.arange(COUNT)
    own, other = (jax.device_get(jax.jit(jax.vmap(f))(*arguments)) for f in (ours, numpyros))
    for column, shape in zip(own[0].T, SHAPES, strict=True):
        assert stats.kstest(column, stats.loggamma(shape).cdf).pvalue > 1e-4
    jumps = [((found[0] - starts) ** 2 * SHAPES).sum(1) for found in (own, other)]
    for first, second in (jumps, (own[1], other[1]), (own[2], other[2])):
        gap = first - second
        assert abs(gap.mean()) < 4 * gap.std() / COUNT**0.5


@pytest.mark.parametrize("size", [3, 7, 33])
def test_an_inverse_root_is_that_of_lapack(size):
    root_of = jax.jit(quick_inverse_root)

    @given(st.integers(0, 2**32), st.floats(0, 4))
    def check(seed, decades):
        rng = np.random.default_rng(seed)
        rows = rng.normal(size=(2, 2 * size, size)) * 10 ** rng.uniform(-decades, decades, size)
        matrix = rows.mT @ rows
        wanted = np.linalg.inv(np.linalg.cholesky(matrix)).mT
        unit = np.abs(wanted).max(-1, keepdims=True)
        np.testing.assert_allclose(root_of(matrix) / unit, wanted / unit, atol=1e-9)

    check()
    assert np.isnan(root_of(-np.ones((2, 1, 1)) * np.eye(size))).any()


def slopes(arm, context, num_arms, reward=None):
    common = numpyro.sample("common", dist.Normal(0.5, 1).expand([2]).to_event(1))
    spread = numpyro.sample("spread", dist.LogNormal(0, 1))
    noise = numpyro.sample("noise", dist.LogNormal(0, 1))
    with numpyro.plate("arm", num_arms):
        w = numpyro.sample("w", dist.Normal(common, spread).to_event(1))
    numpyro.sample("reward", dist.Normal((w[arm] * context).sum(-1), noise), obs=reward)


@pytest.mark.both_stacks
def test_the_collapsed_density_and_its_gradient_are_the_marginals():
    rng = np.random.default_rng(0)
    arm, context, reward = rng.integers(3, size=12), rng.normal(size=(12, 2)), rng.normal(size=12)
    batch = Batch(Rows(arm, context), reward, np.ones(12))
    model = read_model(slopes, batch.rows, reward, 3, "the test")
    assert list(model.reduction.sampled.shapes) == ["spread", "noise"]

    @jax.jit
    @jax.value_and_grad
    def found(z):
        evidence = Evidence.empty(model, Plan(batch, 12, 1, False)).added(model, batch, None)[0]
        return Collapsed(model, evidence).log_posterior(z)

    def exact(z):
        spread, noise = np.exp(z)
        covariance = context @ context.T * (1 + spread**2 * (arm[:, None] == arm))
        marginal = stats.multivariate_normal(context.sum(1) / 2, covariance + noise**2 * np.eye(12))
        return marginal.logpdf(reward) + stats.norm.logpdf(z).sum()

    points = rng.normal(size=(5, 2))
    assert np.ptp([found(z)[0] - exact(z) for z in points]) < 1e-9
    for z in points:
        wanted = [(exact(z + step) - exact(z - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
        np.testing.assert_allclose(found(z)[1], wanted, rtol=1e-6)
