"""A wrong posterior is announced, whatever method made it, and Auto corrects its own."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from checks import ridge
from scipy import special, stats

import ppl_bandits as pb
from ppl_bandits.health import walkers
from ppl_bandits.inference.lazy import laplace
from ppl_bandits.tracing.boundary import arrays_of

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 1)) + 0.3 * RNG.normal(size=(60, 3))
Y = X @ [1.0, 0.0, -1.0] + RNG.normal(size=60)
MEAN, COVARIANCE = ridge(X, Y, 1.0, np.eye(3))
GRID = np.linspace(-30, 10, 8001)


class Given(pb.Inference):
    """A user's method that draws from one Gaussian, whatever the data."""

    mean: np.ndarray
    root: np.ndarray

    def init(self, model, plan, key):
        return jnp.zeros(())

    def update(self, model, state, batch, fade, key):
        return state, {}

    def sample(self, model, state, key):
        noise = jax.random.normal(key, self.mean.shape)
        return model.constrain(
            self.mean + (self.root @ noise if self.root.ndim == 2 else self.root * noise)
        )


def health(model, method, **data):
    with warnings.catch_warnings(action="ignore", category=pb.InferenceWarning):
        return pb.fit(model, method, **data).health


@pytest.mark.parametrize(
    ("shift", "factor", "ok"),
    [
        (0.14, 1.09, True),
        (0.31, 1, False),
        (10.8, 1, False),
        (0, 1.31, False),
        (0, 1 / 1.31, False),
    ],
)
def test_a_users_method_is_held_to_the_limits_of_close(shift, factor, ok):
    values, vectors = np.linalg.eigh(COVARIANCE)
    root = vectors * np.sqrt(values) * [factor, 1, 1]  # the narrowest direction, which no sd shows
    method = Given(MEAN + shift * COVARIANCE[0] / COVARIANCE[0, 0] ** 0.5, root)
    found = health(pb.models.linear, method, features=X, reward=Y)
    assert found.ok == ok
    assert found.statistics["mean_error"] == pytest.approx(shift, abs=0.06, rel=0.1)


@pytest.mark.verify(but=["0.4-False"])
@pytest.mark.parametrize(("sd", "ok"), [(0.5**0.5, True), (0.4, False)])
@pytest.mark.slow
def test_thousands_of_latents_are_checked(sd, ok):
    data = {"arm": np.arange(1500), "reward": np.ones(1500), "num_arms": 1500}
    assert health(pb.models.gaussian, Given(np.full(1500, 0.5), np.full(1500, sd)), **data).ok == ok


def test_one_compiled_gradient_checks_any_small_data_set(monkeypatch):
    shapes, remembered = [], walkers.remembered

    def watched(function, *args):
        shapes.append([x.shape for x in arrays_of(args)])
        return remembered(function, *args)

    monkeypatch.setattr(walkers, "remembered", watched)
    health(pb.models.linear, pb.Laplace(), features=X, reward=Y)
    before = shapes.copy()
    found = health(pb.models.linear, pb.Laplace(), features=X.repeat(2, 0), reward=Y.repeat(2))
    assert found.statistics["mean_error"] < 0.1  # Laplace is exact here
    assert len(shapes) > len(before)
    assert all(each in before for each in shapes)


def test_what_cannot_be_checked_is_said():
    agent = pb.Agent(pb.Thompson(pb.models.linear, pb.Laplace(online=True)), ["a"])
    agent.learn(["a"] * 60, Y, features=X)
    assert agent.health.ok
    assert "keeps no rows" in agent.health.unchecked[0]
    assert "not checked" in repr(agent.posterior)


@pytest.mark.verify
def test_a_variational_optimum_that_is_too_narrow_is_found():
    data = {"arm": np.arange(8), "reward": [1, 9, 2, 7, 3, 3, 8, 1], "trials": 20, "num_arms": 8}
    report = pb.compare_posteriors(pb.models.hierarchical_bernoulli, {"svi": pb.SVI()}, **data)
    assert report.table.loc["svi", ["close", "healthy"]].tolist() == [False, False]


