"""Values and names keep their identity, through files too."""

import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ppl_bandits as pb

COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([2**53, 2**53 + 1], [2**53, 2**53 + 1]),
        (["007", "7"], ["007", "7"]),
        (["07", "007"], ["07", "007"]),
        (["09", "10"], [9, 10]),
        ([2**64, 2**64 + 1], [2**64, 2**64 + 1]),
        ([COMPOSED, DECOMPOSED], [COMPOSED, COMPOSED]),
    ],
)
def test_a_context_keeps_its_values_apart(tmp_path, cells, expected):
    table = pd.DataFrame({"arm": "a", "reward": 1, "x": cells})
    table.to_csv(tmp_path / "log.csv")
    for source in (table, tmp_path / "log.csv"):
        assert pb.read_log(source, context="x").to_frame()["x"].tolist() == expected


def test_a_long_number_beside_a_fraction_is_refused(tmp_path):
    (tmp_path / "log.csv").write_text(f"arm,reward,x\na,1,{2**53 + 1}\na,1,0.5\n")
    with pytest.raises(ValueError, match="Column 'x' holds 9007199254740993"):
        pb.read_log(tmp_path / "log.csv", context="x")


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_a_tables_text_stays_text(kind):
    log = pb.read_log(
        kind({"arm": ["1", "2"], "reward": [0, 1], "pool": ["1|2", "2|3"]}), eligible="pool"
    )
    assert log.arms == ["1", "2", "3"]


def test_a_name_in_two_normal_forms_is_one_name():
    with pytest.raises(ValueError, match="listed twice"):
        pb.Agent(pb.Uniform(), [COMPOSED, DECOMPOSED])
    agent = pb.Agent(pb.Uniform(), [DECOMPOSED, "tea"], categories={"shop": [COMPOSED]})
    with pytest.raises(ValueError, match="already exists"):
        agent.add_arm(COMPOSED)
    assert agent.choose({"shop": DECOMPOSED}, eligible=[COMPOSED]).arm == DECOMPOSED
    table = pd.DataFrame({"arm": [COMPOSED, DECOMPOSED] * 100, "reward": 1})
    log = pb.read_log(table, propensity=1)
    assert log.arms == [COMPOSED]
    assert pb.evaluate({DECOMPOSED: 1.0}, log)["value"]["ips"] == 1


AWKWARD = [
    "",
    " a",
    "a",
    "A",
    "1",
    "01",
    "1.0",
    "1e3",
    "nan",
    "None",
    "Total",
    "a|b",
    "a,b",
    "a\nb",
]
NAMES = st.one_of(
    st.sampled_from([*AWKWARD, "a\r", "'", '"', "#N/A", "=1+1", "True", DECOMPOSED]),
    st.text(max_size=4),
    st.integers(),
    st.floats(allow_nan=False),
    st.booleans(),
)


@pytest.mark.verify
@settings(max_examples=150)
@given(st.lists(NAMES, min_size=3, max_size=3), st.booleans())
@example(["1", "2", "3"], False)
@example([1, "1", 2**53 + 1], True)
@example([0.5, 2**53 + 1, 2**53], False)
@example(["a", "A", " a"], True)
@example(["a|b", "a", "b"], True)
def test_whatever_arms_an_agent_accepts_survive_csv(tmp_path_factory, arms, alone):
    composed = {unicodedata.normalize("NFC", x) if isinstance(x, str) else x for x in arms}
    if len(composed) < 3 or set("".join(map(str, arms))) & set("\0\r\x1f"):
        with pytest.raises(ValueError, match=r"listed twice|log file cannot"):
            pb.Agent(pb.Uniform(), arms)
        return
    agent, path = pb.Agent(pb.Uniform(), arms), tmp_path_factory.mktemp("log") / "log.csv"
    ids = [agent.choose(eligible=[name]).id for name in arms if alone]
    made = agent.choose_many(count=32)
    ids += made["id"].tolist()
    agent.observe_many(ids, np.arange(len(ids)))
    before = agent.log().to_frame()
    before.to_csv(path, index=False)
    after = pb.read_log(path, propensity="propensity", eligible="eligible" if alone else None)
    assert after.arms == agent.log().arms
    for column, cells in after.to_frame().items():
        same = set if column == "eligible" else lambda cell: cell
        assert list(map(same, cells)) == list(map(same, before[column]))
    assert set(made["arm"]) == set(arms)


def test_arms_edited_apart_from_their_spelling_are_refused():
    agent = pb.Agent(pb.Uniform(), ["1"])
    agent.observe(agent.choose().id, 1)
    with pytest.raises(ValueError, match="drop this column"):
        pb.read_log(agent.log().to_frame().assign(arm="one"))


@pytest.mark.verify
def test_a_file_that_lost_its_types_still_meets_the_agent(tmp_path):
    (tmp_path / "log.csv").write_text("arm,reward,zip\n" + "1,1,007\n2,0,008\n" * 200)
    log = pb.read_log(tmp_path / "log.csv", propensity=0.5, context="zip")
    policy = pb.Greedy(pb.models.linear_per_arm)
    agent = pb.Agent(policy, ["2", "1"], categories={"zip": ["006", "007", "008"]})
    agent.learn(log)
    assert agent.summary({"zip": "007"})["mean"]["1"] == pytest.approx(200 / 201, abs=0.003)
    assert pb.evaluate({"1": 1.0}, log)["value"]["ips"] == 1
