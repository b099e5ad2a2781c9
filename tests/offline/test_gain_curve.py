import functools
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from coupons import ARMS, BY_SEGMENT, COUPON, RATES, best_value, coupon, gift, play, segments
from hypothesis import given
from hypothesis import strategies as st

import ppl_bandits as pb
from ppl_bandits.offline.gains.allocation import Menu

verify = pytest.mark.verify


def random_log(rates, count, seed=0, names=ARMS):
    rng = np.random.default_rng(seed)
    table = np.atleast_2d(rates)
    segment = rng.integers(len(table), size=count)
    arm = rng.integers(table.shape[1], size=count)
    rows = {"arm": np.array(names)[arm], "reward": rng.random(count) < table[segment, arm]}
    context = "segment" if len(table) > 1 else None
    rows = pd.DataFrame(rows).assign(segment=segment)
    return pb.read_log(rows, context=context, propensity=1 / table.shape[1])


def errors(table, truth):
    """Return how many standard errors each estimate lies from the truth."""
    return (table["value"] - truth) / ((table["high"] - table["low"]) / 3.92)


@given(st.integers(0, 10**6), st.floats(-0.2, 1.2))
def test_a_budget_is_spent_as_the_linear_programme_would(seed, share):
    rng = np.random.default_rng(seed)
    value, cost = rng.integers(-3, 6, (2, 7, 4)) * 1.0  # with ties
    eligible = (rng.random((7, 4)) < 0.6) | (np.arange(4) == rng.integers(4, size=(7, 1)))
    least = np.where(eligible, cost, np.inf).min(-1).mean()
    budget = least + 4 * share
    chances, _ = Menu(value, cost, eligible).within(budget)
    assert not chances[~eligible].any()
    assert (chances * cost).sum(-1).mean() <= max(budget, least) + 1e-9
    best = best_value(value, cost, max(budget, least) + 1e-12, eligible)
    assert (chances * value).sum(-1).mean() == pytest.approx(best, abs=1e-7)


def test_the_curve_follows_the_linear_programme_in_the_agents_order_of_arms():
    names = ["none", "small", "large", "huge"]  # which a log sorts otherwise
    agent = pb.Agent(pb.Budgeted(coupon, 0.3), names)
    table = pb.gain_curve(agent, random_log(RATES, 8000, names=names))
    assert table.index[0] == 0
    assert 0.3 in table.index
    truth = np.array([best_value(RATES, COUPON * RATES, budget) for budget in table.index])
    assert errors(table, truth).abs().max() < 3.5
    np.testing.assert_allclose(table["cost"], table.index, rtol=0.05)
    np.testing.assert_allclose(table["lift"], table["value"] - table["value"].iloc[0])
    assert agent.summary()["count"].sum() == 0
    (axes,) = pb.plots.gain(table).axes
    np.testing.assert_array_equal(axes.lines[1].get_xydata().T, [table.index, table["lift"]])


def test_bad_arguments_are_refused():
    agent = pb.Agent(pb.UCB(), ARMS)
    log = random_log(RATES, 100)
    with pytest.raises(ValueError, match="whose model has the site 'cost'"):
        pb.gain_curve(agent, log)
    with pytest.raises(ValueError, match="agent must be"):
        pb.gain_curve(pb.Budgeted(gift, 0.2), log)
    with pytest.raises(ValueError, match="propensities"):
        pb.gain_curve(agent, pb.read_log({"arm": ARMS, "reward": [0, 1, 0, 1]}))
    for budgets in ([], [np.nan], [[0.1, 0.2]]):
        with pytest.raises(ValueError, match="budgets"):
            pb.gain_curve(agent, log, budgets)
    with pytest.raises(ValueError, match="Pass the result of"):
        pb.plots.gain(pd.DataFrame({"value": [1.0]}))


def many_cells(arm, context, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([100, 4]))[context["segment"], arm]
    numpyro.deterministic("cost", COUPON[arm])
    numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)


@verify
@pytest.mark.slow
@pytest.mark.parametrize("keep_log", [True, False])
def test_rows_that_the_agent_has_learnt_show_no_gain_where_there_is_none(keep_log):
    # With ten rows in a cell, the luckiest arms of these very rows would earn 0.45.
    log = random_log(np.full((100, 4), 0.3), 4000)
    agent = pb.Agent(pb.Budgeted(many_cells, 1), ARMS, keep_log=keep_log)
    agent.learn(log)
    assert errors(pb.gain_curve(agent, log), 0.3).abs().max() < 3.5


@verify
@pytest.mark.slow
def test_an_agent_that_has_learnt_other_rows_is_taken_as_it_stands():
    agent = pb.Agent(pb.Thompson(gift), ARMS)
    agent.learn(ARMS, [100, 100, 100, 900], trials=1000)  # which is wrong
    table = pb.gain_curve(agent, random_log(RATES, 20_000), [1.0])
    assert errors(table, 0.75 * RATES[0] + 0.25 * RATES[3]).abs().max() < 3.5


@verify
@pytest.mark.slow
def test_intervals_from_an_agents_own_log_cover_the_truth():
    policy = pb.Budgeted(functools.partial(segments, on_a_sale=True), 0.4, floor=0.2)
    budgets = [0, 0.2, 0.4, 0.6]
    truth = [best_value(BY_SEGMENT, COUPON * BY_SEGMENT, budget) for budget in budgets]
    found = []
    for seed in range(30):
        agent = pb.Agent(policy, ARMS, propensities=64)
        play(agent, BY_SEGMENT, 8192, 256, seed=seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "At the budget")
            found.append(errors(pb.gain_curve(agent, agent.log(), budgets), truth))
    assert np.mean(np.abs(found) < 1.96) > 0.88
    assert np.mean(found, 0).max() < 3 / 30**0.5


@verify
@pytest.mark.slow
def test_a_value_that_is_not_the_reward_and_a_cost_from_features():
    def profit(features, reward=None):
        weights = numpyro.sample("weights", dist.Normal(0, 2).expand([2]).to_event(1))
        rate = 1 / (1 + jnp.exp(-weights[0] - weights[1] * features["off"]))
        numpyro.deterministic("value", (20 - features["off"]) * rate)
        numpyro.deterministic("cost", features["off"] * rate)
        numpyro.sample("reward", dist.Bernoulli(rate), obs=reward)

    rates = 1 / (1 + np.exp(1 - 0.5 * COUPON))
    agent = pb.Agent(pb.Budgeted(profit, 1), pd.DataFrame({"off": COUPON}))
    table = pb.gain_curve(agent, random_log(rates, 10_000), [0, 0.5, 2, 5])
    truth = [best_value((20 - COUPON) * rates, COUPON * rates, budget) for budget in table.index]
    assert errors(table, truth).abs().max() < 3.5


@verify
@pytest.mark.slow
def test_budgets_that_the_log_cannot_judge_get_one_warning():
    agent = pb.Agent(pb.Budgeted(gift, 0), ARMS)
    agent.learn(ARMS, np.round(RATES * 100), trials=100)
    rows = {"arm": [0] * 500, "reward": [0, 0, 0, 0, 1] * 100}
    log = pb.read_log(rows, propensity=1.0, arms=ARMS)
    with pytest.warns(pb.InferenceWarning, match="Budgets in doubt: 1, 2") as caught:
        table = pb.gain_curve(agent, log, [0, 1, 2])
    assert len(caught) == 1
    assert table["low"][1] < 0.01 < 0.99 < table["high"][1]
