"""Rewards that come late, in parts, or after their window; and forgetting by the clock."""

import copy

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special

import ppl_bandits as pb
from ppl_bandits.agent.learning import open_decisions

THOMPSON = pb.Thompson(pb.models.bernoulli)
DELAYS = np.linspace(0, 100, 1000)


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return tmp_path / "late.db" if request.param == "sqlite" else None


def means(agent, **inputs):
    return agent.summary(**inputs)["mean"].values


@pytest.mark.verify
@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_open_decisions_give_the_maximum_of_the_true_likelihood(rate, store, tmp_path):
    rng, agent = (
        np.random.default_rng(0),
        pb.Agent(THOMPSON, ["a"], window=100, delay=DELAYS, store=store),
    )
    ids = np.concatenate([agent.choose_many(count=1024, time=t)["id"] for t in (0, 20, 40, 50)])
    made = np.repeat([0, 20, 40, 50], 1024)
    paid = made + np.where(rng.random(4096) < rate, rng.uniform(0, 100, 4096), np.inf)
    came, share = paid < 60, (60 - made) / 100
    agent.observe_many(ids[came], np.ones(came.sum()), time=paid[came])
    agent.update(time=60)
    best = optimize.brentq(
        lambda p: came.sum() / p - (share / (1 - p * share))[~came].sum(), 0.01, 0.99
    )
    assert means(agent) == pytest.approx(best, rel=0.015)
    assert best == pytest.approx(rate, rel=0.25)
    assert agent.summary()[["count", "pending"]].values.tolist() == [[0, 4096]]
    agent.save(tmp_path / "a.agent")
    assert means(pb.Agent.load(tmp_path / "a.agent", THOMPSON)) == means(agent)
    if store:
        with pb.Agent(THOMPSON, ["a"], store=store, learning="off") as other:
            assert means(other) == pytest.approx(best, rel=0.015)
    agent.update(time=200)
    assert means(agent) == pytest.approx(came.mean(), abs=0.001)
    agent.close()


def by_device(context, reward=None):
    rate = numpyro.sample("rate", dist.Beta(1, 1).expand([2]))
    numpyro.sample("reward", dist.Bernoulli(rate[context]), obs=reward)


def test_each_context_is_weighed_by_its_own_rate():
    agent, device = (
        pb.Agent(pb.Thompson(by_device), ["a"], window=100, delay=DELAYS),
        np.arange(4000) % 2,
    )
    ids = agent.choose_many(device, time=0)["id"].values
    agent.observe_many([*ids[device == 0][:80], *ids[device == 1][:480]], np.ones(560), time=40)
    assert [means(agent, context=x)[0] for x in (0, 1)] == pytest.approx([0.1, 0.6], rel=0.03)


@pytest.mark.verify
def test_a_reward_with_a_density_is_weighed_by_its_arm():
    agent = pb.Agent(pb.Thompson(pb.models.gaussian), ["a"], window=100, delay=DELAYS)
    agent.observe_many(
        agent.choose_many(count=1024, time=0)["id"][:205], np.full(205, 3.0), time=40
    )
    assert means(agent) == pytest.approx(3 * 205 / (0.4 * 1024), rel=0.01)


def test_choices_follow_open_decisions_without_being_asked():
    regrets = []
    for delay in (None, DELAYS / 10):
        agent, rng = (
            pb.Agent(THOMPSON, ["poor", "good"], window=100, delay=delay),
            np.random.default_rng(0),
        )
        regrets.append(0)
        for now in range(0, 100, 10):
            made = agent.choose_many(count=64, time=now)
            paid = made[rng.random(64) < made["arm"].map({"poor": 0.1, "good": 0.4})]
            agent.observe_many(
                paid["id"], np.ones(len(paid)), time=now + rng.uniform(0, 10, len(paid))
            )
            regrets[-1] += (made["arm"] == "poor").sum()
    assert regrets[1] < regrets[0] / 3


