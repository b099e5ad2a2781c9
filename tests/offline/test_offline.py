import json
import warnings

import numpy as np
import pandas as pd
import pytest
from checks import final
from scipy import stats

import ppl_bandits as pb

RATES = np.array([0.7, 0.5, 0.2])
THOMPSON = pb.Thompson(pb.models.bernoulli)


def logged(rows, chances, seed=0, **options):
    rng = np.random.default_rng(seed)
    arm = rng.choice(3, rows, p=chances)
    table = pd.DataFrame(
        {"arm": arm, "reward": rng.random(rows) < RATES[arm], "p": np.take(chances, arm)}
    )
    table["when"] = pd.date_range("2025-01-01", periods=rows, freq="min")
    return pb.read_log(table, **{"propensity": "p", "time": "when"} | options)


def test_estimates_equal_those_of_open_bandit_pipeline(real_data):
    folder = real_data / "obd"
    logs = {
        n: pb.read_log(folder / f"{n}.csv.gz", "item_id", "click", "propensity_score")
        for n in ("random", "bts")
    }
    targets = {"uniform": np.full(80, 1 / 80), "proportional": np.arange(1, 81) / 3240}
    for case in json.loads((folder / "reference.json").read_text())["ope"]:
        other = logs["bts" if case["log"] == "random" else "random"].to_frame()
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = pb.evaluate(
                targets[case["target"]], logs[case["log"]], other.groupby("arm")["reward"].mean()
            )
        direct = case["item_mean_other_log"]
        np.testing.assert_allclose(
            found["value"], [case["ipw"], case["snipw"], direct["dm"], direct["dr"]], 1e-9
        )
        assert found["ess"]["ips"] == pytest.approx(case["not_from_obp"]["ess"], rel=1e-9)
        assert bool(caught) == (case["log"] == "bts")


def test_intervals_cover():
    target, covered = np.array([0.2, 0.2, 0.6]), []
    for seed in range(300):
        found = pb.evaluate(
            target, logged(600, [0.5, 0.3, 0.2], seed, time=None), [0.4, 0.4, 0.4]
        ).drop("dm")
        covered.append((found["low"] < target @ RATES) & (target @ RATES < found["high"]))
    assert np.abs(np.mean(covered, 0) - 0.95).max() < 4 * (0.95 * 0.05 / 300) ** 0.5


@pytest.mark.slow
def test_an_agents_own_log_recovers_a_known_value():
    policy = pb.Thompson(pb.models.bernoulli, floor=0.3)
    agent = pb.Agent(policy, [2, 0, 1], seed=0)
    rng = np.random.default_rng(0)
    for _ in range(40):
        made = agent.choose_many(count=128)
        agent.observe_many(made["id"], rng.random(128) < RATES[made["arm"]])
    other = pb.Agent(policy, [2, 0, 1], seed=1)
    other.learn([0, 1, 2], [700, 500, 200], trials=1000)
    for target, value in [({1: 0.5, 2: 0.5}, 0.35), (other, 0.7 * 0.7 + 0.3 * RATES.mean())]:
        found = pb.evaluate(target, agent.log(), pb.models.bernoulli)
        error = (found["high"] - found["value"])["ips"] / 1.96
        assert (found["value"] - value).abs().max() < 4 * error


@pytest.mark.verify
def test_changing_pools_and_contexts():
    rng = np.random.default_rng(0)
    x, early = rng.normal(size=6000), np.arange(6000) < 3000
    arm = rng.integers(np.where(early, 2, 3))
    pools = np.where(early, "0|1", "0|1|2")
    table = pd.DataFrame(
        {
            "arm": arm,
            "reward": x * (arm - 1),
            "x": x,
            "pool": pools,
            "p": np.where(early, 1 / 2, 1 / 3),
        }
    )
    log = pb.read_log(table, propensity="p", context="x", eligible="pool")
    agent = pb.Agent(pb.Greedy(pb.models.linear_per_arm), [0, 1, 2], seed=0)
    past = pd.DataFrame({"arm": rng.integers(3, size=6000), "x": rng.normal(size=6000)})
    agent.learn(past["arm"], past["x"] * (past["arm"] - 1), past[["x"]])
    best = 0.75 * (2 / np.pi) ** 0.5  # half of E|x| while arm 2 is away, and then all of it
    found = pb.evaluate(agent, log, pb.models.linear_per_arm)
    assert (found["value"] - best).abs().max() < 2 * (found["high"] - found["value"])["ips"]
    row = pb.replay(pb.Thompson(pb.models.linear_per_arm), log).summary().iloc[0]
    assert abs(row["mean"] - best) < row["high"] - row["low"]


