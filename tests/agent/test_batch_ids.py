"""A batch that is learnt under an id counts once."""

import copy
import pathlib
import pickle

import numpy as np
import pandas as pd
import pytest
import story

import ppl_bandits as pb

POLICY = pb.Thompson(pb.models.linear_per_arm)
DAY = {
    "arm": ["a", "b", "a"],
    "reward": [1, 0, 3],
    "context": {"x": [1, 2, 2**53], "y": [0.5, 0.0, 1.0]},
    "weight": [1, 1, 0],
}
AT = {"x": 1, "y": 1.0}


@pytest.fixture
def agent():
    agent = pb.Agent(POLICY, ["a", "b"])
    agent.learn(**DAY, id="2026-03-01")
    return agent


def test_the_same_batch_counts_once_in_every_copy(agent, tmp_path):
    before = agent.summary(AT)
    agent.save(tmp_path / "agent")
    loaded = pb.Agent.load(tmp_path / "agent", POLICY)
    for twin in (loaded, copy.deepcopy(agent), pickle.loads(pickle.dumps(agent)), agent):
        twin.learn(**DAY, id="2026-03-01")
        pd.testing.assert_frame_equal(twin.summary(AT), before)
        twin.learn(**DAY, id="2026-03-02")
        assert twin.summary(AT)["count"].tolist() == [2, 2]


@pytest.mark.both_stacks
def test_an_agent_of_format_1_takes_ids_and_totals():
    path = pathlib.Path(__file__).parents[1] / "fixtures" / "format-1" / "counts.agent"
    old, visit = pb.Agent.load(path, story.POLICIES["counts"]), {"device": "desk", "size": 1.0}
    before = old.summary(visit)["count"]["red"]
    for _ in range(2):
        old.learn(["red"], [3], [visit], trials=10, id="day")
    assert old.summary(visit)["count"]["red"] == before + 10


def test_order_and_types_do_not_make_another_batch(agent):
    table = pd.DataFrame(DAY["context"] | {k: DAY[k] for k in ("arm", "reward", "weight")})[::-1]
    table = table.astype({"x": float, "reward": float, "weight": bool})
    table.loc[1, "y"] = -0.0
    agent.remove_arm("b")
    agent.add_arm("b")
    counting = {"weight": table["weight"], "trials": 1, "id": np.str_("2026-03-01")}
    agent.learn(table["arm"], table["reward"], table[["y", "x"]], **counting)
    agent.learn(pb.read_log(table, context=["x", "y"]), **counting)
    assert agent.summary(AT)["count"].tolist() == [1, 0]


@pytest.mark.parametrize(
    "change",
    [
        {"arm": ["b", "a", "a"]},
        {"reward": [1, 1, 3]},
        {"weight": None},
        {"trials": 2},
        {"context": DAY["context"] | {"x": [1, 2, 2**53 + 1]}},
        {"arm": [], "reward": [], "context": None, "weight": None},
    ],
)
def test_other_data_under_a_known_id_is_refused(agent, change):
    before = agent.summary(AT)
    with pytest.raises(ValueError, match="'2026-03-01' was already learnt, with different data"):
        agent.learn(**DAY | change, id="2026-03-01")
    pd.testing.assert_frame_equal(agent.summary(AT), before)


@pytest.mark.verify
def test_a_batch_that_warned_has_been_learnt():
    agent = pb.Agent(POLICY, ["a", "b"])
    with pytest.raises(pb.InferenceWarning):
        agent.learn(["a", "b"], [1.0, 1.0], [1e200, 1.0], id=1)
    agent.learn(["a", "b"], [1.0, 1.0], [1e200, 1.0], id=1)
    assert agent.summary(1.0)["count"].tolist() == [1, 1]


def test_an_id_is_a_string_or_a_number_apart_from_those_of_decisions(agent):
    assert agent.choose(AT, id="2026-03-01").id == "2026-03-01"
    with pytest.raises(ValueError, match="string or a number"):
        agent.learn(**DAY, id=["day", 1])
