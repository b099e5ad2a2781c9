"""A log's positions and slates, from a file and back."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import ppl_bandits as pb

LISTS = pd.DataFrame(
    {"Position": [1, 2, 3] * 4, "arm": list("abcbcacabacb"), "reward": [1, 0, 0, 0] * 3}
)


def positions(log):
    return log.to_frame()["position"].tolist()


def through_a_file(frame, tmp_path, **options):
    frame.to_csv(tmp_path / "log.csv", index=False)
    return pb.read_log(tmp_path / "log.csv", **options)


def served(context=None, sizes=(3, 3), rewards=(1, 0, 1)):
    agent = pb.Agent(pb.Uniform(), list("abc"))
    for size in sizes:
        agent.observe(agent.choose_slate(size, context).id, rewards[:size])
    return agent.log()


@pytest.mark.parametrize(
    ("written", "first", "wanted"),
    [
        ([1, 2, 3], None, [0, 1, 2]),
        ([0, 1, 2], None, [0, 1, 2]),
        (["2,0", " 1", "3"], None, [1, 0, 2]),
        ([1, 2, 3], 0, [1, 2, 3]),
        ([2, 3, 4], None, [1, 2, 3]),
    ],
)
def test_positions_count_from_0_or_1_and_stay_so_through_a_file(written, first, wanted, tmp_path):
    log = pb.read_log(LISTS[:3].assign(Position=written), position="position", first_position=first)
    assert positions(log) == wanted
    assert positions(through_a_file(log.to_frame(), tmp_path, position="position")) == wanted


@pytest.mark.parametrize(
    ("edit", "wanted"),
    [
        (lambda x: x, [0, 1, 2] * 2),
        (lambda x: x[x["position"] > 0], [1, 2] * 2),
        (lambda x: x.assign(position=x["position"] + 1), [0, 1, 2] * 2),
        (lambda x: x[x["position"] > 0].rename(columns=str.upper), [1, 2] * 2),
    ],
    ids=["as written", "without the first", "counted from 1", "in capitals"],
)
@pytest.mark.parametrize("options", [{}, {"position": "position"}])
def test_an_agents_positions_outlive_edits(edit, wanted, options, tmp_path):
    assert positions(through_a_file(edit(served().to_frame()), tmp_path, **options)) == wanted


def test_sizes_and_unseen_rows_outlive_a_file(tmp_path):
    frame = served(sizes=(3, 2, 3), rewards=(None, 1, None)).to_frame()
    again = through_a_file(frame, tmp_path, propensity="propensity").to_frame()
    assert again[["position", "slate_size"]].to_numpy().tolist() == [[1, 3], [1, 2], [1, 3]]


@pytest.mark.parametrize("options", [{}, {"position": "position"}])
def test_a_context_may_itself_be_called_position(options, tmp_path):
    log = served({"position": "keeper"})
    again = through_a_file(log.to_frame(), tmp_path, context=["position"], **options)
    assert again.categories == {"position": ["keeper"]}
    assert positions(again) == [0, 1, 2] * 2


def by_position(position, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1.0, 1.0).expand([3]))
    numpyro.sample("reward", dist.Bernoulli(rate[position]), obs=reward)


def test_a_column_of_positions_that_was_not_read_is_not_taken_for_zeros():
    log = pb.read_log(LISTS, propensity=1 / 3)
    policy = pb.Thompson(by_position)
    agent = pb.Agent(policy, list("abc"))
    for call in (
        lambda: pb.fit(policy.model, log=log),
        lambda: agent.learn(log),
        lambda: pb.evaluate(agent, log),
        lambda: pb.evaluate("a", log, policy.model),
        lambda: pb.replay(policy, log),
    ):
        with pytest.raises(ValueError, match="Pass position='Position' to read_log"):
            call()


def duel(slate, num_arms, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1.0, 1.0).expand([num_arms, num_arms]))
    numpyro.sample("reward", dist.Bernoulli(rate[slate[:, 0], slate[:, 1]]), obs=reward)


def test_whole_slates_reach_a_fit_through_a_file_and_no_estimate(tmp_path):
    agent = pb.Agent(pb.Thompson(duel), ["b", "a"])
    wins = np.ones((2, 2, 2))
    for _ in range(20):
        slate = agent.choose_slate(2)
        won = slate.arms[0] == "a"
        agent.observe(slate.id, won)
        wins[int(not won), int(won), int(not won)] += 1
    log = through_a_file(agent.log().to_frame(), tmp_path, propensity="propensity")
    rate = pb.fit(duel, log=log).sample(4000)["rate"]
    exact = stats.beta(*wins)
    assert (np.abs(rate.mean(0) - exact.mean()) < 4 * exact.std() / 4000**0.5).all()
    with pytest.raises(ValueError, match="one reward for each whole slate"):
        pb.evaluate("a", log)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"Position": 0}, {"first_position": 1}, "row 0.*count from 1"),
        ({}, {"first_position": 2}, "first_position must be one of"),
        ({"Position": 2e9}, {}, "must be under 1,000,000"),
        ({"slate_size": 2}, {}, "'slate_size', row 2.*how many positions"),
        ({"request": None}, {"slate": "request"}, "every row needs its slate"),
        ({"request": 1}, {"slate": "request", "position": None}, "need positions"),
    ],
)
def test_bad_slates_are_refused(columns, options, message):
    with pytest.raises(ValueError, match=message):
        pb.read_log(LISTS.assign(**columns), **{"position": "position"} | options)
