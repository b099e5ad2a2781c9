"""A worker that joins an experiment may say less than it knows, but nothing against it."""

import pandas as pd
import pytest
from stores import ARMS, COINS, by_city

import ppl_bandits as pb


def test_without_arms_an_agent_only_joins(database, tmp_path):
    with pytest.raises(ValueError, match=r"no experiment 'banner'\. It has none"):
        pb.Agent(COINS, store=database, name="banner")
    assert not list(tmp_path.iterdir())
    pb.Agent(COINS, ARMS, store=database, name="banner")
    assert pb.Agent(COINS, store=database, name="banner").arms == ARMS
    with pytest.raises(ValueError, match=r"no experiment 'baner'\. It has \['banner'\]"):
        pb.Agent(COINS, store=database, name="baner")
    with pytest.raises(ValueError, match="needs its arms"):
        pb.Agent(COINS)


def test_other_arms_are_refused_and_those_added_or_removed_since_are_not(database):
    first = pb.Agent(COINS, ARMS, store=database)
    for arms in ("ab", "abcd", "xyz"):
        with pytest.raises(ValueError, match=r"has the arms \['a', 'b', 'c'\], but got .*\]\. "):
            pb.Agent(COINS, list(arms), store=database)
    with pytest.raises(ValueError, match="in another order"):
        pb.Agent(COINS, list("bac"), store=database)
    first.add_arm("d")
    first.remove_arm("a")
    first.remove_arm("b")
    first.add_arm("a")
    for arms in ("abc", "abcd", "bcd", "cda", "ca"):
        assert pb.Agent(COINS, iter(arms), store=database).arms == list("cda")
    for arms in ("da", "dc"):
        with pytest.raises(ValueError, match="has the arms"):
            pb.Agent(COINS, list(arms), store=database)


def test_other_features_and_levels_are_refused(tmp_path):
    table = pd.DataFrame({"price": [1.0, 2.0], "colour": ["red", "blue"]}, ["a", "b"])
    place = {"store": tmp_path / "a.db"}
    first = pb.Agent(pb.Uniform(), table, **place)
    first.add_arm("c", {"price": 3.0, "colour": "green"})
    for same in (table, table[["colour", "price"]].astype({"price": int}), ["a", "b"]):
        assert pb.Agent(pb.Uniform(), same, **place).arms == ["a", "b", "c"]
    others = table.assign(price=[1, 2.5]), table.assign(colour="red"), table.assign(colour="pink")
    for other in (*others, table[["price"]], table.assign(size=1)):
        with pytest.raises(ValueError, match="other features"):
            pb.Agent(pb.Uniform(), other, **place)

    place["name"] = "cities"
    policy = pb.Thompson(by_city)
    pb.Agent(policy, ["a", "b"], categories={"city": ["Lima", "Oslo"]}, **place)
    pb.Agent(policy, ["a", "b"], categories={"city": ["Lima", "Oslo"]}, **place)
    with pytest.raises(ValueError, match="no fixed features"):
        pb.Agent(policy, table, **place)
    for levels in (["Oslo", "Lima"], "open"):
        with pytest.raises(ValueError, match="categories contradicts"):
            pb.Agent(policy, categories={"city": levels}, **place)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (pb.Thompson(COINS.model, floor=0.1), r"floor=0\.3, but this worker's policy has 0\.1"),
        (pb.Thompson(COINS.model, scale=2, floor=0.3), r"scale=1\.0"),
        (pb.TopTwo(COINS.model, floor=0.3), "policy='Thompson'"),
    ],
)
def test_other_options_of_the_policy_are_refused_until_a_switch(policy, message, tmp_path):
    first = pb.Agent(COINS, ARMS, store=tmp_path / "a.db")
    with pytest.raises(ValueError, match=message):
        pb.Agent(policy, ARMS, store=tmp_path / "a.db")
    if type(policy) is pb.Thompson and policy.scale == 1:
        first.switch(policy)
        pb.Agent(policy, ARMS, store=tmp_path / "a.db")
        with pytest.raises(ValueError, match=r"floor=0\.1"):
            pb.Agent(COINS, ARMS, store=tmp_path / "a.db")
