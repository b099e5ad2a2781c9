"""A reward's mean where NumPyro has no formula, and what happens where there is no mean."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions import transforms as tf
from scipy import integrate, special, stats

import ppl_bandits as pb
from ppl_bandits.modeling.reading.means import expectation
from ppl_bandits.modeling.reading.sites import steadied, terms


def through(base, *transforms):
    return dist.TransformedDistribution(base, list(transforms))


def between(reference, low, high):
    return reference.expect(lb=low, ub=high, conditional=True)


def own(family):
    """Hide a family's mean, as in a distribution that a user wrote."""

    class Own(dist.Distribution):
        support = dist.constraints.real

        def __init__(self, loc):
            self.inner = family(loc)
            super().__init__(jnp.shape(loc))

        def sample(self, key, sample_shape=()):
            return self.inner.sample(key, sample_shape)

        def log_prob(self, value):
            return self.inner.log_prob(value)

    return Own


SIGMOID, EXP = tf.SigmoidTransform(), tf.ExpTransform()
MEANS = {
    "sigmoid of normal": (
        lambda m: through(dist.Normal(m, 2.0), SIGMOID),
        lambda m: stats.norm(m, 2).expect(special.expit),
    ),
    "exp of normal": (lambda m: through(dist.Normal(m, 3.0), EXP), lambda m: np.exp(m + 4.5)),
    "sigmoid of cauchy": (
        lambda m: through(dist.Cauchy(m), SIGMOID),
        lambda m: stats.cauchy(m).expect(special.expit),
    ),
    "root of gamma": (
        lambda m: through(dist.Gamma(0.3, jnp.exp(m)), tf.PowerTransform(0.5)),
        lambda m: special.gamma(0.8) / special.gamma(0.3) * np.exp(-m / 2),
    ),
    "affine": (
        lambda m: through(dist.Gumbel(m), tf.AffineTransform(1.0, 2.0).inv),
        lambda m: (m + np.euler_gamma - 1) / 2,
    ),
    "logistic above": (
        lambda m: dist.TruncatedDistribution(dist.Logistic(m, 0.5), low=0.0),
        lambda m: between(stats.logistic(m, 0.5), 0, 60),
    ),
    "laplace far below": (
        lambda m: dist.TruncatedDistribution(dist.Laplace(m), high=-900.0),
        lambda m: -901.0,
    ),
    "student above": (
        lambda m: dist.TruncatedDistribution(dist.StudentT(1.5, m), low=0.0),
        lambda m: m + (1.5 + m**2) / 0.5 * stats.t(1.5).pdf(m) / stats.t(1.5).cdf(m),
    ),
    "cauchy between": (
        lambda m: dist.TruncatedCauchy(m, 0.3, low=0.0, high=50.0),
        lambda m: between(stats.cauchy(m, 0.3), 0, 50),
    ),
    "folded": (
        lambda m: dist.FoldedDistribution(dist.Normal(m)),
        lambda m: stats.foldnorm(abs(m)).mean(),
    ),
    "censored": (lambda m: dist.RightCensoredDistribution(dist.Normal(m), True), lambda m: m),
    "hurdle": (
        lambda m: dist.HurdleDistribution(through(dist.Normal(m), EXP), gate=0.25),
        lambda m: 0.75 * np.exp(m + 0.5),
    ),
    "mixture": (
        lambda m: dist.Mixture(
            dist.Categorical(jnp.array([0.25, 0.75])),
            through(dist.Normal(jnp.stack([m, -m], -1)), EXP),
        ),
        lambda m: 0.25 * np.exp(m + 0.5) + 0.75 * np.exp(0.5 - m),
    ),
}
NO_MEAN = {
    "cauchy above": lambda m: dist.TruncatedCauchy(m, low=0.0),
    "cauchy up to infinity": lambda m: dist.TruncatedCauchy(m, low=0.0, high=jnp.inf),
    "shifted cauchy": lambda m: through(dist.Cauchy(), tf.AffineTransform(m, 2.0)),
    "folded cauchy": lambda m: dist.FoldedDistribution(dist.Cauchy(m)),
    "censored cauchy": lambda m: dist.LeftCensoredDistribution(dist.Cauchy(m)),
    "exp of student": lambda m: through(dist.StudentT(5.0, m), EXP),
    "exp of laplace": lambda m: through(dist.Laplace(m), EXP),
    "student above": lambda m: dist.TruncatedDistribution(dist.StudentT(0.9, m), low=0.0),
    "power law": lambda m: dist.LowerTruncatedPowerLaw(m / 10 - 1.5, 1.0),
    "own cauchy": own(dist.Cauchy),
}
LOCATIONS = np.array([-2.0, 0.0, 1.5])


