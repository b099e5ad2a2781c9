"""Laplace, SVI and NUTS against closed forms, quadrature and NumPyro."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import is_gaussian, ridge
from numpyro.infer import autoguide
from samples import CLICKS, X, Y, centred
from scipy import optimize, special, stats

import ppl_bandits as pb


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


@pytest.mark.verify
def test_laplace_finds_the_logistic_mode_and_curvature_from_a_logit_of_zero():
    def loss(w):
        return w @ w / 2 - stats.bernoulli.logpmf(CLICKS, special.expit(X @ w)).sum()

    mode = optimize.minimize(loss, np.ones(3)).x
    p = special.expit(X @ mode)
    with warnings.catch_warnings(action="ignore", category=pb.InferenceWarning):  # it is skewed
        posterior = pb.fit(pb.models.logistic, pb.Laplace(), features=X, reward=CLICKS)
    assert posterior.method == "Laplace"
    covariance = np.linalg.inv(np.eye(3) + X.T * p * (1 - p) @ X)
    assert is_gaussian(posterior.sample(20_000)["weights"], mode, covariance)


@pytest.mark.verify
@pytest.mark.parametrize("method", [pb.Auto(), pb.SMC()], ids=["auto", "smc"])
def test_samplers_match_quadrature_on_a_bounded_latent_with_a_factor(method):
    def model(reward=None):
        rate = numpyro.sample("rate", dist.Beta(2, 2))
        numpyro.factor("pull", -3 * rate)
        numpyro.sample("reward", dist.Bernoulli(0.9 * rate), obs=reward)

    posterior = pb.fit(model, method, reward=[1, 1, 1, 0, 1])
    assert posterior.method in ("NUTS", "SMC")
    grid = np.linspace(0, 1, 2001)
    density = grid * (1 - grid) * np.exp(-3 * grid) * grid**4 * (1 - 0.9 * grid)
    mean = np.average(grid, weights=density)
    variance = np.average((grid - mean) ** 2, weights=density)
    assert is_gaussian(posterior.sample(800)["rate"][:, None], [mean], [[variance]])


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


def test_one_collapsed_arm_is_not_hidden_by_healthy_ones():
    def model(arm, num_arms, reward=None):
        with numpyro.plate("arm", num_arms):
            mean, sd = (
                numpyro.sample("mean", dist.Normal()),
                numpyro.sample("sd", dist.HalfNormal()),
            )
        numpyro.sample("reward", dist.Normal(mean[arm], sd[arm]), obs=reward)

    with pytest.warns(pb.InferenceWarning, match="far from Laplace's Gaussian"):
        pb.fit(model, pb.Laplace(), arm=[0, 0] + [1] * 60, reward=[0.1, 0.15, *Y], num_arms=2)


def test_the_sparse_update_survives_a_first_step_that_overflows():
    def model(reward=None):
        level = numpyro.sample("level", dist.Normal(0, 5))
        numpyro.sample("reward", dist.Poisson(jnp.exp(level)), obs=reward)

    draws = pb.fit(model, pb.Laplace("diagonal", online=True), reward=[5000]).sample()["level"]
    assert is_gaussian(draws[:, None], [np.log(5000)], [[1 / 5000]])
