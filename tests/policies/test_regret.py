"""Regret against an independent NumPy implementation's figures, and across methods."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from checks import final, matches_reference, paired_z
from scipy import stats

import ppl_bandits as pb

pytestmark = pytest.mark.slow


def test_bernoulli_regret_matches_the_reference():
    policies = {"ts": pb.Thompson(pb.models.bernoulli), "ucb": pb.UCB()}
    result = pb.simulate(pb.envs.Bernoulli([0.5] + [0.4] * 9), policies, 100_000, 30, 100)
    assert matches_reference(final(result, "ts"), 250.7, 6.9, 48.6)
    assert matches_reference(final(result, "ucb"), 598.2, 8.4, 59.5)


def test_linear_regret_matches_the_reference():
    model = functools.partial(pb.models.linear, noise=0.5, prior_sd=0.5)
    policies = {
        "ts": pb.Thompson(model),
        "doubled": pb.Thompson(model, scale=lambda step: jnp.array(2.0)),
        "linucb": pb.LinUCB(model, alpha=2.0),
    }
    env = pb.envs.LinearGaussian(num_arms=100, dim=10, noise=0.5, shared=True)
    result = pb.simulate(env, policies, 10_000, 20)
    assert matches_reference(final(result, "ts"), 147.5, 4.5, 20.3)
    assert matches_reference(final(result, "doubled"), 279.4, 4.5, 20.1)
    assert not matches_reference(final(result, "doubled"), 147.5, 4.5, 20.3)
    assert matches_reference(final(result, "linucb"), 84.4, 5.1, 22.6)


def greedy_is_clearly_worse(env, model, regrets, horizon, update_every):
    greedy = pb.simulate(env, {"greedy": pb.Greedy(model)}, horizon, 500, update_every)
    return stats.ttest_ind(final(greedy, "greedy"), regrets, equal_var=False).statistic > 4


def test_nuts_matches_exact_thompson_on_three_coins():
    model, env = pb.models.bernoulli, pb.envs.Bernoulli([0.7, 0.5, 0.3])
    policies = {"exact": pb.Thompson(model), "nuts": pb.Thompson(model, pb.NUTS())}
    result = pb.simulate(env, policies, 500, 40, update_every=2)
    assert abs(paired_z(result, "nuts", "exact")) < 3
    assert greedy_is_clearly_worse(env, model, final(result, "nuts"), 500, 2)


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


def test_smc_matches_exact_thompson():
    for env, model in [
        (pb.envs.Bernoulli([0.7, 0.5, 0.3]), pb.models.bernoulli),
        (pb.envs.LinearGaussian(10, 3, 1.0, shared=True), pb.models.linear),
    ]:
        policies = {"exact": pb.Thompson(model), "smc": pb.Thompson(model, pb.SMC())}
        assert (
            abs(paired_z(pb.simulate(env, policies, 500, 40, update_every=2), "smc", "exact")) < 3
        )