@pytest.mark.verify(but=["censored", "hurdle", "mixture", "root of gamma"])
@pytest.mark.parametrize("name", MEANS)
def test_a_mean_and_its_slope_match_scipy(float64, name):
    family, reference = MEANS[name]
    mean, pull = jax.jit(lambda m: jax.vjp(lambda m: expectation(family(m)).value, m))(LOCATIONS)
    # The fold is a kink between two nodes, where the rule is of second order only.
    rtol = 1e-3 if name == "folded" else 1e-6
    np.testing.assert_allclose(mean, [reference(m) for m in LOCATIONS], rtol)
    assert np.isfinite(jax.jit(lambda pull: pull(np.ones(3)))(pull)).all()


@pytest.mark.parametrize("name", NO_MEAN)
def test_no_mean_is_made_up(float64, name):
    mean = jax.jit(lambda m: expectation(NO_MEAN[name](m)).value)(LOCATIONS)
    assert not np.isfinite(mean).any()


def by_quadrature(log_density, low, high):
    """Return the mean between bounds, from steps that grow away from each."""
    steps = np.geomspace(1e-13, min(high - low, 1e4), 200_001)
    x = np.unique(np.concatenate([low + steps, high - steps]).clip(low, high))
    x = x[np.isfinite(x)]
    weight = np.exp(log_density(x) - log_density(x).max())
    return np.trapezoid(x * weight, x) / np.trapezoid(weight, x)


FAR = np.array([-1e4, -300, -45, -21, -19, -9, -6.4, -1, 0.2, 0.5, 3, 9, 45, 1e4])


