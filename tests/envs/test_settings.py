"""Linear, sparse, kernel and hierarchical bandits, and side observations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from checks import final, follows, matches_reference, paired_z, ridge
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import ElasticNet

import ppl_bandits as pb
from ppl_bandits.extend import Rows

LINEAR = functools.partial(pb.models.linear, noise=0.5, prior_sd=0.5)


@pytest.mark.verify
@pytest.mark.slow
def test_the_theorys_scale_and_oful_match_the_reference():
    policies = {"g_t": pb.Thompson(LINEAR, scale=pb.theory_scale(10)), "OFUL": pb.OFUL(LINEAR)}
    result = pb.simulate(pb.envs.LinearGaussian(100, 10, 0.5, shared=True), policies, 1000, 20)
    # The mean, its standard error and one run's sd are from benchmarks/regret_references.py.
    assert matches_reference(final(result, "g_t"), 616.6, 1.5, 12.0)
    assert matches_reference(final(result, "OFUL"), 67.6, 1.6, 12.4)


def test_oful_refuses_other_models():
    with pytest.raises(ValueError, match="linear model with known noise"):
        pb.simulate(pb.envs.Bernoulli([0.5, 0.4]), pb.OFUL(pb.models.bernoulli), 10, 2)


def test_bounded_noise_is_uniform_with_the_same_sd(float64):
    env = pb.envs.LinearGaussian(1, 1, 2.0, shared=True, bounded=True)
    key, rows = jax.random.key(0), Rows(jnp.zeros(5000, int), None, jnp.zeros((5000, 1)))
    rewards = jax.jit(lambda key: env.reward(env.init(key), rows, key))(key)
    assert follows(rewards, stats.uniform(-(12**0.5), 2 * 12**0.5))


@pytest.mark.verify
def test_greedy_stalls_against_the_adversary():
    policies = {"ts": pb.Thompson(LINEAR), "greedy": pb.Greedy(LINEAR)}
    result = pb.simulate(pb.envs.Adversary(), policies, 2000, 40)
    late = (result.regret.sel(step=2000) - result.regret.sel(step=1000)).mean("run")
    assert late.sel(policy="ts") < late.sel(policy="greedy") / 4


def test_a_bernoulli_trial_counts_successes_in_proportion():
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli, bernoulli_trial=True), ["a", "b"])
    agent.learn(["a"] * 4000 + ["b"] * 2, [0.3] * 4000 + [1, 0])
    a, b = agent.posterior.sample(5000)["rate"].T
    assert abs(a.mean() - 0.3) < 4 * (0.21 / 4000) ** 0.5
    assert follows(b, stats.beta(2, 2))
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        agent.learn(["a"], [1.5])
    with pytest.raises(ValueError, match="support"):
        pb.Agent(pb.Thompson(pb.models.bernoulli), ["a"]).learn(["a"], [0.3])


def test_side_observations_reveal_the_neighbours_and_nothing_else():
    class Counter(pb.Policy):
        """Plays arm 0 while it has seen exactly the rows that the graph allows."""

        def init(self, task, key):
            return jnp.zeros(4)

        def update(self, state, feedback, key):
            return state.at[feedback.batch.rows.arm].add(feedback.batch.weight), {}

        def choose(self, state, offer, step, key):
            right = (state == (step - 1) * jnp.array([1, 0, 1, 0])).all()
            return offer.maximise(lambda rows: 1.0 * ((rows.arm == 0) == right), key)

    graph = [[1, 0, 1, 0], [1, 0, 1, 1], [0] * 4, [1, 0, 0, 0]]
    env = pb.envs.SideObservations(pb.envs.Bernoulli([0.9, 0.1, 0.1, 0.1]), graph)
    assert not pb.simulate(env, Counter(), 50, 2).regret.any()


def test_the_gaussian_process_is_the_textbook_one():
    rng, where = np.random.default_rng(0), np.linspace(0, 1, 30)[:, None]
    arm, reward = rng.integers(30, size=40), rng.normal(size=40)
    model = functools.partial(pb.models.gaussian_process, kernel=RBF(0.2)(where), noise=0.3)
    assert pb.explain(model, num_arms=30).exact
    mean, sd = pb.fit(model, arm=arm, reward=reward, num_arms=30).moments()
    theirs = GaussianProcessRegressor(RBF(0.2), alpha=0.09, optimizer=None).fit(where[arm], reward)
    np.testing.assert_allclose((mean["mean"], sd["mean"]), theirs.predict(where, True), atol=1e-6)


def test_a_kernel_must_be_positive_definite():
    model = functools.partial(pb.models.gaussian_process, kernel=[[1, 2], [2, 1]])
    with pytest.raises(ValueError, match="positive definite"):
        pb.fit(model, arm=[0], reward=[1.0], num_arms=2)


@pytest.mark.verify
def test_the_basis_expansion_is_close_to_the_process():
    rng, grid = np.random.default_rng(0), np.linspace(-1, 1, 9)[:, None]
    x = rng.uniform(-1, 1, (30, 1))
    y = np.sin(3 * x[:, 0]) + rng.normal(0, 0.3, 30)
    model = functools.partial(pb.models.hilbert_gp, noise=0.3, length=0.4, basis=20)
    agent = pb.Agent(pb.Thompson(model), range(9))
    agent.learn([0] * 30, y, features=x)
    table = agent.summary(features=grid)
    theirs = GaussianProcessRegressor(RBF(0.4), alpha=0.09, optimizer=None).fit(x, y)
    mean, sd = theirs.predict(grid, True)
    assert (np.abs(table["mean"] - mean) < 0.1 * sd).all()
    np.testing.assert_allclose(table["high"] - table["low"], 3.92 * sd, rtol=0.1)


@pytest.mark.verify
@pytest.mark.slow
def test_hyperparameters_can_be_learnt():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 100)
    data = {"context": x, "arm": [0] * 100, "reward": np.sin(3 * x) + rng.normal(0, 0.3, 100)}
    model = functools.partial(
        pb.models.hilbert_gp_per_arm, noise=dist.LogNormal(0, 1), length=dist.LogNormal(-1, 0.3)
    )
    method = pb.NUTS(num_samples=2500, dense_mass=False)  # the ridge of length and weights curves
    noise = pb.fit(model, method, num_arms=1, **data).sample(1000)["noise"]
    assert abs(noise.mean() - 0.3) < 4 * noise.std() < 0.1


def test_the_conversion_regresses_on_forecasts_made_before_each_reward():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 3)), rng.normal(size=20)
    forecasts = [x[t] @ ridge(x[:t], y[:t], 1, np.eye(3) / 2)[0] for t in range(20)]
    agent = pb.Agent(pb.Thompson(pb.models.linear, predictor=pb.predictors.Ridge(2)), ["a"])
    agent.learn(["a"] * 20, y, features=x)
    expected = ridge(x, np.array(forecasts), 1, np.eye(3))[0]
    assert agent.posterior.moments()[0]["weights"] == pytest.approx(expected)


def test_the_lasso_matches_scikit_learn(float64):
    rng, lasso = np.random.default_rng(0), pb.predictors.Lasso(noise=0.5, steps=200)
    x = rng.choice([-1.0, 1.0], (60, 20))
    y = x[:, 0] - 2 * x[:, 7] + rng.normal(0, 0.5, 60)
    state, _ = jax.lax.scan(
        lambda state, row: (lasso.update(state, Rows(0, None, row[0]), row[1]), None),
        lasso.init(Rows(0, None, x[0])),
        (x, y),
    )
    l1, l2 = 0.5 * np.sqrt(2 * np.log(20) * 60) / 60, 0.1 / 60
    theirs = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), fit_intercept=False, tol=1e-12).fit(x, y)
    np.testing.assert_allclose(state[0], theirs.coef_, atol=1e-6)


@pytest.mark.verify
def test_a_users_own_predictor():
    class Gradient(pb.predictors.Predictor):
        def init(self, row):
            return jnp.zeros_like(row.features)

        def predict(self, state, row):
            return state @ row.features

        def update(self, state, row, reward):
            return state + 0.1 * (reward - self.predict(state, row)) * row.features

    policies = {"own": pb.Thompson(LINEAR, predictor=Gradient()), "random": pb.Uniform()}
    result = pb.simulate(pb.envs.LinearGaussian(10, 3, 0.5, shared=True), policies, 500, 10)
    assert paired_z(result, "random", "own") > 10
