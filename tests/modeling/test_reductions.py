"""Whatever is split off, summarised or collapsed, the density that is left is NumPyro's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import conditional_log_density, follows
from hypothesis import given
from hypothesis import strategies as st
from numpyro import sample
from numpyro.infer.util import log_density
from scipy import special, stats

import ppl_bandits as pb
from ppl_bandits.fitting.data import read_data
from ppl_bandits.fitting.fit import plan_for
from ppl_bandits.inference.conjugate import counts
from ppl_bandits.inference.lazy.collapsed import Collapsed
from ppl_bandits.inference.lazy.evidence import Evidence
from ppl_bandits.numerics.batching import take
from ppl_bandits.numerics.square_root import compress_by_key, inverse_root
from ppl_bandits.tracing.rewrites.special import log_beta, log_rising

ARMS, ROWS = 3, 40
PLACES = jnp.arange(3)[:, None] - jnp.arange(3)


def each(name, prior, *shape):
    return sample(name, prior.expand([ARMS, *shape]).to_event(len(shape)))


def scale(name, *shape):
    return sample(name, dist.HalfNormal(1.0).expand(shape))


def weights(name, *shape):
    return sample(name, dist.Normal(0.3, 1.0).expand(shape))


def rates():
    return each("rate", dist.BetaProportion(sample("mean", dist.Beta(2, 2)), 1 + scale("tight")))


def gp():
    kernel = scale("amplitude") ** 2 * jnp.exp(-((PLACES / scale("length")) ** 2))
    return sample("f", dist.MultivariateNormal(0.0, kernel + 0.01 * jnp.eye(3)))


def correlated():
    root = scale("spread", 2)[:, None] * sample("shape", dist.LKJCholesky(2))
    return each("w", dist.MultivariateNormal(weights("common", 2), scale_tril=root))


def slopes():
    return weights("common", 10) + scale("spread", 10) * each("z", dist.Normal(), 10)


def normal(mean):
    return dist.Normal(mean, scale("noise"))


# The likelihood as a function of arm, x [rows, 2] and group; the reward's kind; the latents that
# are collapsed; and whether the rows are summarised.
CASES = {
    "beta": (lambda a, x, g: dist.Bernoulli(rates()[a]), "coin", "rate", True),
    "masked binomial": (
        lambda a, x, g: dist.Binomial(3 + g, rates()[a]).mask(x[:, 0] > 1),
        *("coin", "rate", True),
    ),
    "exposure": (
        lambda a, x, g: dist.Poisson(x[:, 0] * each("r", dist.Gamma(scale("k"), scale("b")))[a]),
        *("count", "r", True),
    ),
    "waiting": (
        lambda a, x, g: dist.Exponential(each("r", dist.Exponential(scale("b")), 2)[a, g] / 2),
        *("size", "r", True),
    ),
    "classes": (
        lambda a, x, g: dist.Categorical(each("p", dist.Dirichlet(scale("k", 3)))[a]),
        *("coin", "p", True),
    ),
    "shrunk beta": (lambda a, x, g: dist.Bernoulli(0.9 * rates()[a]), "coin", "", True),
    "logits": (
        lambda a, x, g: dist.Bernoulli(logits=scale("s") * weights("w", 3)[a] + weights("v", 2)[g]),
        *("coin", "", True),
    ),
    "log rate": (
        lambda a, x, g: dist.Poisson(jnp.exp(scale("s") * weights("w", 3))[a] * x[:, 1]),
        *("count", "", True),
    ),
    "gamma": (
        lambda a, x, g: dist.Gamma(scale("k"), scale("r", 3)[a] / x[:, 0]),
        *("size", "", True),
    ),
    "share": (lambda a, x, g: dist.Beta(scale("k"), scale("r", 3)[a]), "share", "", True),
    "geometric": (lambda a, x, g: dist.Geometric(rates()[a]), "count", "rate", True),
    "shrunk geometric": (lambda a, x, g: dist.Geometric(0.9 * rates()[a]), "count", "", True),
    "softmax": (
        lambda a, x, g: dist.Categorical(logits=scale("s") * weights("w", 3, 4)[a]),
        *("coin", "", True),
    ),
    "hurdle": (
        lambda a, x, g: dist.HurdleLogNormal(rates()[a], weights("w", 3)[a], scale("s")),
        *("count", "", True),
    ),
    "centred": (
        lambda a, x, g: normal(each("w", dist.Normal(weights("common"), scale("spread")))[a]),
        *("size", "common w", True),
    ),
    "slopes": (lambda a, x, g: normal((slopes()[a] * jnp.tile(x, 5)).sum(-1)), "size", "z", True),
    "correlated": (
        lambda a, x, g: normal(jnp.einsum("nd,nd->n", correlated()[a], x)),
        *("size", "common w", True),
    ),
    "arms last": (lambda a, x, g: normal(x[:, 0] * weights("w", 3, 3)[g, a]), "size", "w", True),
    "process": (lambda a, x, g: normal(gp()[a]), "size", "f", True),
    "neighbours": (
        lambda a, x, g: normal(jnp.cumsum(weights("w", 3))[a] + 0 * x[:, 0]),
        *("size", "w", True),
    ),
    "amplitude": (
        lambda a, x, g: normal(scale("k") * ((jnp.sin(x) * scale("s", 2)) @ weights("w", 2)) - 1),
        *("size", "w", True),
    ),
    "branches": (
        lambda a, x, g: dist.LogNormal(
            jnp.where(x[:, 0] > 1, weights("w", 3)[a] * jnp.log(x[:, 0] - 1), -weights("v", 3)[a]),
            scale("noise", 3)[a] / jnp.sqrt(x[:, 1]),
        ).mask(g == 0),
        *("size", "v w", True),
    ),
    "one-hot": (
        lambda a, x, g: normal(
            (jax.nn.one_hot(a, 3)[:, :, None] * x[:, None]).reshape(-1, 6) @ weights("w", 6)
        ),
        *("size", "w", True),
    ),
    "product": (
        lambda a, x, g: normal(weights("w", 3)[a] * weights("gain") * x[:, 0]),
        *("size", "w", True),
    ),
    "variance of a mean": (
        lambda a, x, g: dist.Normal(
            weights("w", 3)[a],
            jnp.sqrt(scale("s") ** 2 / x[:, 0]) * (scale("t", 3)[a] * x[:, 1]) ** -0.5,
        ),
        *("size", "w", True),
    ),
    "saturating": (lambda a, x, g: normal(jnp.tanh(x @ weights("w", 2))), "size", "", False),
    "noise by row": (
        lambda a, x, g: dist.Normal(weights("w", 3)[a], scale("s") + x[:, 0]),
        *("size", "", False),
    ),
    "learnt mask": (
        lambda a, x, g: dist.Bernoulli(rates()[a]).mask(x[:, 0] > scale("cut")),
        *("coin", "", False),
    ),
    "overdispersed": (
        lambda a, x, g: dist.NegativeBinomial2(scale("m", 3)[a], scale("k")),
        *("count", "", False),
    ),
}


def model_of(likelihood, arm, context, num_arms, reward=None, weight=1.0):
    numpyro.deterministic("value", jnp.zeros(len(arm)))
    fn = likelihood(arm, context["x"], context["group"])
    with numpyro.handlers.scale(scale=weight):
        sample("reward", fn, obs=reward)


@pytest.mark.verify(but=["gamma", "hurdle", "one-hot"])
@pytest.mark.parametrize("case", CASES)
def test_the_reduced_density_times_the_conditional_is_the_joint(case, float64):
    likelihood, kind, collapsed, summarised = CASES[case]
    rng, function = np.random.default_rng(0), functools.partial(model_of, likelihood)
    reward = {
        "coin": rng.integers(0, 2, ROWS),
        "count": rng.poisson(1.5, ROWS),
        "size": rng.uniform(0.2, 3, ROWS),
        "share": rng.beta(2, 2, ROWS),
    }[kind]
    context = {"x": rng.uniform(0.5, 1.5, (ROWS, 2)), "group": rng.integers(0, 2, ROWS)}
    data = {"arm": rng.integers(0, 2, ROWS), "context": context, "num_arms": ARMS, "reward": reward}
    model, batch, *_ = read_data(function, data)
    reduction, weight = model.reduction, rng.uniform(0.5, 2, ROWS)
    assert sorted(model.shapes.keys() - reduction.sampled.shapes.keys()) == collapsed.split()
    assert (not reduction.sampled.observed) == summarised

    def point(z):
        batches = (take(batch._replace(weight=weight), x) for x in (slice(-1), slice(-1, None)))
        evidence = Evidence.empty(model, plan_for(batch)).added(model, next(batches), None)[0]
        evidence = evidence.added(model, next(batches), jnp.array(0.5))[0]
        latents, target, found = model.constrain(z), Collapsed(model, evidence), {}
        own = reduction.sampled.unconstrain({n: latents[n] for n in reduction.sampled.shapes})
        if reduction.counted:
            found["counts"] = counts.parameters(reduction.counted, evidence.counts, latents)
        if reduction.gaussian:
            found["gaussian"] = target.conditional(reduction.sampled.constrain(own))
        faded = {"weight": np.append(weight[:-1] / 2, weight[-1])}
        joint = log_density(function, (), data | faded, latents)[0]
        priors = reduction.sampled.log_density(reduction.sampled.shapes, latents)
        jacobian = reduction.sampled.log_prior(own) - priors
        return latents, found, target.log_posterior(own) - jacobian - joint

    points = jax.device_get(jax.jit(jax.vmap(point))(rng.normal(0, 0.7, (6, model.dim))))
    gaps = [
        gap + conditional_log_density(reduction, found, latents)
        for latents, found, gap in (take(points, number) for number in range(6))
    ]
    assert np.ptp(gaps) < 1e-7


@pytest.mark.parametrize(("case", "blocks"), [("slopes", 3), ("arms last", 3), ("neighbours", 1)])
def test_arms_are_collapsed_apart_only_where_they_are_independent(case, blocks, float64):
    context = {"x": np.ones((1, 2)), "group": [0]}
    data = {"context": context, "num_arms": ARMS}
    model = read_data(functools.partial(model_of, CASES[case][0]), data, complete=False).model
    assert model.reduction.gaussian.count == blocks


def hurdle(arm, num_arms, reward=None):
    bought, amount = (None, None) if reward is None else (reward["bought"], reward["amount"])
    with numpyro.plate("arm", num_arms):
        rate, basket = sample("rate", dist.Beta(1, 1)), sample("basket", dist.Normal(1, 2))
    numpyro.deterministic("value", rate[arm] * jnp.exp(basket[arm]))
    bought = sample("bought", dist.Bernoulli(rate[arm]), obs=bought)
    with numpyro.handlers.mask(mask=bought == 1):
        sample("amount", dist.LogNormal(basket[arm], 0.5), obs=amount)


def test_a_hurdle_of_conjugate_parts_is_exact():
    found = pb.explain(hurdle, num_arms=2)
    assert found.exact
    assert found.family == "Beta-Bernoulli and linear-Gaussian"
    reward = {"bought": [1, 0, 1, 0, 0], "amount": [np.e, 0, np.e**3, 0, 0]}
    posterior = pb.fit(hurdle, pb.Conjugate(), arm=[0, 0, 0, 0, 1], reward=reward, num_arms=2)
    draws, precision = posterior.sample(2000), 1 / 4 + 2 * 4
    assert posterior.method == "Conjugate"
    for x, truth in (
        (draws["rate"][:, 0], stats.beta(3, 3)),
        (draws["basket"][:, 0], stats.norm((1 / 4 + 4 * 4) / precision, precision**-0.5)),
        (draws["basket"][:, 1], stats.norm(1, 2)),
    ):
        assert follows(x, truth)


def own_variances(prior, arm, context, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        variance = sample("variance", dist.InverseGamma(3.0, 2.0))
        w = sample("w", prior(variance))
    sample("reward", dist.Normal((w[arm] * context).sum(-1), jnp.sqrt(variance[arm])), obs=reward)


@pytest.mark.verify
@pytest.mark.parametrize(
    "prior",
    [
        lambda v: dist.MultivariateNormal(jnp.zeros(2), 4 * v[:, None, None] * jnp.eye(2)),
        lambda v: dist.MultivariateNormal(
            0.0, precision_matrix=jnp.eye(2) / (4 * v[:, None, None])
        ),
        lambda v: dist.Normal(jnp.zeros(2), 2 * jnp.sqrt(v)[:, None]).to_event(1),
    ],
)
def test_a_variance_for_each_arms_weights_is_exact(prior):
    rng = np.random.default_rng(0)
    arm, x = np.arange(12) % 3, rng.normal(size=(12, 2))
    y = rng.normal(size=12) * (1 + arm)
    model = functools.partial(own_variances, prior)
    draws = pb.fit(model, pb.Conjugate(), arm=arm, context=x, reward=y, num_arms=3).sample(2000)
    x, y = x[arm == 2], y[arm == 2]
    error = y @ np.linalg.solve(np.eye(4) + 4 * x @ x.T, y)
    assert follows(draws["variance"][:, 2], stats.invgamma(3 + 2, scale=2 + error / 2))


def test_a_variance_from_another_arm_is_not_exact():
    def prior(v):
        return dist.MultivariateNormal(0.0, v[::-1, None, None] * jnp.eye(2))

    model = functools.partial(own_variances, prior)
    assert not pb.explain(model, context=np.ones((1, 2)), num_arms=3).exact


def test_an_exposure_and_a_scale_are_exact_and_a_negative_one_is_reported():
    def visits(arm, context, num_arms, reward=None):
        rate = sample("rate", dist.Gamma(2.0, 1.0).expand([num_arms]))
        with numpyro.handlers.scale(scale=0.5):
            sample("reward", dist.Poisson(context * rate[arm]), obs=reward)

    data = {"arm": [0, 1, 1], "reward": [1, 4, 2], "num_arms": 2}
    draws = pb.fit(visits, pb.Conjugate(), context=[1.0, 3.0, 5.0], **data).sample(2000)
    assert follows(draws["rate"][:, 1], stats.gamma(2 + 3, scale=1 / (1 + 4)))
    with pytest.warns(pb.InferenceWarning, match="negative weight or exposure"):
        pb.fit(visits, context=[1.0, 3.0, -5.0], **data)


def test_explain_names_the_plan_and_the_line_in_the_way():
    def both(arm, context, num_arms, reward=None):
        noise = sample("noise", dist.HalfNormal(1.0))
        with numpyro.plate("arm", num_arms):
            rate, time = sample("rate", dist.Beta(1, 1)), sample("time", dist.Normal())
            slope = sample("slope", dist.Normal())
        numpyro.deterministic("value", rate[arm])
        sample("click", dist.Bernoulli(rate[arm]), obs=reward["click"])
        sample("stay", dist.Normal(time[arm], noise), obs=reward["stay"])
        sample("spend", dist.StudentT(3, slope[arm] * context, noise), obs=reward["spend"])

    text = str(pb.explain(both, context=[1.0], num_arms=4))
    for line in (
        "Exact: proved to be Beta-Bernoulli.",
        "Summarised: the rows of 'stay', as sums of squares and products for each of 4 arms.",
        "Collapsed, and drawn exactly given the rest: time[4].",
        "Sampled: noise, slope[4].",
        'of test_reductions.py: sample("spend", dist.StudentT(3',
    ):
        assert line in text


positive = st.floats(-6, 6).map(lambda power: 10**power)


@pytest.mark.verify
@given(positive, positive)
def test_ratios_of_gamma_functions_match_scipy(a, b):
    with jax.enable_x64(True):
        assert jax.jit(log_beta)(a, b) == pytest.approx(special.betaln(a, b), rel=1e-8, abs=1e-8)
        slopes = jax.jit(jax.grad(log_beta, (0, 1)))(a, b)
        rising = jax.jit(log_rising)(1e9 * a, 3.0)
    np.testing.assert_allclose(
        slopes, special.digamma([a, b]) - special.digamma(a + b), 1e-8, 1e-10
    )
    assert rising == pytest.approx(np.log(1e9 * a + np.arange(3)).sum(), rel=1e-12)


@given(st.integers(0, 2**32), st.sampled_from([1, 3, 6]))
def test_roots_by_key_hold_each_keys_gram_matrix(seed, size):
    rng = np.random.default_rng(seed)
    key, rows = rng.integers(0, rng.integers(1, 5), 100), rng.normal(size=(100, size))
    rows[rng.random(100) < 0.2] = 0
    with jax.enable_x64(True):
        roots = np.array(jax.jit(compress_by_key)(np.tile(np.eye(size), (4, 1, 1)), key, rows))
        grams = np.array([np.eye(size) + rows[key == k].T @ rows[key == k] for k in range(4)])
        inverse = np.array(jax.jit(inverse_root)(grams))
    np.testing.assert_allclose(roots.mT @ roots, grams, atol=1e-10)
    np.testing.assert_allclose(inverse @ inverse.mT, np.linalg.inv(grams), atol=1e-10)
