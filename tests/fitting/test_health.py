"""Bad fits say so, healthy ones stay quiet, and ArviZ can read them."""

import functools
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import posteriordb
import pytest
from samples import CLICKS, X, Y, centred
from scipy import special, stats

import ppl_bandits as pb


def quiet_fit(*args, **data):
    with warnings.catch_warnings(action="ignore", category=pb.InferenceWarning):
        return pb.fit(*args, **data)


def case(name, *rest):
    return pytest.param(name, *rest, marks=[pytest.mark.slow] * (name == "mixture"))


@pytest.mark.verify(but=["schools-SMC"])
@pytest.mark.parametrize(
    ("name", "method"),
    [(name, pb.NUTS()) for name in ("schools", "kidiq", "sblrc")]
    + [case(name, pb.Auto()) for name in posteriordb.FILES]
    + [("schools", pb.SMC()), ("sblrc", pb.SMC())],
    ids=lambda x: getattr(x, "name", x),
)
def test_samplers_match_posteriordb(real_data, name, method):
    model, data, reference = posteriordb.load(real_data, name)
    posterior = pb.fit(model, method, **data)
    shift, factor = posteriordb.errors(posterior, reference)
    assert posterior.health.ok
    assert shift < 0.15
    assert factor < 1.15


@pytest.mark.verify
@pytest.mark.parametrize("name", [case(name) for name in posteriordb.FILES])
def test_approximations_are_near_posteriordb_or_say_so(real_data, name):
    model, data, reference = posteriordb.load(real_data, name)
    for method in (pb.Laplace(), pb.SVI(), pb.SVI("meanfield")):
        posterior = quiet_fit(model, method, **data)
        shift, factor = posteriordb.errors(posterior, reference)
        assert (shift < 0.25 and factor < 1.25) or not posterior.health.ok, method


def test_every_posterior_of_the_folder_is_written_out(real_data):
    files = (real_data / "posteriordb").glob("*.json")
    assert {file.stem for file in files} == set(posteriordb.FILES.values())


def largest_error(posterior, x, reward):
    """Return the worst error of a logistic fit's mean in sd, by importance sampling."""
    draws = posterior.sample(4000)["weights"]
    proposal = stats.multivariate_t(draws.mean(0), np.cov(draws.T), df=5)
    w = proposal.rvs(20_000, random_state=0)
    density = special.log_expit((2 * reward - 1) * (w @ x.T)).sum(1) - (w**2).sum(1) / 2
    weight = special.softmax(density - proposal.logpdf(w))
    mean = weight @ w
    return np.max(np.abs(draws.mean(0) - mean) / np.sqrt(weight @ (w - mean) ** 2))


FUNNEL = {"arm": np.arange(8), "reward": np.linspace(-0.3, 0.3, 8), "num_arms": 8}


@pytest.mark.verify
@pytest.mark.parametrize(
    ("model", "method", "data", "message"),
    [
        (centred, pb.Laplace(), FUNNEL, "centred hierarchy"),
        (centred, pb.NUTS(), FUNNEL, "non-centred"),
        (pb.models.logistic, pb.SVI(num_steps=3), {"features": X, "reward": CLICKS}, "num_steps"),
    ],
    ids=["laplace", "nuts", "svi"],
)
def test_bad_fits_warn_once_for_each_cause(model, method, data, message):
    with pytest.warns(pb.InferenceWarning) as caught:
        health = pb.fit(model, method, **data).health
    assert not health.ok
    assert [str(warning.message) for warning in caught] == health.problems
    assert len(set(health.problems)) == len(health.problems)
    assert all(message in problem for problem in health.problems)


