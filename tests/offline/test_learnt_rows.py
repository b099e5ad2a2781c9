"""An agent is refused on rows that it has learnt, and never on rows that only look like them."""

import copy

import numpy as np
import pandas as pd
import pytest

import ppl_bandits as pb
from ppl_bandits.offline.repeats import Sample, hashed, have_rows_in_common

pytestmark = pytest.mark.filterwarnings("ignore::ppl_bandits.InferenceWarning")
THOMPSON = pb.Thompson(pb.models.bernoulli, floor=0.3)
RATES = np.array([0.7, 0.5, 0.2])
PARTS = {
    "all": lambda rows: rows,
    "the last third": lambda rows: rows[2 * len(rows) // 3 :],
    "shuffled": lambda rows: rows.sample(frac=1, random_state=0),
    "every other": lambda rows: rows[::2],
    "a random half": lambda rows: rows.sample(frac=0.5, random_state=0),
}


def play(agent, rng, batches):
    for _ in range(batches):
        made = agent.choose_many(count=32)
        agent.observe_many(made["id"], rng.random(32) < RATES[made["arm"]])


def table(rng, rows, arms=3, rate=0.3, context=None, amounts=False):
    reward = (rng.random(rows) < rate) * (rng.lognormal(3, 1, rows).round(2) if amounts else 1.0)
    x = np.zeros(rows) if context is None else context(rng, rows)
    return pd.DataFrame({"arm": rng.integers(arms, size=rows), "reward": reward, "x": x})


def sample_of(rows):
    kind = hashed(rows[["arm", "x"]].values)
    return Sample(rows["arm"].values, kind, rows["reward"].values, np.ones(len(rows)))


def repeated(learnt, logged):
    return have_rows_in_common(sample_of(learnt), sample_of(logged), [])


WORLDS = {
    "many arms": {"rows": 4000, "arms": 200},
    "a number as context": {"rows": 400, "context": lambda rng, rows: rng.normal(size=rows)},
    "segments": {"rows": 4000, "context": lambda rng, rows: rng.integers(100, size=rows)},
    "revenue": {"rows": 4000, "rate": 0.03, "amounts": True},
}
ALIKE = {
    "two arms": {"rows": 200, "arms": 2},
    "ten rows": {"rows": 10, "arms": 2},
    "rare clicks": {"rows": 3000, "rate": 0.005},
    "nearly all clicks": {"rows": 1000, "rate": 0.99},
    "an arm a row": {"rows": 300, "arms": 300},
}


def test_an_agent_is_refused_on_its_own_log_but_a_copy_from_before_is_not(tmp_path):
    rng = np.random.default_rng(0)
    agent = pb.Agent(THOMPSON, [2, 0, 1], seed=0)
    play(agent, rng, 16)
    earlier = copy.deepcopy(agent)
    play(agent, rng, 16)
    with pytest.raises(ValueError, match=r"target 'agent'.*from its own decisions.*deepcopy"):
        pb.compare_policies({"first": 0, "agent": agent}, agent.log())
    agent.log().to_frame().to_csv(tmp_path / "log.csv")
    with pytest.raises(ValueError, match="from its own decisions"):
        pb.evaluate(agent, pb.read_log(tmp_path / "log.csv", propensity="propensity"))
    part = agent.log().to_frame().sample(frac=0.3, random_state=0)
    with pytest.raises(ValueError, match="from its own decisions"):
        pb.evaluate(agent, pb.read_log(part, propensity="propensity"))
    later = pb.read_log(agent.log().to_frame()[512:], propensity="propensity")
    with pytest.raises(ValueError, match="from its own decisions"):
        pb.evaluate(agent, later)
    found = pb.evaluate(earlier, later)
    assert (
        abs(found["value"] - 0.7 * 0.7 - 0.3 * RATES.mean()) < found["high"] - found["low"]
    ).all()

    twin = pb.Agent(THOMPSON, [2, 0, 1], seed=0)
    play(twin, rng, 32)
    assert pb.evaluate(twin, agent.log())["value"].notna().all()


def test_an_agent_is_refused_on_what_it_was_given():
    rng = np.random.default_rng(0)
    rows = table(rng, 2000, arms=40)
    log = pb.read_log(rows, propensity=1 / 40)
    totals = rows.groupby("arm")["reward"].agg(["sum", "size"])
    for given, options in [
        ((log,), {}),
        ((totals.index, totals["sum"]), {"trials": totals["size"]}),
    ]:
        agent = pb.Agent(pb.UCB(), range(39, -1, -1), seed=0)
        agent.learn(*given, **options)
        with pytest.raises(ValueError, match=r"through learn\(\).*Split the table"):
            pb.evaluate(agent, log)
    other = pb.read_log(table(rng, 2000, arms=40), propensity=1 / 40)
    assert pb.evaluate(agent, other)["value"].notna().all()


@pytest.mark.verify
def test_contexts_are_recognised_through_a_file_and_a_store(tmp_path):
    rng = np.random.default_rng(0)
    rows = table(rng, 600, context=lambda rng, rows: rng.normal(size=rows))
    rows["city"] = rng.choice(["Lima", "Oslo", "Agra"], 600)
    rows["arm"] = np.array(["z", "y", "x"])[rows["arm"]]
    policy = pb.Thompson(pb.models.linear_per_arm)
    levels = {"city": ["Oslo", "Agra", "Lima"]}
    agent = pb.Agent(policy, list("zyx"), seed=0, categories=levels, store=tmp_path / "agent.db")
    first = rows[:300]
    agent.learn(first["arm"], first["reward"], first[["x", "city"]])

    def judged(part):
        part.to_csv(tmp_path / "log.csv", float_format="%.15g")
        log = pb.read_log(tmp_path / "log.csv", propensity=1 / 3, context=["city", "x"])
        return pb.evaluate(agent, log)

    with pytest.raises(ValueError, match="has learnt rows of this log"):
        judged(rows.sample(frac=0.5, random_state=0))
    assert judged(rows[300:])["value"].notna().all()
    agent.close()


def test_a_policy_that_learns_nothing_may_be_judged_on_its_own_log():
    agent = pb.Agent(pb.Uniform(), range(3), seed=0)
    play(agent, np.random.default_rng(0), 8)
    mean = agent.log().to_frame()["reward"].mean()
    assert pb.evaluate(agent, agent.log())["value"]["snips"] == pytest.approx(mean, abs=0.01)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("world", WORLDS)
def test_any_part_is_recognised(world, part):
    rows = table(np.random.default_rng(0), **WORLDS[world])
    assert repeated(rows, PARTS[part](rows))
    assert repeated(PARTS[part](rows), rows)


@pytest.mark.parametrize("part", ["all", "the last third", "shuffled"])
def test_few_arms_are_recognised_in_a_run_or_as_a_whole(part):
    rows = table(np.random.default_rng(0), 900)
    assert repeated(rows, PARTS[part](rows))


@pytest.mark.parametrize("runs", [3, pytest.param(300, marks=pytest.mark.verify)])
@pytest.mark.parametrize("world", WORLDS | ALIKE)
def test_separate_rows_are_never_taken_for_the_same(world, runs):
    rng = np.random.default_rng(0)
    for _ in range(runs):
        learnt = table(rng, **(WORLDS | ALIKE)[world])
        logged = table(rng, **(WORLDS | ALIKE)[world])
        assert not repeated(learnt, logged)
        assert not repeated(learnt, learnt.assign(reward=logged["reward"]))
        by_value = [rows.sort_values(["arm", "reward"]) for rows in (learnt, logged)]
        assert not repeated(*by_value)


def test_rewards_that_follow_a_rule_are_not_taken_for_luck():
    place = np.arange(2400)
    cycle = pd.DataFrame({"arm": place % 3, "reward": (place % 10 == 0) * 1.0, "x": 0})
    assert not repeated(cycle[:1200], cycle[1200:])
    rows = table(np.random.default_rng(0), 2000, context=lambda rng, n: rng.integers(500, size=n))
    rows["reward"] = (rows["arm"] == rows["x"] % 3) * 1.0
    assert not repeated(rows[:1000], rows[1000:])
