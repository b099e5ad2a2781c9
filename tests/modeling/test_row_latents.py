"""Latents that each row has of its own, against sums and integrals written out in SciPy."""

import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import strategies
from numpyro import sample
from scipy import integrate, special, stats

import ppl_bandits as pb
from ppl_bandits.fitting.data import read_data

pytestmark = pytest.mark.usefixtures("float64")


def around(body):
    """Make a model of `body(m, reward)`, in which `m` is a positive latent for the row's arm."""

    def model(arm, reward=None):
        body(sample("m", dist.LogNormal().expand([2]))[arm], reward)

    return model


def read(body, reward):
    """Return the model, and a function of `m` that gives each row's likelihood and value."""
    reward = jax.tree.map(np.asarray, reward, is_leaf=lambda x: isinstance(x, list))
    count = len(jax.tree.leaves(reward)[0])
    model, batch, *_ = read_data(around(body), {"arm": [1] * count, "reward": reward})

    def at(m, reward=batch.reward):
        latents = {"m": jnp.array([1.0, m])}
        each = jax.vmap(model.row_log_likelihood, (None, 0, 0))
        return each(model.given(latents), batch.rows, reward), model.value(latents, batch.rows)[0]

    return model, jax.jit(at)


def integral(density, low, high):
    return integrate.quad_vec(density, low, high, epsabs=0, epsrel=1e-10, points=[0.5, 1, 2, 6])[0]


def classes(m, y):
    z = sample("z", dist.Categorical(jnp.stack([m, 1 + 0 * m], -1) / (1 + m[:, None])))
    sample("reward", dist.Normal(np.array([-1.0, 2.0])[z], 1.0), obs=y)


def thinned(m, y):
    n = sample("n", dist.Binomial(9, m / (1 + m)), infer={"enumerate": "parallel"})
    sample("reward", dist.Binomial(n, 0.5), obs=y)


def gamma_poisson(m, y):
    sample("reward", dist.Poisson(3 * sample("u", dist.Gamma(0.2, 1 / m))), obs=y)


def beta_binomial(m, y):
    sample("reward", dist.Binomial(9, sample("u", dist.Beta(m, 0.3))), obs=y)


def dirichlet(m, y):
    shares = sample("u", dist.Dirichlet(m[:, None] * jnp.arange(1, 7)))
    numpyro.deterministic("value", shares[:, 5])
    sample("reward", dist.Multinomial(4, shares), obs=y)


def gaussians(m, y):
    u = sample("u", dist.Normal(m[:, None], m[:, None]).expand([len(m), 8]).to_event(1))
    sample("reward", dist.Normal(u.sum(-1), 0.5), obs=y)


def logit_normal(m, y):
    sample("reward", dist.Binomial(9, logits=sample("u", dist.Normal(1.0, m))), obs=y)


def student(m, y):
    precision = sample("u", dist.Gamma(m, m))
    sample("reward", dist.Normal(1.0, precision**-0.5), obs=y)


def two_effects(m, y):
    u = sample("u", dist.Normal(0.0, m / 2))
    sample("reward", dist.Poisson(jnp.exp(sample("v", dist.Normal(u, 0.5)))), obs=y)


def class_and_effect(m, y):
    z, u = sample("z", dist.Bernoulli(0.7 + 0 * m)), sample("u", dist.Normal(0.0, m))
    sample("reward", dist.Poisson(z * jnp.exp(u) + 0.1), obs=y)


def poisson_lognormal(y, sd, factor=1.0, floor=0.0):
    def density(u):
        return stats.poisson.pmf(y, factor * np.exp(u) + floor) * stats.norm.pdf(u, 0, sd)

    return integral(density, -10 * sd - 5, 10 * sd + 7)


