"""The like-for-like sums and their test, against direct calculations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppl_bandits.evidence import moments
from ppl_bandits.evidence.evidence import Evidence, Setting, Waiting
from ppl_bandits.evidence.outcomes import Outcome, Predicted
from ppl_bandits.evidence.plays import Plays, as_objects, as_tallies
from ppl_bandits.evidence.sequential import lead_of


def plays_of(arm, reward, chances=None, weight=1.0, moment=0.0):
    zeros = np.zeros(len(arm))
    tally = as_objects([b""] * len(arm))
    if chances is not None:
        arms = np.broadcast_to(np.arange(chances.shape[1]), chances.shape)
        tally = as_tallies(arms, chances, np.full(len(arm), chances.shape[1]))
    return Plays(
        arm=np.asarray(arm),
        weight=zeros + weight,
        reward=np.asarray(reward, float)[:, None],
        spread=zeros[:, None],
        hidden=zeros,
        step=zeros,
        time=zeros + moment,
        in_slate=zeros > 0,
        tally=tally,
        group=zeros.astype(int),
        moment=zeros + moment,
        inverse=zeros + 1,
    )


def summed(parts, num_arms):
    setting = Setting(num_arms, np.zeros(1, int), 0, np.nan, 0, 0)
    evidence = Evidence()
    for plays in parts:
        evidence = evidence.with_rows(Waiting(plays, plays.step, []), setting).folded(setting)
    return evidence.sums


def difference(sums, a, b):
    line = np.array([0.0, 1.0])
    own, rival = (moments.mean(sums.pairs.side(*x)[0], line) for x in ((a, b), (b, a)))
    return own - rival


@given(st.integers(0, 10**6), st.integers(2, 6), st.integers(1, 4), st.sampled_from([0, 1e9]))
def test_the_sums_are_those_of_the_rows_however_they_are_cut(seed, num_arms, cuts, level):
    rng = np.random.default_rng(seed)
    chances = rng.dirichlet(np.ones(num_arms), 200).astype(np.float32).astype(float)
    chances[rng.random(200) < 0.3, 1] = 0
    arm = (np.log(chances + 1e-300) + rng.gumbel(size=chances.shape)).argmax(-1)
    reward = rng.normal(size=200)
    whole = plays_of(arm, level + reward, chances)
    sums = summed(map(whole.taken, np.array_split(np.arange(200), cuts)), num_arms)
    share = chances[:, 0] / (chances[:, 0] + chances[:, 1])
    first = np.average(reward, weights=(arm == 0) * (1 - share))
    second = np.average(reward, weights=(arm == 1) * share)
    assert difference(sums, 0, 1) == pytest.approx(first - second, abs=1e-6)
    expected = sums.pairs.side([0, 1], np.array([1, 0]))[:, moments.EXPECTED, 0].sum()
    assert expected == pytest.approx((share * (1 - share))[arm < 2].sum())


def test_totals_give_the_mantel_haenszel_difference():
    """Charig's kidney stones, where pooling reverses the order of the two treatments."""
    cured = np.array([[81, 234], [192, 55]])
    treated = np.array([[87, 270], [263, 80]])
    rate = cured / treated
    plays = plays_of([0, 1, 0, 1], rate.ravel(), None, treated.ravel(), np.array([0, 0, 1, 1]))
    weight = treated.prod(1) / treated.sum(1)
    wanted = np.average(rate[:, 0] - rate[:, 1], weights=weight)
    assert difference(summed([plays], 2), 0, 1) == pytest.approx(wanted, rel=1e-6)
    assert wanted > 0 > np.subtract(*(cured.sum(0) / treated.sum(0)))


def test_rows_with_times_of_their_own_are_compared_with_their_neighbours():
    rng = np.random.default_rng(0)
    time = np.linspace(0, 1, 20_000)
    arm = (rng.random(20_000) < time).astype(int)
    reward = 10 * time + 0.3 * arm
    order = rng.permutation(20_000)
    sums = summed([plays_of(arm[order], reward[order], moment=time[order])], 2)
    assert difference(sums, 1, 0) == pytest.approx(0.3, abs=0.002)
    assert len(np.unique(sums.timed.start)) <= 100
    assert sums.timed.sums.sum(0) == pytest.approx([20_000, 20_000, reward.sum()])


def test_the_sums_stay_small_at_ten_thousand_arms_and_keep_the_best():
    rng = np.random.default_rng(0)
    arm = np.arange(10_000)
    days = [plays_of(arm, rng.random(10_000) + (arm == 777), None, 100, day) for day in range(12)]
    sums = summed(days, 10_000)
    assert sums.pairs.sums.nbytes + sums.timed.sums.nbytes < 12e6
    assert sums.pairs.side(777, arm)[:, 0, 0] == pytest.approx(np.where(arm == 777, 1200, 600))


@pytest.mark.parametrize("chance", [0.5, 0.03])
def test_the_test_holds_its_level_under_drift_and_heavy_tails(chance):
    """Each of 1,000 runs is looked at after every tenth of its 1,000 rows."""
    rng = np.random.default_rng(0)
    reward = np.linspace(1, 5, 1000) * rng.lognormal(0, 2, (1000, 1000))
    first = rng.random(reward.shape) < chance
    terms = moments.terms_of(reward.reshape(-1, 1)).reshape(1000, 1000, 1, -1)
    sides = []
    for played, own in ((first, chance), (~first, 1 - chance)):
        kinds = moments.kinds_of(np.array(own), np.array(1 - own), 1.0, 1.0)
        sides.append((played[..., None, None] * kinds[:, None] * terms).cumsum(1)[:, ::10])
    outcome = Outcome.blank(1, np.zeros(1, bool)).of_part(0).of(0)
    for own, rival in (sides, sides[::-1]):
        lead = lead_of(own, rival, outcome, outcome)
        assert lead.passes(0.05).any(1).mean() <= 0.05
    assert lead.passes(0.9).any(1).mean() > 0.01


def test_the_line_of_a_value_is_found_and_a_curve_is_not_taken_for_one():
    mean = np.random.default_rng(0).uniform(0.1, 0.2, (32, 3, 2))
    click, leave = np.moveaxis(mean, -1, 0)
    value = np.stack(
        [2 + click[:, 0] - 5 * leave[:, 0], np.log(click[:, 1]), 0 * click[:, 2] + 7], -1
    )
    found = Outcome.fitted(Predicted(value, mean, mean), np.array([1.0, 0.0]), np.ones(2, bool))
    assert found.line[[0, 2]] == pytest.approx(np.array([[3, 1, -5], [7, 0, 0]]))
    assert found.exact.tolist() == [True, False, True]
    assert found.nearly.all()


@pytest.mark.parametrize("rate", [0.0, 0.5, 3.0, 1e4])
def test_the_sample_of_contexts_stands_for_the_rows_as_they_have_faded(rate):
    rng = np.random.default_rng(0)
    evidence = Evidence()
    for day in range(8):
        setting = Setting(2, np.zeros(1, int), 0, day, 0, by_time=rate)
        plays = plays_of(rng.integers(2, size=10_000), rng.random(10_000), moment=day)
        rows = Waiting(plays, plays.step, [plays.time])
        evidence = evidence.with_rows(rows, setting).folded(setting)
    sample = evidence.sums.sample
    found = np.bincount(sample.inputs[0].astype(int), sample.plays.weight / sample.chance, 8)
    wanted = 10_000 * np.exp(-rate * np.arange(7, -1, -1))
    assert found == pytest.approx(wanted, abs=0.03 * wanted.sum())
