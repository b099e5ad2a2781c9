"""Intervals hold on skewed rewards, at extreme rates, and where a log lacks support."""

import dataclasses
import pathlib
import runpy
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import ppl_bandits as pb
from ppl_bandits.offline.intervals import Moments, upper_limit

BENCHMARK = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "benchmarks" / "off_policy.py"))
CASES = BENCHMARK["CASES"]
COVERAGES = ["ips", "snips", "dr", "lift ips", "lift snips", "lift dr"]
QUICK = [
    "revenue, one arm",
    "rates with mostly no spread",
    "a segment lacks an arm, chances inferred",
]
# The first gets no interval, and the others are the limits that the manual states.
NOT_COVERED = [
    "amounts, an arm never played",
    "revenue, all rows, log sd 2.0",
    "a thirtieth lacks an arm that excels there, chances inferred",
]
quietly = pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning")


def one_arm(reward):
    return pb.read_log({"arm": np.zeros(len(reward), int), "reward": reward}, propensity=1.0)


def with_a_gap(known, scale=1.0):
    """Arm 2 is never played in the first half of the rows. It earns 0.25 in the second."""
    arm = np.concatenate([np.tile([0, 1], 1000), np.tile([0, 1, 2, 2], 500)])
    chances = np.repeat([[0.5, 0.5, 0], [0.25, 0.25, 0.5]], 2000, axis=0)
    reward = np.zeros(4000)
    for own, every in enumerate([2, 5, 4]):
        reward[np.flatnonzero(arm == own)[::every]] = scale
    return BENCHMARK["log_of"](arm, reward, chances, known)


@quietly
@pytest.mark.parametrize("wins", [0, 1, 4, 100, 199, 200])
def test_a_rate_has_the_interval_of_clopper_and_pearson(wins):
    found = pb.evaluate(0, one_arm(np.arange(200) < wins))
    exact = stats.binomtest(wins, 200).proportion_ci()
    # Three moments do not quite fix a Beta distribution.
    slack = 0.005 * (exact.high - exact.low)
    np.testing.assert_allclose(found[["low", "high"]], [exact] * 2, atol=slack)


def test_an_amount_has_the_limit_of_hall_with_its_largest_row_repeated():
    rng = np.random.default_rng(0)
    reward = (rng.random(2000) < 0.015) * rng.lognormal(3, 1.5, 2000)
    sample = np.append(reward, reward.max())
    skew = stats.skew(sample) / len(sample) ** 0.5

    def statistic(mean):
        t = (sample.mean() - mean) / stats.sem(sample)
        return t + skew * t**2 / 3 + skew**2 * t**3 / 27 + skew / 6

    wanted = optimize.brentq(lambda mean: statistic(mean) - stats.t.ppf(0.025, 2000), 0, 100)
    assert pb.evaluate(0, one_arm(reward))["high"].tolist() == pytest.approx([wanted] * 2)


def test_a_limit_is_a_quantile_of_the_bayesian_bootstrap():
    rng = np.random.default_rng(0)
    sample = rng.exponential(size=40)
    means = rng.dirichlet(np.ones(41), 40_000) @ np.append(sample, 6.0)
    above = np.mean(means > upper_limit(Moments.of(sample), 6.0, True))
    assert above == pytest.approx(0.025, abs=4 * (0.025 * 0.975 / 40_000) ** 0.5)


def test_full_support_keeps_plain_values_and_tight_intervals():
    chances = [[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]]
    for known in (True, False):
        make = BENCHMARK["fixed"](chances, [0.2, 0.3, 0.4], 20_000, known=known)
        log = make(np.random.default_rng(0)).log
        rows = log.to_frame()
        weight = (rows["arm"] == 2) / rows["propensity"]
        terms = weight * rows["reward"]
        found = pb.evaluate(2, log)
        assert found["value"].tolist() == pytest.approx([terms.mean(), terms.sum() / weight.sum()])
        assert (found["high"] - found["low"])["ips"] == pytest.approx(3.92 * terms.sem(), rel=0.03)


@pytest.mark.parametrize("known", [True, False])
def test_missing_support_is_guessed_and_bounded(known):
    with pytest.warns(pb.InferenceWarning, match="50% of the target's choices.*any rate"):
        found = pb.evaluate(2, with_a_gap(known), [0.5, 0.2, 0.25]).drop("dm")
    assert found["value"].tolist() == pytest.approx([0.25] * 3, abs=1e-3)
    # The unseen half may earn anything from 0 to 1.
    assert found["low"].between(0.125 - 0.02, 0.125).all()
    assert found["high"].between(0.625, 0.625 + 0.03).all()