def test_a_nightly_file_counts_each_event_by_its_own_time(store):
    with pb.Agent(THOMPSON, ["a"], window="1h", store=store) as agent:
        agent.choose_many(ids=list("wxyz"), time="2026-03-01 10:00")
        agent.choose(id="next", time="2026-03-01 23:00")
        assert means(agent) == pytest.approx(1 / 6, abs=0.005)
        night = pd.DataFrame({"id": list("wxy"), "at": ["10:30", "11:30", "10:59"], "paid": 1})
        agent.observe_many(night["id"], night["paid"], time="2026-03-01 " + night["at"])
        assert means(agent) == pytest.approx(3 / 6, abs=0.008)
        assert agent.log().to_frame()["reward"].tolist() == [1, 0, 1, 0]
        assert (agent.dropped, agent.summary()["count"].item()) == (1, 4)


def test_an_event_that_can_no_longer_be_learnt_is_counted_as_dropped():
    agent = pb.Agent(THOMPSON, ["a"], window=1, keep_log=False)
    agent.choose_many(ids=list("wxyz"), time=0)
    agent.update(time=5)
    agent.prune(keep=3)
    with pytest.warns(pb.InferenceWarning, match=r"agent\.dropped"):
        agent.observe("z", 1, time=0.5)
    assert agent.dropped == 1
    assert means(agent) == pytest.approx(1 / 6, abs=0.005)


def basket(arm, num_arms, reward=None):
    with numpyro.plate("arm", num_arms):
        rate = numpyro.sample("rate", dist.Beta(1, 1))
        size = numpyro.sample("size", dist.Normal(3, 1))
    numpyro.sample("bought", dist.Bernoulli(rate[arm]), obs=reward["bought"])
    with numpyro.handlers.mask(mask=reward["bought"] == 1):
        numpyro.sample("spend", dist.LogNormal(size[arm], 1), obs=reward["spend"])
    numpyro.deterministic("value", rate[arm] * size[arm])


def test_parts_of_a_reward_add_up_key_by_key(store):
    with pb.Agent(pb.Thompson(basket), ["a"], window=10, store=store) as agent:
        agent.choose_many(ids=["x", "y"], time=0)
        agent.observe("x", {"bought": 1}, add=True)
        agent.observe_many(["x", "x"], {"spend": [30, 12.5]}, time=[2, 3], add=True)
        agent.observe("x", {"spend": -2.5}, time=4, add=True)
        for reward, message in (({"bought": 1}, "support"), ({"tip": 1}, "unknown column")):
            with pytest.raises(ValueError, match=message):
                agent.observe("x", reward, add=True)
        agent.observe("x", {"spend": 99}, time=11, add=True)
        assert agent.log().to_frame()[["bought", "spend"]].values.tolist() == [[1, 40], [0, 0]]
        assert agent.dropped == 1
        assert agent.posterior.moments()[0]["size"] == pytest.approx((3 + np.log(40)) / 2, abs=0.05)


@pytest.mark.parametrize("container", [list, iter, np.array, pd.Series, "by id", "dict"])
def test_additions_with_different_keys_come_in_one_call(container):
    agent = pb.Agent(pb.Thompson(basket), ["a"], window=10)
    agent.choose_many(ids=["x", "y", "z"], time=0)
    agent.observe("y", {"spend": 5}, add=True)
    parts = {"x": {"spend": 30, "bought": 1}, "y": {"bought": 1}, "z": {"bought": 0}}
    with pytest.raises(ValueError, match="unknown column"):
        agent.observe_many(["x", "y"], [{"spend": 1}, {"tip": 1}], add=True)
    for wrong, message in (({"bought": np.nan}, "row 2 holds NaN"), ({}, "Row 2 .* is empty")):
        with pytest.raises(ValueError, match=message):
            agent.observe_many(list(parts), [{"bought": 1}, {"spend": 1}, wrong], add=True)
    labelled = {"by id": pd.Series(parts)[::-1], "dict": dict(reversed(parts.items()))}
    rewards = labelled[container] if container in labelled else container([*parts.values()])
    agent.observe_many(list(parts), rewards, time=[1, 2, 3], add=True)
    agent.update(time=20)
    assert agent.log().to_frame()[["bought", "spend"]].values.tolist() == [[1, 30], [1, 5], [0, 0]]