def clicks(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        logit = numpyro.sample("logit", dist.Normal(0, 5))
    numpyro.sample("reward", dist.Bernoulli(logits=logit[arm]), obs=reward)


def chance_of_first(hits, views):
    log_likelihood = stats.binom.logpmf(np.c_[hits], np.c_[views], special.expit(GRID))
    first, second = special.softmax(log_likelihood + stats.norm.logpdf(GRID, 0, 5), 1)
    return (first * (second.cumsum() - second / 2)).sum()


@pytest.mark.verify
@pytest.mark.parametrize(
    ("hits", "views"),
    [
        ([1, 30], [100, 1000]),
        ([0, 3], [100, 1000]),
        ([20, 2000], [1000, 100_000]),
        ([50, 5000], [1000, 100_000]),
    ],
)
def test_auto_is_right_on_rare_clicks(hits, views):
    posterior = pb.fit(clicks, arm=[0, 1], reward=hits, trials=views, num_arms=2)
    logit, exact = posterior.sample(40_000)["logit"], chance_of_first(hits, views)
    assert (logit[:, 0] > logit[:, 1]).mean() == pytest.approx(exact, abs=0.02)


def test_auto_keeps_the_sharp_edge_of_an_arm_with_no_clicks():
    posterior = pb.fit(clicks, arm=[0, 1], reward=[0, 3], trials=[10**6, 1000], num_arms=2)
    assert posterior.method == "Laplace"  # a move to NUTS would hide a wrong correction
    mass = special.softmax(10**6 * special.log_expit(-GRID) + stats.norm.logpdf(GRID, 0, 5))
    levels = np.array([0.01, 0.1, 0.5, 0.9, 0.99])
    edges = np.interp(levels, mass.cumsum(), GRID)
    shares = (posterior.sample(40_000)["logit"][:, :1] < edges).mean(0)
    assert (np.abs(shares - levels) < 0.001 + 4 * np.sqrt(levels * (1 - levels) / 40_000)).all()


def test_auto_moves_to_nuts_if_its_laplace_is_still_wrong(monkeypatch):
    def one_rate(reward=None):  # no other test has compiled it with the correction
        numpyro.sample(
            "y", dist.Bernoulli(logits=numpyro.sample("x", dist.Normal(0, 4))), obs=reward
        )

    monkeypatch.setattr(
        laplace, "corrected", lambda _, mode, shape, key, **sizes: (mode, shape, False)
    )
    posterior = pb.fit(one_rate, reward=[0], trials=100)
    assert (posterior.method, posterior.health.ok) == ("NUTS", True)
    mass = special.softmax(100 * special.log_expit(-GRID) + stats.norm.logpdf(GRID, 0, 4))
    draws = posterior.sample(4000)["x"]
    assert draws.mean() == pytest.approx(mass @ GRID, abs=4 * draws.std() / 400**0.5)


@pytest.mark.verify
def two_bumps(reward=None):
    w = numpyro.sample("w", dist.Normal().expand([40]))  # too many to search
    numpyro.sample("reward", dist.Normal(w[0] ** 2, 0.72), obs=reward)  # a dip of 3 nats at 0


def test_auto_runs_on_while_its_chains_mix_slowly():
    posterior = pb.fit(two_bumps, reward=[2.0])
    assert posterior.health.ok
    assert posterior._fitted.inference.effort.thinning > 1
    assert (posterior.sample(4000)["w"][:, 0] > 0).mean() == pytest.approx(
        0.5, abs=4 * 0.5 / 400**0.5
    )


@pytest.mark.verify
def test_an_agent_follows_rare_clicks_and_moves_back_to_a_gaussian():
    agent = pb.Agent(pb.Thompson(clicks), [0, 1], propensities=False)
    agent.learn([1], [30], trials=[1000])
    for row in range(100):
        agent.learn([0], [int(row == 40)])
    exact = chance_of_first([1, 30], [100, 1000])
    assert agent.summary()["prob_best"][0] == pytest.approx(exact, abs=0.02)
    assert agent.health.ok
    agent.learn([0, 1], [500, 500], trials=[10_000, 10_000])
    assert not agent.posterior._fitted.state.shape.used.any()


def correlated(key):
    first, second = jax.random.split(key)
    return jax.random.normal(first, (4, 1)) + 0.3 * jax.random.normal(second, (4, 3))


@pytest.mark.verify
def test_a_plain_simulation_checks_its_posteriors(tmp_path):
    env = pb.envs.FromModel(pb.models.linear, 4, features=correlated)
    methods = {
        "full": pb.Laplace(),
        "online": pb.Laplace(online=True),
        "diagonal": pb.Laplace("diagonal"),
        "own": Given(MEAN, np.ones(3)),
    }
    policies = {name: pb.Thompson(pb.models.linear, method) for name, method in methods.items()}
    with pytest.warns(pb.InferenceWarning, match="Exact moves.*spot checks"):
        result = pb.simulate(env, policies, 200, 2, update_every=10, progress=False)
    assert [name for name in methods if result.problems[name]] == ["diagonal", "own"]
    assert [name for name in methods if result.unchecked[name]] == ["online"]
    assert "online: The draws were not checked" in repr(result)
    result.save(tmp_path / "result.nc")
    assert pb.Result.load(tmp_path / "result.nc").unchecked == result.unchecked


def test_a_replay_checks_its_posteriors():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        rng.normal(size=(400, 1)) + 0.3 * rng.normal(size=(400, 2)), columns=["x", "y"]
    )
    table = table.assign(arm=rng.integers(0, 2, 400), reward=rng.normal(size=400))
    log = pb.read_log(table, propensity=0.5, context=["x", "y"])
    policy = functools.partial(pb.Thompson, pb.models.linear_per_arm)
    with pytest.warns(pb.InferenceWarning, match="Exact moves.*'diagonal'"):
        pb.replay({"diagonal": policy(pb.Laplace("diagonal"))}, log, update_every=20, runs=1)
    online = pb.replay({"online": policy(pb.Laplace(online=True))}, log, update_every=20)
    assert "keeps no rows" in online.unchecked["online"][0]
    assert online.unchecked["online"][0] in repr(online)


@pytest.mark.verify
def test_checkpoints_show_their_noise_floor():
    env = pb.envs.FromModel(pb.models.linear, 4, features=correlated)
    result = pb.simulate(
        env, pb.Thompson(pb.models.linear), 20, 8, checkpoints=[20], progress=False
    )
    floor = result.fidelity.mean()
    # The largest of three errors, each with an sd of sqrt(2 / 4000), averages about 0.025.
    assert 0.012 < floor["floor_mean_error"] < 0.04
    assert 0.93 < floor["floor_sd_ratio_min"] < 1 < floor["floor_sd_ratio_max"] < 1.07
    assert any(line.get_linestyle() == ":" for line in pb.plots.fidelity(result).axes[0].lines)