@quietly
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("scale", [1.0, 7.0])
def test_what_two_targets_both_lack_cancels_in_the_lift(known, scale):
    targets = {"old": [0, 0.5, 0.5], "new": [0.5, 0, 0.5], "other": [1, 0, 0]}
    table = pb.compare_policies(targets, with_a_gap(known, scale)) / scale
    new = table.loc["new"]
    assert new["lift"].tolist() == pytest.approx([0.15] * 2, abs=1e-3)
    assert new["lift_low"].between(0.11, 0.15).all()
    assert new["lift_high"].between(0.15, 0.19).all()
    other = table.loc["other"]
    if scale == 1:  # old earns from 0.1625 to 0.4125, and other 0.5
        assert other["lift_low"].between(0.0875 - 0.05, 0.0875).all()
        assert other["lift_high"].between(0.3375, 0.3375 + 0.05).all()
    else:
        assert other["lift_low"].isna().all()


@pytest.mark.parametrize("known", [True, False])
def test_unseen_amounts_get_no_interval(known):
    with pytest.warns(pb.InferenceWarning, match="no interval, since the rewards have no known"):
        found = pb.evaluate(2, with_a_gap(known, 8.0))
    assert found["value"].tolist() == pytest.approx([2, 2], abs=0.01)
    assert found[["low", "high"]].isna().all(axis=None)


def test_a_target_that_the_log_never_met_has_no_value():
    rows = {"arm": [0, 1] * 200, "reward": [0, 1] * 200}
    log = pb.read_log(rows, propensity=0.5, categories={"arm": [0, 1, 2]})
    with pytest.warns(pb.InferenceWarning, match="100% of the target's choices"):
        found = pb.evaluate(2, log, [0.1, 0.2, 0.3])
    np.testing.assert_allclose(found["value"], [np.nan, np.nan, 0.3, 0.3])
    np.testing.assert_allclose(found.drop("dm")[["low", "high"]], [[0, 1]] * 3, atol=1e-12)


def test_a_gap_that_only_the_lift_shows_is_named():
    rng = np.random.default_rng(0)
    gap = np.arange(5000) < 150
    chances = np.where(gap[:, None], [0.5, 0.5, 0], [0.5, 0.45, 0.05])
    arm = BENCHMARK["drawn"](rng, chances)
    log = BENCHMARK["log_of"](arm, rng.random(5000) < 0.3, chances, known=False)
    old = np.where(gap[:, None], [1, 0, 0], [0, 0, 1])
    with warnings.catch_warnings(record=True, action="always") as caught:
        new = pb.compare_policies({"old": old, "new": 2}, log).loc["new"]
    assert any("differs from the baseline" in str(x.message) for x in caught)
    assert (new["lift_low"] < 0.03 * (0 - 0.3)).all()
    assert (new["lift_high"] > 0.03 * (1 - 0.3)).all()


def test_a_small_gap_needs_known_chances():
    log = with_a_gap(known=True)
    target = [0.495, 0.495, 0.01]
    known = pb.evaluate(target, log)
    unknown = pb.evaluate(target, dataclasses.replace(log, _chances=None))
    assert (known["high"] - unknown["high"])["ips"] == pytest.approx(0.005, abs=2e-4)


def test_the_direct_method_has_no_interval_and_a_hollow_dot():
    table = pb.compare_policies({"a": 0, "b": 1}, with_a_gap(True), predictions=[0.4, 0.1, 0.3])
    direct = table.xs("dm", level="estimator")
    assert direct["lift"].tolist() == pytest.approx([0, -0.3])
    assert direct[["low", "high", "lift_low", "lift_high"]].isna().all(axis=None)
    lines = pb.plots.policies(table).axes[0].lines
    hollow = [x for line in lines if line.get_fillstyle() == "none" for x in line.get_xdata()]
    assert hollow == pytest.approx([0.4, 0.1])


def test_a_replay_with_no_spread_has_an_interval():
    log = pb.read_log(pd.DataFrame({"arm": ["a", "b"] * 500, "reward": 1}))
    row = pb.replay(pb.UCB(), log).summary().iloc[0]
    exact = stats.binomtest(int(row["events"]), int(row["events"])).proportion_ci()
    assert [row["low"], row["high"]] == pytest.approx(exact, abs=1e-4)


def check_coverage(name, runs):
    found = BENCHMARK["measure"](CASES[name], runs)
    assert found["given"] > 0.98
    assert min(found[column] for column in COVERAGES) > 0.95 - 3 * (0.95 * 0.05 / runs) ** 0.5


@quietly
@pytest.mark.parametrize("name", QUICK)
def test_intervals_cover_in_hard_cases(name):
    check_coverage(name, 50)


@quietly
@pytest.mark.verify
@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_COVERED])
def test_intervals_cover_in_the_benchmarks_cases(name):
    check_coverage(name, 300)