@pytest.mark.verify
@pytest.mark.parametrize("chances", [[1 / 3] * 3, [0.2, 0.3, 0.5]], ids=["uniform", "by rejection"])
@pytest.mark.slow
def test_replay_agrees_with_simulation(chances):
    rows = round(100 / min(chances)) * 2
    replayed = [
        pb.replay(THOMPSON, logged(rows, chances, seed), seed=seed).runs.iloc[0]
        for seed in range(100)
    ]
    table = pd.DataFrame(replayed)
    assert abs(table["events"].mean() - 200) < 4 * table["events"].sem()
    simulated = (
        0.7 - final(pb.simulate(pb.envs.Bernoulli(RATES), {"ts": THOMPSON}, 200, 400), "ts") / 200
    )
    assert stats.ttest_ind(table["reward"], simulated, equal_var=False).pvalue > 1e-3


def test_updates_by_time_equal_updates_by_rows():
    log = logged(1200, [1 / 3] * 3)
    by_time, by_rows, never = (
        pb.replay(THOMPSON, log, every).summary()["mean"].item() for every in ("1h", 60, 1200)
    )
    assert by_time == by_rows > never + 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: pb.replay(THOMPSON, logged(900, [0.5, 0.3, 0.2], propensity=None)),
            "not uniformly",
        ),
        (lambda: pb.replay(THOMPSON, logged(900, [1 / 3] * 3, time=None), "1h"), "needs times"),
        (lambda: pb.replay(pb.Thompson(pb.models.linear), logged(90, [1 / 3] * 3)), "features"),
        (
            lambda: pb.evaluate([0.5, 0.5, 0], logged(90, [1 / 3] * 3, propensity=None)),
            "no propensities",
        ),
        (lambda: pb.evaluate([0.5, 0.5], logged(90, [1 / 3] * 3)), r"shape \(3,\)"),
        (lambda: pb.evaluate([0.5, 0.6, 0], logged(90, [1 / 3] * 3)), "add up to 1"),
        (
            lambda: pb.evaluate({"pink": 1.0}, logged(90, [1 / 3] * 3)),
            "'pink', which the log lacks",
        ),
        (lambda: pb.evaluate(THOMPSON, logged(90, [1 / 3] * 3)), "pb.replay"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_arm_that_the_logger_never_plays_warns():
    log = logged(5000, [0.5, 0.5, 0], categories={"arm": [0, 1, 2]})
    with pytest.warns(pb.InferenceWarning, match="weights average 0.50"):
        pb.evaluate([0.25, 0.25, 0.5], log)


def test_an_agents_log_without_a_floor_does_not_hide_what_it_dropped():
    agent = pb.Agent(THOMPSON, [2, 0, 1], seed=0)
    rng = np.random.default_rng(0)
    for _ in range(20):
        made = agent.choose_many(count=128)
        agent.observe_many(made["id"], rng.random(128) < RATES[made["arm"]])
    rows = agent.log().to_frame()
    with pytest.warns(pb.InferenceWarning, match="next to no chance"):
        found = pb.evaluate(2, agent.log())
    own = rows["reward"][rows["arm"] == 2]
    assert (found["value"] - 0.2).abs().max() < 4 * (0.2 * 0.8 / len(own)) ** 0.5
    assert (found["low"] < 0.2).all()
    assert (found["high"] > 0.8).all()  # the arm may have become the best since it was dropped


def test_a_replay_tests_uniformity_in_the_order_of_time():
    rng = np.random.default_rng(0)
    arm = rng.integers(2, size=1200)
    drifting = pd.DataFrame({"arm": arm, "reward": arm, "time": arm + rng.random(1200)})
    with pytest.raises(ValueError, match="not uniformly"):
        pb.replay(pb.UCB(), pb.read_log(drifting, time="time"))
    by_arm = drifting.assign(time=np.arange(1200))
    in_order = pb.replay(pb.UCB(), pb.read_log(by_arm, time="time")).runs
    assert pb.replay(pb.UCB(), pb.read_log(by_arm.sort_values("arm"), time="time")).runs.equals(
        in_order
    )


def test_an_agent_gets_a_logs_columns_in_the_order_given():
    agent = pb.Agent(pb.Greedy(pb.models.linear), ["1", "2"], seed=0)
    agent.learn(["1", "2"], [5.0, 0.0], features=np.eye(2))
    table = pd.DataFrame({"arm": [1, 2], "size": [1, 0], "price": [0, 1], "reward": [1, 0]})
    table = pd.concat([table] * 200).assign(p=0.5)
    for features in (["size", "price"], table[:2].set_index("arm")[["size", "price"]]):
        log = pb.read_log(table, propensity="p", features=features)
        assert pb.evaluate(agent, log).value["ips"] == 1


def test_rare_rewards_are_doubted():
    table = pd.DataFrame({"arm": ["a", "b"] * 500, "reward": np.arange(1000) < 3, "p": 0.5})
    with pytest.warns(pb.InferenceWarning, match="Only 3 of the rows"):
        pb.evaluate([0.5, 0.5], pb.read_log(table, propensity="p"))


def test_day_numbers_are_not_taken_for_seconds():
    table = pd.DataFrame({"arm": ["a", "b"] * 50, "reward": 1, "day": 45_000 + np.arange(100) / 9})
    with pytest.raises(ValueError, match="count as seconds"):
        pb.replay(pb.Uniform(), pb.read_log(table, time="day"), "1h")