M, Y, N = 1.7, np.array([0, 1, 4, 9]), np.arange(10)[:, None]
COUNTS = np.array([[4, 0, 0, 0, 0, 0], [0, 1, 0, 1, 0, 2]])
# The rewards, how the latent goes, their likelihood, and the value.
CASES = {
    classes: (
        Y,
        "summed",
        (M * stats.norm.pdf(Y, -1) + stats.norm.pdf(Y, 2)) / (1 + M),
        (2 - M) / (1 + M),
    ),
    thinned: (Y, "summed", stats.binom.pmf(Y, 9, M / (1 + M) / 2), 4.5 * M / (1 + M)),
    gamma_poisson: (Y, "conjugacy", stats.nbinom.pmf(Y, 0.2, 1 / (1 + 3 * M)), 0.6 * M),
    beta_binomial: (Y, "conjugacy", stats.betabinom.pmf(Y, 9, M, 0.3), 9 * M / (M + 0.3)),
    dirichlet: (
        COUNTS,
        "conjugacy",
        stats.dirichlet_multinomial.pmf(COUNTS, M * np.arange(1, 7), 4),
        6 / 21,
    ),
    gaussians: (Y, "conjugacy", stats.norm.pdf(Y, 8 * M, np.sqrt(8 * M**2 + 0.25)), 8 * M),
    logit_normal: (
        Y,
        "quadrature",
        integral(
            lambda u: stats.binom.pmf(Y, 9, special.expit(u)) * stats.norm.pdf(u, 1, M), -20, 20
        ),
        integral(lambda u: 9 * special.expit(u) * stats.norm.pdf(u, 1, M), -20, 20),
    ),
    student: (Y, "quadrature", stats.t.pdf(Y, 2 * M, 1), 1.0),
    two_effects: (
        Y,
        "quadrature",
        poisson_lognormal(Y, np.hypot(M / 2, 0.5)),
        np.exp((M**2 / 4 + 0.25) / 2),
    ),
    class_and_effect: (
        Y,
        "quadrature",
        0.7 * poisson_lognormal(Y, M, floor=0.1) + 0.3 * stats.poisson.pmf(Y, 0.1),
        0.7 * np.exp(M**2 / 2) + 0.1,
    ),
}


@pytest.mark.verify(but=["beta_binomial", "classes", "dirichlet"])
@pytest.mark.parametrize("body", CASES, ids=lambda body: body.__name__)
def test_the_likelihood_and_the_value_are_those_of_the_marginal(body):
    reward, way, likelihood, value = CASES[body]
    model, at = read(body, reward)
    assert way in model.integrals.values()
    assert list(model.shapes) == ["m"]
    found, precision = at(M), 1e-4 if way == "quadrature" else 1e-9
    np.testing.assert_allclose(found[0], np.log(likelihood), atol=precision)
    assert found[1] == pytest.approx(value, rel=precision)


@pytest.mark.verify
@pytest.mark.parametrize("body", [gamma_poisson, logit_normal, gaussians, thinned])
def test_the_gradient_is_that_of_the_marginal(body):
    at = read(body, Y)[1]
    slope = (at(M + 1e-5)[0] - at(M - 1e-5)[0]).sum() / 2e-5
    assert jax.jit(jax.grad(lambda m: at(m)[0].sum()))(M) == pytest.approx(float(slope), rel=1e-4)


@pytest.mark.verify
@pytest.mark.parametrize("prior", [dist.Gamma(2.0, 1.0), dist.LogNormal()])
def test_a_class_that_rules_a_reward_out_leaves_the_gradient_right(prior):
    def model(arm, reward=None):
        rate = sample("rate", prior) * sample("z", dist.Bernoulli(0.6 + 0 * arm))
        sample("reward", dist.Poisson(rate), obs=reward)

    def inflated(arm, reward=None):
        sample("reward", dist.ZeroInflatedPoisson(0.4 + 0 * arm, sample("rate", prior)), obs=reward)

    def slope(function):
        read, batch, *_ = read_data(function, {"arm": 0 * Y, "reward": Y})
        return jax.jit(jax.grad(read.log_likelihood))(jnp.ones(1), batch)

    np.testing.assert_allclose(slope(model), slope(inflated))


def test_a_value_with_a_jump_is_still_its_expectation():
    def body(m, y):
        u = sample("u", dist.Normal(m))
        numpyro.deterministic("value", 1.0 * (u > 1))
        sample("reward", dist.Normal(u, 0.5), obs=y)

    at, means = read(body, Y)[1], np.linspace(0.1, 2, 20)
    np.testing.assert_allclose([at(m)[1] for m in means], stats.norm.cdf(means - 1), atol=0.002)


@pytest.mark.verify(but=["square"])
@pytest.mark.parametrize(
    "given",
    [
        pytest.param(lambda u: dist.Normal(u**2, 0.1), id="square"),
        pytest.param(lambda u: dist.Normal(u * u, 0.01), id="product"),
        pytest.param(lambda u: dist.Normal(jnp.abs(u), 0.1), id="absolute"),
        pytest.param(lambda u: dist.Normal(jnp.sin(3 * u), 0.1), id="sine"),
        pytest.param(
            lambda u: dist.MixtureSameFamily(
                dist.Categorical(np.full(2, 0.5)), dist.Normal(u[:, None] + np.array([0, 2]), 0.05)
            ),
            id="mixture",
        ),
    ],
)
def test_quadrature_finds_every_peak(given):
    def body(m, y):
        sample("reward", given(sample("u", dist.Normal(m))), obs=y)

    @jax.jit
    def on_a_grid(m):
        u = jnp.linspace(-8, 8, 32_001)
        terms = dist.Normal(m).log_prob(u) + given(u).log_prob(rewards[:, None])
        return (jax.nn.logsumexp(terms, -1) + np.log(16 / 32_000)).sum()

    rewards = np.array([0.7, 0.9, 3.0])
    at = read(body, rewards)[1]
    found = jax.jit(jax.value_and_grad(lambda m: at(m)[0].sum()))(0.3)
    np.testing.assert_allclose(found, jax.value_and_grad(on_a_grid)(0.3), atol=1e-3)