@pytest.mark.parametrize("by_arm", [False, True])
def test_the_additions_to_a_slate_may_have_different_keys(by_arm):
    agent = pb.Agent(pb.Thompson(basket), ["a", "b"], window=10)
    slate = agent.choose_slate(2, time=0)
    parts = [{"bought": 1, "spend": 30}, {"bought": 0}]
    agent.observe(slate.id, pd.Series(parts, slate.arms)[::-1] if by_arm else parts, add=True)
    agent.update(time=20)
    assert agent.log().to_frame()[["bought", "spend"]].values.tolist() == [[1, 30], [0, 0]]


@given(st.lists(st.tuples(st.integers(-5, 5), st.integers(0, 14)), max_size=5))
def test_additions_inside_the_window_count_in_any_order(events):
    agent = pb.Agent(pb.Thompson(pb.models.gaussian), ["a"], window=10)
    agent.choose(id="x", time=0)
    for amount, time in events:
        agent.observe("x", amount, time=time, add=True)
    agent.update(time=20)
    total = sum(amount for amount, time in events if time <= 10)
    assert agent.posterior.moments()[0]["mean"] == pytest.approx(total / 2)
    assert agent.dropped == sum(time > 10 for _, time in events)


def test_rows_fade_by_the_clock(store):
    def mean(agent):
        return agent.posterior.moments()[0]["mean"].item()

    policy = pb.Thompson(pb.models.gaussian)
    with pb.Agent(policy, ["a"], half_life="30D", store=store) as agent:
        start, month = pd.Timestamp("2026-01-01"), pd.Timedelta("30D")
        first, second = agent.choose_many(count=2, time=start)["id"]
        agent.observe(first, 6.0)
        assert mean(agent) == pytest.approx(3)
        agent.observe(second, 12.0, time=start + month)  # it is as old as its decision
        assert mean(agent) == pytest.approx(9 / 2)
        past = pd.DataFrame({"arm": "a", "reward": [16.0], "at": [start - month]})
        agent.learn(pb.read_log(past, time="at"))
        agent.update(time=start + 2 * month)
        assert mean(agent) == pytest.approx((18 / 4 + 2) / (1 + 1 / 2 + 1 / 8))
        with copy.deepcopy(agent) as twin:
            twin.switch(policy)
            assert mean(twin) == pytest.approx((18 / 4 + 2) / (1 + 1 / 2 + 1 / 8))
            assert twin.summary()["count"].item() == 3


def test_a_stray_time_does_not_wipe_the_posterior():
    agent = pb.Agent(pb.Thompson(pb.models.gaussian), ["a"], half_life=10)
    agent.observe(agent.choose(time=0).id, 6.0)
    with pytest.warns(pb.InferenceWarning, match="far ahead"):
        agent.choose(time=1e9)
    assert agent.posterior.moments()[0]["mean"] == pytest.approx(3)


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"delay": [1]}, None, "needs a window"),
        ({"window": 5, "delay": 2}, None, "must list"),
        ({"window": 5, "delay": [1, np.nan]}, None, "Each delay"),
        ({"window": 5, "delay": [1, -1]}, None, "not negative"),
        ({"window": 5, "delay": [6]}, None, "within the window"),
        ({"window": "7D", "delay": [0.5, 3]}, None, "count as seconds"),
        ({"half_life": 0}, None, "half_life"),
        ({"half_life": 5}, lambda agent: agent.choose(), "needs its time"),
        ({"half_life": 5}, lambda agent: agent.switch(pb.UCB()), "policy with a model"),
        ({}, lambda agent: agent.observe(agent.choose().id, 1, add=True), "needs a window"),
        ({}, lambda agent: agent.observe_many([agent.choose().id], [1], time=[1, 2]), "2 for 1"),
    ],
)
def test_bad_input_is_refused(options, call, message):
    with pytest.raises(ValueError, match=message):
        call(pb.Agent(THOMPSON, ["a"], **options))


