"""Labels are matched or refused, and never ignored."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import ppl_bandits as pb

THOMPSON = pb.Thompson(pb.models.bernoulli)
EITHER_WAY = "by position or by label"


def log_of(arms, index=None):
    """Each arm is played equally often, and pays its place among the arms."""
    table = pd.DataFrame({"arm": arms * 200, "reward": [1.0, 2.0, 3.0] * 200}, index)
    return pb.read_log(table, propensity=1 / 3)


def value(target, log, **options):
    return pb.evaluate(target, log, **options)["value"].iloc[-1]


def rewards_by(agent, column):
    return agent.log().to_frame().set_index(column)["reward"].to_dict()


@pytest.mark.parametrize("kind", [dict, pd.Series, lambda x: pd.DataFrame([x] * 600)])
def test_evenly_spaced_arms_are_labels(kind):
    log = log_of([10, 20, 30])
    assert value(kind({20: 1.0, 30: 0.0, 40: 0.0}), log) == pytest.approx(2)
    assert value(kind({30: 1.0, 20: 0.0, 10: 0.0}), log) == pytest.approx(3)
    with pytest.raises(ValueError, match="plays 40, which the log lacks"):
        value(kind({20: 0.0, 30: 0.0, 40: 1.0}), log)
    with pytest.raises(ValueError, match="predictions lacks the arm 10"):
        value([1, 0, 0], log, predictions=kind({20: 1.0, 30: 0.0, 40: 0.0}))
    with pytest.raises(ValueError, match="plays 0, which the log lacks"):
        value(kind({0: 1.0, 1: 0.0, 2: 0.0}), log_of([1, 2, 3]))


def test_an_index_that_names_no_arm_is_positions():
    assert value(pd.Series([0.0, 1.0, 0.0]), log_of(list("abc"))) == pytest.approx(2)
    with pytest.raises(ValueError, match="plays 1"):
        value({0: 0.0, 1: 1.0, 2: 0.0}, log_of(list("abc")))


def test_the_rows_of_a_target_follow_their_labels():
    index = pd.Index(np.random.default_rng(0).permutation(600) + 1000)
    log, target = log_of(list("abc"), index), np.tile(np.eye(3), (200, 1))
    table = pd.DataFrame(target, index, list("abc"))
    with pytest.warns(pb.InferenceWarning, match="average 3"):
        assert pb.evaluate(table.sort_index(), log)["value"]["ips"] == pytest.approx(6)
    with pytest.raises(ValueError, match="different labels"):
        value(table.set_axis(index + 1), log)
    with pytest.raises(ValueError, match="in another order"):
        value(table.reset_index(drop=True), log_of(list("abc"), index - 1000))


def ranked_agent():
    agent = pb.Agent(pb.Greedy(pb.models.gaussian), range(4))
    agent.learn([0, 1, 2, 3], [0.0, 1.0, 2.0, -5.0])
    return agent


@pytest.mark.verify
@pytest.mark.parametrize("kind", [lambda x: pd.Series(x).rename_axis("arm"), dict])
def test_a_slate_of_numbered_arms_is_rewarded_by_arm(kind):
    agent = ranked_agent()
    slate = agent.choose_slate(3, id=1)
    assert slate.arms == [2, 1, 0]
    for wrong in ({1: 1, 2: 0, 3: 0}, {7: 1, 8: 0, 9: 0}, {"a": 1, "b": 0, "c": 0}):
        with pytest.raises(ValueError, match=r"arms of the decision 1 are \[2, 1, 0\]"):
            agent.observe(slate.id, kind(wrong))
    with pytest.raises(ValueError, match=EITHER_WAY):
        agent.observe(slate.id, pd.Series({0: 1, 1: 0, 2: 0}))
    for _ in range(2):  # the same rewards again count once
        agent.observe(slate.id, kind({0: 1, 1: 0, 2: 0}))
    assert rewards_by(agent, "arm") == {0: 1, 1: 0, 2: 0}


def test_rewards_are_matched_to_ids():
    agent = pb.Agent(pb.Uniform(), ["a"])
    agent.choose_many(ids=["u1", "u2", "u3", "u4", 2, 1, 0, 20, 10])
    with pytest.raises(ValueError, match=r"labelled \['u2', 'u3'\], but the ids are"):
        agent.observe_many(["u1", "u2"], pd.Series({"u2": 1, "u3": 0}))
    with pytest.raises(ValueError, match="labelled"):
        agent.observe_many([20, 10], pd.Series([5, 6], [10, 30]))
    agent.observe_many(["u1", "u2"], pd.Series({"u2": 2, "u1": 1}))
    table = pd.DataFrame({"id": ["u3", "u4"], "y": [4, 3]}, [7, 8])
    agent.observe_many(table["id"], table["y"].sort_values())
    agent.observe_many([2, 1, 0], {0: 5, 1: 6, 2: 7})
    expected = {"u1": 1, "u2": 2, "u3": 4, "u4": 3, 0: 5, 1: 6, 2: 7}
    assert rewards_by(agent, "id") == expected


def test_rows_of_a_table_that_cannot_be_ids_are_positions():
    agent = pb.Agent(pb.Uniform(), ["a"])
    agent.observe_many(agent.choose_many(ids=[1, 2])["id"].tolist(), pd.Series([5, 6]))
    agent.observe_many(agent.choose_many(ids=["u", "v"])["id"].tolist(), pd.Series([7, 8], [9, 4]))
    assert rewards_by(agent, "id") == {1: 5, 2: 6, "u": 7, "v": 8}


TABLE = pd.DataFrame({"arm": [0, 0, 1, 1], "y": [1, 1, 0, 0]}, [5, 6, 7, 8])


def learnt(arm, reward):
    agent = pb.Agent(THOMPSON, range(2))
    agent.learn(arm, reward)
    return agent.posterior


def fitted(arm, reward):
    return pb.fit(pb.models.bernoulli, arm=arm, reward=reward, num_arms=2)


@pytest.mark.parametrize("entry", [learnt, fitted])
def test_columns_are_paired_by_their_index(entry):
    found = entry(TABLE.arm, TABLE.y.sort_values()).moments()[0]["rate"]
    assert found == pytest.approx([3 / 4, 1 / 4], abs=0.015)
    with pytest.raises(ValueError, match="different labels"):
        entry(TABLE.arm, TABLE.y.set_axis(range(1, 5)))
    with pytest.raises(ValueError, match="repeated ones"):
        entry(TABLE.arm.set_axis([0, 0, 1, 1]), TABLE.y.set_axis([0, 1, 0, 1]))
    with pytest.raises(ValueError, match="labelled by arm"):
        entry([0, 1], pd.Series({1: 1, 0: 0}))


def test_a_list_cannot_follow_two_orders():
    with pytest.raises(ValueError, match="arm has no labels"):
        pb.Agent(THOMPSON, range(2)).learn([0, 0, 1, 1], TABLE.y[::-1], TABLE[["arm"]])


def test_features_follow_their_labels():
    agent = pb.Agent(pb.Greedy(pb.models.linear), range(3))
    agent.learn([0], [5.0], features=[1.0])
    x = pd.Series([9.0, 1.0, 2.0])
    assert agent.choose(features=x.rename_axis("arm"), eligible=[2, 1, 0]).arm == 0
    assert agent.choose(features=x, eligible=[2, 0]).arm == 0
    assert agent.choose(features=x[:2], eligible=[2, 0]).arm == 2
    with pytest.raises(ValueError, match=EITHER_WAY):
        agent.choose(features=x, eligible=[2, 1, 0])
    offered = pd.DataFrame({"arm": [2, 1], "x": [9.0, 1.0]}, [7, 8])
    assert agent.choose(features=offered["x"], eligible=offered["arm"]).arm == 2
    with pytest.raises(ValueError, match="the index of eligible"):
        agent.choose(features=pd.Series([9.0, 1.0]), eligible=pd.Series([1, 0]))


def test_a_context_follows_its_labels_and_its_ids():
    agent = pb.Agent(pb.Uniform(), ["a"])
    agent.observe(agent.choose(pd.Series({1: 20.0, 0: 10.0})).id, 0)
    assert agent.log().to_frame().loc[0, ["context_0", "context_1"]].tolist() == [10, 20]
    agent = pb.Agent(pb.Uniform(), ["a"])
    table = pd.DataFrame({"id": ["u", "v"], "x": [1.0, 2.0]}, [7, 8])
    agent.observe_many(agent.choose_many(table[["x"]], ids=table["id"][::-1])["id"], [0, 0])
    assert agent.log().to_frame()[["id", "x"]].equals(table.reset_index(drop=True))


def test_worlds_follow_labels():
    assert pb.envs.Bernoulli(pd.Series({1: 0.1, 0: 0.9})).rates.tolist() == [0.9, 0.1]
    world = pb.envs.Classification(TABLE[["arm"]], TABLE.y.sort_values())
    assert world.codes.tolist() == TABLE.y.tolist()
    with pytest.raises(ValueError, match="read by position"):
        pb.sets.Coverage(pl.DataFrame({"b": [0.5], "a": [0.5]}))


SORTED = pd.DataFrame({"id": list("wxyz"), "x": [1.0, 2, 3, 4], "y": [10.0, 20, 30, 40]})[::-1]


@pytest.mark.parametrize(
    "inputs",
    [
        {"ids": SORTED["id"]},
        {"context": SORTED["x"]},
        {"context": {"x": SORTED["x"]}},
        {"context": SORTED[["x"]]},
        {"eligible": SORTED["id"].map(lambda _: ["a"])},
    ],
)
def test_decisions_keep_the_labels_of_their_requests(inputs):
    agent = pb.Agent(pb.Uniform(), ["a"], propensities=False)
    made = agent.choose_many(**inputs)
    assert made.index.equals(SORTED.index)
    agent.observe_many(made["id"], SORTED["y"])
    assert agent.log().to_frame()["reward"].tolist() == [40, 30, 20, 10]


def test_a_default_index_beside_its_permutation_is_refused():
    agent = pb.Agent(pb.Uniform(), ["a"], propensities=False)
    fresh = pd.DataFrame(SORTED[["x"]].to_numpy())
    made = agent.choose_many(SORTED[["x"]].to_numpy())
    log = pb.read_log(SORTED.assign(arm="a").sort_index(), reward="y")
    for call in (
        lambda: agent.observe_many(made["id"], SORTED["y"]),
        lambda: agent.learn(["a"] * 4, SORTED["y"], fresh),
        lambda: agent.learn(log, weight=SORTED["x"]),
        lambda: pb.fit(pb.models.linear, features=fresh, reward=SORTED["y"]),
        lambda: pb.envs.Classification(fresh, SORTED["id"]),
    ):
        with pytest.raises(ValueError, match=EITHER_WAY):
            call()
    assert agent.summary([0.0])[["count", "pending"]].to_numpy().tolist() == [[0, 4]]


@pytest.mark.parametrize("entry", [learnt, fitted])
def test_a_default_index_beside_other_row_numbers_is_positions(entry):
    arm, reward = pd.Series([0, 0, 1, 1]), TABLE.y.set_axis([9, 2, 7, 0])
    assert entry(arm, reward).moments()[0]["rate"] == pytest.approx([3 / 4, 1 / 4], abs=0.015)
    with pytest.raises(ValueError, match="different labels"):
        entry(arm, reward.rename_axis("user"))


def test_a_default_index_cannot_follow_two_orders():
    with pytest.raises(ValueError, match="arm has no labels"):
        pb.Agent(THOMPSON, range(2)).learn(pd.Series([0, 0, 1, 1]), TABLE.y[::-1], TABLE[["arm"]])


def test_a_files_rows_meet_a_shuffled_target(tmp_path):
    table = pd.DataFrame({"arm": list("abc") * 200, "reward": [1.0, 2.0, 3.0] * 200})
    table = table.sample(frac=1, random_state=0)
    target = 0.25 + 0.25 * pd.get_dummies(table["arm"])
    table.to_parquet(tmp_path / "log.parquet")
    table.to_csv(tmp_path / "log.csv")
    log = pb.read_log(tmp_path / "log.parquet", propensity=0.5)
    assert pb.evaluate(target, log)["value"]["ips"] == pytest.approx(2)
    for source in (tmp_path / "log.csv", pl.DataFrame(table.to_dict("list"))):
        log = pb.read_log(source, propensity=0.5)
        with pytest.raises(ValueError, match="the log has no labels"):
            pb.evaluate(target, log)
        assert pb.evaluate(target.to_dict("list"), log)["value"]["ips"] == pytest.approx(2)


@pytest.mark.parametrize("by_id", [True, False])
def test_ids_that_are_row_numbers_in_another_order(by_id):
    agent = pb.Agent(pb.Uniform(), ["a"], propensities=False)
    table = pd.DataFrame({"id": [2, 0, 1], "y": [20.0, 0.0, 10.0]})
    made, rewards = agent.choose_many(ids=[2, 0, 1]), pd.Series({0: 0.0, 1: 10.0, 2: 20.0})
    with pytest.raises(ValueError, match="could be the ids or the rows"):
        agent.observe_many(made["id"], rewards)
    with pytest.raises(ValueError, match=EITHER_WAY):
        agent.observe_many([2, 0, 1], table["y"])
    agent.observe_many(table["id"], table.groupby("id")["y"].sum() if by_id else table["y"])
    assert rewards_by(agent, "id") == {0: 0, 1: 10, 2: 20}


def test_one_reward_needs_no_label():
    agent = pb.Agent(pb.Uniform(), range(3), propensities=False)
    for name, reward in {"u": pd.Series([1.0]), "v": pd.Series({"click": 2.0})}.items():
        agent.observe(agent.choose(eligible=[2], id=name).id, reward)
    agent.choose(eligible=[2], id="w")
    for wrong in (pd.Series({1: 1.0}), pd.Series({"u": 1.0})):
        with pytest.raises(ValueError, match="is labelled"):
            agent.observe("w", wrong)
    with pytest.raises(ValueError, match="takes one reward"):
        agent.observe("w", {"reward": 1.0, "spend": 2.0})
    with pytest.raises(ValueError, match="takes one reward"):
        agent.observe_many(["w"], {"click": [1.0]})
    assert rewards_by(agent, "id") == {"u": 1, "v": 2}