def test_quadrature_finds_the_peak_of_any_count():
    def body(m, y):
        sample("reward", dist.Poisson(jnp.exp(m * sample("u", dist.Normal(0 * m)))), obs=y)

    at = read(body, [1])[1]

    @hypothesis.given(strategies.floats(0.2, 3), strategies.integers(0, 3000))
    def agrees(sd, count):
        u = np.linspace(-12 * sd, 10, 400_001)
        terms = count * u - np.exp(u) - special.gammaln(count + 1) + stats.norm.logpdf(u, 0, sd)
        exact = special.logsumexp(terms) + np.log(u[1] - u[0])
        assert at(sd, np.array([count]))[0][0] == pytest.approx(exact, abs=1e-4)

    agrees()


def test_sites_that_share_a_class_are_summed_together():
    def body(m, y):
        z = sample("z", dist.Bernoulli(m / (1 + m)))
        numpyro.deterministic("value", 1.0 * z)
        sample("a", dist.Bernoulli(0.1 + 0.7 * z), obs=y["a"])
        sample("b", dist.Poisson(1 + 2 * z), obs=y["b"])

    a, b = np.array(list(itertools.product([0, 1], [0, 3]))).T
    each = [stats.bernoulli.pmf(a, 0.1 + 0.7 * z) * stats.poisson.pmf(b, 1 + 2 * z) for z in (0, 1)]
    exact = np.log((each[0] + M * each[1]) / (1 + M))
    np.testing.assert_allclose(read(body, {"a": a, "b": b})[1](M)[0], exact)


def test_a_missing_input_is_integrated_out_under_obs_mask():
    def body(m, y):
        numpyro.deterministic("value", 2 * m)
        x = sample("x", dist.Normal(m), obs=y["x"], obs_mask=y["known"])
        sample("y", dist.Normal(2 * x), obs=y["y"])

    found = read(body, {"x": [0.5, 0.5], "known": [1.0, 0.0], "y": [2.0, 2.0]})[1](M)[0]
    seen = stats.norm.logpdf(0.5, M) + stats.norm.logpdf(2, 1)
    np.testing.assert_allclose(found, [seen, stats.norm.logpdf(2, 2 * M, 5**0.5)])


@pytest.mark.verify
@pytest.mark.slow
def test_a_jump_that_quadrature_cannot_follow_is_reported():
    def body(m, y):
        passed = sample("u", dist.Normal(jnp.log(m))) > 0
        sample("reward", dist.Bernoulli(jnp.where(passed, 0.9, 0.1)), obs=y)

    data = {"arm": [0, 0], "reward": [0, 1], "weight": [300, 700]}
    with pytest.warns(pb.InferenceWarning) as caught:
        pb.fit(around(body), pb.Laplace(), progress=False, **data)
    assert any("Quadrature" in str(warning.message) for warning in caught)


def wide(size, family):
    return lambda m: sample("u", family.expand([len(m), size]).to_event(1)).sum(-1)


@pytest.mark.parametrize(
    ("effect", "message"),
    [
        (wide(4, dist.Normal()), "4 continuous latents.*limit of 3"),
        (wide(13, dist.Bernoulli(0.5)), "8,192 terms.*limit of 4,096"),
        (lambda m: sample("u", dist.Poisson(m)), "no fixed upper limit"),
        (lambda m: jnp.cumsum(sample("u", dist.Normal(m))), "couples its rows.*level\\["),
        (lambda m: jnp.roll(sample("u", dist.Normal(m)), 1), "couples its rows"),
        (lambda m: sample("u", dist.GaussianRandomWalk(1.0, len(m))), "one joint distribution"),
        (
            lambda m: sample("w", dist.Normal(sample("u", dist.Normal(m))[0])) + m,
            "depends on the rows",
        ),
    ],
)
def test_what_cannot_be_integrated_is_refused(effect, message):
    model = around(lambda m, y: sample("reward", dist.Poisson(jnp.exp(effect(m))), obs=y))
    with pytest.raises(ValueError, match=message):
        pb.fit(model, arm=[0, 1, 1], reward=[0, 1, 2])


def test_totals_are_refused():
    with pytest.raises(ValueError, match="own latent 'u'"):
        pb.fit(around(gamma_poisson), arm=[0], reward=[4], trials=3)