@pytest.mark.verify
@pytest.mark.parametrize(
    "method", [pb.Laplace(), pb.SVI(), pb.NUTS(), pb.SMC()], ids=lambda m: m.name
)
@pytest.mark.slow
def test_right_fits_stay_quiet(method):
    rng, count = np.random.default_rng(0), 50 if method.name in ("Laplace", "SVI") else 20
    warned = 0
    for _ in range(count):
        x = rng.normal(size=(60, 3)) * rng.uniform(0.3, 1.5, 3)
        reward = (rng.random(60) < special.expit(x @ rng.normal(0, 0.7, 3))).astype(int)
        posterior = quiet_fit(pb.models.logistic, method, features=x, reward=reward)
        warned += not posterior.health.ok and largest_error(posterior, x, reward) < 0.15
    assert warned <= 0.05 * count


def two_modes(reward=None):
    w = numpyro.sample("w", dist.Normal(0.2, 1.0))
    numpyro.sample("reward", dist.Normal(w**2, 0.5), obs=reward)


def test_smc_weighs_two_modes_that_nuts_cannot_cross():
    grid, reward = np.linspace(-4, 4, 8001), np.full(20, 4.0)
    density = np.exp(-((grid - 0.2) ** 2) / 2 - 20 * (grid**2 - 4) ** 2 / 0.5)
    draws = pb.fit(two_modes, pb.SMC(), reward=reward).sample(4000)["w"]
    # A few resamplings of 4,000 particles leave an error near 0.015.
    assert (draws > 0).mean() == pytest.approx(density[grid > 0].sum() / density.sum(), abs=0.06)
    with pytest.warns(pb.InferenceWarning) as caught:
        pb.fit(two_modes, pb.NUTS(num_chains=12, num_samples=100), reward=reward)
    assert "R-hat" in str(caught[0].message)


def test_smc_refuses_a_prior_that_it_cannot_draw():
    with pytest.raises(ValueError, match="'beta' is improper"):
        pb.fit(posteriordb.kidiq, pb.SMC(), context=X[:, 0], reward=Y)


@pytest.mark.both_stacks
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_arviz_reads_the_posterior():
    import arviz as az

    def model(arm, context, num_arms, reward=None):
        with numpyro.plate("arm", num_arms):
            w = numpyro.sample("w", dist.Normal(jnp.zeros(3)).to_event(1))
        numpyro.sample("reward", dist.Normal((w[arm] * context["x"]).sum(-1)), obs=reward)

    data = {"arm": CLICKS, "context": {"x": X}, "reward": Y, "num_arms": 2}
    posterior = pb.fit(model, pb.NUTS(), **data)
    chains, exact = posterior.to_arviz(), pb.fit(model, **data).to_arviz()
    assert chains.posterior["w"].dims == ("chain", "draw", "arm", "w_dim_1")
    np.testing.assert_array_equal(chains.observed_data["reward"], Y)
    assert chains.sample_stats["diverging"].shape == (4, 1000)
    ours = posterior.health.statistics
    assert float(az.rhat(chains)["w"].max()) == pytest.approx(ours["r_hat"])
    assert float(az.ess(chains)["w"].min()) == pytest.approx(ours["ess_bulk"])
    means = [az.summary(fit, round_to=3)["mean"].astype(float) for fit in (chains, exact)]
    np.testing.assert_allclose(*means, atol=0.03)
    assert az.plot_trace(chains) is not None


@pytest.mark.verify
def test_smc_with_too_few_particles_for_a_stiff_posterior_says_so():
    rng = np.random.default_rng(0)
    x = 20 + rng.normal(size=(60, 30))
    posterior = quiet_fit(pb.models.linear, pb.SMC(100), features=x, reward=x @ rng.normal(size=30))
    assert "barely mixed" in posterior.health.problems[0]


@pytest.mark.verify
def test_smc_says_when_its_particles_round_to_the_edge():
    model = functools.partial(pb.models.bernoulli, alpha=0.01, beta=0.01)
    posterior = quiet_fit(model, pb.SMC(), arm=[0], reward=[1], num_arms=2)
    assert "edge of its support" in posterior.health.problems[0]
