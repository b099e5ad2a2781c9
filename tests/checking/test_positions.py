"""The check of an effect of position, and of models of whole slates."""

import copy

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import ppl_bandits as pb
from ppl_bandits.checking import positions, scores

FADING = np.array([1.0, 0.6, 0.33])
THOMPSON = pb.Thompson(pb.models.bernoulli)


def thompsons_slates(rates, seen, count, seed=0):
    """Play Thompson sampling that knows nothing of positions, with its best arms first."""
    rng = np.random.default_rng(seed)
    counts = np.ones((2, len(rates)))
    rows = []
    for _ in range(count):
        arm = np.argsort(-rng.beta(*counts))[: len(seen)]
        reward = rng.random(len(seen)) < rates[arm] * seen
        counts[:, arm] += [reward, ~reward]
        rows.append([arm, reward, np.arange(len(seen))])
    return dict(zip(("arm", "reward", "position"), np.hstack(rows), strict=True))


def checked(data, num_arms, seed=0):
    return pb.fit(pb.models.bernoulli, **data, num_arms=num_arms, seed=seed).check()


def test_a_contrast_is_the_covariance_of_position_and_score_within_arms():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"arm": rng.integers(5, size=300), "score": rng.normal(size=300)})
    table["position"] = rng.binomial(3, (table["arm"] + 1) / 6)
    terms = np.zeros((300, len(scores.SUMS)))
    terms[:, scores.SCORE] = table["score"]
    terms[:, scores.VARIANCE] = 1
    nothing = np.zeros((0, len(positions.STARTS)))
    _, sums = positions.matched(nothing, *table[["arm", "position"]].to_numpy().T, terms)
    marks = {int(positions.contrast_of(1, 2)): table["position"].between(1, 2)}
    marks[positions.TREND] = -np.log2(1 + table["position"])
    for contrast, mark in marks.items():
        gap = mark - mark.groupby(table["arm"]).transform("mean")
        above, below = sums[contrast]
        assert (above - below)[scores.SCORE] == pytest.approx(gap @ table["score"])
        assert (above + below)[scores.VARIANCE] == pytest.approx(gap @ gap)


@pytest.mark.parametrize("seen", [FADING, FADING[::-1], FADING[[0, 2, 0]]])
def test_an_effect_of_position_is_found_although_the_best_arms_come_first(seen):
    report = checked(thompsons_slates(np.linspace(0.1, 0.3, 20), seen, 1000), 20)
    assert "argument `position`" in report.problems[0]
    assert "pb.models.position_based" in report.problems[0]
    figure = pb.plots.predictive(report)
    assert any(ax.get_xlabel().startswith("Position") for ax in figure.axes)


@pytest.mark.parametrize("size", [3, 20])
def test_the_luck_that_moves_equal_arms_is_no_effect_of_position(size):
    accused = 0
    for seed in range(20):
        data = thompsons_slates(np.full(20, 0.4), np.ones(size), 3000 // size, seed)
        accused += not checked(data, 20, seed).ok
    assert accused <= stats.binom.ppf(0.99, 20, 0.025)


def test_a_gross_effect_of_position_warns():
    rng = np.random.default_rng(0)
    data = {"arm": rng.integers(3, size=600), "position": np.arange(600) % 2}
    data["reward"] = rng.random(600) < np.where(data["position"], 0.03, 0.97)
    with pytest.warns(pb.ModelWarning, match="depend on the position"):
        checked(data, 3)


@pytest.mark.verify
def test_a_model_of_positions_passes_unless_it_has_them_wrong():
    rng = np.random.default_rng(0)
    data = {"arm": rng.integers(4, size=3000), "position": np.arange(3000) % 3, "num_arms": 4}
    for seen, ok in [
        (np.tile(FADING, (4, 1)), True),
        (np.stack([FADING, FADING[::-1]] * 2), False),
    ]:
        reward = rng.random(3000) < 0.7 * seen[data["arm"], data["position"]]
        report = pb.fit(pb.models.position_based, reward=reward, **data).check()
        assert report.ok if ok else "depend on the position" in report.problems[0]


def test_an_agent_keeps_the_positions_of_slates_among_single_arms(tmp_path):
    rng = np.random.default_rng(0)
    agent = pb.Agent(THOMPSON, [0, 1, 2], propensities=False, keep_log=False)

    def serve(agent, rewards):
        for own in rewards:
            agent.observe(agent.choose().id, own[0])
            agent.observe(agent.choose_slate(3).id, own[1:].tolist())

    rewards = rng.random((330, 4)) < 0.6 * np.array([1, *FADING[::-1]])
    agent.learn([0, 1, 2], [0, 1, 0])
    serve(agent, rewards[:170])
    agent.save(tmp_path / "agent")
    twins = pb.Agent.load(tmp_path / "agent", THOMPSON), copy.deepcopy(agent)
    for each in (agent, *twins):
        serve(each, rewards[170:])
    assert "depend on the position" in agent.check().problems[0]
    for twin in twins:
        pd.testing.assert_frame_equal(twin.check().table, agent.check().table)


def one_rate(slate, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1.0, 1.0))
    numpyro.sample("reward", dist.Bernoulli(rate).expand([len(slate)]), obs=reward)


def test_a_whole_slates_misfit_is_laid_on_the_member_that_causes_it():
    rng = np.random.default_rng(0)
    slates = np.array(list("abcde"))[rng.random((900, 5)).argsort()[:, :3]]
    has = slates == "d"

    def problems(mean):
        data = {"slate": slates, "reward": rng.random(900) < mean, "arms": list("abcde")}
        return " ".join(pb.fit(one_rate, **data).check().problems)

    assert not problems(0.4)
    assert "slates with arm 'd':" in problems(0.3 + 0.3 * has.any(1))
    assert "slates with arm 'd' in position 2:" in problems(0.3 + 0.4 * has[:, 2])
