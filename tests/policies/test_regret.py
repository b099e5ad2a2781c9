"""Regret against an independent NumPy implementation's figures, and across methods."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from checks import final, matches_reference, paired_z
from scipy import stats

import ppl_bandits as pb

pytestmark = pytest.mark.slow


@pytest.mark.verify
def test_bernoulli_regret_matches_the_reference():
    policies = {"ts": pb.Thompson(pb.models.bernoulli), "ucb": pb.UCB()}
    result = pb.simulate(pb.envs.Bernoulli([0.5] + [0.4] * 9), policies, 100_000, 30, 100)
    # The mean, its standard error and one run's sd are from benchmarks/regret_references.py.
    assert matches_reference(final(result, "ts"), 254.5, 6.2, 88.3)
    assert matches_reference(final(result, "ucb"), 585.2, 5.0, 70.2)


@pytest.mark.verify
def test_linear_regret_matches_the_reference():
    model = functools.partial(pb.models.linear, noise=0.5, prior_sd=0.5)
    policies = {
        "ts": pb.Thompson(model),
        "doubled": pb.Thompson(model, scale=lambda step: jnp.array(2.0)),
        "linucb": pb.LinUCB(model, alpha=2.0),
    }
    env = pb.envs.LinearGaussian(num_arms=100, dim=10, noise=0.5, shared=True)
    result = pb.simulate(env, policies, 10_000, 20)
    # The mean, its standard error and one run's sd are from benchmarks/regret_references.py.
    assert matches_reference(final(result, "ts"), 146.3, 2.2, 16.7)
    assert matches_reference(final(result, "doubled"), 286.2, 2.1, 16.0)
    assert not matches_reference(final(result, "doubled"), 146.3, 2.2, 16.7)
    assert matches_reference(final(result, "linucb"), 89.0, 2.6, 19.8)


def greedy_is_clearly_worse(env, model, regrets, horizon, update_every):
    greedy = pb.simulate(env, {"greedy": pb.Greedy(model)}, horizon, 500, update_every)
    return stats.ttest_ind(final(greedy, "greedy"), regrets, equal_var=False).statistic > 4


@pytest.mark.verify
def test_nuts_matches_exact_thompson_on_three_coins():
    model, env = pb.models.bernoulli, pb.envs.Bernoulli([0.7, 0.5, 0.3])
    policies = {"exact": pb.Thompson(model), "nuts": pb.Thompson(model, pb.NUTS())}
    result = pb.simulate(env, policies, 500, 40, update_every=2)
    assert abs(paired_z(result, "nuts", "exact")) < 3
    assert greedy_is_clearly_worse(env, model, final(result, "nuts"), 500, 2)


@pytest.mark.verify
def test_laplace_and_svi_match_nuts_where_greedy_fails():
    model = pb.models.logistic
    methods = {"nuts": pb.NUTS(), "laplace": pb.Laplace(), "svi": pb.SVI()}
    policies = {name: pb.Thompson(model, method) for name, method in methods.items()}
    # Greedy settles on the first arm that pays more often than not.
    env = pb.envs.Logistic(4, 4, shared=True, features=np.eye(4), weights=[0.6, 0.6, 0.6, 2.0])
    result = pb.simulate(env, policies, 600, 40, update_every=10)
    assert greedy_is_clearly_worse(env, model, final(result, "nuts"), 600, 10)
    assert abs(paired_z(result, "laplace", "nuts")) < 3
    assert abs(paired_z(result, "svi", "nuts")) < 3


@pytest.mark.verify
def test_smc_matches_exact_thompson():
    for env, model in [
        (pb.envs.Bernoulli([0.7, 0.5, 0.3]), pb.models.bernoulli),
        (pb.envs.LinearGaussian(10, 3, 1.0, shared=True), pb.models.linear),
    ]:
        policies = {"exact": pb.Thompson(model), "smc": pb.Thompson(model, pb.SMC())}
        assert (
            abs(paired_z(pb.simulate(env, policies, 500, 40, update_every=2), "smc", "exact")) < 3
        )
