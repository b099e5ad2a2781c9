"""Langevin against closed forms and quadrature. Tests share models and shapes, to compile less."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import ridge
from scipy import special, stats

import ppl_bandits as pb
from ppl_bandits.inference.history import History
from ppl_bandits.inference.langevin import checks
from ppl_bandits.inference.langevin.chain import Run, Totals
from ppl_bandits.inference.langevin.rows import Store
from ppl_bandits.inference.usage import Plan
from ppl_bandits.rounds import Batch, Rows

pytestmark = pytest.mark.filterwarnings("error::ppl_bandits.InferenceWarning")

ROWS, COLUMNS = 2000, 10


def assert_close(draws, mean, sd):
    assert np.abs((draws.mean(0) - mean) / sd).max() < 0.3
    assert np.abs(np.log(draws.std(0) / sd)).max() < np.log(1.25)


def regression(kind):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(ROWS, COLUMNS)), np.ones(ROWS)
    if kind == "collinear and badly scaled":
        x = (0.01 * x + x[:, :1] + 5) * np.logspace(-3, 5, COLUMNS)
    if kind == "uneven weights":
        weight = np.where(np.arange(ROWS) < 4, 1e9, np.exp(3 * rng.normal(size=ROWS)))
    if kind == "rare features":
        x[:, 5:] = 30 * np.eye(ROWS, 5)
    return x, x @ rng.normal(size=COLUMNS) + rng.normal(size=ROWS) / weight**0.5, weight


@pytest.mark.verify(but=["rare features"])
@pytest.mark.parametrize(
    "kind", ["plain", "collinear and badly scaled", "uneven weights", "rare features"]
)
def test_a_regression_is_right_along_its_axes_and_its_principal_directions(kind):
    x, y, weight = regression(kind)
    posterior = pb.fit(pb.models.linear, pb.Langevin(), features=x, reward=y, weight=weight)
    mean, covariance = ridge(x * weight[:, None] ** 0.5, y * weight**0.5, 1, np.eye(COLUMNS))
    draws, sd = posterior.sample(4000)["weights"], np.diag(covariance) ** 0.5
    assert posterior.method == "Langevin"
    assert_close(draws, mean, sd)
    variances, directions = np.linalg.eigh(covariance / np.outer(sd, sd))
    assert_close((draws - mean) / sd @ directions, 0, variances**0.5)


@pytest.mark.verify
def test_a_density_that_overflows_is_reported_as_stuck():
    x, y, weight = regression("plain")
    with pytest.warns(pb.InferenceWarning, match="Langevin chain stopped moving"):
        pb.fit(pb.models.linear, pb.Langevin(), features=1e200 * x, reward=y, weight=weight)


def bent(features, reward=None):
    """A regression with unknown noise on `w`, or on its square, which gives two modes."""
    w = numpyro.sample("w", dist.Normal(0, 3))
    noise = numpyro.sample("noise", dist.LogNormal(0, 2))
    numpyro.sample("reward", dist.Normal(features @ jnp.stack([w, w**2]), noise), obs=reward)


@pytest.mark.verify
def test_unknown_noise_matches_quadrature():
    rng = np.random.default_rng(0)
    x = rng.normal(size=ROWS)
    y = 2 * x + 0.01 * rng.normal(size=ROWS)
    draws = pb.fit(bent, pb.Langevin(), features=np.c_[x, 0 * x], reward=y).sample(4000)
    w, noise = np.meshgrid(np.linspace(1.998, 2.002, 201), np.linspace(0.009, 0.011, 201))
    squares = y @ y - 2 * w * (x @ y) + w**2 * (x @ x)
    prior = stats.norm.logpdf(w, 0, 3) + stats.lognorm.logpdf(noise, 2)
    mass = special.softmax(prior - ROWS * np.log(noise) - squares / noise**2 / 2)
    for name, grid in {"w": w, "noise": noise}.items():
        mean = (mass * grid).sum()
        assert_close(draws[name], mean, (mass * (grid - mean) ** 2).sum() ** 0.5)


@pytest.mark.verify
@pytest.mark.slow
def test_chains_in_different_modes_are_reported():
    rng, reported = np.random.default_rng(0), []
    x = rng.normal(size=ROWS)
    data = {"features": np.c_[0 * x, x], "reward": x + rng.normal(size=ROWS)}
    for seed in range(3):  # all four chains land in one of the two modes an eighth of the time
        with warnings.catch_warnings(action="ignore", category=pb.InferenceWarning):
            posterior = pb.fit(bent, pb.Langevin(), seed, **data)
        w = posterior.sample(4000)["w"]
        reported.append(checks.UNMIXED.message in posterior.health.problems)
        assert reported[-1] == (w.min() < 0 < w.max())
    assert any(reported)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ({}, None),
        ({"scale": 1.5}, checks.MISSCALED),
        ({"scale": 0.6}, checks.MISSCALED),
        ({"heat": 0.6}, checks.MISSCALED),
        ({"repeats": 16}, checks.UNMIXED),
        ({"divergent": 0.02}, checks.DIVERGENT),
        ({"accepted": 0.02}, checks.STUCK),
    ],
)
def test_each_fault_in_draws_of_a_standard_normal_has_its_own_problem(fault, problem, float64):
    given = {"scale": 1, "heat": 0.1, "repeats": 1, "divergent": 0, "accepted": 0.9} | fault
    z = np.random.default_rng(0).normal(size=(1, 512 // given["repeats"], 3))
    z = np.repeat(z, given["repeats"], 1) * [1, 1, given["scale"]]
    rates = 1.0, given["accepted"], given["divergent"], np.full((1, 3), given["heat"])
    totals = Totals(*(1500.0 * np.array([rate]) for rate in rates))
    report = jax.jit(checks.judged)(Run(None, z[:, :, None], -z[:, :, None], totals), z)
    assert [found for found, flag in report.items() if flag] == ([problem] if problem else [])


def test_minibatches_are_unbiased_under_any_shares_and_fading(float64):
    rng = np.random.default_rng(0)
    batch = Batch(
        Rows(np.arange(40), None, None), np.zeros(40), rng.random(40) * (rng.random(40) < 0.8)
    )
    plan = Plan(jax.tree.map(lambda x: 0 * x[:1], batch), 128, 1, True)

    @jax.jit
    def mean_weight(share, keys):
        store = (
            Store.of(History.empty(plan)).extend(batch, share, 1.0).extend(batch, 3 * share, 0.5)
        )
        drawn = jax.vmap(functools.partial(store.minibatch, 8))(keys)
        return jnp.zeros(40).at[drawn.rows.arm].add(drawn.weight) / len(keys)

    found = mean_weight(0.2 + rng.random(40), jax.random.split(jax.random.key(0), 100_000))
    np.testing.assert_allclose(found, 1.5 * batch.weight, rtol=0.06)


def test_rows_that_have_faded_away_are_dropped(float64):
    batch = Batch(Rows(np.arange(3), None, None), np.zeros(3), np.array([1.0, 1e12, 1.0]))
    plan = Plan(jax.tree.map(lambda x: 0 * x[:1], batch), 8, 1, True)

    @jax.jit
    def settled(share):
        store = Store.of(History.empty(plan)).extend(batch, share, 1.0)
        return store.extend(batch, share, 1e-20).settled(forgets=True)

    history = settled(np.ones(3))
    assert history.used == 4
    np.testing.assert_array_equal(history.rows().rows.arm[:4], [1, 0, 1, 2])
    np.testing.assert_allclose(history.rows().weight, [1e-8, 1, 1e12, 1, 0, 0, 0, 0])


@pytest.mark.verify
def test_an_agent_follows_rare_arms_beside_a_long_history():
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli, pb.Langevin()), range(3))
    rng = np.random.default_rng(0)
    counts = np.ones((3, 2))

    def check():
        exact = stats.beta(counts[:, 1], counts[:, 0])
        assert_close(agent.posterior.sample(4000)["rate"], exact.mean(), exact.std())

    def learn(arm, reward):
        agent.learn(arm, reward)
        np.add.at(counts, (arm, reward), 1)

    learn(np.r_[np.zeros(100_000, int), 1, 1], np.r_[1 * (rng.random(100_000) < 0.3), 0, 1])
    check()
    refits = set()
    for step in range(61):
        learn([0 if step % 4 else 1], [int(rng.random() < 0.3)])
        refits.add(int(agent._worker.store.snapshot.state.posterior.strain.rows))
        if step % 20 == 0:
            check()
    assert 1 < len(refits) < 8  # the rare arm's rows call for some, though the history barely grows
    assert agent._worker.store.snapshot.program.large  # so no update copies the rows


@pytest.mark.verify
def test_an_agent_with_a_discount_through_its_whole_life(tmp_path):
    policy = pb.Thompson(pb.models.gaussian, pb.Langevin(), discount=0.97)
    agent, rng = pb.Agent(policy, range(2)), np.random.default_rng(0)
    weight, total = np.zeros(3), np.zeros(3)

    def check(arms=2):
        draws, precision = agent.posterior.sample(4000)["mean"], 1 + weight[:arms]
        assert_close(draws, total[:arms] / precision, precision**-0.5)

    check()
    agent.learn([0], [1.0], weight=1e8)
    weight[0] = total[0] = 1e8
    check()
    for step in range(40):
        decision = agent.choose()
        reward = rng.normal()
        agent.observe(decision.id, reward)
        weight, total = 0.97 * weight, 0.97 * total
        weight[decision.arm] += 1
        total[decision.arm] += reward
        if step % 5 == 0:
            check()
    kept = np.asarray(agent.posterior._fitted.batch.weight)
    assert kept.sum() == pytest.approx(weight.sum())

    agent.save(tmp_path / "agent")
    twin = pb.Agent.load(tmp_path / "agent", policy)
    for one in (agent, twin):
        one.learn([1], [0.5])
    np.testing.assert_array_equal(*(one.posterior.sample()["mean"] for one in (agent, twin)))
    weight[1] += 1
    total[1] += 0.5
    agent.add_arm(2)
    check(3)


def test_bad_settings_and_huge_models_are_refused():
    with pytest.raises(ValueError, match="batch_size must be a whole number"):
        pb.Langevin(batch_size=0)
    with pytest.raises(ValueError, match="num_samples must be a whole number of at least 16"):
        pb.Langevin(num_samples=4)
    with pytest.raises(ValueError, match=r"curvature of 3,000 latents.*meanfield"):
        pb.fit(pb.models.linear, pb.Langevin(), features=np.ones((1, 3000)), reward=[0.0])