@pytest.mark.parametrize("times", [[3, 8, 10**6], [8, 3, 10**6]])
@pytest.mark.filterwarnings("ignore:A time was so far ahead")
def test_an_event_is_judged_by_its_earliest_time_however_far_off(times):
    agent = pb.Agent(THOMPSON, ["a"], window=7)
    agent.choose_many(ids=["x", "y"], time=0)
    agent.observe_many(["x", "x", "y"], [1, 1, 1], time=times)
    agent.update(time=9)
    assert (agent.log().to_frame()["reward"].tolist(), agent.dropped) == ([1, 0], 1)


def test_a_reward_in_parts_under_a_delay_is_refused():
    agent = pb.Agent(pb.Thompson(pb.models.gaussian), ["a"], window=100, delay=DELAYS)
    agent.choose(id="x", time=0)
    with pytest.raises(ValueError, match="add=True cannot be used with delay"):
        agent.observe("x", 1, add=True)
    agent.update(time=101)
    assert agent.log().to_frame()["reward"].tolist() == [0]


@pytest.mark.parametrize("closed", [0, 1024])
def test_open_decisions_carry_their_true_information(closed):
    rng = np.random.default_rng(0)
    agent = pb.Agent(THOMPSON, ["a"], window=100, delay=DELAYS)
    agent.learn(["a"], [round(0.8 * closed)], trials=closed)
    ids = np.concatenate([agent.choose_many(count=1024, time=t)["id"] for t in (0, 20, 40, 50)])
    share = (60 - np.repeat([0, 20, 40, 50], 1024)) / 100
    came = rng.random(4096) < 0.85 * share
    agent.observe_many(ids[came], np.ones(came.sum()), time=60)

    grid = np.linspace(0.6, 0.999, 800)
    log_density = (came.sum() + 0.8 * closed) * np.log(grid) + 0.2 * closed * np.log1p(-grid)
    log_density += np.log1p(-grid[:, None] * share[~came]).sum(-1)
    density = special.softmax(log_density)
    mean = density @ grid
    sd = np.sqrt(density @ (grid - mean) ** 2)
    row = agent.summary().loc["a"]
    assert row["mean"] == pytest.approx(mean, abs=0.15 * sd)
    assert (row["high"] - row["low"]) / 3.92 == pytest.approx(sd, rel=0.07)


def test_open_decisions_are_learnt_though_another_worker_always_publishes_first(
    tmp_path, monkeypatch
):
    options = {"window": 100, "delay": DELAYS, "store": tmp_path / "a.db", "learning": "off"}
    with (
        pb.Agent(THOMPSON, ["a"], **options) as agent,
        pb.Agent(THOMPSON, ["a"], **options) as rival,
    ):
        agent.observe_many(agent.choose_many(count=1024, time=0)["id"][:41], np.ones(41), time=40)
        slowly, store = open_decisions.of_open, rival._worker.store

        def overtaken(*arguments):
            store.refresh()
            store.publish(store.snapshot, store.snapshot, [], [])
            return slowly(*arguments)

        monkeypatch.setattr(open_decisions, "of_open", overtaken)
        agent.update()
        assert means(rival) == pytest.approx(0.1, abs=0.004)


@pytest.mark.verify
def test_a_model_that_keeps_its_rows_makes_room_for_open_decisions(store):
    policy = pb.Thompson(pb.models.bernoulli, pb.Laplace())
    with pb.Agent(
        policy, ["a"], window=100, delay=DELAYS, store=store, propensities=False
    ) as agent:
        agent.observe_many(agent.choose_many(count=4096, time=0)["id"][::25], np.ones(164), time=40)
        assert means(agent) == pytest.approx(0.1, abs=0.004)
        agent.update(time=101)
        assert means(agent) == pytest.approx(0.04, abs=0.002)
