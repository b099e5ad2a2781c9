import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from coupons import BY_SEGMENT, COUPON, RATES, Shop, best_value, coupon, emails, gift, segments

import ppl_bandits as pb

pytestmark = [pytest.mark.verify, pytest.mark.slow]
CLICKS = np.array([0.1, 0.2, 0.3])
LEAVES = np.array([0.005, 0.02, 0.08])


def means(policy, counted, runs=40, **options):
    """Return each run's mean of a table over the decisions that were made."""
    shop = Shop(BY_SEGMENT, np.array(np.broadcast_to(counted, BY_SEGMENT.shape)))
    result = pb.simulate(shop, policy, horizon=5000, runs=runs, progress=False, **options)
    return result.reward.values[0, :, -1] / 5000


@pytest.mark.parametrize("options", [{}, {"update_every": 100, "delay": 100}])
def test_a_known_cost(options):
    policy = pb.Budgeted(segments, 0.7)
    np.testing.assert_allclose(means(policy, COUPON, **options), 0.7, rtol=0.02)
    earned = means(policy, BY_SEGMENT, **options) / best_value(BY_SEGMENT, COUPON, 0.7)
    assert earned.mean() > 0.95


@pytest.mark.parametrize("options", [{}, {"update_every": 100, "delay": 100}])
def test_a_cost_that_is_paid_on_a_sale(options):
    policy = pb.Budgeted(functools.partial(segments, on_a_sale=True), 0.4)
    cost = COUPON * BY_SEGMENT
    spent = means(policy, cost, **options) / 0.4
    # What is paid is kept to the limit, and the luck of the sales parts that from its expectation.
    assert abs(spent.mean() - 1) < 0.01
    assert spent.std() < 0.025
    assert means(policy, BY_SEGMENT, **options).mean() > 0.95 * best_value(BY_SEGMENT, cost, 0.4)


def test_a_limit_that_is_out_of_reach_is_reported():
    policy = pb.Budgeted(functools.partial(gift, costs=COUPON + 1), 0.5)
    with pytest.warns(pb.InferenceWarning, match="No arm is cheap enough"):
        result = pb.simulate(pb.envs.Bernoulli(RATES), policy, horizon=200, runs=4)
    np.testing.assert_allclose(result.reward.values[0, :, -1], 200 * RATES[0])


def test_slates():
    env = pb.envs.Slates(pb.envs.Bernoulli(RATES), 2)
    result = pb.simulate(env, pb.Budgeted(gift, 2.0), horizon=3000, runs=10, progress=False)
    # Half the slates are the arms 0 and 1, and half are 1 and 2.
    best = RATES[1] + (RATES[0] + RATES[2]) / 2
    assert 0.97 * best < result.reward.values[0, :, -1].mean() / 3000 < 1.005 * best


@pytest.mark.parametrize("model", [gift, coupon])
def test_a_replay_spends_only_on_its_matches(model):
    rng = np.random.default_rng(0)
    arm = rng.integers(4, size=40_000)
    log = pb.read_log(pd.DataFrame({"arm": arm, "reward": rng.random(len(arm)) < RATES[arm]}))
    found = pb.replay(pb.Budgeted(model, 0.2), log, runs=4, update_every=40).summary().iloc[0]
    best = best_value(RATES, COUPON * (RATES if model is coupon else 1), 0.2)
    assert found["low"] < best < found["high"]


def test_a_replay_of_slates():
    rng = np.random.default_rng(0)
    arm = rng.random((10_000, 4)).argsort(-1)[:, :2].ravel()
    rows = {"arm": arm, "slot": [0, 1] * 10_000, "reward": rng.random(len(arm)) < RATES[arm]}
    log = pb.read_log(pd.DataFrame(rows), position="slot")
    found = pb.replay(pb.Budgeted(gift, 2.0), log, runs=4, update_every=40).summary().iloc[0]
    assert found["low"] < RATES[1] / 2 + (RATES[0] + RATES[2]) / 4 < found["high"]


class Mailing(pb.Environment):
    counted: np.ndarray
    num_arms: int = 3

    def value(self, world, rows):
        return self.counted[rows.arm]

    def reward(self, world, rows, key):
        click, leave = jax.random.bernoulli(key, jnp.array([CLICKS, LEAVES])[:, rows.arm])
        return {"click": click, "leave": leave}


def test_rare_unsubscribes_do_not_make_the_price_swing():
    policy = pb.Budgeted(emails, 0.03)
    result = pb.simulate(Mailing(CLICKS), policy, horizon=5000, runs=100, progress=False)
    # A price that chased each one, by buying the last arm and then starving, earns 0.91.
    assert result.reward.values[0, :, -1].mean() / 5000 > 0.94 * best_value(CLICKS, LEAVES, 0.03)
