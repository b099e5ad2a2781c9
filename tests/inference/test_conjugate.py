"""Every conjugate family against its closed form, and look-alikes that must get no shortcut."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import follows, is_gaussian, ridge
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ppl_bandits as pb

N = 20_000
RNG = np.random.default_rng(0)
ARM, X = RNG.integers(0, 2, 40), RNG.normal(size=(40, 3))
Y = X @ [1.0, -2.0, 0.5] + RNG.normal(size=40)


def per_arm(prior, likelihood):
    def model(arm, num_arms, reward=None):
        with numpyro.plate("arm", num_arms):
            theta = numpyro.sample("theta", prior())
        numpyro.sample("reward", likelihood(theta[arm]), obs=reward)

    return model


def exact(model, family, **data):
    assert pb.explain(model, **data).family == family
    posterior = pb.fit(model, **data)
    assert posterior.method == "Conjugate"
    return posterior.sample(N)


def test_three_wins_and_a_loss_give_beta_4_2():
    rate = exact(
        pb.models.bernoulli, "Beta-Bernoulli", arm=[0] * 4, reward=[1, 1, 0, 1], num_arms=2
    )["rate"]
    assert follows(rate[:, 0], stats.beta(4, 2))
    assert follows(rate[:, 1], stats.uniform())
    assert not follows(rate[:, 0], stats.beta(3, 1))


@pytest.mark.verify
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), min_size=1, max_size=60))
def test_any_rows_add_to_priors_that_differ_by_arm(rows):
    arm, reward = np.array(rows).T
    model = functools.partial(pb.models.bernoulli, alpha=np.array([0.5, 3]), beta=np.array([2, 9]))
    rate = pb.fit(model, arm=arm, reward=reward, num_arms=2).sample(N)["rate"]
    for k, (a, b) in enumerate([(0.5, 2), (3, 9)]):
        own = reward[arm == k]
        assert follows(rate[:, k], stats.beta(a + own.sum(), b + (1 - own).sum()))


def test_beta_binomial_with_trials_from_the_context():
    def model(arm, context, num_arms, reward=None):
        with numpyro.plate("arm", num_arms):
            rate = numpyro.sample("rate", dist.Beta(2, 3))
        with numpyro.plate("rows", len(arm)):
            numpyro.sample("reward", dist.Binomial(context, rate[arm]), obs=reward)

    big = 2**25 + 1  # past where float32 counts stop
    data = {"arm": [0, 0, 1], "context": [10, 5, 3 * big], "reward": [4, 5, big], "num_arms": 2}
    rate = exact(model, "Beta-Binomial", **data)["rate"]
    assert follows(rate[:, 0], stats.beta(11, 9))
    assert follows(rate[:, 1], stats.beta(2 + big, 3 + 2 * big))


def test_gamma_poisson_and_gamma_exponential():
    data = {"arm": [1, 1, 0], "reward": [4, 7, 1], "num_arms": 2}
    rate = exact(pb.models.poisson, "Gamma-Poisson", **data)["rate"]
    assert follows(rate[:, 1], stats.gamma(12, scale=1 / 3))
    waits = per_arm(lambda: dist.Gamma(2.0, 0.5), dist.Exponential)
    rate = exact(waits, "Gamma-Exponential", **data)["theta"]
    assert follows(rate[:, 1], stats.gamma(4, scale=1 / 11.5))


WAITS = per_arm(lambda: dist.Beta(2.0, 3.0), dist.Geometric)


def test_beta_geometric_adds_one_and_the_failures():
    data = {"arm": [0, 0, 1], "reward": [4, 0, 7], "num_arms": 2}
    chance = exact(WAITS, "Beta-Geometric", **data)["theta"]
    assert follows(chance[:, 0], stats.beta(2 + 2, 3 + 4))
    assert follows(chance[:, 1], stats.beta(2 + 1, 3 + 7))
    assert not follows(chance[:, 0], stats.beta(2 + 4, 3 + 2))
    weighted = exact(WAITS, "Beta-Geometric", **data, weight=[0.5, 3, 1])["theta"]
    assert follows(weighted[:, 0], stats.beta(2 + 3.5, 3 + 2))
    totals = exact(WAITS, "Beta-Geometric", **data, trials=[3, 2, 1])["theta"]
    assert follows(totals[:, 0], stats.beta(2 + 5, 3 + 4))


def test_a_geometric_of_a_flipped_chance_gets_no_shortcut():
    found = pb.explain(beta(lambda p: dist.Geometric(1 - p)), num_arms=2)
    assert not found.exact
    assert "passes through 'sub'" in str(found)


@pytest.mark.verify
def test_a_beta_geometric_agent_saves_and_loads(tmp_path):
    policy = pb.Thompson(WAITS)
    agent = pb.Agent(policy, arms=[0, 1])
    agent.learn(arm=[0, 0, 1], reward=[4, 0, 7])
    agent.save(tmp_path / "waits.agent")
    loaded = pb.Agent.load(tmp_path / "waits.agent", policy)
    assert follows(loaded.posterior.sample(N)["theta"][:, 1], stats.beta(2 + 1, 3 + 7))
    assert [loaded.choose().arm for _ in range(9)] == [agent.choose().arm for _ in range(9)]


def test_dirichlet_categorical():
    model = per_arm(lambda: dist.Dirichlet(jnp.array([0.5, 1, 2])), dist.Categorical)
    data = {"arm": [0, 0, 0, 1], "reward": [2, 2, 1, 0], "num_arms": 2}
    shares = exact(model, "Dirichlet-Categorical", **data)["theta"]
    for k, counts in enumerate(np.array([[0.5, 2, 4], [1.5, 1, 2]])):
        for j, count in enumerate(counts):
            assert follows(shares[:, k, j], stats.beta(count, counts.sum() - count))


def test_linear_gaussian_with_several_sites_a_correlated_prior_and_a_feature_map():
    prior = np.array([[2.0, 0.9], [0.9, 1.0]])

    def model(context, reward=None):
        bias = numpyro.sample("bias", dist.Normal(1.0, 3.0))
        slope = numpyro.sample("slope", dist.MultivariateNormal(jnp.zeros(2), prior))
        mean = 4.0 + bias + jnp.sin(context[:, :2]) @ slope
        numpyro.sample("reward", dist.Normal(mean, 0.7), obs=reward)

    draws = exact(model, "linear-Gaussian", context=X, reward=Y)
    draws = np.column_stack([draws["bias"], draws["slope"]])
    full = np.block([[9.0, np.zeros(2)], [np.zeros((2, 1)), prior]])
    design = np.column_stack([np.ones(40), np.sin(X[:, :2])])
    mean, covariance = ridge(design, Y - 4, 0.7, full, [1, 0, 0])
    assert is_gaussian(draws, mean, covariance)
    assert not is_gaussian(draws, mean, 1.2 * covariance)


@pytest.mark.verify
def test_independent_arms_stay_separate_blocks():
    data = {"arm": ARM, "context": X, "reward": Y, "num_arms": 3000}
    assert "3,000 arms are independent" in str(pb.explain(pb.models.linear_per_arm, **data))
    weights = pb.fit(pb.models.linear_per_arm, **data).sample(1000)["weights"]
    for k in range(3):
        assert is_gaussian(weights[:, k], *ridge(X[k == ARM], Y[k == ARM], 1.0, np.eye(3)))


def test_uncentred_collinear_features():
    x = np.column_stack([np.ones(40), 1e6 + X[:, 0], 1e6 + X[:, 0]])
    fitted = pb.fit(pb.models.linear, features=x, reward=Y).sample(N)["weights"] @ x[0]
    q, r = np.linalg.qr(np.vstack([x, np.eye(3)]))
    loading = np.linalg.solve(r.T, x[0])
    assert follows(fitted, stats.norm(loading @ q[:40].T @ Y, np.linalg.norm(loading)))


@pytest.mark.verify
@pytest.mark.parametrize("shared", [True, False])
def test_normal_inverse_gamma(shared):
    def model(arm, context, num_arms, reward=None):
        variance = numpyro.sample(
            "variance", dist.InverseGamma(3.0, 2.0).expand([1 if shared else num_arms])
        )
        sd = jnp.broadcast_to(jnp.sqrt(variance), (num_arms,))
        with numpyro.plate("arm", num_arms):
            w = numpyro.sample("w", dist.Normal(0.0, 2 * sd))
        numpyro.sample("reward", dist.Normal(w[arm] * context, sd[arm]), obs=reward)

    draws = exact(model, "normal-inverse-gamma", arm=ARM, context=X[:, 0], reward=Y, num_arms=2)
    rows = slice(None) if shared else ARM == 0
    x, y = (np.eye(2)[ARM] * X[:, :1])[rows], Y[rows]
    mean, unit = ridge(x, y, 1.0, 4 * np.eye(2))
    shape, rate = 3 + len(y) / 2, 2 + (y @ y - mean @ np.linalg.solve(unit, mean)) / 2
    assert follows(draws["variance"][:, 0], stats.invgamma(shape, scale=rate))
    assert follows(
        draws["w"][:, 0], stats.t(2 * shape, mean[0], np.sqrt(rate / shape * unit[0, 0]))
    )


def regression(predictor=lambda x: x, noise=lambda: 1.0, extra=lambda w: None):
    def model(context, reward=None):
        w = numpyro.sample("w", dist.Normal().expand([3]).to_event(1))
        extra(w)
        numpyro.sample("reward", dist.Normal(predictor(context @ w), noise()), obs=reward)

    return model


def beta(likelihood):
    return per_arm(lambda: dist.Beta(1, 1), likelihood)


LOOK_ALIKES = {
    "scaled rate": (beta(lambda p: dist.Bernoulli(0.9 * p)), "mul"),
    "flipped rate": (beta(lambda p: dist.Bernoulli(1 - p)), "sub"),
    "rate as a logit": (beta(lambda p: dist.Bernoulli(logits=p)), "BernoulliLogits"),
    "other prior": (per_arm(dist.LogNormal, dist.Poisson), "Gamma prior but has LogNormal"),
    "clipped far out": (regression(lambda x: jnp.clip(x, -50, 50)), "not linear"),
    "squared": (regression(lambda x: x**2), "not linear"),
    "rounded": (regression(lambda x: x.astype(int)), "not linear"),
    "branch": (regression(lambda x: jnp.where(x > 99, 0.0, x)), "not linear"),
    "stopped gradient": (regression(jax.lax.stop_gradient), "not linear"),
    "half-normal noise": (
        regression(noise=lambda: numpyro.sample("s", dist.HalfNormal())),
        "HalfNormal",
    ),
    "noise that leaves the prior alone": (
        regression(noise=lambda: jnp.sqrt(numpyro.sample("v", dist.InverseGamma(2, 2)))),
        "scale of 'w'",
    ),
    "factor": (regression(extra=lambda w: numpyro.factor("f", -jnp.abs(w).sum())), "factor"),
    "scale": (numpyro.handlers.scale(regression(), 0.5), "a scale"),
    "mask": (beta(lambda p: dist.Bernoulli(p).mask(p > 0.5)), "a mask"),
}


@pytest.mark.verify
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_get_no_shortcut(name):
    model, reason = LOOK_ALIKES[name]
    data = {"arm": ARM, "reward": ARM, "num_arms": 2}
    if "regression" in getattr(model, "fn", model).__qualname__:
        data = {"context": X, "reward": Y}
    found = pb.explain(model, **data)
    assert not found.exact
    assert reason in str(found)
    with pytest.raises(ValueError, match=f"no proof.*{reason}.*NUTS"):
        pb.fit(model, pb.Conjugate(), **data)