@pytest.mark.parametrize(
    ("low", "high"), [(0.0, None), (None, 1.0), (0.0, 1.0), (0.0, np.inf), (0.0, 1e-6)]
)
def test_a_truncated_normal_has_its_mean_and_density_far_in_either_tail(float64, low, high):
    def at(loc):
        fn = dist.TruncatedNormal(loc, 0.8, low=low, high=high)
        site = {"fn": fn, "value": 5e-7, "is_observed": True, "scale": None}
        return expectation(fn).value, terms(site, site["value"]).log_prob

    (mean, density), (slope, _) = jax.jit(jax.vmap(lambda x: jax.jvp(at, (x,), (1.0,))))(FAR)
    ends = -np.inf if low is None else low, np.inf if high is None else high
    expected = [by_quadrature(stats.norm(loc, 0.8).logpdf, *ends) for loc in FAR[:-1]]
    np.testing.assert_allclose(mean[1:-1], expected[1:], 1e-6)
    # That far out, the density is an exponential from the bound.
    if low == 0 and high != 1e-6:
        assert mean[0] == pytest.approx(0.8**2 / 1e4, rel=1e-6)
    assert np.isfinite(mean).all()
    assert (slope > -1e-12).all()
    reference = stats.truncnorm(*((end - FAR) / 0.8 for end in ends), FAR, 0.8).logpdf(5e-7)
    np.testing.assert_allclose(density, reference, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("high", [None, 1.0])
@pytest.mark.parametrize(
    ("base", "log_density"),
    [
        (dist.Normal, lambda z: -(z**2) / 2),
        (dist.Laplace, lambda z: -np.abs(z)),
        (dist.Logistic, stats.logistic.logpdf),
        (dist.SoftLaplace, lambda z: -np.logaddexp(z, -z)),
    ],
)
def test_a_truncated_density_and_its_draws_hold_far_in_a_tail(float64, base, log_density, high):
    locations = np.array([-900.0, -45.0, -21.0, -8.0, 0.3, 45.0, 900.0])

    def at(loc):
        fn = dist.TruncatedDistribution(base(loc, 1.0), low=0.0, high=high)
        steady = steadied(fn).expand([4000])  # which copies it, as a mixture does
        return steady.log_prob(0.01)[0], steady.sample(jax.random.key(0))

    for loc, density, draws in zip(locations, *jax.jit(jax.vmap(at))(locations), strict=True):
        x = np.linspace(0, high or (max(loc, 0) + 40), 400_001)
        x = np.union1d(x, np.linspace(0, 0.05, 100_001))
        heights = log_density(x - loc)
        mass = integrate.cumulative_trapezoid(np.exp(heights - heights.max()), x, initial=0)
        expected = log_density(0.01 - loc) - heights.max() - np.log(mass[-1])
        assert density == pytest.approx(expected, abs=1e-5)
        assert stats.kstest(np.interp(draws, x, mass / mass[-1]), "uniform").pvalue > 1e-3


def test_a_prediction_far_in_a_tail_is_in_the_support():
    def model(context, reward=None):
        w = numpyro.sample("w", dist.Normal(1.0, 1e-3))
        numpyro.sample("reward", dist.TruncatedNormal(w * context, 1.0, low=0.0), obs=reward)

    posterior = pb.fit(model, pb.Laplace(), context=[1.0, -50.0], reward=[1.0, 0.02])
    found = posterior.predict(2000, context=[-50.0])
    assert found["value"].mean() == pytest.approx(1 / 50, rel=0.01)
    assert found["reward"].mean() == pytest.approx(1 / 50, rel=0.1)


@pytest.mark.parametrize(
    ("family", "reference", "low", "high"),
    [
        (lambda: dist.TruncatedGamma(2.0, 900.0, low=1.0), stats.gamma(2, 0, 1 / 900), 1, np.inf),
        (
            lambda: dist.TruncatedGamma(0.5, 900.0, low=1.0, high=1.001),
            stats.gamma(0.5, 0, 1 / 900),
            1,
            1.001,
        ),
        (lambda: dist.TruncatedGamma(300.0, 1.0, high=1.0), stats.gamma(300), 0, 1),
        (lambda: dist.TruncatedGamma(3.0, 1.0, high=1.0), stats.gamma(3), 0, 1),
        (lambda: dist.Gompertz(900.0, 1e-3), stats.gompertz(900, 0, 1e3), 0, 100),
    ],
)
def test_other_means_hold_far_in_a_tail(float64, family, reference, low, high):
    mean = jax.jit(lambda: expectation(family()).value)()
    assert mean == pytest.approx(by_quadrature(reference.logpdf, low, high), rel=1e-6)


def test_a_count_past_a_hurdle_is_at_least_one(float64):
    mean = jax.jit(lambda m: expectation(dist.HurdleNegativeBinomial2(0.25, m, 2.0)).value)
    counted = stats.nbinom(2, 2 / 5)
    expected = 0.75 * np.array([1, counted.mean() / counted.sf(0)])
    np.testing.assert_allclose(mean(np.array([1e-18, 3.0])), expected)


def located(family):
    def model(arm, num_arms, reward=None):
        with numpyro.plate("arm", num_arms):
            m = jnp.asarray(numpyro.sample("m", dist.Normal(LOCATIONS, 1e-6)))
        numpyro.sample("reward", family(m[arm]), obs=reward)

    return model


@pytest.mark.verify
@pytest.mark.parametrize("name", ["sigmoid of normal", "logistic above", "cauchy between"])
def test_a_reward_with_no_formula_for_its_mean_plays(name):
    family, reference = MEANS[name]
    agent = pb.Agent(pb.Thompson(located(family), pb.Laplace()), range(3))
    expected = [reference(m) for m in LOCATIONS]
    assert agent.choose().arm == np.argmax(expected)
    np.testing.assert_allclose(agent.summary()["mean"], expected, 1e-5)


@pytest.mark.verify
def test_a_users_own_family_is_averaged_over_draws():
    agent = pb.Agent(pb.Thompson(located(own(dist.Normal)), pb.Laplace()), range(3))
    np.testing.assert_allclose(agent.summary()["mean"], LOCATIONS, atol=4 / 512**0.5)


def test_a_reward_with_no_mean_is_not_played():
    with pytest.raises(ValueError, match="no mean"):
        pb.Agent(pb.Thompson(located(NO_MEAN["cauchy above"])), range(3)).choose()


def student(arm, num_arms, reward=None):
    df = numpyro.sample("df", dist.LogNormal(1.0, 1.0))
    with numpyro.plate("arm", num_arms):
        m = jnp.asarray(numpyro.sample("m", dist.Normal(0.0, 3.0)))
    numpyro.sample("reward", dist.StudentT(df, m[arm]), obs=reward)


def student_rows(df):
    """Return rewards at the quantiles of a StudentT, so that the posterior centres on `df`."""
    arm, level = np.arange(256) % 2, (np.arange(256) // 2 + 0.5) / 128
    return arm, arm + stats.t(df).ppf(level)


@pytest.mark.verify(but=["1.1-0.05-0.5"])
@pytest.mark.parametrize(("df", "low", "high"), [(0.5, 0.99, 1), (1.1, 0.05, 0.5), (5, 0, 0)])
def test_a_fit_says_when_part_of_its_posterior_has_no_mean(df, low, high, recwarn):
    arm, reward = student_rows(df)
    posterior = pb.fit(student, pb.Laplace(), arm=arm, reward=reward, num_arms=2)
    assert low <= (posterior.sample(1000)["df"] <= 1).mean() <= high
    assert ["df above 1" in problem for problem in posterior.health.problems] == [True] * (df < 5)
    assert [str(warning.message) for warning in recwarn] == posterior.health.problems


@pytest.mark.verify(but=["Greedy"])
@pytest.mark.parametrize("policy", [pb.Thompson, pb.Greedy, pb.LinUCB])
def test_an_agent_warns_when_its_values_are_infinite(policy):
    agent = pb.Agent(policy(student, inference=pb.Laplace()), range(2))
    agent.learn(*student_rows(0.5))
    with pytest.warns(pb.InferenceWarning, match="at random.*df above 1"):
        agent.choose()
    assert any("at random" in problem for problem in agent.health.problems)


def valued(value):
    def model(arm, num_arms, reward=None):
        rate = jnp.asarray(numpyro.sample("rate", dist.Beta(1, 1).expand([num_arms])))
        numpyro.deterministic("value", value(rate[arm], arm))
        numpyro.sample("reward", dist.Bernoulli(rate[arm]), obs=reward)

    return model


@pytest.mark.verify
@pytest.mark.parametrize("sign", [1, -1])
def test_simulate_and_replay_report_an_infinite_value(sign):
    policy = pb.Thompson(valued(lambda rate, arm: sign * jnp.exp(1000 * rate)))
    with pytest.warns(pb.InferenceWarning, match="infinite"):
        result = pb.simulate(pb.envs.Bernoulli([0.9, 0.95]), policy, horizon=50, runs=2)
    assert result.summary()["unhealthy"].iloc[0] > 0.5
    log = pb.read_log(pd.DataFrame({"arm": np.arange(200) % 2, "reward": 1, "propensity": 0.5}))
    with pytest.warns(pb.InferenceWarning, match="infinite"):
        pb.replay(policy, log, runs=2)


@pytest.mark.verify
@pytest.mark.parametrize(
    "value",
    [lambda rate, arm: jnp.where(arm == 1, rate, -jnp.inf), lambda rate, arm: rate + jnp.log(arm)],
    ids=["where", "sum"],
)
def test_a_model_may_rule_an_arm_out_by_minus_infinity(value):
    result = pb.simulate(pb.envs.Bernoulli([0.1, 0.2]), pb.Thompson(valued(value)), 20, runs=2)
    assert result.summary()[["mean", "unhealthy"]].to_numpy().tolist() == [[0, 0]]
