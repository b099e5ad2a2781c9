"""Laplace, SVI and NUTS against closed forms, quadrature and NumPyro."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import is_gaussian, ridge
from numpyro.infer import autoguide
from scipy import optimize, special, stats

import ppl_bandits as pb

RNG = np.random.default_rng(1)
X = RNG.normal(size=(60, 3)) @ np.array([[1, 0.6, 0], [0, 1, 0.5], [0, 0, 1]])
Y = X @ [1.0, -1.0, 0.3] + RNG.normal(size=60)
CLICKS = (Y > 0).astype(int)


@pytest.mark.parametrize("method", [pb.Laplace(), pb.Laplace(online=True), pb.SVI()], ids=repr)
def test_full_gaussians_are_exact_on_a_linear_model(method):
    draws = pb.fit(pb.models.linear, method, features=X, reward=Y).sample(20_000)["weights"]
    assert is_gaussian(draws, *ridge(X, Y, 1.0, np.eye(3)))


@pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning")
@pytest.mark.parametrize("method", [pb.Laplace("diagonal"), pb.SVI("meanfield")], ids=repr)
def test_diagonal_gaussians_keep_the_diagonal_of_the_precision(method):
    draws = pb.fit(pb.models.linear, method, features=X, reward=Y).sample(20_000)["weights"]
    mean, covariance = ridge(X, Y, 1.0, np.eye(3))
    assert is_gaussian(draws, mean, np.diag(1 / np.diag(np.linalg.inv(covariance))))


@pytest.mark.parametrize(
    "method",
    [pb.NUTS(), pb.SVI("lowrank"), pb.SVI(autoguide.AutoMultivariateNormal)],
    ids=["nuts", "lowrank", "autoguide"],
)
def test_other_methods_are_near_on_a_linear_model(method):
    draws = pb.fit(pb.models.linear, method, features=X, reward=Y).sample(1000)["weights"]
    assert is_gaussian(draws, *ridge(X, Y, 1.0, np.eye(3)))


def test_laplace_finds_the_logistic_mode_and_curvature_from_a_logit_of_zero():
    def loss(w):
        return w @ w / 2 - stats.bernoulli.logpmf(CLICKS, special.expit(X @ w)).sum()

    mode = optimize.minimize(loss, np.ones(3)).x
    p = special.expit(X @ mode)
    posterior = pb.fit(pb.models.logistic, features=X, reward=CLICKS)
    assert posterior.method == "Laplace"
    covariance = np.linalg.inv(np.eye(3) + X.T * p * (1 - p) @ X)
    assert is_gaussian(posterior.sample(20_000)["weights"], mode, covariance)


def test_nuts_matches_quadrature_on_a_bounded_latent_with_a_factor():
    def model(reward=None):
        rate = numpyro.sample("rate", dist.Beta(2, 2))
        numpyro.factor("pull", -3 * rate)
        numpyro.sample("reward", dist.Bernoulli(0.9 * rate), obs=reward)

    posterior = pb.fit(model, reward=[1, 1, 1, 0, 1])
    assert posterior.method == "NUTS"
    grid = np.linspace(0, 1, 2001)
    density = grid * (1 - grid) * np.exp(-3 * grid) * grid**4 * (1 - 0.9 * grid)
    mean = np.average(grid, weights=density)
    variance = np.average((grid - mean) ** 2, weights=density)
    assert is_gaussian(posterior.sample(800)["rate"][:, None], [mean], [[variance]])


def centred(arm, num_arms, reward=None):
    spread = numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("arm", num_arms):
        mean = numpyro.sample("mean", dist.Normal(0.0, spread))
    numpyro.sample("reward", dist.Normal(mean[arm], 1.0), obs=reward)


def test_a_failed_fit_warns_and_keeps_exploring():
    env = pb.envs.FromModel(pb.models.gaussian, 4, truth={"mean": [0.0, 0.0, 0.0, 0.1]})
    with pytest.warns(pb.InferenceWarning, match="Laplace.*NUTS"):
        result = pb.simulate(env, pb.Thompson(centred, pb.Laplace()), 200, 10, update_every=10)
    assert result.summary().unhealthy.iloc[0] > 0.5
    # Play fixed on any one arm would give a regret of 0 or 20.
    assert (jnp.abs(result.regret.values[0, :, -1] - 10) < 9).all()


def test_a_covariance_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"past the limits.*diagonal"):
        pb.fit(pb.models.logistic, pb.Laplace(), features=np.ones((2, 5000)), reward=[0, 1])
